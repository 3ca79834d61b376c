/* Nearest-rank percentiles of call costs. They are exact unless some costs come from a histogram. */
#pragma once

#include <glib.h>
#include <stdint.h>

/* Zero-initialise it. */
struct tg_cost_samples {
    GArray *exact, *histogram;
    int64_t histogram_max;
};

struct tg_percentiles {
    int64_t p50, p90, p99, max; /* TG_UNSET if there is no call; `max` is always exact */
};

void tg_cost_samples_add(struct tg_cost_samples *samples, int64_t cost);

/* The histogram, for the caller to add costs of at most `max` to. */
GArray *tg_cost_samples_get_histogram(struct tg_cost_samples *samples, int64_t max);

void tg_cost_samples_merge(struct tg_cost_samples *samples, const struct tg_cost_samples *other);

/* Compute the percentiles, and free the contents of `samples`. */
struct tg_percentiles tg_cost_samples_finish(struct tg_cost_samples *samples);
