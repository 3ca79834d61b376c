/* Parses the Prometheus metrics of an inference server: vLLM, SGLang or llama.cpp. */
#pragma once

#include "agent/admission/adaptive_concurrency.h"
#include "lib/base/error.h"

#define TG_BACKEND_CALLS_MAX 1e9

struct tg_backend_metrics {
    struct tg_replica_load load;
    double cache_usage, memory_bytes; /* NAN if the server does not report it */
};

/* Parse the NUL-terminated `text`. Returns -EINVAL unless it has valid counts of running and waiting calls.
 */
[[nodiscard]] int tg_backend_metrics_parse(const char *text, struct tg_backend_metrics *metrics,
                                           struct tg_error *err);
