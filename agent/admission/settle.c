#include "agent/admission/settle.h"

#include "agent/admission/call_lookup.h"
#include "agent/admission/charge.h"
#include "agent/admission/hold.h"
#include "agent/admission/internal.h"
#include "agent/admission/limit_check.h"
#include "agent/admission/reserve.h"

static void apply_report(struct tg_call *call, const struct tg_request *request)
{
    struct tg_tokens *tokens = &call->tokens;

    if (request->tokens.input != TG_UNSET)
        tokens->input = request->tokens.input;
    if (request->tokens.cached != TG_UNSET)
        tokens->cached = request->tokens.cached;
    tokens->cached = MIN(tokens->cached, tokens->input);
    call->first_token_ms = MAX(call->first_token_ms, request->first_token_ms);
}

static void cancel_call(struct tg_admission *admission, struct tg_call *call, struct tg_now now,
                        struct tg_admission_result *result)
{
    if (call->has_progress) {
        tg_call_set_owner(call, NULL); /* so that it is charged as aborted */
        tg_call_charge(admission, call, NULL, now, result);
        return;
    }
    if (call->state == TG_CALL_QUEUED) {
        struct tg_admission_result cancellation;

        tg_admission_result_init(&cancellation, call->labels.call);
        tg_refuse(&cancellation.refusal, TG_CANCELLED, TG_SCOPE_TENANT, "call",
                  "the call was cancelled in the queue");
        call->waiter->send_result(call->waiter, &cancellation);
    }
    tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_CALL_CANCELLED, call, .now = now});
    tg_call_close(admission, call, 0, now, result);
}

/* Count a refusal that the caller made itself while the agent did not reply. */
static void count_caller_refusal(struct tg_admission *admission, struct tg_account *account,
                                 const struct tg_request *request, struct tg_now now)
{
    struct tg_refusal refusal = {TG_UNAVAILABLE, TG_SCOPE_GLOBAL, .dimension = "agent"};

    now.wall_ms = MIN(now.wall_ms, request->refused_at);
    tg_admission_count_refusal(
        admission, account, tg_admission_resolve_model(admission, request->labels.model), &refusal, 0, now);
}

enum tg_admission_status tg_admission_cancel(struct tg_admission *admission, const struct tg_request *request,
                                             struct tg_now now, struct tg_admission_result *result)
{
    struct tg_call_lookup lookup;

    if (!tg_call_lookup_init(admission, request, now, &lookup, result))
        return TG_ADMISSION_DONE;
    if (request->refused_at != TG_UNSET)
        count_caller_refusal(admission, lookup.account, request, now);
    if (lookup.call)
        cancel_call(admission, lookup.call, now, result);
    else if (lookup.charged)
        result->charged = lookup.charged->charged;
    return TG_ADMISSION_DONE;
}

static bool check_settle(struct tg_admission *admission, const struct tg_call_lookup *lookup,
                         const struct tg_request *request, struct tg_now now, struct tg_refusal *refusal)
{
    tg_time retention = tg_object_get_number(tg_policy_get_host(admission->policy), TG_F_RETENTION);

    /* Only its ledger entry can show that a late settle is a repeat. */
    if (!lookup->call && !lookup->charged && request->admitted_at != TG_UNSET &&
        request->admitted_at < now.wall_ms - MAX(retention / TG_MILLISECOND, admission->dedup_window_ms))
        return tg_refuse(
            refusal, TG_INVALID_REQUEST, TG_SCOPE_GLOBAL, "retention",
            "admitted_at %ld is older than the ledger's retention, so the call may have been charged already",
            request->admitted_at);
    if (!lookup->call && tg_account_get_period(lookup->account, now.wall_ms)->balance.used > TG_USED_MAX)
        return tg_refuse(refusal, TG_INVALID_REQUEST, TG_SCOPE_TENANT, "quota",
                         "the period's usage exceeds the maximum of %ld tokens", TG_USED_MAX);
    return true;
}

enum tg_admission_status tg_admission_settle(struct tg_admission *admission, const struct tg_request *request,
                                             struct tg_now now, struct tg_admission_result *result)
{
    struct tg_call_lookup lookup;

    if (!tg_call_lookup_init(admission, request, now, &lookup, result))
        return TG_ADMISSION_DONE;
    if (lookup.charged && !lookup.charged->provisional) {
        admission->stats.repeated_settles++;
        result->charged = lookup.charged->charged;
        result->repeated = true;
        return TG_ADMISSION_DONE;
    }
    /* A standalone host would not have queued it, so a client may pipeline the reserve and the settle. */
    if (lookup.call && lookup.call->waits_for_lease) {
        cancel_call(admission, lookup.call, now, result);
        lookup.call = NULL;
    }
    if (lookup.call && lookup.call->state == TG_CALL_QUEUED) {
        cancel_call(admission, lookup.call, now, result);
        return TG_ADMISSION_DONE;
    }
    if (!check_settle(admission, &lookup, request, now, &result->refusal))
        return TG_ADMISSION_DONE;
    if (tg_call_needs_ledger_lookup(admission, &lookup, request, now, result))
        return TG_NEEDS_LEDGER_LOOKUP;

    struct tg_call *call =
        lookup.call ?: tg_call_restore_hold(admission, &lookup, request, now, &result->refusal);

    if (!call)
        return TG_ADMISSION_DONE;
    apply_report(call, request);
    if (request->tokens.output != TG_UNSET)
        call->tokens.output = request->tokens.output;
    admission->stats.settled++;
    tg_call_charge(admission, call, request, now, result);
    return TG_ADMISSION_DONE;
}

/* Grow the hold ahead of the output, within the balances. Returns why the output must stop, or TG_OK. */
static enum tg_code grow_hold(struct tg_admission *admission, struct tg_call *call, tg_time now)
{
    struct tg_reservation *reservation = &call->reservation;
    int64_t output = call->tokens.output;
    bool within_limit =
        reservation->max_tokens != TG_UNSET && output <= reservation->max_tokens * call->choice_count;
    enum tg_code code = TG_OK;

    /* A call may reach the max_tokens that it was admitted with, unless its input turns out to cost more. */
    if (within_limit && call->started_at && call->tokens.input == call->reserved_input)
        return TG_OK;
    if (!within_limit && output + TG_OUTPUT_ESTIMATE / 2 > reservation->output)
        reservation->output = output + TG_OUTPUT_ESTIMATE;

    int64_t target_cost = tg_call_compute_cost(call, reservation->output),
            spent = tg_call_compute_cost(call, output);
    int64_t spendable = call->account->observed || (within_limit && !call->started_at)
                            ? INT64_MAX
                            : tg_get_spendable(admission, call, now, &code);

    reservation->cost = MAX(MAX(reservation->cost, spent), MIN(target_cost, spendable));
    tg_call_update_hold(admission, call, now);
    if (within_limit && target_cost <= reservation->cost)
        return TG_OK;
    return tg_call_compute_cost(call, output + 1) > reservation->cost ? code : TG_OK;
}

enum tg_admission_status tg_admission_report_progress(struct tg_admission *admission,
                                                      const struct tg_request *request, struct tg_now now,
                                                      struct tg_admission_result *result)
{
    struct tg_call_lookup lookup;

    if (!tg_call_lookup_init(admission, request, now, &lookup, result))
        return TG_ADMISSION_DONE;
    /* Ignore progress for a call that is settled or still queued. */
    if ((lookup.charged && !lookup.charged->provisional) ||
        (lookup.call && lookup.call->state == TG_CALL_QUEUED))
        return TG_ADMISSION_DONE;
    if (tg_call_needs_ledger_lookup(admission, &lookup, request, now, result))
        return TG_NEEDS_LEDGER_LOOKUP;
    if (!lookup.call && (admission->outage || admission->host.in_flight >= TG_OPEN_CALLS_MAX))
        return TG_ADMISSION_DONE; /* its settle is still charged */

    struct tg_call *call =
        lookup.call ?: tg_call_restore_hold(admission, &lookup, request, now, &result->refusal);

    if (!call)
        return TG_ADMISSION_DONE;
    apply_report(call, request);
    call->tokens.output = MAX(call->tokens.output, request->tokens.output);
    if (call->first_token_ms == TG_UNSET && call->tokens.output && call->started_at)
        call->first_token_ms = (now.mono - call->started_at) / TG_MILLISECOND;
    call->has_progress = true;
    tg_call_set_owner(call, request->owner ?: call->owner);
    if (request->ttl_ms > 0)
        call->ttl = request->ttl_ms * TG_MILLISECOND;
    tg_call_set_deadline(admission, call, now.mono + call->ttl);
    result->stop = grow_hold(admission, call, now.mono);
    tg_call_fill_result(admission, call, now.mono, result);
    return TG_ADMISSION_DONE;
}

void tg_admission_expire(struct tg_admission *admission, struct tg_now now)
{
    struct tg_admission_result ignored;

    for (struct tg_call *call;
         (call = tg_call_find_next_expiring(admission)) && call->deadline <= now.mono;) {
        if (call->state == TG_CALL_QUEUED) {
            tg_handle_queue_timeout(admission, call, now);
        } else {
            admission->stats.expired_holds++;
            tg_call_charge(admission, call, NULL, now, &ignored);
        }
    }
    tg_lru_table_expire(&admission->budgets, now.mono);
    tg_lru_table_expire(&admission->idempotency.groups, now.mono);
}

void tg_admission_interrupt_calls(struct tg_admission *admission, struct tg_call_owner *owner,
                                  struct tg_now now)
{
    struct tg_admission_result ignored;

    while (owner->calls.head) {
        struct tg_call *call = owner->calls.head->data;

        if (call->state == TG_CALL_RUNNING) {
            admission->stats.expired_holds++;
            tg_call_charge(admission, call, NULL, now, &ignored);
        } else {
            tg_call_set_owner(call,
                              NULL); /* it is queued for a connection that has since named another owner */
        }
    }
}

tg_time tg_admission_get_next_deadline(const struct tg_admission *admission)
{
    const struct tg_call *call = tg_call_find_next_expiring(admission);

    return call ? call->deadline : INT64_MAX;
}
