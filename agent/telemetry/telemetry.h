/* Owns the agent's call metrics and its OTLP exporter, and measures event loop lag. Runs on the event loop.
 */
#pragma once

#include "agent/backend/scraper.h"
#include "agent/telemetry/call_metrics.h"
#include "agent/telemetry/otlp_exporter.h"

/* The modules that /metrics reports on. They must outlive the telemetry. */
struct tg_telemetry_sources {
    const struct tg_policy *policy;
    const int64_t *policy_version;
    struct tg_admission *admission;
    const struct tg_ledger *ledger;
    const struct tg_scraper *scraper;
    struct tg_datapath *datapath; /* NULL with no interface */
    const struct tg_fleet *fleet; /* NULL on a standalone host */
    int64_t started_at;           /* milliseconds since 1970 */
};

struct tg_telemetry {
    struct tg_telemetry_sources sources;
    struct tg_call_metrics *calls;
    struct tg_otlp_exporter *exporter; /* NULL without --otlp */
    struct event *timer;
    tg_time timer_due;
    struct tg_histogram loop_lag; /* how late the timer fired */
};

/* `otlp_url` may be NULL to send no spans, and `host_name` to label them with the system's hostname. */
struct tg_telemetry *tg_telemetry_new(struct event_base *loop, const struct tg_telemetry_sources *sources,
                                      const char *otlp_url, const char *host_name);

/* Run the event loop for up to a second to send the remaining spans. Call it before closing any module. */
void tg_telemetry_flush(struct tg_telemetry *telemetry);
void tg_telemetry_free(struct tg_telemetry *telemetry);
