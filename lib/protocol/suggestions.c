#include "lib/protocol/suggestions.h"

const char *const tg_code_suggestions[TG_CODES] = {
    [TG_RATE_LIMITED] = "retry_later",
    [TG_QUOTA_EXCEEDED] = "wait_for_reset_or_raise_quota",
    [TG_BUDGET_EXCEEDED] = "return_partial_results",
    [TG_QUEUE_TIMEOUT] = "retry_later_or_use_a_smaller_model",
    [TG_QUEUE_FULL] = "retry_later_or_use_a_smaller_model",
    [TG_DUPLICATE_IN_FLIGHT] = "wait_for_the_first_attempt",
    [TG_DUPLICATE_COMPLETED] = "use_the_first_result",
    [TG_IDEMPOTENCY_CONFLICT] = "use_a_new_idempotency_key",
    [TG_CONTEXT_TOO_LONG] = "reduce_context_length",
    [TG_UNKNOWN_TENANT] = "check_credentials",
    [TG_FORBIDDEN] = "contact_the_operator",
    [TG_INVALID_REQUEST] = "fix_the_request",
    [TG_UNAVAILABLE] = "retry_later",
    [TG_CANCELLED] = "none",
};
