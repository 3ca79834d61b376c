#include "agent/admission/limit_check.h"

#include "agent/admission/internal.h"
#include "agent/admission/lease/lease_check.h"
#include "agent/admission/routing.h"
#include "agent/admission/shared_limits.h"
#include "lib/policy/cost.h"

#define BALANCES_MAX (1 + TG_CALL_BUDGET_COUNT)
#define ESTIMATED_OUTPUT_MIN                                                                                 \
    256 /* an estimated input never lowers max_tokens below this to fit a context                            \
         */
#define ESTIMATE_MARGIN_PERCENT 125

/* A limit on tokens that does not refill: the quota, or a session or task budget. */
struct token_balance {
    enum tg_code code;
    enum tg_scope scope;
    enum tg_field field;
    int64_t remaining; /* available to this call, ignoring other holds */
    int64_t held;
};

struct check_context {
    struct tg_admission *admission;
    struct tg_call *call;
    struct tg_now now;
    struct tg_refusal *refusal;
    struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX];
    int limiter_count;
};

static int list_balances(struct tg_admission *admission, const struct tg_call *call,
                         const struct tg_period *period, tg_time now,
                         struct token_balance balances[BALANCES_MAX])
{
    int64_t quota = tg_account_get_effective_quota(call->account, period);
    int count = 0;

    if (quota != TG_UNSET)
        balances[count++] = (struct token_balance){
            TG_QUOTA_EXCEEDED, TG_SCOPE_TENANT, TG_F_QUOTA,
            quota ? MAX(quota - period->balance.used, 0) + call->paid : 0, period->held};
    for (int i = 0; i < TG_CALL_BUDGET_COUNT; i++) {
        struct tg_budget_status status = tg_call_get_budget_status(admission, call, i, now);
        enum tg_field field = status.scope == TG_SCOPE_TASK ? TG_F_TASK_MAX_TOKENS : TG_F_SESSION_MAX_TOKENS;

        if (status.limit.tokens != TG_UNSET)
            balances[count++] =
                (struct token_balance){TG_BUDGET_EXCEEDED, status.scope, field,
                                       MAX(status.limit.tokens - status.tokens, 0) + call->paid, status.held};
    }
    return count;
}

static bool check_nonzero_limits(const struct check_context *check)
{
    static const enum tg_field capacities[] = {TG_F_SLOTS, TG_F_TOKEN_SLOTS};
    const struct tg_model *model = check->call->reservation.model;

    for (int i = 0; i < check->limiter_count; i++)
        if (!tg_limiter_check_nonzero(check->limiters[i], check->refusal))
            return false;
    for (size_t i = 0; model && i < G_N_ELEMENTS(capacities); i++)
        if (tg_object_get_number(model->object, capacities[i]) == 0) {
            tg_refuse(check->refusal, TG_RATE_LIMITED, TG_SCOPE_MODEL, tg_fields[capacities[i]].name,
                      "the model's %s is 0", tg_fields[capacities[i]].name);
            check->refusal->suggestion = "use_another_model";
            return false;
        }
    return true;
}

static bool check_budget_counts(const struct check_context *check)
{
    for (int i = 0; i < TG_CALL_BUDGET_COUNT; i++) {
        struct tg_budget_status status =
            tg_call_get_budget_status(check->admission, check->call, i, check->now.mono);

        if (status.limit.depth != TG_UNSET && check->call->depth > status.limit.depth)
            return tg_refuse(check->refusal, TG_BUDGET_EXCEEDED, status.scope, "task_max_depth",
                             "call depth %ld exceeds the limit of %ld", check->call->depth,
                             status.limit.depth);
        if (status.limit.calls != TG_UNSET && status.calls >= status.limit.calls)
            return tg_refuse(check->refusal, TG_BUDGET_EXCEEDED, status.scope,
                             status.scope == TG_SCOPE_TASK ? "task_max_calls" : "session_max_calls",
                             "the %s has reached its limit of %ld calls", tg_scope_names[status.scope],
                             status.limit.calls);
    }
    return true;
}

/* Fit the output of a call with an estimated input into a context of `size`. It is never refused: the server
 * has the exact count, and its rejection is free. */
static void fit_estimated_context(struct tg_call *call, int64_t size)
{
    int64_t input = call->tokens.input, remaining = size - input;
    int64_t output_limit =
        CLAMP(size - input * ESTIMATE_MARGIN_PERCENT / 100, ESTIMATED_OUTPUT_MIN, TG_TOKENS_MAX);
    bool is_requested = call->max_tokens != TG_UNSET && !call->reservation.lowered_by;

    /* Keep the caller's own limit if it fits, or if the estimate leaves too little to choose a better one. */
    if (is_requested &&
        (call->max_tokens <= remaining || (remaining < ESTIMATED_OUTPUT_MIN && call->max_tokens <= size)))
        return;
    tg_call_fit_output(call, output_limit * call->choice_count, TG_F_CONTEXT_LENGTH);
}

static bool fit_context(const struct check_context *check, enum tg_field field)
{
    struct tg_call *call = check->call;
    const struct tg_model *model = call->reservation.model;
    int64_t size = model ? tg_object_get_number(model->object, field) : TG_UNSET;
    bool per_choice = field == TG_F_CONTEXT_LENGTH;

    /* An embedding's input is a batch, and context_length applies to each item. */
    if (size == TG_UNSET || (per_choice && strcmp(call->labels.type, "embedding") == 0))
        return true;

    int64_t output_limit =
        MIN(size - call->tokens.input, TG_TOKENS_MAX) * (per_choice ? call->choice_count : 1);

    if (call->estimated && per_choice)
        fit_estimated_context(call, size);
    else if (call->estimated)
        tg_call_fit_output(call, MAX(output_limit, ESTIMATED_OUTPUT_MIN * call->choice_count), field);
    else if (!tg_call_fit_output(call, output_limit, field))
        return tg_refuse(check->refusal, TG_CONTEXT_TOO_LONG, TG_SCOPE_MODEL, tg_fields[field].name,
                         "%ld input tokens leave no output in the model's %s of %ld", call->tokens.input,
                         tg_fields[field].name, size);
    return true;
}

static bool fit_balances(const struct check_context *check, const struct token_balance *balances, int count)
{
    /* The quota is checked last, since only its refusal has a retry time. */
    for (const struct token_balance *balance = balances + count; balance-- > balances;)
        if (balance->remaining == 0 || !tg_call_fit_cost(check->call, balance->remaining, balance->field))
            return tg_refuse(check->refusal, balance->code, balance->scope, tg_fields[balance->field].name,
                             "the %s's %s has %ld tokens left, too few for this call",
                             tg_scope_names[balance->scope], tg_fields[balance->field].name,
                             balance->remaining);
    return true;
}

/* Refuse a call that costs more than the burst of the model or the host. */
static bool fit_shared_bursts(const struct check_context *check)
{
    struct tg_call *call = check->call;

    for (int i = 1; i < check->limiter_count; i++) {
        const struct tg_limiter *limiter = check->limiters[i];

        if (!tg_bucket_is_limited(&limiter->tokens) || call->reservation.cost <= limiter->tokens.burst ||
            (call->max_tokens == TG_UNSET && tg_call_fit_cost(call, limiter->tokens.burst, TG_F_TOKEN_RATE)))
            continue;
        tg_refuse(check->refusal, TG_RATE_LIMITED, limiter->scope, "token_rate",
                  "the call may cost %ld tokens, which exceeds the token_burst of %ld",
                  call->reservation.cost, limiter->tokens.burst);
        check->refusal->suggestion = "reduce_context_length_or_max_tokens";
        return false;
    }
    return true;
}

/* Check the limits that can only delay the call, and report the longest wait. */
static bool check_waits(const struct check_context *check, const struct token_balance *balances, int count)
{
    struct tg_call *call = check->call;
    const struct token_balance *contended = NULL;
    struct tg_refusal rate_refusal = {};

    for (const struct token_balance *balance = balances; balance < balances + count; balance++) {
        int64_t available = MAX(balance->remaining - balance->held, call->paid);

        /* A call without max_tokens can hold a smaller estimate. */
        if (call->reservation.cost > available &&
            (call->reservation.max_tokens != TG_UNSET || !tg_call_fit_cost(call, available, balance->field)))
            contended = balance;
    }
    if (contended) {
        tg_refuse(check->refusal, TG_RATE_LIMITED, contended->scope, tg_fields[contended->field].name,
                  "the rest of the %s's %s is held by calls in flight", tg_scope_names[contended->scope],
                  tg_fields[contended->field].name);
        check->refusal->retry_after_ms = TG_DEFAULT_RETRY_MS;
        check->refusal->suggestion = "reduce_concurrency_or_max_tokens";
    }
    for (int i = 0; i < check->limiter_count; i++) {
        tg_limiter_check_in_flight(check->limiters[i], check->refusal);
        tg_limiter_check_rates(check->limiters[i], call->reservation.cost, check->now.mono, &rate_refusal);
    }
    tg_shared_limits_check(check->admission, call, check->now.mono, check->refusal, &rate_refusal);
    /* A rate's retry time is exact, so it is the reported cause only if no other limit refuses. */
    if (check->refusal->code)
        check->refusal->retry_after_ms = MAX(check->refusal->retry_after_ms, rate_refusal.retry_after_ms);
    else if (rate_refusal.retry_after_ms)
        *check->refusal = rate_refusal;
    return check->refusal->code == TG_OK;
}

static bool check_in_period(struct check_context *check, struct tg_model *fallback,
                            const struct tg_period *period)
{
    struct token_balance balances[BALANCES_MAX];

    check->refusal->code = TG_OK;
    check->refusal->retry_after_ms = 0;
    if (!tg_route_call(check->admission, check->call, fallback, check->refusal))
        return false;
    /* Earlier attempts pay for the input only. */
    if (check->call->paid)
        check->call->paid =
            MIN(check->call->paid, tg_compute_cost(&check->call->reservation.weights,
                                                   &(struct tg_tokens){.input = check->call->tokens.input}));
    check->limiter_count = tg_call_get_limiters(check->admission, check->call, check->limiters);

    int count = list_balances(check->admission, check->call, period, check->now.mono, balances);

    return check_nonzero_limits(check) && check_budget_counts(check) &&
           fit_context(check, TG_F_CONTEXT_LENGTH) && fit_context(check, TG_F_TOKEN_SLOTS) &&
           fit_balances(check, balances, count) && fit_shared_bursts(check) &&
           check_waits(check, balances, count);
}

/* Check `call` in the current period, and give a refusal the exact retry time. */
static void check_with_retry_time(struct tg_admission *admission, struct tg_call *call,
                                  struct tg_model *fallback, struct tg_now now, struct tg_refusal *refusal)
{
    struct check_context check = {admission, call, now, .refusal = refusal};
    const struct tg_period *period = tg_account_get_period(call->account, now.wall_ms);
    int64_t reset_ms = period->balance.end - now.wall_ms;
    struct tg_refusal next_period_refusal;

    if (check_in_period(&check, fallback, period) ||
        (refusal->code != TG_QUOTA_EXCEEDED && refusal->retry_after_ms < reset_ms))
        return;

    /* The wait ends in the next period, where max_tokens is not lowered and the call may need more of a
     * rate. Check it there, so that the retry time is exact. */
    check.refusal = &next_period_refusal;
    if (check_in_period(&check, fallback, &(struct tg_period){}) || next_period_refusal.retry_after_ms)
        refusal->retry_after_ms =
            MAX(MAX(refusal->retry_after_ms, reset_ms), next_period_refusal.retry_after_ms);
    else
        refusal->retry_after_ms = 0;
}

/* Whether any period that is still in memory has used more than its quota. */
static bool has_overshot_quota(const struct tg_account *account)
{
    for (const struct tg_period *period = account->periods; period; period = period->next) {
        int64_t quota = tg_account_get_effective_quota(account, period);

        if (quota != TG_UNSET && period->balance.used > quota)
            return true;
    }
    return false;
}

void tg_check_limits(struct tg_admission *admission, struct tg_call *call, struct tg_model *fallback,
                     struct tg_now now, struct tg_refusal *refusal)
{
    check_with_retry_time(admission, call, fallback, now, refusal);
    if (!call->estimated || !refusal->code || refusal->retry_after_ms || has_overshot_quota(call->account))
        return;

    /* A refusal with no retry time is final, so it must hold even if the estimate is too high. */
    struct tg_reservation estimated = call->reservation;
    int64_t input = call->tokens.input;
    struct tg_refusal lower_refusal = {};

    call->tokens.input = input * 100 / ESTIMATE_MARGIN_PERCENT;
    check_with_retry_time(admission, call, fallback, now, &lower_refusal);
    call->tokens.input = input;
    if (!lower_refusal.code || lower_refusal.retry_after_ms)
        *refusal = lower_refusal;
    else
        call->reservation = estimated;
}

int64_t tg_get_spendable(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                         enum tg_code *code)
{
    struct token_balance balances[BALANCES_MAX];
    int64_t spendable = INT64_MAX;

    for (int i = list_balances(admission, call, call->period, now, balances); i-- > 0;) {
        int64_t available = balances[i].remaining - (balances[i].held - call->quota_held) -
                            (balances[i].field == TG_F_QUOTA ? call->period->remote.held : 0);

        if (available < spendable) {
            spendable = available;
            *code = balances[i].code;
        }
    }
    return admission->leases ? tg_lease_limit_hold(admission->leases, call, spendable, now, code) : spendable;
}
