/* Converts the `error` object of a refusal to the status, body and retry advice that an API's SDKs expect. */
#pragma once

#include "gateway/meter/api.h"
#include "lib/json/writer.h"

#define TG_RETRY_AFTER_MAX_MS 60000 /* given a longer delay, some SDKs retry immediately */

struct tg_error_response {
    int status;
    int64_t retry_after_ms; /* with jitter; TG_UNSET if waiting does not help */
    bool should_retry;
};

/* An error raised by the gateway, in the agent's format. `retry_after_ms` may be TG_UNSET. */
[[gnu::format(printf, 4, 5)]] json_object *tg_api_error_new(const char *code, const char *suggestion,
                                                            int64_t retry_after_ms, const char *format, ...);

#define tg_api_error_new_invalid(...)                                                                        \
    tg_api_error_new("invalid_request", "fix_request", TG_UNSET, __VA_ARGS__)

json_object *tg_api_error_new_too_large(size_t limit_bytes);

/* Append `error` to `out` as the API's error event. `sequence_number` is used by the Responses API. */
void tg_error_event_write(enum tg_api api, json_object *error, int64_t sequence_number, GString *out);

/* Append the response body for `error` to `body`. `random` is the source of the retry jitter. */
struct tg_error_response tg_error_response_write(enum tg_api api, json_object *error, uint32_t random,
                                                 GString *body);
