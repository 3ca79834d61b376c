/* Histograms of integers, cheap enough to update on every call. */
#pragma once

#include <stdint.h>

#define TG_BOUNDS_MAX 16

/* The buckets' upper bounds, ascending. Values are divided by `unit` when they are exported. */
struct tg_histogram_bounds {
    int count;
    int64_t unit;
    int64_t upper[TG_BOUNDS_MAX];
};

/* Nanoseconds, shown as seconds; tokens; small counts; thousandths, shown as a ratio. */
extern const struct tg_histogram_bounds tg_time_bounds, tg_token_bounds, tg_count_bounds, tg_ratio_bounds;

struct tg_histogram {
    uint64_t buckets[TG_BOUNDS_MAX + 1]; /* not cumulative */
    uint64_t count;
    double sum;
};

static inline void tg_histogram_add(struct tg_histogram *histogram, const struct tg_histogram_bounds *bounds,
                                    int64_t value)
{
    int bucket = 0;

    /* No early exit: a branch on the value would be mispredicted. */
    for (int i = 0; i < bounds->count; i++)
        bucket += value > bounds->upper[i];
    histogram->buckets[bucket]++;
    histogram->count++;
    histogram->sum += value;
}
