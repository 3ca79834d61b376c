#include "agent/datapath/kernel_rates.h"

#include <math.h>

/* Halved so that a bucket's level, its burst and one second's refill add up within 63 bits. */
#define MAX_KERNEL_AMOUNT (TG_DATAPATH_MAX_AMOUNT / 2)

static struct tg_kernel_rate to_kernel_rate(const struct tg_datapath_rate *rate)
{
    int64_t amount = MIN(rate->amount, MAX_KERNEL_AMOUNT);

    if (amount < 0)
        return (struct tg_kernel_rate){TG_NO_LIMIT, TG_NO_LIMIT};
    return (struct tg_kernel_rate){amount * TG_SECONDS_PER_HOUR / rate->period_s,
                                   rate->burst < 0 ? amount : MIN(rate->burst, MAX_KERNEL_AMOUNT)};
}

void tg_kernel_limits_set(struct tg_kernel_limits *out, const struct tg_datapath_limits *limits)
{
    out->mode = limits->mode;
    out->max_connections = MIN(limits->max_connections, TG_DATAPATH_MAX_FLOWS);
    for (int dimension = 0; dimension < TG_RATE_COUNT; dimension++)
        out->rates[dimension] = to_kernel_rate(&limits->rates[dimension]);
}

/* A positive `value` stays at least 1, so that the tenant can still connect and receive a 429. */
static int64_t scale_value(int64_t value, double factor)
{
    return value > 0 ? MAX(llround(value * factor), 1) : value;
}

void tg_kernel_limits_scale(struct tg_kernel_limits *limits, const struct tg_rate_scaling *scaling)
{
    static const int64_t retry_storm_rates[TG_INGRESS_RATE_COUNT] = {TG_RETRY_STORM_PACKET_RATE, TG_UNSET,
                                                                     TG_RETRY_STORM_CONNECTION_RATE};

    for (int dimension = 0; scaling->expires_at && dimension < TG_INGRESS_RATE_COUNT; dimension++) {
        struct tg_kernel_rate rate = limits->rates[dimension];

        if (rate.per_hour == TG_NO_LIMIT && scaling->retry_storm)
            rate = to_kernel_rate(&(struct tg_datapath_rate){retry_storm_rates[dimension], 1, TG_UNSET});
        limits->scaled_rates[dimension] = (struct tg_kernel_rate){
            scale_value(rate.per_hour, scaling->rate_scale), scale_value(rate.burst, scaling->rate_scale)};
    }
    limits->rate_scale_percent = scaling->expires_at ? scale_value(100, scaling->rate_scale) : 100;
    __atomic_store_n(&limits->scaled_until_ns, scaling->expires_at, __ATOMIC_RELEASE);
}

struct tg_rate_scaling tg_kernel_limits_get_scaling(const struct tg_kernel_limits *limits)
{
    struct tg_rate_scaling scaling = {limits->rate_scale_percent / 100.0, false, limits->scaled_until_ns};

    if (scaling.expires_at <= tg_read_clock(CLOCK_MONOTONIC))
        return (struct tg_rate_scaling){.rate_scale = 1};
    for (int dimension = 0; dimension < TG_INGRESS_RATE_COUNT; dimension++)
        scaling.retry_storm |=
            limits->rates[dimension].per_hour < 0 && limits->scaled_rates[dimension].per_hour >= 0;
    return scaling;
}
