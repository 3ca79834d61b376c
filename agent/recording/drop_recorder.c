#include "agent/recording/drop_recorder.h"

#include "agent/admission/grant.h"

#include <event2/event.h>

#define MAX_WATCHED_TENANTS 512
#define SWEPT_TENANTS_PER_SECOND 64
#define MAX_IDLE_SECONDS 5

/* The counters of a tenant or the host at the last poll. */
struct counters {
    const char *tenant; /* owned by its account; NULL for the host */
    uint64_t limit_hits[TG_KERNEL_DIMENSION_COUNT][2];
    int idle_seconds;
};

struct tg_drop_recorder {
    struct tg_admission *admission;
    struct tg_ledger *ledger;
    struct tg_datapath *datapath;
    struct counters host;
    GHashTable *tenants;    /* name pointer -> struct counters, for tenants with a limit hit */
    GHashTable *watched;    /* the subset of those counters that is polled each second */
    GPtrArray *sweep_queue; /* accounts */
    struct event *timer;
};

static void record_drops(struct tg_ledger *ledger, const char *tenant, int dimension, bool observed,
                         uint64_t count)
{
    tg_ledger_count_refusal(ledger, &(struct tg_refusal_count){
                                        .tenant = tenant,
                                        .scope = tenant ? TG_SCOPE_TENANT : TG_SCOPE_GLOBAL,
                                        .dimension = tg_kernel_dimension_names[dimension],
                                        .observed = observed,
                                        .at = tg_now().wall_ms,
                                        .extra_count = count - 1,
                                    });
}

/* Update `last` from the kernel, and with `record` add the differences to the ledger. True if any changed. */
static bool poll_counters(struct tg_drop_recorder *recorder, struct counters *last, bool record)
{
    struct tg_datapath_stats stats;

    if (!tg_datapath_get_stats(recorder->datapath, last->tenant, &stats) ||
        memcmp(last->limit_hits, stats.limit_hits, sizeof(stats.limit_hits)) == 0)
        return false;
    for (int dimension = 0; record && dimension < TG_KERNEL_DIMENSION_COUNT; dimension++)
        for (int mode = TG_ENFORCE; mode <= TG_OBSERVE; mode++) {
            uint64_t current = stats.limit_hits[dimension][mode],
                     previous = last->limit_hits[dimension][mode];

            /* The counters of a tenant that was removed and created again restart at 0. */
            if (current && current != previous)
                record_drops(recorder->ledger, last->tenant, dimension, mode == TG_OBSERVE,
                             current > previous ? current - previous : current);
        }
    memcpy(last->limit_hits, stats.limit_hits, sizeof(stats.limit_hits));
    last->idle_seconds = 0;
    return true;
}

/* Poll the tenant of `account`. With `record`, also watch it if its counters changed. */
static void poll_tenant(struct tg_drop_recorder *recorder, const struct tg_account *account, bool record)
{
    struct counters initial = {.tenant = account->name};
    struct counters *last = g_hash_table_lookup(recorder->tenants, account->name);

    if (!poll_counters(recorder, last ?: &initial, record))
        return;
    if (!last) {
        last = g_memdup2(&initial, sizeof(initial));
        g_hash_table_insert(recorder->tenants, (void *)account->name, last);
    }
    if (record && g_hash_table_size(recorder->watched) < MAX_WATCHED_TENANTS)
        g_hash_table_add(recorder->watched, last);
}

static void poll_watched(void *counters, void *, void *recorder)
{
    poll_counters(recorder, counters, true);
}

static gboolean advance_idle_time(void *counters, void *, void *)
{
    return ++((struct counters *)counters)->idle_seconds > MAX_IDLE_SECONDS;
}

static void on_timer(evutil_socket_t, short, void *context)
{
    struct tg_drop_recorder *recorder = context;
    GPtrArray *queue = recorder->sweep_queue;

    g_hash_table_foreach_remove(recorder->watched, advance_idle_time, NULL);
    if (!queue->len)
        g_ptr_array_extend_and_steal(queue, tg_admission_copy_accounts(recorder->admission));
    for (int i = 0; i < SWEPT_TENANTS_PER_SECOND && queue->len; i++)
        poll_tenant(recorder, g_ptr_array_steal_index(queue, queue->len - 1), true);
    tg_drop_recorder_flush(recorder);
}

struct tg_drop_recorder *tg_drop_recorder_new(struct event_base *loop, struct tg_admission *admission,
                                              struct tg_ledger *ledger, struct tg_datapath *datapath)
{
    struct tg_drop_recorder *recorder = g_new(struct tg_drop_recorder, 1);

    *recorder = (struct tg_drop_recorder){
        .admission = admission,
        .ledger = ledger,
        .datapath = datapath,
        .tenants = g_hash_table_new_full(NULL, NULL, NULL, g_free),
        .watched = g_hash_table_new(NULL, NULL),
        .sweep_queue = tg_admission_copy_accounts(admission),
        .timer = event_new(loop, -1, EV_PERSIST, on_timer, recorder),
    };
    poll_counters(recorder, &recorder->host, false);
    for (guint i = 0; i < recorder->sweep_queue->len; i++)
        poll_tenant(recorder, recorder->sweep_queue->pdata[i], false);
    event_add(recorder->timer, &(struct timeval){.tv_sec = 1});
    return recorder;
}

void tg_drop_recorder_free(struct tg_drop_recorder *recorder)
{
    event_free(recorder->timer);
    g_hash_table_unref(recorder->tenants);
    g_hash_table_unref(recorder->watched);
    g_ptr_array_unref(recorder->sweep_queue);
    g_free(recorder);
}

void tg_drop_recorder_watch(struct tg_drop_recorder *recorder, const char *tenant)
{
    const struct tg_account *account = tg_admission_find_account(recorder->admission, tenant);

    if (account)
        poll_tenant(recorder, account, true);
}

void tg_drop_recorder_flush(struct tg_drop_recorder *recorder)
{
    poll_counters(recorder, &recorder->host, true);
    g_hash_table_foreach(recorder->watched, poll_watched, recorder);
}
