/* Admission's requests and results. An absent number is TG_UNSET. */
#pragma once

#include "lib/base/address.h"
#include "lib/base/clock.h"
#include "lib/policy/value.h"
#include "lib/protocol/traceparent.h"
#include "lib/storage/ledger_entry.h"

#include <glib.h>

/* The retry time when only the end of another call can free capacity. */
#define TG_DEFAULT_RETRY_MS 1000

/* The limits of a session or task, or what remains of them. */
struct tg_budget_limits {
    int64_t calls, tokens, depth;
};
#define TG_NO_BUDGET_LIMITS ((struct tg_budget_limits){TG_UNSET, TG_UNSET, TG_UNSET})

static inline bool tg_budget_has_limit(struct tg_budget_limits limits)
{
    return limits.calls != TG_UNSET || limits.tokens != TG_UNSET || limits.depth != TG_UNSET;
}

struct tg_slice {
    const char *text; /* NULL if absent */
    size_t length;
};

/* The process that serves some calls. Set each call's owner to NULL before freeing it. */
struct tg_call_owner {
    GQueue calls;
};

struct tg_request {
    union tg_labels labels;           /* with no tenant, `client` identifies it */
    const struct tg_endpoint *client; /* NULL if absent, or if the request has an unknown API key */
    struct tg_call_owner *owner;      /* may be NULL */
    const char *idempotency_key, *digest;
    struct tg_slice result; /* JSON text */
    struct tg_tokens tokens;
    int64_t max_tokens, choice_count, ttl_ms, admitted_at, refused_at, retry, first_token_ms;
    struct tg_traceparent trace_parent;
    struct tg_budget_limits budget;
    enum tg_outcome outcome;
    bool estimated, requires_max_tokens;
    bool ledger_searched; /* the ledger has been searched for this call */
};

#define TG_REQUEST_INIT                                                                                      \
    {                                                                                                        \
        .tokens = {TG_UNSET, TG_UNSET, TG_UNSET},                                                            \
        .max_tokens = TG_UNSET,                                                                              \
        .choice_count = TG_UNSET,                                                                            \
        .ttl_ms = TG_UNSET,                                                                                  \
        .admitted_at = TG_UNSET,                                                                             \
        .refused_at = TG_UNSET,                                                                              \
        .retry = TG_UNSET,                                                                                   \
        .first_token_ms = TG_UNSET,                                                                          \
        .budget = {TG_UNSET, TG_UNSET, TG_UNSET},                                                            \
    }

struct tg_refusal {
    enum tg_code code; /* TG_OK if there is none */
    enum tg_scope scope;
    const char *dimension, *suggestion;
    int64_t retry_after_ms, queue_position, expected_wait_ms; /* 0 where they do not apply */
    char message[320];
};

/* Fill `refusal`, with the default suggestion for `code`. Returns false, for a check to return. */
bool tg_refuse(struct tg_refusal *refusal, enum tg_code code, enum tg_scope scope, const char *dimension,
               const char *format, ...) __attribute__((format(printf, 5, 6)));

struct tg_rate_limit_status {
    int64_t limit, remaining, reset_ms;
};

enum tg_admission_status {
    TG_ADMISSION_DONE,
    TG_ADMISSION_QUEUED,    /* the result is sent to the waiter later */
    TG_NEEDS_LEDGER_LOOKUP, /* no effect: load the call's entries since `lookup_since`, and retry */
};

/* Its strings are valid until the next call into admission. */
struct tg_admission_result {
    struct tg_refusal refusal;
    union tg_labels labels;
    int64_t max_tokens, held, admitted_at, charged, lookup_since;
    const char *lowered_by, *rerouted_by, *digest_key;
    const char *stored_response; /* JSON text, with duplicate_completed */
    enum tg_code stop;           /* why the output must stop now, or TG_OK */
    bool observe, stop_repetition, repeated;
    struct tg_rate_limit_status requests, tokens;
    struct tg_budget_limits session, task;
};

/* Receives the results of queued reserves. `send_result` must not call into admission. */
struct tg_waiter {
    void (*send_result)(struct tg_waiter *waiter, const struct tg_admission_result *result);
    GQueue calls; /* private */
};

/* Initialise `result` with only the id of its `call`. */
void tg_admission_result_init(struct tg_admission_result *result, const char *call);
