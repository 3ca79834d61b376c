#include "agent/backend/scraper.h"

#include "lib/base/log.h"

#include <errno.h>
#include <event2/event.h>

#define TICK_US 250000 /* the scrape period of a model in use */
#define IDLE_PERIOD TG_SECOND
#define TIMEOUT (5 * TG_SECOND) /* llama.cpp responds only between batches */
#define FROZEN_AFTER (10 * TG_SECOND)
#define SYNC_PERIOD (10 * TG_SECOND) /* joining a fleet can change the policy but not its version */
#define FAILURES_MAX 3 /* consecutive: one lost scrape must not flush our queue into the server's */

struct tg_scraper {
    struct tg_scraper_options options;
    struct tg_http_pool *pool;
    struct event *timer;
    GHashTable *backends; /* by model */
    int64_t policy_version;
    tg_time sync_at;
    int skipped_model_count;
};

/* A saturated server is working, so some counter in `text` must change. If none does, the metrics are stale.
 */
static int update_metrics(struct tg_replica *replica, const char *text, tg_time now, struct tg_error *err)
{
    struct tg_backend_metrics metrics;

    if (tg_backend_metrics_parse(text, &metrics, err))
        return -EINVAL;

    guint digest = metrics.load.waiting || metrics.load.cache_full ? g_str_hash(text) : 0;

    if (!digest || digest != replica->digest)
        replica->changed_at = now;
    replica->digest = digest;
    if (now - replica->changed_at >= FROZEN_AFTER)
        return tg_fail(err, -ESTALE, "it reports saturation, and has not changed for %ld s",
                       FROZEN_AFTER / TG_SECOND);
    replica->metrics = metrics;
    return 0;
}

static void record_success(struct tg_replica *replica)
{
    if (replica->failure_logged)
        tg_log(LOG_INFO, "model %s: scraping %s succeeds again", replica->backend->model->name,
               tg_http_client_get_name(replica->client));
    replica->up = true;
    replica->failure_logged = false;
    replica->consecutive_failures = 0;
}

static void record_failure(struct tg_replica *replica, const char *error, tg_time now)
{
    replica->failed_scrapes++;
    replica->consecutive_failures = MIN(replica->consecutive_failures + 1, FAILURES_MAX);
    if (replica->failure_logged || (replica->consecutive_failures < FAILURES_MAX &&
                                    now - replica->backend->round_started_at < TIMEOUT / 2))
        return;
    tg_log(LOG_WARNING, "model %s: %s: %s; its adaptive concurrency limit is off",
           replica->backend->model->name, tg_http_client_get_name(replica->client), error);
    replica->up = false;
    replica->failure_logged = true;
}

static void end_round(struct tg_backend *backend, struct tg_now now)
{
    const struct tg_scraper_options *options = &backend->scraper->options;
    g_autofree struct tg_replica_load *loads = g_new(struct tg_replica_load, backend->replica_count);
    bool up = true, fresh = true;

    for (int i = 0; i < backend->replica_count; i++) {
        loads[i] = backend->replicas[i].metrics.load;
        up &= backend->replicas[i].up;
        fresh &= backend->replicas[i].consecutive_failures == 0;
    }
    if (!up)
        tg_admission_clear_load(options->admission, backend->model, now);
    else if (fresh)
        tg_admission_report_load(options->admission, backend->model, loads, backend->replica_count, now);
    options->on_change(options->context);
}

static void on_response(void *context, const struct tg_http_response *response)
{
    struct tg_replica *replica = context;
    struct tg_now now = tg_now();
    struct tg_error err;

    if (response->error || update_metrics(replica, response->body, now.mono, &err))
        record_failure(replica, response->error ?: err.text, now.mono);
    else
        record_success(replica);
    if (--replica->backend->pending_count == 0)
        end_round(replica->backend, now);
}

static void start_round_if_due(struct tg_backend *backend, tg_time now)
{
    bool in_use = backend->model->running_count || backend->model->concurrency.saturated;

    if (backend->pending_count || (!in_use && now - backend->round_started_at < IDLE_PERIOD))
        return;
    backend->round_started_at = now;
    backend->pending_count = backend->replica_count;
    for (int i = 0; i < backend->replica_count; i++)
        tg_http_client_send_request(backend->replicas[i].client, NULL, TIMEOUT);
}

static struct tg_backend *new_backend(struct tg_scraper *scraper, struct tg_model *model,
                                      const struct tg_value *urls)
{
    struct tg_backend *backend = g_malloc0(sizeof(*backend) + urls->count * sizeof(struct tg_replica));
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);

    *backend = (struct tg_backend){scraper, model, .urls = g_strdup(urls->text)};
    for (uint32_t i = 0; i < urls->count; i++) {
        struct tg_replica *replica = &backend->replicas[backend->replica_count];
        struct tg_http_client *client =
            tg_http_client_new(scraper->pool, urls->names[i], "/metrics", on_response, replica);

        if (g_hash_table_contains(seen, tg_http_client_get_name(client))) {
            tg_http_client_free(client);
            continue;
        }
        g_hash_table_add(seen, (char *)tg_http_client_get_name(client));
        *replica = (struct tg_replica){backend, .client = client};
        backend->replica_count++;
    }
    return backend;
}

static void free_backend(void *context)
{
    struct tg_backend *backend = context;

    for (int i = 0; i < backend->replica_count; i++)
        tg_http_client_free(backend->replicas[i].client);
    g_free(backend->urls);
    g_free(backend);
}

/* Remove the backends whose `metrics_url` has changed. Returns the number of replicas that remain. */
static int remove_changed_backends(struct tg_scraper *scraper, struct tg_now now)
{
    struct tg_backend *backend;
    GHashTableIter each;
    int replicas = 0;

    g_hash_table_iter_init(&each, scraper->backends);
    while (g_hash_table_iter_next(&each, NULL, (void **)&backend)) {
        if (g_strcmp0(backend->urls, tg_object_get(backend->model->object, TG_F_METRICS_URL)->text) == 0) {
            replicas += backend->replica_count;
        } else {
            tg_admission_clear_load(scraper->options.admission, backend->model, now);
            g_hash_table_iter_remove(&each);
        }
    }
    scraper->options.on_change(scraper->options.context);
    return replicas;
}

static void sync_with_policy(struct tg_scraper *scraper, struct tg_now now)
{
    g_autoptr(GPtrArray) objects = tg_policy_list(scraper->options.policy, TG_MODEL);
    int replicas = remove_changed_backends(scraper, now), skipped_model_count = 0;

    for (guint i = 0; i < objects->len; i++) {
        const struct tg_policy_object *object = objects->pdata[i];
        const struct tg_value *urls = tg_object_get(object, TG_F_METRICS_URL);
        struct tg_model *model = tg_admission_find_model(scraper->options.admission, object->name);

        if (urls->count == 0 || tg_scraper_find_backend(scraper, model))
            continue;
        if (replicas + urls->count > TG_REPLICAS_MAX) {
            skipped_model_count++;
            continue;
        }
        replicas += urls->count;
        g_hash_table_insert(scraper->backends, model, new_backend(scraper, model, urls));
    }
    if (skipped_model_count > scraper->skipped_model_count)
        tg_log(LOG_WARNING, "the metrics_url of %d models is ignored: the limit is %d URLs in total",
               skipped_model_count, TG_REPLICAS_MAX);
    scraper->skipped_model_count = skipped_model_count;
    scraper->policy_version = *scraper->options.policy_version;
    scraper->sync_at = now.mono + SYNC_PERIOD;
}

static void on_tick(evutil_socket_t, short, void *context)
{
    struct tg_scraper *scraper = context;
    struct tg_now now = tg_now();
    GHashTableIter each;
    void *backend;

    if (scraper->policy_version != *scraper->options.policy_version || now.mono >= scraper->sync_at)
        sync_with_policy(scraper, now);
    g_hash_table_iter_init(&each, scraper->backends);
    while (g_hash_table_iter_next(&each, NULL, &backend))
        start_round_if_due(backend, now.mono);
}

const struct tg_backend *tg_scraper_find_backend(const struct tg_scraper *scraper,
                                                 const struct tg_model *model)
{
    return g_hash_table_lookup(scraper->backends, model);
}

struct tg_scraper *tg_scraper_new(const struct tg_scraper_options *options)
{
    struct tg_scraper *scraper = g_new(struct tg_scraper, 1);

    *scraper = (struct tg_scraper){*options, tg_http_pool_new(options->loop),
                                   event_new(options->loop, -1, EV_PERSIST, on_tick, scraper),
                                   .backends = g_hash_table_new_full(NULL, NULL, NULL, free_backend)};
    event_add(scraper->timer, &(struct timeval){.tv_usec = TICK_US});
    return scraper;
}

void tg_scraper_free(struct tg_scraper *scraper)
{
    g_hash_table_unref(scraper->backends);
    tg_http_pool_free(scraper->pool);
    event_free(scraper->timer);
    g_free(scraper);
}
