/*
 * The token counts to charge for a call, however it ended. In order of preference: the server's final usage,
 * its running usage, its count of an earlier prompt with the same prefix, and estimates from the text and the
 * clock. No I/O; all times are milliseconds on one monotonic clock.
 */
#pragma once

#include "gateway/meter/token_estimator.h"
#include "gateway/meter/token_usage.h"

/* When a response's documents arrived. Zero-initialise it. */
struct tg_response_clock {
    int64_t first_at_ms, last_at_ms; /* of the documents; 0 before the first */
    int64_t first_text_at_ms;
    int64_t document_count;
    int64_t silent_ms; /* the sum of the long gaps between documents, in which output may have been hidden */
};

/* Call this after each chunk that `parser` has been fed. */
void tg_response_clock_update(struct tg_response_clock *clock, const struct tg_response_parser *parser,
                              int64_t now_ms);

struct tg_call_observation {
    struct tg_estimator_key key;
    const struct tg_request_parser *request;
    const struct tg_response_parser *response; /* NULL if no 2xx response began */
    const struct tg_response_clock *clock;
    int64_t max_tokens; /* as forwarded, for each choice; or TG_UNSET */
    enum tg_outcome outcome;
    int64_t started_at_ms, ended_at_ms;
};

/* The usage of `call`, which has reached the server. Call it once: `estimator` learns from the call. */
struct tg_token_usage tg_call_usage_compute(struct tg_estimator *estimator,
                                            const struct tg_call_observation *call);
