/* Read-only checks of the machine that Tollgate runs on. They work without the agent, on any thread. */
#pragma once

#include "lib/base/address.h"

#include <glib.h>

/*
 * Check the machine, the interfaces attached under `pin_dir`, and `interfaces` (NULL-terminated, or NULL).
 * Returns a string for each finding, with the JSON members "level" (ok, warning or failure), "check",
 * "detail" and "advice". The caller owns the array.
 */
GPtrArray *tg_doctor_run_checks_json(const char *pin_dir, char *const *interfaces);

/* For an agent without --interface: append a failure to `findings` for each interface that is still attached.
 */
void tg_doctor_check_stale_programs(GPtrArray *findings, const char *pin_dir);

/* A layer-7 proxy that recent calls came through. */
struct tg_doctor_proxy {
    struct in6_addr address;
    int call_percent;
    bool trusted;  /* by nginx's set_real_ip_from */
    bool declared; /* in the host's shared_sources */
};

/* Append to `findings` which limits still apply behind `proxy`, and what to set. */
void tg_doctor_check_proxy(GPtrArray *findings, const struct tg_doctor_proxy *proxy);
