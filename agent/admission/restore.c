#include "agent/admission/restore.h"

#include "agent/admission/call_events.h"
#include "agent/admission/internal.h"
#include "agent/admission/quota/task_budget.h"
#include "agent/admission/registry.h"

void tg_admission_restore_balance(struct tg_admission *admission, const char *tenant,
                                  const struct tg_balance *balance)
{
    tg_account_add_balance(tg_admission_ensure_account(admission, tenant), balance);
}

/* Load a budget or a retry group. The name is "ID TENANT", or only "ID" in a ledger of 0.2.0. */
static void restore_table_entry(struct tg_admission *admission, struct tg_lru_table *table,
                                const struct tg_checkpoint *checkpoint, struct tg_now now)
{
    int64_t age_ms = MAX(now.wall_ms - checkpoint->at, 0);

    if (checkpoint->expires <= now.wall_ms)
        return;

    char *rest;
    struct tg_lru_entry *entry =
        tg_lru_table_acquire(table, g_ascii_strtoll(checkpoint->name, &rest, 10), now.mono);
    const struct tg_account *account = *rest ? tg_admission_find_account(admission, rest + 1) : NULL;

    entry->owner = account ? account->name : NULL;
    if (checkpoint->kind == TG_CHECKPOINT_BUDGET)
        tg_budget_load((struct tg_task_budget *)entry, checkpoint->values);
    else
        tg_retry_group_load((struct tg_retry_group *)entry, checkpoint->values);
    tg_lru_table_release(table, entry, now.mono - age_ms * TG_MILLISECOND);
}

void tg_admission_restore_checkpoint(struct tg_admission *admission, const struct tg_checkpoint *checkpoint,
                                     struct tg_now now)
{
    struct tg_account *account = tg_admission_find_account(admission, checkpoint->name);
    struct tg_model *model = tg_admission_find_model(admission, checkpoint->name);

    if (checkpoint->kind == TG_CHECKPOINT_TENANT && account)
        tg_limiter_restore(&account->limiter, checkpoint, now);
    else if (checkpoint->kind == TG_CHECKPOINT_MODEL && model)
        tg_limiter_restore(&model->limiter, checkpoint, now);
    else if (checkpoint->kind == TG_CHECKPOINT_HOST)
        tg_limiter_restore(&admission->host, checkpoint, now);
    else if (checkpoint->kind == TG_CHECKPOINT_BUDGET)
        restore_table_entry(admission, &admission->budgets, checkpoint, now);
    else if (checkpoint->kind == TG_CHECKPOINT_RETRY_GROUP)
        restore_table_entry(admission, &admission->idempotency.groups, checkpoint, now);
}

/* Add `entry` to the dedup cache and, if `attempted_at` is not NULL, to its retry group. */
static void cache_entry(struct tg_admission *admission, const struct tg_ledger_entry *entry,
                        const tg_time *attempted_at)
{
    struct tg_call_id id =
        tg_admission_hash_name(admission, entry->labels.tenant, TG_HASH_CALL, entry->labels.call);
    const struct tg_dedup_entry *cached =
        entry->correction ? tg_dedup_cache_find(&admission->dedup_cache, &id) : NULL;
    const struct tg_ledger_entry *previous = cached ? cached->provisional : NULL;
    struct tg_ledger_entry total = *entry;

    if (previous) {
        tg_entry_add(&total, previous, 1);
    } else if (entry->correction) {
        /* The call's first entry is not cached, so only the ledger has the sum. */
        admission->dedup_cache.evicted_until =
            MAX(admission->dedup_cache.evicted_until, tg_entry_get_latest_time(entry));
        return;
    }
    if (attempted_at && total.attempt)
        tg_idempotency_record_attempt(&admission->idempotency,
                                      tg_admission_ensure_account(admission, entry->labels.tenant)->name,
                                      &total, previous, NULL, *attempted_at);
    tg_dedup_cache_add(&admission->dedup_cache, &id, &total);
}

void tg_admission_restore_entry(struct tg_admission *admission, const struct tg_ledger_entry *entry,
                                struct tg_now now)
{
    int64_t age_ms = MAX(now.wall_ms - entry->at, 0);

    cache_entry(admission, entry,
                age_ms < admission->dedup_window_ms ? &(tg_time){now.mono - age_ms * TG_MILLISECOND} : NULL);
}

void tg_admission_finish_restore(struct tg_admission *admission, int64_t omitted_until, struct tg_now now)
{
    admission->dedup_cache.evicted_until = MAX(admission->dedup_cache.evicted_until, omitted_until);
    admission->idempotency.groups.evicted_count = admission->budgets.evicted_count = 0;
    for (guint i = 0; i < admission->account_list->len; i++)
        tg_admission_notify_rate_scale(admission, admission->account_list->pdata[i], now);
}

void tg_admission_restore_call(struct tg_admission *admission, const GPtrArray *entries)
{
    if (entries->len == 0)
        return;

    const union tg_labels *labels = entries->pdata[0];
    struct tg_call_id id = tg_admission_hash_name(admission, labels->tenant, TG_HASH_CALL, labels->call);

    /* A repeated request may have loaded the call already, and added entries since. */
    if (tg_dedup_cache_find(&admission->dedup_cache, &id))
        return;
    for (guint i = 0; i < entries->len; i++)
        cache_entry(admission, entries->pdata[i], NULL);
}
