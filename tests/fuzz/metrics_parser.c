/* Fuzzes the parser of a server's metrics: whatever the input, the parsed values are within bounds. */
#include "agent/backend/metrics_parser.h"

#include <glib.h>
#include <math.h>

int LLVMFuzzerTestOneInput(const char *data, size_t length);

int LLVMFuzzerTestOneInput(const char *data, size_t length)
{
    g_autofree char *text = g_strndup(data ?: "", length);
    struct tg_backend_metrics metrics;
    struct tg_error err;

    if (tg_backend_metrics_parse(text, &metrics, &err))
        return 0;
    g_assert(metrics.load.running >= 0 && metrics.load.running <= TG_BACKEND_CALLS_MAX);
    g_assert(metrics.load.waiting >= 0 && metrics.load.waiting <= TG_BACKEND_CALLS_MAX);
    g_assert(isnan(metrics.cache_usage) ? !metrics.load.cache_full
                                        : metrics.cache_usage >= 0 && metrics.cache_usage <= 1);
    g_assert(!isinf(metrics.memory_bytes) && !(metrics.memory_bytes < 0));
    return 0;
}
