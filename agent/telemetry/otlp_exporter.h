/* Sends a span for each call to an OTLP/HTTP collector. If the collector is slow or down, spans are dropped
 * and calls are unaffected. */
#pragma once

#include "agent/admission/admission.h"
#include "agent/runtime/http_client.h"

struct tg_otlp_exporter;

struct tg_otlp_stats {
    uint64_t sent;
    uint64_t rejected; /* by the collector */
    uint64_t dropped;  /* because the buffer was full */
    uint64_t queued;
};

/* Observes `admission` until freed. `host_name` must outlive the exporter. */
struct tg_otlp_exporter *tg_otlp_exporter_new(struct event_base *loop, struct tg_admission *admission,
                                              const char *url, const char *host_name);

/* Run the event loop until all queued spans are sent, for at most a second. */
void tg_otlp_exporter_flush(struct tg_otlp_exporter *exporter);
void tg_otlp_exporter_free(struct tg_otlp_exporter *exporter);

/* Send the oldest batch even if it is not full. Full batches are sent without waiting for a tick. */
void tg_otlp_exporter_tick(struct tg_otlp_exporter *exporter, tg_time now);

const struct tg_otlp_stats *tg_otlp_exporter_get_stats(const struct tg_otlp_exporter *exporter);
