/* Scrapes each model's `metrics_url` and reports the load of its replicas to admission. Runs on the event
 * loop. */
#pragma once

#include "agent/admission/admission.h"
#include "agent/backend/metrics_parser.h"
#include "agent/runtime/http_client.h"

#define TG_REPLICAS_MAX 1024 /* of all models together */

struct tg_replica {
    struct tg_backend *backend;
    struct tg_http_client *client;
    struct tg_backend_metrics metrics; /* from the last successful scrape */
    bool up;                           /* `metrics` is current */
    bool failure_logged;               /* since the last success */
    int consecutive_failures;
    uint64_t failed_scrapes;
    guint digest;       /* of the response, while the replica is saturated */
    tg_time changed_at; /* when `digest` last changed */
};

/* A model's replicas, which are scraped together in rounds. */
struct tg_backend {
    struct tg_scraper *scraper;
    struct tg_model *model;
    char *urls;
    tg_time round_started_at;
    int pending_count, replica_count;
    struct tg_replica replicas[];
};

struct tg_scraper_options {
    struct event_base *loop;
    const struct tg_policy *policy;
    const int64_t *policy_version; /* polled to detect changes */
    struct tg_admission *admission;
    void (*on_change)(void *context); /* called after each report, which may have started queued calls */
    void *context;
};

/* `options` is copied; what it points to must outlive the scraper. */
struct tg_scraper *tg_scraper_new(const struct tg_scraper_options *options);
void tg_scraper_free(struct tg_scraper *scraper);

/* NULL if `model` has no `metrics_url`. The result is valid until control returns to the event loop. */
const struct tg_backend *tg_scraper_find_backend(const struct tg_scraper *scraper,
                                                 const struct tg_model *model);
