#include "lib/protocol/reply.h"

#include "lib/base/text.h"
#include "lib/json/tokenizer.h"

#include <errno.h>

enum path_id {
    ROOT,
    IGNORED,
    ERROR,
    LIMITS,
    REQUESTS,
    TOKENS,
    BUDGET,
    OP,
    CODE,
    FIRST_STRING,
    CALL = FIRST_STRING,
    TENANT,
    KEY_ID,
    MODEL,
    TYPE,
    FIRST_FLAG,
    OK = FIRST_FLAG,
    OBSERVE,
    STOP,
    STOP_REPETITION,
    FIRST_NUMBER,
    MAX_TOKENS = FIRST_NUMBER,
    ADMITTED_AT,
    HELD,
    CHARGED,
    REQUESTS_LIMIT,
    REQUESTS_REMAINING,
    REQUESTS_RESET,
    TOKENS_LIMIT,
    TOKENS_REMAINING,
    TOKENS_RESET,
};

static const struct tg_json_path_rule rules[] = {
    TG_PATH_RULE(ROOT, "op", OP),
    TG_PATH_RULE(ROOT, "call", CALL),
    TG_PATH_RULE(ROOT, "ok", OK),
    TG_PATH_RULE(ROOT, "tenant", TENANT),
    TG_PATH_RULE(ROOT, "model", MODEL),
    TG_PATH_RULE(ROOT, "max_tokens", MAX_TOKENS),
    TG_PATH_RULE(ROOT, "held", HELD),
    TG_PATH_RULE(ROOT, "charged", CHARGED),
    TG_PATH_RULE(ROOT, "admitted_at", ADMITTED_AT),
    TG_PATH_RULE(ROOT, "type", TYPE),
    TG_PATH_RULE(ROOT, "key_id", KEY_ID),
    TG_PATH_RULE(ROOT, "limits", LIMITS),
    TG_PATH_RULE(LIMITS, "requests", REQUESTS),
    TG_PATH_RULE(LIMITS, "tokens", TOKENS),
    TG_PATH_RULE(REQUESTS, "limit", REQUESTS_LIMIT),
    TG_PATH_RULE(REQUESTS, "remaining", REQUESTS_REMAINING),
    TG_PATH_RULE(REQUESTS, "reset_ms", REQUESTS_RESET),
    TG_PATH_RULE(TOKENS, "limit", TOKENS_LIMIT),
    TG_PATH_RULE(TOKENS, "remaining", TOKENS_REMAINING),
    TG_PATH_RULE(TOKENS, "reset_ms", TOKENS_RESET),
    TG_PATH_RULE(ROOT, "observe", OBSERVE),
    TG_PATH_RULE(ROOT, "stop", STOP),
    TG_PATH_RULE(ROOT, "stop_repetition", STOP_REPETITION),
    TG_PATH_RULE(ROOT, "budget", BUDGET),
    TG_PATH_RULE(ROOT, "code", CODE),
    TG_PATH_RULE(ROOT, "error", ERROR),
    TG_PATH_RULE(ERROR, "code", CODE),
    {},
};

#define FIELD(name) offsetof(struct tg_protocol_reply, name)

static const uint16_t field_offsets[] = {
    [CALL] = FIELD(call),
    [TENANT] = FIELD(tenant),
    [KEY_ID] = FIELD(key_id),
    [MODEL] = FIELD(model),
    [TYPE] = FIELD(type),
    [OK] = FIELD(ok),
    [OBSERVE] = FIELD(observe),
    [STOP] = FIELD(stop),
    [STOP_REPETITION] = FIELD(stop_repetition),
    [MAX_TOKENS] = FIELD(max_tokens),
    [ADMITTED_AT] = FIELD(admitted_at),
    [HELD] = FIELD(held),
    [CHARGED] = FIELD(charged),
    [REQUESTS_LIMIT] = FIELD(requests.limit),
    [REQUESTS_REMAINING] = FIELD(requests.remaining),
    [REQUESTS_RESET] = FIELD(requests.reset_ms),
    [TOKENS_LIMIT] = FIELD(tokens.limit),
    [TOKENS_REMAINING] = FIELD(tokens.remaining),
    [TOKENS_RESET] = FIELD(tokens.reset_ms),
};

/* The index of a string token in `names`, or `fallback`. */
static int find_name(const struct tg_token *token, const char *line, const char *const *names, int count,
                     int fallback)
{
    char name[32] = "";

    tg_token_decode_text(token, line, name, sizeof(name));

    int index = tg_text_find(names, count, name);

    return index < 0 ? fallback : index;
}

static void store_value(struct tg_protocol_reply *reply, const struct tg_token *token)
{
    void *field = (char *)reply + field_offsets[token->path_id];
    bool is_string = token->kind == TG_TOKEN_STRING && !token->more;

    if (token->path_id >= FIRST_NUMBER) {
        if (token->kind == TG_TOKEN_NUMBER)
            tg_token_to_integer(token, field);
    } else if (token->path_id >= FIRST_FLAG) {
        *(bool *)field = token->kind == TG_TOKEN_TRUE;
    } else if (is_string && token->path_id >= FIRST_STRING) {
        tg_token_decode_text(token, reply->line, field, TG_ID_MAX + 1);
    } else if (is_string && token->path_id == OP) {
        reply->op = find_name(token, reply->line, tg_op_names, TG_OP_COUNT, TG_OP_COUNT);
    } else if (is_string && token->path_id == CODE) {
        reply->code = find_name(token, reply->line, tg_code_names, TG_CODES, TG_FORBIDDEN);
    }
}

int tg_protocol_parse_reply(struct tg_protocol_reply *reply, const char *line, size_t length)
{
    struct tg_tokenizer tokenizer;
    struct tg_token token;

    *reply = (struct tg_protocol_reply){
        .line = line,
        .length = length,
        .op = TG_OP_COUNT,
        .max_tokens = TG_UNSET,
        .admitted_at = TG_UNSET,
        .held = TG_UNSET,
        .charged = TG_UNSET,
        .requests = {TG_UNSET, TG_UNSET, TG_UNSET},
        .tokens = {TG_UNSET, TG_UNSET, TG_UNSET},
    };
    tg_tokenizer_reset(&tokenizer);
    tg_tokenizer_feed(&tokenizer, line, length);
    while (tg_tokenizer_next(&tokenizer, &token))
        if (token.kind == TG_TOKEN_KEY)
            reply->has_budget |= tg_tokenizer_match_key(&tokenizer, &token, rules, IGNORED) == BUDGET;
        else
            store_value(reply, &token);
    return tg_tokenizer_is_complete(&tokenizer) ? 0 : -EPROTO;
}

json_object *tg_protocol_reply_to_json(const struct tg_protocol_reply *reply)
{
    g_autofree char *text = g_strndup(reply->line, reply->length);

    return json_tokener_parse(text);
}

char *tg_protocol_reply_dup_budget(const struct tg_protocol_reply *reply)
{
    if (!reply->has_budget)
        return NULL;

    g_autoptr(json_object) json = tg_protocol_reply_to_json(reply);

    return g_strdup(
        json_object_to_json_string_ext(json_object_object_get(json, "budget"), JSON_C_TO_STRING_PLAIN));
}
