/* Clocks. A tg_time is in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

typedef int64_t tg_time;

constexpr tg_time TG_MILLISECOND = 1'000'000;
constexpr tg_time TG_SECOND = 1'000'000'000;

static inline tg_time tg_read_clock(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * TG_SECOND + now.tv_nsec;
}

/* Token buckets and deadlines use `mono`. Periods and the ledger use `wall_ms`, milliseconds since 1970. */
struct tg_now {
    tg_time mono;
    int64_t wall_ms;
};

static inline struct tg_now tg_now(void)
{
    return (struct tg_now){tg_read_clock(CLOCK_MONOTONIC), tg_read_clock(CLOCK_REALTIME) / TG_MILLISECOND};
}
