/* Invariants of the meter for any input, shared by property tests and fuzzers. A violation aborts. */
#pragma once

#include "gateway/meter/request_rewriter.h"
#include "gateway/meter/response_filter.h"

/* Parse a request in chunks of `step` bytes. */
int oracle_parse_request(struct tg_request_parser *request, enum tg_api api, const char *body, size_t length,
                         size_t step, struct tg_error *err);

/* The body with tg_request_rewrite()'s edits applied. */
GString *oracle_rewrite_request(const struct tg_request_parser *request, const char *body,
                                const struct tg_request_grant *grant);

/*
 * The result does not depend on the chunking, json-c accepts whatever the meter accepts, and a rewrite
 * changes only the granted and the disallowed fields. Returns true if the meter accepted `body`.
 */
bool oracle_check_request(enum tg_api api, const char *body, size_t length, size_t step);

struct oracle_response {
    struct tg_token_usage count;
    bool ended, failed;
    GString *out;
};

/* Filter a response in one chunk of `first` bytes, then chunks of `step`. The caller frees `out`. */
struct oracle_response oracle_filter_response(const struct tg_request_params *params, bool streamed,
                                              const char *data, size_t length, size_t first, size_t step);

/* Usage and output do not depend on the chunking, and a terminator after the first chunk is valid JSON. */
void oracle_check_response(const struct tg_request_params *params, bool streamed, const char *data,
                           size_t length, size_t first, size_t step);
