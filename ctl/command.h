/* A tollctl command. Each file in commands/ exports an array of them, which drives parsing and help. */
#pragma once

#include "ctl/context.h"

#define TG_UNLIMITED_ARGS 1000000

/* Returns 0, or -errno with ctl->err set. */
typedef int tg_ctl_fn(struct tg_ctl_context *ctl);

struct tg_ctl_command {
    const char *noun; /* alternatives are separated by '|' */
    const char *verb; /* may be NULL */
    tg_ctl_fn *run;
    int min_args, max_args;
    const char *usage; /* its arguments; a shared option such as --tenant is accepted only if named here */
    const char *summary;
    const GOptionEntry *options; /* its own, which override shared options of the same name; may be NULL */
};

/* Each array ends with a zeroed entry. The first match runs, so list a noun with no verb last. */
extern const struct tg_ctl_command tg_ctl_status_commands[], tg_ctl_top_commands[], tg_ctl_object_commands[],
    tg_ctl_policy_commands[], tg_ctl_key_commands[], tg_ctl_report_commands[], tg_ctl_compensate_commands[],
    tg_ctl_hint_commands[], tg_ctl_ledger_commands[], tg_ctl_fleet_commands[];
