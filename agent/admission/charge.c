#include "agent/admission/charge.h"

#include "agent/admission/hold.h"
#include "agent/admission/internal.h"
#include "agent/admission/reserve.h"
#include "agent/admission/shared_limits.h"
#include "lib/policy/cost.h"

int64_t tg_call_compute_cost(struct tg_call *call, int64_t output)
{
    const struct tg_model *model = call->reservation.model;

    if (model && model->object)
        call->reservation.weights.context = tg_get_model_weights(model->object, call->tokens.input).context;
    return tg_compute_cost(&call->reservation.weights,
                           &(struct tg_tokens){call->tokens.input, call->tokens.cached, output});
}

/* The sum of the call's entries if it ended now, without `charged`. */
static struct tg_ledger_entry build_total(struct tg_admission *admission, struct tg_call *call,
                                          enum tg_outcome outcome, struct tg_now now)
{
    struct tg_ledger_entry total = {
        .labels = call->labels,
        .at = now.wall_ms,
        .admitted_at = call->admitted_at,
        .period_start = call->period->balance.start,
        .period_end = call->period->balance.end,
        .tokens = call->tokens,
        .cost = tg_call_compute_cost(call, call->tokens.output),
        .outcome = outcome,
        .correction = call->previous != NULL,
        .estimated = call->estimated,
        .lowered = call->reservation.lowered_by && call->max_tokens != TG_UNSET,
        .depth = call->depth,
        .attempt = call->attempt,
        .digest = call->digest,
    };

    total.weights = call->reservation.weights;
    if (call->reservation.model)
        total.labels.model = call->reservation.model->name;
    /* Reports count this as a downgrade, which routine default_model and light_model routing is not. */
    if (g_strcmp0(call->reservation.rerouted_by, "fallback") == 0)
        total.labels.requested_model = call->labels.model;
    /* A retry can be admitted before the previous attempt is settled, so it may also join now. An unfinished
     * attempt that joins none starts a group, unless another attempt is using it. */
    if (call->attempt <= 1 && !call->previous && call->group_id && !tg_outcome_is_free(outcome)) {
        const struct tg_retry_group *group =
            tg_lru_table_find(&admission->idempotency.groups, call->group_id, now.mono);
        bool starts_group = tg_outcome_is_unfinished(outcome) && (!group || !group->lru.ref_count);
        int64_t paid;

        total.attempt =
            tg_call_get_next_attempt(admission, call, now.mono, &paid) ?: call->attempt || starts_group;
    }
    total.attempt_group = total.attempt ? call->group_id : 0;
    return total;
}

/* Publish `checkpoint`, which has its kind and values, as the state of `entry` in `table`. */
static void publish_checkpoint(const struct tg_admission *admission, const struct tg_lru_table *table,
                               const struct tg_lru_entry *entry, struct tg_checkpoint *checkpoint,
                               struct tg_now now)
{
    checkpoint->at = now.wall_ms;
    checkpoint->expires = now.wall_ms + table->ttl / TG_MILLISECOND;
    g_snprintf(checkpoint->name, sizeof(checkpoint->name), "%ld %s", entry->id,
               (const char *)entry->owner ?: "");
    tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_CHECKPOINT, .checkpoint = checkpoint});
}

/* A restart replays only the latest entries, which may all be another tenant's, so groups are checkpointed.
 */
static void checkpoint_group(struct tg_admission *admission, int64_t id, struct tg_now now)
{
    const struct tg_retry_group *group = tg_lru_table_find(&admission->idempotency.groups, id, now.mono);
    struct tg_checkpoint checkpoint = {.kind = TG_CHECKPOINT_RETRY_GROUP};

    if (!group)
        return;
    tg_retry_group_save(group, checkpoint.values);
    publish_checkpoint(admission, &admission->idempotency.groups, &group->lru, &checkpoint, now);
}

/* Replace the call's hold with the debit of `entry`. */
static void debit_entry(struct tg_admission *admission, struct tg_call *call,
                        const struct tg_ledger_entry *entry, struct tg_now now)
{
    struct tg_balance added = tg_entry_to_balance(entry);
    struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX];
    /* A rejected call is free, so it must not be able to drain the buckets that other tenants share. */
    int64_t shared_cost = entry->outcome == TG_REJECTED && !entry->correction ? 0 : entry->cost;

    tg_balance_add(&call->period->balance, &added);
    for (int i = tg_call_get_limiters(admission, call, limiters); i-- > 0 && !call->unmetered;) {
        /* In one step: crediting the hold first could overflow the burst and lose tokens. */
        tg_bucket_add(&limiters[i]->tokens, call->tokens_held - (i == 0 ? entry->cost : shared_cost),
                      now.mono);
        limiters[i]->tokens.held -= call->tokens_held;
        /* Observe mode leaves no debt, and a shared bucket's debt is limited to one burst. */
        if (call->account->observed || i > 0)
            tg_bucket_limit_debt(&limiters[i]->tokens,
                                 admission->mode == TG_OBSERVE || i == 0 ? 0 : limiters[i]->tokens.burst,
                                 now.mono);
        tg_admission_checkpoint_limiter(admission, limiters[i], now);
    }
    if (shared_cost > call->admitted_cost)
        tg_shared_limits_add_tokens(admission, call, shared_cost - call->admitted_cost, now.mono);
    call->tokens_held = 0;
    call->request_debited = false;
    for (int i = 0; i < TG_CALL_BUDGET_COUNT; i++) {
        struct tg_task_budget *budget = call->budgets[i].budget;

        if (!budget)
            continue;
        /* A failed call does not count against the budget's calls. */
        budget->calls = MAX(budget->calls + !entry->correction - (entry->outcome == TG_FAILED), 0);
        budget->tokens = MIN(budget->tokens + entry->charged, TG_USED_MAX);

        struct tg_checkpoint checkpoint = {.kind = TG_CHECKPOINT_BUDGET};

        tg_budget_save(budget, checkpoint.values);
        publish_checkpoint(admission, &admission->budgets, &budget->lru, &checkpoint, now);
    }
}

/* The counters are monotonic, so a correction counts only what it adds. */
static void count_entry(const struct tg_call *call, const struct tg_ledger_entry *entry, tg_time now)
{
    struct tg_account *account = call->account;
    struct tg_model *model = call->reservation.model;

    account->settled_calls += !entry->correction;
    account->settled_cost += MAX(entry->charged, 0);
    account->settled_input += MAX(entry->tokens.input, 0);
    account->settled_output += MAX(entry->tokens.output, 0);
    if (!model)
        return;
    model->settled_calls += !entry->correction;
    model->failed_calls +=
        !entry->correction && (entry->outcome == TG_FAILED || entry->outcome == TG_INTERRUPTED);
    model->settled_cost += MAX(entry->cost, 0);
    if (call->started_at)
        tg_model_record_duration(model, now - call->started_at);
}

void tg_call_close(struct tg_admission *admission, struct tg_call *call, int64_t cost, struct tg_now now,
                   struct tg_admission_result *result)
{
    struct tg_model *model = call->reservation.model;

    if (call->virtual_cost > 0)
        tg_fair_queue_add_cost(&model->queue, call->account,
                               tg_account_get_virtual_cost(call->account, cost) - call->virtual_cost, false);
    tg_call_release_hold(admission, call, now);
    tg_call_fill_result(admission, call, now.mono, result);
    tg_call_free(admission, call);
    tg_dispatch_queue(admission, model, now);
}

void tg_call_charge(struct tg_admission *admission, struct tg_call *call, const struct tg_request *request,
                    struct tg_now now, struct tg_admission_result *result)
{
    struct tg_account *account = call->account;
    /* An owner settles when its client leaves, so a hold that it abandons is its own failure. */
    enum tg_outcome unsettled = call->owner ? TG_INTERRUPTED : TG_ABORTED;
    struct tg_ledger_entry total = build_total(admission, call, request ? request->outcome : unsettled, now);

    total.provisional = !request;
    total.estimated = !request || request->estimated;
    total.charged = tg_idempotency_record_attempt(
                        &admission->idempotency, account->name, &total, call->previous,
                        request && call->has_idempotency_key ? &request->result : NULL, now.mono) +
                    (call->previous ? call->previous->charged : 0);

    struct tg_ledger_entry entry = total;

    if (call->previous)
        tg_entry_add(&entry, call->previous, -1);
    tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_LEDGER_ENTRY, .entry = &entry});
    tg_dedup_cache_add(&admission->dedup_cache, &call->id, &total);
    if (total.attempt)
        checkpoint_group(admission, total.attempt_group, now);
    if (total.attempt && total.digest && total.digest != total.attempt_group)
        checkpoint_group(admission, total.digest, now);
    debit_entry(admission, call, &entry, now);
    count_entry(call, &entry, now.mono);
    result->charged = total.charged;
    tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_CALL_CHARGED, call, now, .total = &total});
    tg_call_close(admission, call, total.cost, now, result);
    tg_admission_notify_rate_scale(admission, account, now);
}
