#include "agent/recording/refusal_log.h"

#include "agent/admission/call.h"
#include "agent/admission/call_events.h"
#include "lib/storage/sqlite/journal.h"

struct tg_refusal_log {
    struct tg_call_observer observer;
    struct tg_admission *admission;
    struct tg_ledger *ledger;
    tg_time window_start;
    int count;                 /* in the current one-minute window */
    GHashTable *tenant_counts; /* the same, by account */
};

static bool try_count_record(struct tg_refusal_log *log, struct tg_account *account, tg_time now)
{
    if (now - log->window_start >= 60 * TG_SECOND) {
        log->window_start = now;
        log->count = 0;
        g_hash_table_remove_all(log->tenant_counts);
    }
    if (log->count >= TG_REFUSAL_LOG_PER_MINUTE || tg_ledger_status(log->ledger)->outage)
        return false;

    int *tenant_count = g_hash_table_lookup(log->tenant_counts, account);

    if (!tenant_count)
        g_hash_table_insert(log->tenant_counts, account, tenant_count = g_new0(int, 1));
    if (*tenant_count >= TG_REFUSAL_LOG_PER_TENANT_MINUTE)
        return false;
    ++*tenant_count;
    log->count++;
    return true;
}

static void write_refused_call(struct tg_db *db, const void *call)
{
    tg_journal_write_refused_call(db, call);
}

static void handle_event(void *context, const struct tg_call_event *event)
{
    struct tg_refusal_log *log = context;
    const struct tg_call *call = event->call;

    if (event->type != TG_EVENT_CALL_REFUSED || call->account->observed ||
        !try_count_record(log, call->account, event->now.mono))
        return;

    struct tg_refused_call refused = {
        .labels = call->labels,
        .code = tg_code_names[event->refusal->code],
        .scope = tg_scope_names[event->refusal->scope],
        .dimension = event->refusal->dimension,
        .at = event->now.wall_ms,
        .cost = call->reservation.cost,
        .depth = call->depth,
        .digest = call->digest,
    };

    if (call->reservation.model)
        refused.labels.model = call->reservation.model->name;
    tg_ledger_add_commit_task(
        log->ledger, &(struct tg_commit_task){write_refused_call, g_free,
                                              tg_copy_with_labels(&refused.labels, sizeof(refused))});
}

struct tg_refusal_log *tg_refusal_log_new(struct tg_admission *admission, struct tg_ledger *ledger)
{
    struct tg_refusal_log *log = g_new(struct tg_refusal_log, 1);

    *log = (struct tg_refusal_log){{handle_event, log, NULL},
                                   admission,
                                   ledger,
                                   .tenant_counts = g_hash_table_new_full(NULL, NULL, NULL, g_free)};
    tg_admission_add_observer(admission, &log->observer);
    return log;
}

void tg_refusal_log_free(struct tg_refusal_log *log)
{
    tg_admission_remove_observer(log->admission, &log->observer);
    g_hash_table_unref(log->tenant_counts);
    g_free(log);
}
