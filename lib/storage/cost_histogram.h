/*
 * A log-linear histogram of call costs: a GArray of int64_t counts. Each cost below 128 has its own bucket,
 * and each power of two above has 64, so a bucket's midpoint is within 0.8% of its values. The bucket
 * boundaries are part of the stored format.
 */
#pragma once

#include <glib.h>
#include <stdint.h>

#define TG_COST_BUCKET_COUNT (58 * 64)

static inline GArray *tg_cost_histogram_new(void)
{
    return g_array_new(false, true, sizeof(int64_t));
}

static inline guint tg_cost_to_bucket(int64_t cost)
{
    int shift = cost < 128 ? 0 : 57 - __builtin_clzll(cost);

    return shift * 64 + (guint)(MAX(cost, 0) >> shift);
}

static inline int64_t tg_cost_bucket_get_midpoint(guint bucket)
{
    int shift = bucket < 128 ? 0 : (int)bucket / 64 - 1;

    return ((int64_t)(bucket - shift * 64) << shift) + (INT64_C(1) << shift) / 2;
}

static inline void tg_cost_histogram_add(GArray *histogram, guint bucket, int64_t call_count)
{
    if (bucket >= histogram->len)
        g_array_set_size(histogram, (bucket | 63) + 1);
    g_array_index(histogram, int64_t, bucket) += call_count;
}
