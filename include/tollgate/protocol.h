/* The names and limits of the control protocol, which docs/protocol.md describes. */
#pragma once

#define TG_DEFAULT_RUN_DIR "/run/tollgate"
#define TG_CONTROL_SOCKET "control.sock"
#define TG_ADMIN_SOCKET "admin.sock"

#define TG_LINE_MAX (4 << 20)   /* bytes in a request */
#define TG_RESULT_MAX (1 << 20) /* bytes in a result, before escaping, that clients must not exceed */
#define TG_ID_MAX 128           /* bytes in a call, session, task, trace, type or model */
#define TG_KEY_MAX 512          /* bytes in an API key, an idempotency key or a digest */
#define TG_TOKENS_MAX 4294967295LL
#define TG_CHOICES_MAX 2048
#define TG_TTL_DEFAULT_MS 60000
#define TG_TTL_MAX_MS 86400000
#define TG_OWNER_TIMEOUT_MS 1000 /* for an owner to reconnect before its holds end */

/* Why a request was refused. */
enum tg_code {
    TG_OK,
    TG_RATE_LIMITED,
    TG_QUOTA_EXCEEDED,
    TG_BUDGET_EXCEEDED,
    TG_QUEUE_TIMEOUT,
    TG_QUEUE_FULL,
    TG_DUPLICATE_IN_FLIGHT,
    TG_DUPLICATE_COMPLETED,
    TG_IDEMPOTENCY_CONFLICT,
    TG_CONTEXT_TOO_LONG,
    TG_UNKNOWN_TENANT,
    TG_FORBIDDEN,
    TG_INVALID_REQUEST,
    TG_UNAVAILABLE,
    TG_CANCELLED,
    TG_CODES,
};
extern const char *const tg_code_names[TG_CODES];

/* Whose limit refused it. */
enum tg_scope {
    TG_SCOPE_TENANT,
    TG_SCOPE_MODEL,
    TG_SCOPE_GLOBAL,
    TG_SCOPE_SESSION,
    TG_SCOPE_TASK,
    TG_SCOPES,
};
extern const char *const tg_scope_names[TG_SCOPES];

/* How a call ended. */
enum tg_outcome {
    TG_COMPLETED,
    TG_ABORTED,     /* the client disconnected: charged for what was generated */
    TG_FAILED,      /* the server failed before any output reached the client: no quota is charged */
    TG_REJECTED,    /* the server rejected the request as invalid: no quota is charged */
    TG_INTERRUPTED, /* the server or gateway failed after output reached the client: charged like an abort */
    TG_OUTCOMES,
};
extern const char *const tg_outcome_names[TG_OUTCOMES];

static inline int tg_outcome_is_free(long outcome)
{
    return outcome == TG_FAILED || outcome == TG_REJECTED;
}
