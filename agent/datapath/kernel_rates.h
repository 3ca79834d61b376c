/* Converts a tenant's limits and rate scale to a value of the `limits` map. */
#pragma once

#include "agent/datapath/types.h"

struct tg_rate_scaling {
    double rate_scale;
    bool retry_storm;
    tg_time expires_at; /* CLOCK_MONOTONIC; 0 if the rates are not scaled */
};

/* Set the mode, max_connections and unscaled rates of `out`. */
void tg_kernel_limits_set(struct tg_kernel_limits *out, const struct tg_datapath_limits *limits);

/* Derive the scaled rates of `limits` from its unscaled ones. BPF programs may read it concurrently. */
void tg_kernel_limits_scale(struct tg_kernel_limits *limits, const struct tg_rate_scaling *scaling);

/* Recover the active scaling of `limits`, with `rate_scale` rounded to a percent. */
struct tg_rate_scaling tg_kernel_limits_get_scaling(const struct tg_kernel_limits *limits);
