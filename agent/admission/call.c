#include "agent/admission/call.h"

#include "agent/admission/internal.h"
#include "lib/base/number.h"
#include "lib/policy/cost.h"

static int64_t get_child_depth(const struct tg_admission *admission, const struct tg_account *account,
                               const char *parent)
{
    struct tg_call_id id = tg_admission_hash_name(admission, account->name, TG_HASH_CALL, parent);
    const struct tg_call *open = tg_call_find(admission, &id);
    const struct tg_dedup_entry *charged = tg_dedup_cache_find(&admission->dedup_cache, &id);
    int64_t depth = open ? open->depth : charged ? (int64_t)charged->depth : 0;

    return MIN(depth + 1, TG_DEPTH_MAX);
}

static void set_budget_ids(const struct tg_admission *admission, struct tg_call *call,
                           struct tg_budget_limits requested)
{
    const union tg_labels *labels = &call->labels;
    /* A requested budget applies to the task, else to the session, else to a task named by the call id. */
    int owner = labels->session && !labels->task ? TG_SESSION_BUDGET : TG_TASK_BUDGET;
    const char *task = labels->task
                           ?: owner == TG_TASK_BUDGET && tg_budget_has_limit(requested) ? labels->call
                                                                                        : NULL;

    if (labels->session)
        call->budgets[TG_SESSION_BUDGET].id =
            tg_admission_hash_name64(admission, labels->tenant, TG_HASH_SESSION, labels->session);
    if (task)
        call->budgets[TG_TASK_BUDGET].id =
            tg_admission_hash_name64(admission, labels->tenant, TG_HASH_TASK, task);
    call->budgets[owner].requested = requested;
    call->budgets[!owner].requested = TG_NO_BUDGET_LIMITS;
}

struct tg_call *tg_call_new(struct tg_admission *admission, struct tg_account *account,
                            const struct tg_call_id *id, const struct tg_request *request)
{
    struct tg_call initial = {
        .labels = request->labels,
        .id = *id,
        .account = account,
        .tokens.input = MAX(request->tokens.input, 0),
        .tokens.cached = MAX(MIN(request->tokens.cached, request->tokens.input), 0),
        .max_tokens = request->max_tokens,
        .choice_count = MAX(request->choice_count, 1),
        .depth = request->labels.parent ? get_child_depth(admission, account, request->labels.parent) : 0,
        .ttl = (request->ttl_ms > 0 ? request->ttl_ms : TG_TTL_DEFAULT_MS) * TG_MILLISECOND,
        .estimated = request->estimated,
        .requires_max_tokens = request->requires_max_tokens,
        .is_retry = request->retry > 0,
        .has_idempotency_key = request->idempotency_key,
        .first_token_ms = TG_UNSET,
        .reserved_input = request->tokens.input,
        .trace_parent = request->trace_parent,
    };

    initial.labels.tenant = account->name;
    initial.labels.type = initial.labels.type ?: tg_account_get_field(account, TG_F_DEFAULT_TYPE)->text;
    set_budget_ids(admission, &initial, request->budget);
    if (request->digest)
        initial.digest = tg_admission_hash_name64(admission, account->name, TG_HASH_DIGEST, request->digest);
    initial.group_id = request->idempotency_key
                           ? tg_admission_hash_name64(admission, account->name, TG_HASH_IDEMPOTENCY_KEY,
                                                      request->idempotency_key)
                           : initial.digest;

    struct tg_call *call = tg_copy_with_labels(&initial.labels, sizeof(initial));

    tg_call_set_owner(call, request->owner);
    call->queue_link.data = call->waiter_link.data = call->model_link.data = call->host_link.data = call;
    return call;
}

void tg_call_set_owner(struct tg_call *call, struct tg_call_owner *owner)
{
    if (call->owner)
        g_queue_unlink(&call->owner->calls, &call->owner_link);
    call->owner = owner;
    call->owner_link.data = call;
    if (owner)
        g_queue_push_tail_link(&owner->calls, &call->owner_link);
}

void tg_call_free(struct tg_admission *admission, struct tg_call *call)
{
    tg_call_set_owner(call, NULL);
    if (call->deadline_iter) {
        g_sequence_remove(call->deadline_iter);
        g_hash_table_remove(admission->calls, &call->id);
    }
    g_free(call->previous);
    g_free(call);
}

struct tg_call *tg_call_find(const struct tg_admission *admission, const struct tg_call_id *id)
{
    return g_hash_table_lookup(admission->calls, id);
}

static int compare_deadlines(gconstpointer a, gconstpointer b, gpointer)
{
    const struct tg_call *first = a, *second = b;

    return TG_COMPARE(first->deadline, second->deadline);
}

void tg_call_set_deadline(struct tg_admission *admission, struct tg_call *call, tg_time deadline)
{
    call->deadline = deadline;
    if (call->deadline_iter) {
        g_sequence_sort_changed(call->deadline_iter, compare_deadlines, NULL);
        return;
    }

    /* Most calls have the same ttl, so the new deadline is usually the latest. */
    GSequenceIter *last = g_sequence_iter_prev(g_sequence_get_end_iter(admission->deadlines));

    if (g_sequence_iter_is_end(last) || compare_deadlines(g_sequence_get(last), call, NULL) <= 0)
        call->deadline_iter = g_sequence_append(admission->deadlines, call);
    else
        call->deadline_iter = g_sequence_insert_sorted(admission->deadlines, call, compare_deadlines, NULL);
    g_hash_table_insert(admission->calls, &call->id, call);
}

struct tg_call *tg_call_find_next_expiring(const struct tg_admission *admission)
{
    if (g_sequence_is_empty(admission->deadlines))
        return NULL;
    return g_sequence_get(g_sequence_get_begin_iter(admission->deadlines));
}

int tg_call_get_limiters(struct tg_admission *admission, const struct tg_call *call,
                         struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX])
{
    int count = 0;

    limiters[count++] = &call->account->limiter;
    if (call->reservation.model)
        limiters[count++] = &call->reservation.model->limiter;
    limiters[count++] = &admission->host;
    return count;
}

struct tg_budget_status tg_call_get_budget_status(struct tg_admission *admission, const struct tg_call *call,
                                                  int index, tg_time now)
{
    const struct tg_account *account = call->account;
    struct tg_budget_status status = {index == TG_TASK_BUDGET ? TG_SCOPE_TASK : TG_SCOPE_SESSION,
                                      .limit = TG_NO_BUDGET_LIMITS};

    /* Depth comes from `parent`, and needs no task. */
    if (index == TG_TASK_BUDGET)
        status.limit.depth = tg_account_get_field(account, TG_F_TASK_MAX_DEPTH)->number;
    if (!call->budgets[index].id)
        return status;
    status.limit.calls =
        tg_account_get_field(account, index == TG_TASK_BUDGET ? TG_F_TASK_MAX_CALLS : TG_F_SESSION_MAX_CALLS)
            ->number;
    status.limit.tokens = tg_account_get_field(account, index == TG_TASK_BUDGET ? TG_F_TASK_MAX_TOKENS
                                                                                : TG_F_SESSION_MAX_TOKENS)
                              ->number;
    status.limit = tg_budget_limits_intersect(status.limit, call->budgets[index].requested);

    const struct tg_task_budget *budget =
        tg_lru_table_find(&admission->budgets, call->budgets[index].id, now);

    if (budget) {
        status.limit = tg_budget_limits_intersect(status.limit, budget->limit);
        status.calls = budget->calls + budget->lru.ref_count;
        status.tokens = budget->tokens;
        status.held = budget->held;
    }
    return status;
}

void tg_call_price_as_requested(struct tg_call *call, struct tg_model *model)
{
    struct tg_reservation *reservation = &call->reservation;
    bool embedding = strcmp(call->labels.type, "embedding") == 0;

    *reservation = (struct tg_reservation){
        .model = model,
        .weights = tg_get_model_weights(model ? model->object : NULL, call->tokens.input),
        .max_tokens = embedding && call->max_tokens == TG_UNSET ? 0 : call->max_tokens,
    };
    reservation->output =
        call->choice_count *
        (reservation->max_tokens == TG_UNSET ? TG_OUTPUT_ESTIMATE : reservation->max_tokens);
    reservation->cost = tg_compute_cost(&reservation->weights,
                                        &(struct tg_tokens){call->tokens.input, 0, reservation->output});
}

int64_t tg_call_get_next_attempt(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                                 int64_t *paid)
{
    return tg_retry_group_get_next_attempt(
        tg_lru_table_find(&admission->idempotency.groups, call->digest ?: call->group_id, now), paid);
}

void tg_call_join_retry_group(struct tg_admission *admission, struct tg_call *call, tg_time now,
                              struct tg_admission_result *result)
{
    call->attempt = call->paid = 0;
    if (!call->group_id)
        return;

    const struct tg_retry_group *group =
        tg_lru_table_find(&admission->idempotency.groups, call->group_id, now);

    if (call->has_idempotency_key && !tg_retry_group_check(group, call->digest, &result->refusal)) {
        result->stored_response =
            group && result->refusal.code == TG_DUPLICATE_COMPLETED ? group->stored_response : NULL;
        call->group_id = 0;
        return;
    }
    call->attempt = tg_call_get_next_attempt(admission, call, now, &call->paid) ?: call->has_idempotency_key;
    /* The first attempt may be on another host; the fleet's ledger will correct the charge. */
    if (!call->attempt && call->is_retry && !group && admission->leases)
        call->attempt = 2;
}

static struct tg_rate_limit_status get_rate_limit_status(struct tg_token_bucket *bucket, tg_time now)
{
    int64_t level = tg_bucket_refill(bucket, now);

    return (struct tg_rate_limit_status){
        bucket->rate, MAX(level, 0), bucket->rate ? tg_bucket_get_wait_ms(bucket, bucket->burst, now) : 0};
}

static int64_t get_remaining(int64_t limit, int64_t used)
{
    return limit == TG_UNSET ? TG_UNSET : MAX(limit - used, 0);
}

void tg_call_fill_result(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                         struct tg_admission_result *result)
{
    const struct tg_reservation *reservation = &call->reservation;

    result->labels.tenant = call->account->name;
    result->observe = call->account->observed;
    result->requests = get_rate_limit_status(&call->account->limiter.requests, now);
    result->tokens = get_rate_limit_status(&call->account->limiter.tokens, now);
    for (int i = call->budgets[TG_SESSION_BUDGET].id ? TG_SESSION_BUDGET : TG_TASK_BUDGET;
         i < TG_CALL_BUDGET_COUNT; i++) {
        struct tg_budget_status status = tg_call_get_budget_status(admission, call, i, now);

        *(i == TG_TASK_BUDGET ? &result->task : &result->session) =
            (struct tg_budget_limits){get_remaining(status.limit.calls, status.calls),
                                      get_remaining(status.limit.tokens, status.tokens + status.held),
                                      get_remaining(status.limit.depth, call->depth)};
    }
    if (call->state != TG_CALL_RUNNING)
        return;
    result->labels = call->labels;
    if (reservation->model && !result->observe)
        result->labels.model = reservation->model->name;
    result->labels.requested_model = reservation->rerouted_by ? call->labels.model : NULL;
    result->max_tokens = reservation->max_tokens;
    result->held = call->quota_held;
    result->admitted_at = call->admitted_at;
    result->lowered_by = reservation->lowered_by;
    result->rerouted_by = reservation->rerouted_by;
    result->stop_repetition = reservation->stop_repetition;
}
