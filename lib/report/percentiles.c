#include "lib/report/percentiles.h"

#include "lib/base/number.h"
#include "lib/storage/cost_histogram.h"

static GArray *get_exact_costs(struct tg_cost_samples *samples)
{
    return samples->exact = samples->exact ?: g_array_new(false, false, sizeof(int64_t));
}

void tg_cost_samples_add(struct tg_cost_samples *samples, int64_t cost)
{
    g_array_append_val(get_exact_costs(samples), cost);
}

GArray *tg_cost_samples_get_histogram(struct tg_cost_samples *samples, int64_t max)
{
    samples->histogram_max = MAX(samples->histogram_max, max);
    return samples->histogram = samples->histogram ?: tg_cost_histogram_new();
}

void tg_cost_samples_merge(struct tg_cost_samples *samples, const struct tg_cost_samples *other)
{
    if (other->exact)
        g_array_append_vals(get_exact_costs(samples), other->exact->data, other->exact->len);
    for (guint bucket = 0; other->histogram && bucket < other->histogram->len; bucket++)
        tg_cost_histogram_add(tg_cost_samples_get_histogram(samples, other->histogram_max), bucket,
                              g_array_index(other->histogram, int64_t, bucket));
}

static int64_t get_rank(int64_t count, int percent)
{
    return (count * percent + 99) / 100 - 1;
}

/* Quickselect: move the value of `rank` to that index, with no larger value before it, and return it. */
static int64_t select_rank(int64_t *values, int64_t low, int64_t high, int64_t rank)
{
    while (low < high) {
        int64_t pivot = values[high - low < 64 ? rank : low + g_random_int() % (high - low)], left = low,
                right = high;

        while (left <= right) {
            while (values[left] < pivot)
                left++;
            while (values[right] > pivot)
                right--;
            if (left <= right) {
                int64_t swapped = values[left];

                values[left++] = values[right];
                values[right--] = swapped;
            }
        }
        low = right < rank ? left : low;
        high = left > rank ? right : high;
    }
    return values[rank];
}

/* Sorting the costs would take longer than reading them. */
static struct tg_percentiles compute_exact(GArray *samples)
{
    int64_t *values = &g_array_index(samples, int64_t, 0), count = samples->len;
    struct tg_percentiles percentiles;

    percentiles.p50 = select_rank(values, 0, count - 1, get_rank(count, 50));
    percentiles.p90 = select_rank(values, get_rank(count, 50), count - 1, get_rank(count, 90));
    percentiles.p99 = select_rank(values, get_rank(count, 90), count - 1, get_rank(count, 99));
    percentiles.max = select_rank(values, get_rank(count, 99), count - 1, count - 1);
    return percentiles;
}

static int64_t estimate_percentile(const struct tg_cost_samples *samples, int percent)
{
    const int64_t *counts = &g_array_index(samples->histogram, int64_t, 0);
    int64_t count = 0;
    guint bucket = 0;

    for (guint i = 0; i < samples->histogram->len; i++)
        count += counts[i];
    for (int64_t rank = get_rank(count, percent); bucket < samples->histogram->len && rank >= counts[bucket];)
        rank -= counts[bucket++];
    return MIN(tg_cost_bucket_get_midpoint(bucket), samples->histogram_max);
}

struct tg_percentiles tg_cost_samples_finish(struct tg_cost_samples *samples)
{
    g_autoptr(GArray) exact = g_steal_pointer(&samples->exact);

    if (!samples->histogram)
        return exact ? compute_exact(exact) : (struct tg_percentiles){TG_UNSET, TG_UNSET, TG_UNSET, TG_UNSET};
    for (guint i = 0; exact && i < exact->len; i++) {
        int64_t cost = g_array_index(exact, int64_t, i);

        tg_cost_histogram_add(tg_cost_samples_get_histogram(samples, cost), tg_cost_to_bucket(cost), 1);
    }

    struct tg_percentiles percentiles = {estimate_percentile(samples, 50), estimate_percentile(samples, 90),
                                         estimate_percentile(samples, 99), samples->histogram_max};

    g_clear_pointer(&samples->histogram, g_array_unref);
    return percentiles;
}
