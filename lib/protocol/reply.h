/*
 * Parser of control protocol replies. The fields that every call needs are read without allocating, because a
 * json-c tree would add a fifth to the cost of a request. Refusal details and budgets come from the tree.
 */
#pragma once

#include "lib/json/writer.h"
#include "lib/protocol/request.h"

struct tg_reply_rate_limit {
    int64_t limit, remaining, reset_ms;
};

/* An absent string is "", and an absent number is TG_UNSET. */
struct tg_protocol_reply {
    const char *line; /* borrowed, and not NUL-terminated */
    size_t length;
    enum tg_op op;     /* TG_OP_COUNT if it is null or unknown */
    enum tg_code code; /* of a refusal or a stop; a code that this build does not know is TG_FORBIDDEN */
    bool ok, observe, stop, stop_repetition, has_budget;
    int64_t max_tokens, admitted_at, held, charged;
    struct tg_reply_rate_limit requests, tokens;
    char call[TG_ID_MAX + 1], tenant[TG_ID_MAX + 1], key_id[TG_ID_MAX + 1], model[TG_ID_MAX + 1],
        type[TG_ID_MAX + 1];
};

/* Returns -EPROTO if `line` is not JSON. */
[[nodiscard]] int tg_protocol_parse_reply(struct tg_protocol_reply *reply, const char *line, size_t length);

/* Parse all of reply->line, which must still be valid. The caller owns the result. */
json_object *tg_protocol_reply_to_json(const struct tg_protocol_reply *reply);

/* The reply's `budget` member as JSON text for g_free(), or NULL. reply->line must still be valid. */
char *tg_protocol_reply_dup_budget(const struct tg_protocol_reply *reply);
