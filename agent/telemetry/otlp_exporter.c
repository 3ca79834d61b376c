#include "agent/telemetry/otlp_exporter.h"

#include "agent/telemetry/otlp_encoder.h"
#include "lib/base/log.h"

#include <event2/event.h>

#define BATCH_BYTES (120 << 10) /* a batch is full past this, so that its buffer stays at 128 KiB */
#define BATCHES_MAX 64
#define TIMEOUT (10 * TG_SECOND)
#define BACKOFF_MIN (TG_SECOND / 2)
#define BACKOFF_MAX (30 * TG_SECOND)

struct batch {
    GString *json;
    uint64_t spans;
    bool closed;
};

struct tg_otlp_exporter {
    struct tg_call_observer watcher;
    struct event_base *loop;
    struct tg_admission *admission;
    const char *host_name;
    struct tg_http_pool *pool;
    struct tg_http_client *client;
    GQueue batches;
    bool sending;        /* the oldest batch */
    bool failure_logged; /* since the last success */
    tg_time backoff, resume_at;
    struct tg_otlp_stats stats;
};

static void free_batch(void *batch)
{
    g_string_free(((struct batch *)batch)->json, true);
    g_free(batch);
}

static void close_batch(struct batch *batch)
{
    if (!batch->closed)
        tg_span_close_request(batch->json);
    batch->closed = true;
}

static void send_oldest_batch(struct tg_otlp_exporter *exporter, bool only_if_full, tg_time now)
{
    struct batch *batch = g_queue_peek_head(&exporter->batches);

    if (!batch || exporter->sending || now < exporter->resume_at || (only_if_full && !batch->closed))
        return;
    close_batch(batch);
    exporter->sending = true;
    tg_http_client_send_request(exporter->client, batch->json->str, TIMEOUT);
}

/* The statuses that OTLP defines as retryable, and 0 for no response. */
static bool is_retryable(int status)
{
    return status == 0 || status == 429 || (status >= 502 && status <= 504);
}

static void on_response(void *context, const struct tg_http_response *response)
{
    struct tg_otlp_exporter *exporter = context;
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);

    if (response->error && !exporter->failure_logged)
        tg_log(LOG_WARNING, "cannot send spans to %s: %s", tg_http_client_get_name(exporter->client),
               response->error);
    exporter->failure_logged = response->error;
    exporter->sending = false;
    if (is_retryable(response->status)) {
        exporter->backoff = CLAMP(2 * exporter->backoff, BACKOFF_MIN, BACKOFF_MAX);
        exporter->resume_at = now + exporter->backoff;
        return;
    }

    struct batch *batch = g_queue_pop_head(&exporter->batches);

    *(response->error ? &exporter->stats.rejected : &exporter->stats.sent) += batch->spans;
    exporter->stats.queued -= batch->spans;
    exporter->backoff = 0;
    free_batch(batch);
    send_oldest_batch(exporter, true, now);
}

/* NULL if the queue is full. */
static struct batch *get_open_batch(struct tg_otlp_exporter *exporter)
{
    struct batch *batch = g_queue_peek_tail(&exporter->batches);

    if (batch && !batch->closed)
        return batch;
    if (exporter->batches.length >= BATCHES_MAX)
        return NULL;
    batch = g_new0(struct batch, 1);
    batch->json = g_string_sized_new(BATCH_BYTES);
    tg_span_open_request(batch->json, exporter->host_name);
    g_queue_push_tail(&exporter->batches, batch);
    return batch;
}

static void handle_event(void *context, const struct tg_call_event *event)
{
    struct tg_otlp_exporter *exporter = context;

    if (!tg_event_ends_span(event))
        return;

    struct batch *batch = get_open_batch(exporter);

    if (!batch) {
        exporter->stats.dropped++;
        return;
    }
    tg_span_write(batch->json, exporter->admission, event);
    batch->spans++;
    exporter->stats.queued++;
    if (batch->json->len >= BATCH_BYTES) {
        close_batch(batch);
        send_oldest_batch(exporter, true, event->now.mono);
    }
}

struct tg_otlp_exporter *tg_otlp_exporter_new(struct event_base *loop, struct tg_admission *admission,
                                              const char *url, const char *host_name)
{
    struct tg_otlp_exporter *exporter = g_new0(struct tg_otlp_exporter, 1);

    exporter->watcher = (struct tg_call_observer){handle_event, .context = exporter};
    exporter->loop = loop;
    exporter->admission = admission;
    exporter->host_name = host_name;
    exporter->pool = tg_http_pool_new(loop);
    exporter->client = tg_http_client_new(exporter->pool, url, "/v1/traces", on_response, exporter);
    tg_admission_add_observer(admission, &exporter->watcher);
    return exporter;
}

void tg_otlp_exporter_tick(struct tg_otlp_exporter *exporter, tg_time now)
{
    send_oldest_batch(exporter, false, now);
}

void tg_otlp_exporter_flush(struct tg_otlp_exporter *exporter)
{
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);

    for (tg_time end = now + TG_SECOND; exporter->batches.length && !exporter->backoff && now < end;
         now = tg_read_clock(CLOCK_MONOTONIC)) {
        send_oldest_batch(exporter, false, now);
        event_base_loop(exporter->loop, EVLOOP_ONCE);
    }
}

void tg_otlp_exporter_free(struct tg_otlp_exporter *exporter)
{
    tg_admission_remove_observer(exporter->admission, &exporter->watcher);
    tg_http_client_free(exporter->client);
    tg_http_pool_free(exporter->pool);
    g_queue_clear_full(&exporter->batches, free_batch);
    g_free(exporter);
}

const struct tg_otlp_stats *tg_otlp_exporter_get_stats(const struct tg_otlp_exporter *exporter)
{
    return &exporter->stats;
}
