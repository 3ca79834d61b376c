#include "agent/admission/hold.h"

#include "agent/admission/internal.h"
#include "agent/admission/lease/lease_check.h"

static void set_hold(struct tg_admission *admission, struct tg_call *call, int64_t quota, int64_t tokens,
                     tg_time now)
{
    struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX];

    call->period->held += quota - call->quota_held;
    for (int i = 0; i < TG_CALL_BUDGET_COUNT; i++)
        if (call->budgets[i].budget)
            call->budgets[i].budget->held += quota - call->quota_held;
    for (int i = tg_call_get_limiters(admission, call, limiters); i-- > 0 && tokens != call->tokens_held;) {
        tg_bucket_add(&limiters[i]->tokens, call->tokens_held - tokens, now);
        limiters[i]->tokens.held += tokens - call->tokens_held;
    }
    call->quota_held = quota;
    call->tokens_held = tokens;
}

void tg_call_update_hold(struct tg_admission *admission, struct tg_call *call, tg_time now)
{
    int64_t cost = call->reservation.cost, debited = call->previous ? call->previous->cost : 0;
    int64_t resident = call->tokens.input + call->reservation.output;

    set_hold(admission, call, MAX(cost - call->paid, 0), call->unmetered ? 0 : MAX(cost - debited, 0), now);
    if (call->state == TG_CALL_RUNNING && call->reservation.model)
        call->reservation.model->resident_tokens += resident - call->resident_tokens;
    call->resident_tokens = resident;
}

static void add_in_flight(struct tg_limiter *limiter, const struct tg_call *call, int count)
{
    limiter->in_flight += count;
    if (limiter->shares)
        tg_fair_share_add_usage(&limiter->shares->in_flight, call->account, count);
}

static struct tg_retry_group *acquire_group(struct tg_admission *admission, const struct tg_call *call,
                                            int64_t id, tg_time now)
{
    struct tg_retry_group *group = tg_lru_table_acquire(&admission->idempotency.groups, id, now);

    group->lru.owner = call->account->name;
    return group;
}

void tg_call_acquire_hold(struct tg_admission *admission, struct tg_call *call, struct tg_now now)
{
    struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX];

    call->period = tg_account_get_period(call->account, call->admitted_at);
    call->period->ref_count++;
    for (int i = 0; i < TG_CALL_BUDGET_COUNT; i++)
        if (call->budgets[i].id &&
            tg_budget_has_limit(tg_call_get_budget_status(admission, call, i, now.mono).limit)) {
            call->budgets[i].budget = tg_budget_acquire(&admission->budgets, call->budgets[i].id, now.mono);
            call->budgets[i].budget->lru.owner = call->account->name;
        }
    if (call->attempt && call->group_id != call->digest) {
        call->key_group = acquire_group(admission, call, call->group_id, now.mono);
        if (!call->key_group->key_used && call->key_group->lru.ref_count == 1)
            call->key_group->digest = call->digest;
    }
    if (call->attempt > 1 && call->digest)
        call->input_group = acquire_group(admission, call, call->digest, now.mono);
    for (int i = tg_call_get_limiters(admission, call, limiters); i-- > 0;) {
        add_in_flight(limiters[i], call, 1);
        tg_bucket_add(&limiters[i]->requests, -call->request_debited, now.mono);
    }
    tg_call_update_hold(admission, call, now.mono);
}

void tg_call_enqueue(struct tg_admission *admission, struct tg_call *call, struct tg_waiter *waiter,
                     bool at_front)
{
    call->state = TG_CALL_QUEUED;
    call->waiter = waiter;
    g_queue_push_tail_link(&waiter->calls, &call->waiter_link);
    tg_fair_queue_push(&call->reservation.model->queue, call->account, &call->queue_link, at_front);
    tg_holder_table_add(&call->reservation.model->queued_calls, call->account, &call->model_link, 1);
    tg_holder_table_add(&admission->queued_calls, call->account, &call->host_link, 1);
    admission->stats.queued++;
}

void tg_call_set_running(struct tg_call *call, tg_time now)
{
    call->state = TG_CALL_RUNNING;
    call->started_at = now;
    for (int i = 0; i < TG_CALL_BUDGET_COUNT; i++) {
        struct tg_task_budget *budget = call->budgets[i].budget;

        if (budget)
            budget->limit = tg_budget_limits_intersect(budget->limit, call->budgets[i].requested);
    }
    if (call->reservation.model) {
        call->reservation.model->running_count++;
        call->reservation.model->resident_tokens += call->resident_tokens;
    }
}

void tg_call_release_hold(struct tg_admission *admission, struct tg_call *call, struct tg_now now)
{
    struct tg_model *model = call->reservation.model;
    struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX];

    if (call->waits_for_lease) {
        tg_call_cancel_lease_wait(admission->leases, call);
        return;
    }
    if (call->state == TG_CALL_QUEUED) {
        tg_fair_queue_remove(&model->queue, call->account, &call->queue_link);
        g_queue_unlink(&call->waiter->calls, &call->waiter_link);
        tg_holder_table_remove(&model->queued_calls, call->account, &call->model_link, 1);
        tg_holder_table_remove(&admission->queued_calls, call->account, &call->host_link, 1);
        admission->stats.queued--;
    } else if (model) {
        model->running_count--;
        model->resident_tokens -= call->resident_tokens;
    }
    set_hold(admission, call, 0, 0, now.mono);
    for (int i = tg_call_get_limiters(admission, call, limiters); i-- > 0;) {
        add_in_flight(limiters[i], call, -1);
        tg_bucket_add(&limiters[i]->requests, call->request_debited, now.mono);
    }
    for (int i = 0; i < TG_CALL_BUDGET_COUNT; i++)
        if (call->budgets[i].budget)
            tg_lru_table_release(&admission->budgets, &g_steal_pointer(&call->budgets[i].budget)->lru,
                                 now.mono);
    if (call->key_group)
        tg_lru_table_release(&admission->idempotency.groups, &g_steal_pointer(&call->key_group)->lru,
                             now.mono);
    if (call->input_group)
        tg_lru_table_release(&admission->idempotency.groups, &g_steal_pointer(&call->input_group)->lru,
                             now.mono);
    call->period->ref_count--;
    call->state = TG_CALL_UNRESERVED;
}
