/* An open call: its request, its reservation, and what it holds of each limit. */
#pragma once

#include "agent/admission/call_events.h"
#include "agent/admission/quota/task_budget.h"
#include "agent/admission/registry.h"

#define TG_OPEN_CALLS_MAX 131072
#define TG_CALL_LIMITERS_MAX 3
#define TG_OUTPUT_ESTIMATE 1024 /* tokens held ahead of a call without max_tokens */

struct tg_reservation {
    struct tg_model *model; /* NULL if the policy has none for it */
    struct tg_weights weights;
    int64_t max_tokens; /* per choice; TG_UNSET for no limit */
    int64_t output;     /* tokens held, over all choices */
    int64_t cost;
    const char *lowered_by, *rerouted_by;
    bool stop_repetition;
};

enum tg_call_state {
    TG_CALL_UNRESERVED,
    TG_CALL_QUEUED,
    TG_CALL_RUNNING,
};

enum {
    TG_SESSION_BUDGET,
    TG_TASK_BUDGET,
    TG_CALL_BUDGET_COUNT,
};

struct tg_call {
    union tg_labels labels; /* as requested */
    struct tg_call_id id;
    struct tg_account *account;
    struct tg_call_owner *owner; /* may be NULL */
    GList owner_link;
    enum tg_call_state state;

    struct tg_tokens tokens; /* as last reported */
    int64_t max_tokens, choice_count, depth;
    tg_time ttl;
    bool estimated, requires_max_tokens, has_progress;
    bool is_retry;
    bool waits_for_lease; /* queued without a hold; queue_link is in the lease's list */
    struct {
        int64_t id; /* 0 if the call names none */
        struct tg_budget_limits requested;
        struct tg_task_budget *budget; /* while the call has a hold, if there is a limit */
    } budgets[TG_CALL_BUDGET_COUNT];

    int64_t group_id, digest; /* `group_id` is the key's hash, or else `digest`; 0 if there is none */
    bool has_idempotency_key;
    int64_t attempt; /* from 2 if it shares its input cost, else 1 with a key, else 0 */
    int64_t paid;    /* charged for earlier attempts, or by its provisional entry */
    struct tg_retry_group *key_group, *input_group; /* while the call has a hold */
    struct tg_ledger_entry *previous;               /* the sum of its provisional entries, or NULL */

    struct tg_reservation reservation;
    int64_t admitted_at;
    int64_t admitted_cost; /* of the first reservation; 0 if not admitted by this process */
    struct tg_period *period;
    int64_t quota_held, tokens_held, resident_tokens;
    bool request_debited;
    bool unmetered;      /* admitted only by observe mode, so it debits no bucket */
    double virtual_cost; /* added to the fair queue at dispatch */

    tg_time queued_at, started_at; /* 0 if never queued; 0 if not admitted by this process */
    tg_time deadline;
    int64_t first_token_ms; /* from `started_at`; TG_UNSET if not reported */
    int64_t reserved_input; /* as first reported */
    struct tg_traceparent trace_parent;
    GSequenceIter *deadline_iter; /* NULL until it is open */
    struct tg_waiter *waiter;
    GList queue_link, waiter_link;
    GList model_link, host_link; /* in the `queued_calls` of its model and of admission */
};

/* Create an unreserved call. The strings of `request` are copied. */
struct tg_call *tg_call_new(struct tg_admission *admission, struct tg_account *account,
                            const struct tg_call_id *id, const struct tg_request *request);

/* Free an unreserved call, and remove it from the open calls. */
void tg_call_free(struct tg_admission *admission, struct tg_call *call);

/* Move `call` to `owner`, which may be NULL. */
void tg_call_set_owner(struct tg_call *call, struct tg_call_owner *owner);

struct tg_call *tg_call_find(const struct tg_admission *admission, const struct tg_call_id *id);

/* Set the deadline, and add `call` to the open calls if it is not among them. */
void tg_call_set_deadline(struct tg_admission *admission, struct tg_call *call, tg_time deadline);

/* The open call with the earliest deadline, or NULL. */
struct tg_call *tg_call_find_next_expiring(const struct tg_admission *admission);

/* Fill `limiters` with those of the tenant, the model (if any) and the host. Returns their count. */
int tg_call_get_limiters(struct tg_admission *admission, const struct tg_call *call,
                         struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX]);

/* The limits and usage of a call's session or task. */
struct tg_budget_status {
    enum tg_scope scope;
    struct tg_budget_limits limit;
    int64_t calls, tokens, held; /* `calls` includes the open ones */
};

struct tg_budget_status tg_call_get_budget_status(struct tg_admission *admission, const struct tg_call *call,
                                                  int index, tg_time now);

/* Set the reservation to what was requested, on `model`. */
void tg_call_price_as_requested(struct tg_call *call, struct tg_model *model);

/* Set the attempt number of an unreserved call. If its idempotency key forbids a new attempt, the call
 * gets no group, and `result` gets the refusal and any stored response. */
void tg_call_join_retry_group(struct tg_admission *admission, struct tg_call *call, tg_time now,
                              struct tg_admission_result *result);

/* The number that `call` would get by sharing the input cost of earlier attempts, or 0. Sets `paid` if so. */
int64_t tg_call_get_next_attempt(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                                 int64_t *paid);

/* Fill `result` with the call's reservation, its tenant's rate limits and its remaining budgets. */
void tg_call_fill_result(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                         struct tg_admission_result *result);
