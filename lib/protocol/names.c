#include "include/tollgate/protocol.h"

const char *const tg_code_names[TG_CODES] = {
    [TG_OK] = "ok",
    [TG_RATE_LIMITED] = "rate_limited",
    [TG_QUOTA_EXCEEDED] = "quota_exceeded",
    [TG_BUDGET_EXCEEDED] = "budget_exceeded",
    [TG_QUEUE_TIMEOUT] = "queue_timeout",
    [TG_QUEUE_FULL] = "queue_full",
    [TG_DUPLICATE_IN_FLIGHT] = "duplicate_in_flight",
    [TG_DUPLICATE_COMPLETED] = "duplicate_completed",
    [TG_IDEMPOTENCY_CONFLICT] = "idempotency_conflict",
    [TG_CONTEXT_TOO_LONG] = "context_too_long",
    [TG_UNKNOWN_TENANT] = "unknown_tenant",
    [TG_FORBIDDEN] = "forbidden",
    [TG_INVALID_REQUEST] = "invalid_request",
    [TG_UNAVAILABLE] = "unavailable",
    [TG_CANCELLED] = "cancelled",
};

const char *const tg_scope_names[TG_SCOPES] = {
    [TG_SCOPE_TENANT] = "tenant",   [TG_SCOPE_MODEL] = "model", [TG_SCOPE_GLOBAL] = "global",
    [TG_SCOPE_SESSION] = "session", [TG_SCOPE_TASK] = "task",
};

const char *const tg_outcome_names[TG_OUTCOMES] = {
    [TG_COMPLETED] = "completed", [TG_ABORTED] = "aborted",         [TG_FAILED] = "failed",
    [TG_REJECTED] = "rejected",   [TG_INTERRUPTED] = "interrupted",
};
