/* tollgated's command line. */
#pragma once

#include "agent/datapath/datapath.h"

#include <glib.h>

#define TG_DEFAULT_STATE_DIR "/var/lib/tollgate"

/* The pointers are valid for the life of the process. */
struct tg_options {
    const char *run_dir, *state_dir;
    const char *policy_file; /* seeds an empty store; may be NULL */
    uint32_t max_tenants;
    struct tg_datapath_options datapath; /* with no interfaces, nothing is loaded into the kernel */
    const char *fleet_uri, *host_name;   /* NULL on a standalone host */
    struct tg_endpoint metrics;          /* port 0 disables /metrics */
    const char *otlp_url;                /* NULL disables spans */
    bool show_version;
};

extern const GOptionEntry tg_option_entries[];

/* Fails on any usage error; --help prints and exits. Anything in `argv` that may be a password is
 * overwritten. */
[[nodiscard]] int tg_options_parse(char **argv, struct tg_options *options, struct tg_error *err);
