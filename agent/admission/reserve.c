#include "agent/admission/reserve.h"

#include "agent/admission/hold.h"
#include "agent/admission/internal.h"
#include "agent/admission/lease/lease_check.h"
#include "agent/admission/limit_check.h"
#include "agent/admission/precheck.h"
#include "agent/admission/shared_limits.h"

struct tg_account *tg_admission_identify(struct tg_admission *admission, const struct tg_request *request,
                                         struct tg_now now, struct tg_admission_result *result)
{
    const char *name = request->labels.tenant;
    struct tg_account *account = tg_admission_find_tenant(admission, request);

    if (!account) {
        struct tg_refusal refusal;

        if (name)
            tg_refuse(&refusal, TG_UNKNOWN_TENANT, TG_SCOPE_TENANT, "tenant", "there is no tenant named %s",
                      name);
        else
            tg_refuse(&refusal, TG_UNKNOWN_TENANT, TG_SCOPE_TENANT, "api_key",
                      "the API key is missing or not valid");
        account =
            admission->mode == TG_OBSERVE ? tg_admission_find_account(admission, TG_DEFAULT_TENANT) : NULL;
        tg_admission_count_refusal(admission, account, NULL, &refusal, 0, now);
        if (!account) {
            result->refusal = refusal;
            return NULL;
        }
    }
    result->labels.tenant = account->name;
    result->labels.key_id = request->labels.key_id;
    result->observe = account->observed;
    return account;
}

static void count_refusal(struct tg_admission *admission, const struct tg_call *call,
                          const struct tg_refusal *refusal, struct tg_now now)
{
    tg_admission_count_refusal(admission, call->account, call->reservation.model, refusal,
                               call->reservation.cost, now);
    if (call->reservation.model && !call->account->observed)
        call->reservation.model->refused_calls++;
    tg_admission_notify(admission,
                        (struct tg_call_event){TG_EVENT_CALL_REFUSED, call, now, .refusal = refusal});
}

/* Count the refusal in `result`, and complete `result`. */
static void finish_refusal(struct tg_admission *admission, struct tg_call *call, struct tg_now now,
                           struct tg_admission_result *result)
{
    count_refusal(admission, call, &result->refusal, now);
    tg_shared_limits_claim(admission, call, &result->refusal, now.mono);
    tg_call_fill_result(admission, call, now.mono, result);
}

/* Check an unreserved call against the limits and the lease. In observe mode it always passes, unchanged. */
static enum tg_lease_result check_call(struct tg_admission *admission, struct tg_call *call,
                                       struct tg_model *fallback, struct tg_now now,
                                       struct tg_refusal *refusal)
{
    if (!refusal->code && admission->outage) {
        tg_refuse(refusal, TG_UNAVAILABLE, TG_SCOPE_GLOBAL, "ledger", "the ledger cannot be written");
        refusal->retry_after_ms = TG_DEFAULT_RETRY_MS;
    }
    if (!refusal->code)
        tg_check_limits(admission, call, fallback, now, refusal);

    enum tg_lease_result lease_result = admission->leases
                                            ? tg_lease_check_call(admission->leases, call, now, refusal)
                                        : refusal->code ? TG_LEASE_REFUSED
                                                        : TG_LEASE_SUFFICIENT;
    bool allowed = lease_result == TG_LEASE_SUFFICIENT;

    call->admitted_at = now.wall_ms;
    call->request_debited = allowed;
    call->unmetered = !allowed;
    if (!call->account->observed)
        return lease_result;
    if (!allowed)
        count_refusal(admission, call, refusal, now);
    refusal->code = TG_OK;
    tg_call_price_as_requested(call, tg_admission_resolve_model(admission, call->labels.model));
    return TG_LEASE_SUFFICIENT;
}

/* `at_front` is the model at the head of whose queue the call is, or NULL. */
static bool can_start(const struct tg_call *call, const struct tg_model *at_front)
{
    const struct tg_model *model = call->reservation.model;

    return !model || call->account->observed ||
           ((model == at_front || model->queue.length == 0) &&
            tg_model_has_capacity(model, call->tokens.input + call->reservation.output));
}

static void start_call(struct tg_admission *admission, struct tg_call *call, struct tg_now now,
                       struct tg_admission_result *result)
{
    tg_call_acquire_hold(admission, call, now);
    tg_call_set_running(call, now.mono);
    tg_call_set_deadline(admission, call, now.mono + call->ttl);
    tg_call_fill_result(admission, call, now.mono, result);
    call->account->retry_storm.admitted_count++;
    admission->stats.admitted++;
    tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_CALL_STARTED, call, .now = now});
}

static bool is_queue_full(const struct tg_model *model)
{
    int64_t depth = tg_object_get_number(model->object, TG_F_QUEUE_DEPTH);

    return depth != TG_UNSET && model->queue.length >= depth;
}

static bool enqueue_call(struct tg_admission *admission, struct tg_call *call, struct tg_waiter *waiter,
                         struct tg_now now, struct tg_refusal *refusal)
{
    struct tg_model *model = call->reservation.model;

    if (is_queue_full(model)) {
        tg_model_refuse(model, TG_QUEUE_FULL, model->queue.length + 1, refusal);
        return false;
    }
    tg_shared_limits_admit(admission, call, now.mono);
    call->queued_at = now.mono;
    tg_call_acquire_hold(admission, call, now);
    tg_call_enqueue(admission, call, waiter, false);
    tg_call_set_deadline(admission, call, now.mono + tg_object_get_number(model->object, TG_F_QUEUE_TIMEOUT));
    return true;
}

/* Start or enqueue a call that passed its checks. If the queue is full it stays unreserved, with a
 * refusal. */
static enum tg_admission_status start_or_enqueue(struct tg_admission *admission, struct tg_call *call,
                                                 struct tg_waiter *waiter, struct tg_now now,
                                                 struct tg_admission_result *result)
{
    result->stored_response = NULL;
    if (!can_start(call, NULL))
        return enqueue_call(admission, call, waiter, now, &result->refusal) ? TG_ADMISSION_QUEUED
                                                                            : TG_ADMISSION_DONE;
    tg_shared_limits_admit(admission, call, now.mono);
    start_call(admission, call, now, result);
    return TG_ADMISSION_DONE;
}

/* Send `result` for a call that has left the queue, and free the call if it did not start. */
static void send_queued_result(struct tg_admission *admission, struct tg_call *call, struct tg_now now,
                               struct tg_admission_result *result)
{
    if (call->state == TG_CALL_UNRESERVED)
        finish_refusal(admission, call, now, result);
    call->waiter->send_result(call->waiter, result);
    if (call->state == TG_CALL_UNRESERVED)
        tg_call_free(admission, call);
}

/* If `call` is blocked by a full queue, or by the max_in_flight of its model or the host, return the newest
 * queued call of the tenant with the most, provided that tenant would still hold no less than the caller. */
static struct tg_call *find_call_to_evict(const struct tg_admission *admission, const struct tg_call *call,
                                          const struct tg_refusal *refusal)
{
    const struct tg_model *model = call->reservation.model;
    bool by_queue = !refusal->code && !can_start(call, NULL) && is_queue_full(model);
    bool by_in_flight = refusal->code && refusal->retry_after_ms && refusal->scope != TG_SCOPE_TENANT &&
                        refusal->dimension == tg_fields[TG_F_MAX_IN_FLIGHT].name;

    if (!by_queue && !by_in_flight)
        return NULL;

    const struct tg_holder_table *queued =
        by_in_flight && refusal->scope == TG_SCOPE_GLOBAL ? &admission->queued_calls : &model->queued_calls;
    const struct tg_holder *largest = tg_holder_table_find_largest(queued);

    if (!largest)
        return NULL;

    struct tg_call *newest = largest->items.tail->data;
    int64_t excess = by_queue ? largest->size - tg_holder_table_get_size(queued, call->account)
                              : newest->account->limiter.in_flight - call->account->limiter.in_flight;

    return excess > 1 ? newest : NULL;
}

static void evict_call(struct tg_admission *admission, struct tg_call *call, struct tg_now now)
{
    struct tg_model *model = call->reservation.model;
    struct tg_admission_result result;

    tg_admission_result_init(&result, call->labels.call);
    tg_model_refuse(model, TG_QUEUE_FULL, model->queue.length, &result.refusal);
    tg_call_release_hold(admission, call, now);
    send_queued_result(admission, call, now, &result);
    tg_dispatch_queue(admission, model, now);
}

/* Check a new call, and evict one queued call of a larger holder if that blocks it. */
static enum tg_lease_result check_attempt(struct tg_admission *admission, struct tg_call *call,
                                          struct tg_now now, struct tg_admission_result *result)
{
    tg_call_join_retry_group(admission, call, now.mono, result);

    enum tg_lease_result lease_result = check_call(admission, call, NULL, now, &result->refusal);
    struct tg_call *evicted = find_call_to_evict(admission, call, &result->refusal);

    if (!evicted)
        return lease_result;
    evict_call(admission, evicted, now);
    result->refusal.code = TG_OK;
    return check_call(admission, call, NULL, now, &result->refusal);
}

static void wait_for_lease(struct tg_admission *admission, struct tg_call *call, struct tg_waiter *waiter,
                           struct tg_now now)
{
    tg_call_wait_for_lease(admission->leases, call, waiter, now.mono);
    tg_call_set_deadline(admission, call, now.mono + TG_LEASE_WAIT_TIMEOUT);
    admission->leases->stats.wait_total++;
}

static void drop_hold(struct tg_admission *admission, struct tg_call *call, const struct tg_request *request,
                      struct tg_now now, struct tg_admission_result *result)
{
    result->labels = request->labels;
    result->labels.tenant = call->account->name;
    result->held = 0;
    tg_call_release_hold(admission, call, now);
    tg_call_free(admission, call);
}

/* Fill `result` and return true if the call `id` is a duplicate or the table of open calls is full. */
static bool handle_duplicate_or_full(struct tg_admission *admission, struct tg_account *account,
                                     const struct tg_call_id *id, struct tg_now now,
                                     struct tg_admission_result *result)
{
    struct tg_call *call = tg_call_find(admission, id);
    struct tg_refusal *refusal = &result->refusal;

    if (call && call->state == TG_CALL_RUNNING) {
        tg_call_fill_result(admission, call, now.mono, result);
        return true;
    }
    if (call)
        tg_refuse(refusal, TG_DUPLICATE_IN_FLIGHT, TG_SCOPE_TENANT, "call", "this call is already queued");
    else if (tg_dedup_cache_find(&admission->dedup_cache, id))
        tg_refuse(refusal, TG_DUPLICATE_COMPLETED, TG_SCOPE_TENANT, "call",
                  "this call has ended; a new attempt needs a new id");
    else if (!tg_holder_may_add(account->limiter.in_flight, admission->host.in_flight, TG_OPEN_CALLS_MAX))
        tg_refuse(refusal, TG_UNAVAILABLE, TG_SCOPE_GLOBAL, "open_calls",
                  "the table of open calls is full (%d calls)", TG_OPEN_CALLS_MAX);
    else
        return false;
    refusal->retry_after_ms = refusal->code == TG_DUPLICATE_COMPLETED ? 0 : TG_DEFAULT_RETRY_MS;
    tg_admission_count_refusal(admission, account, NULL, refusal, 0, now);
    return true;
}

enum tg_admission_status tg_admission_reserve(struct tg_admission *admission,
                                              const struct tg_request *request, struct tg_waiter *waiter,
                                              struct tg_now now, struct tg_admission_result *result)
{
    struct tg_account *account = tg_admission_identify(admission, request, now, result);

    if (!account)
        return TG_ADMISSION_DONE;

    struct tg_call_id id =
        tg_admission_hash_name(admission, account->name, TG_HASH_CALL, request->labels.call);

    if (handle_duplicate_or_full(admission, account, &id, now, result))
        return TG_ADMISSION_DONE;

    struct tg_call *call = tg_call_new(admission, account, &id, request);
    enum tg_lease_result lease_result = check_attempt(admission, call, now, result);

    if (lease_result == TG_LEASE_PENDING) {
        result->refusal.code = TG_OK;
        wait_for_lease(admission, call, waiter, now);
        return TG_ADMISSION_QUEUED;
    }
    if (lease_result == TG_LEASE_SUFFICIENT &&
        start_or_enqueue(admission, call, waiter, now, result) == TG_ADMISSION_QUEUED)
        return TG_ADMISSION_QUEUED;
    if (call->state == TG_CALL_UNRESERVED) {
        finish_refusal(admission, call, now, result);
        tg_call_free(admission, call);
    } else if (admission->outage) {
        /* Observe mode admitted it. A hold would expire into an entry that cannot be stored. */
        drop_hold(admission, call, request, now, result);
    }
    return TG_ADMISSION_DONE;
}

void tg_dispatch_queue(struct tg_admission *admission, struct tg_model *model, struct tg_now now)
{
    struct tg_call *call;

    while (model && (call = tg_fair_queue_peek(&model->queue)) &&
           (call->account->observed || tg_model_has_capacity(model, call->resident_tokens))) {
        struct tg_admission_result result;

        tg_admission_result_init(&result, call->labels.call);
        tg_call_release_hold(admission, call, now);

        enum tg_lease_result lease_result = check_call(admission, call, NULL, now, &result.refusal);

        if (lease_result == TG_LEASE_PENDING) {
            wait_for_lease(admission, call, call->waiter, now);
            continue;
        }
        if (lease_result == TG_LEASE_SUFFICIENT) {
            /* A new policy or period can enlarge the call, or route it to another model. */
            if (!can_start(call, model)) {
                tg_call_acquire_hold(admission, call, now);
                tg_call_enqueue(admission, call, call->waiter, call->reservation.model == model);
                continue;
            }
            start_call(admission, call, now, &result);
            if (call->reservation.model == model) {
                call->virtual_cost = tg_account_get_virtual_cost(call->account, call->reservation.cost);
                tg_fair_queue_add_cost(&model->queue, call->account, call->virtual_cost, true);
            }
        }
        send_queued_result(admission, call, now, &result);
    }
    if (model && model->running_count == 0 && model->queue.length == 0)
        tg_fair_queue_reset(&model->queue);
}

static void resume_call(struct tg_admission *admission, struct tg_call *call, struct tg_now now)
{
    struct tg_admission_result result;

    tg_admission_result_init(&result, call->labels.call);

    enum tg_lease_result lease_result = check_attempt(admission, call, now, &result);

    if (lease_result == TG_LEASE_PENDING && tg_call_may_wait(call, now.mono))
        tg_call_wait_for_lease(admission->leases, call, call->waiter, now.mono);
    else if (lease_result != TG_LEASE_SUFFICIENT ||
             start_or_enqueue(admission, call, call->waiter, now, &result) != TG_ADMISSION_QUEUED)
        send_queued_result(admission, call, now, &result);
}

void tg_resume_lease_waiters(struct tg_admission *admission, struct tg_lease *lease, struct tg_now now)
{
    g_autoptr(GPtrArray) calls = g_ptr_array_new();

    /* Remove all before checking any, since a waiting call's demand counts against the others. */
    for (struct tg_call *call; (call = g_queue_peek_head(&lease->waiting_calls));) {
        tg_call_release_hold(admission, call, now);
        g_ptr_array_add(calls, call);
    }
    for (guint i = 0; i < calls->len; i++)
        resume_call(admission, calls->pdata[i], now);
}

static void fall_back_or_refuse(struct tg_admission *admission, struct tg_call *call, struct tg_now now)
{
    struct tg_model *model = call->reservation.model;
    const char *fallback = tg_object_get(model->object, TG_F_FALLBACK)->text;
    int64_t position = tg_fair_queue_get_position(&model->queue, call->account, &call->queue_link);
    struct tg_admission_result result;

    tg_admission_result_init(&result, call->labels.call);
    tg_call_release_hold(admission, call, now);
    if (fallback && tg_account_get_field(call->account, TG_F_ALLOW_FALLBACK)->number &&
        check_call(admission, call, tg_admission_resolve_model(admission, fallback), now, &result.refusal) ==
            TG_LEASE_SUFFICIENT &&
        can_start(call, NULL)) {
        start_call(admission, call, now, &result);
    } else {
        call->reservation.model = model;
        tg_model_refuse(model, TG_QUEUE_TIMEOUT, position, &result.refusal);
    }
    send_queued_result(admission, call, now, &result);
    tg_dispatch_queue(admission, model, now);
}

void tg_handle_queue_timeout(struct tg_admission *admission, struct tg_call *call, struct tg_now now)
{
    if (call->waits_for_lease) {
        tg_call_release_hold(admission, call, now);
        resume_call(admission, call, now);
    } else {
        fall_back_or_refuse(admission, call, now);
    }
}

void tg_admission_remove_waiter(struct tg_admission *admission, struct tg_waiter *waiter, struct tg_now now)
{
    g_autoptr(GHashTable) models = waiter->calls.head ? g_hash_table_new(NULL, NULL) : NULL;

    if (!models)
        return;
    for (struct tg_call *call; (call = g_queue_peek_head(&waiter->calls));) {
        g_hash_table_add(models, call->reservation.model);
        tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_CALL_CANCELLED, call, .now = now});
        tg_call_release_hold(admission, call, now);
        tg_call_free(admission, call);
    }

    /* Dispatch last, so that none of the waiter's own calls starts. */
    g_autoptr(GList) affected = g_hash_table_get_keys(models);

    for (GList *model = affected; model; model = model->next)
        tg_dispatch_queue(admission, model->data, now);
}
