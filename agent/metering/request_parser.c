#include "agent/metering/request_parser.h"

#include "lib/base/text.h"
#include "lib/json/tokenizer.h"
#include "lib/json/writer.h"
#include "lib/policy/units.h"
#include "lib/protocol/traceparent.h"

#include <errno.h>
#include <inttypes.h>

#define ESCAPE_LENGTH 6 /* \uXXXX, for as little as one byte */

#define REFUSE_INVALID(parser, dimension, ...)                                                               \
    tg_refuse((parser)->refusal, TG_INVALID_REQUEST, TG_SCOPE_GLOBAL, dimension, __VA_ARGS__)

/* A json-c tree would dominate the cost of a request, so json-c only decodes strings that have escapes. */
struct parser {
    struct tg_tokenizer tokenizer;
    struct tg_token token;
    const char *line;
    struct tg_parsed_request *parsed;
    struct tg_refusal *refusal;
};

struct member {
    const char *name;
    size_t name_length;
    bool (*parse)(struct parser *parser, const struct member *member, void *value);
    size_t offset;
    int64_t min, max;
};

/* Copy the current string or key into parsed->text. NULL for another token, over `max` bytes, or with a NUL.
 */
static const char *copy_string(struct parser *parser, size_t max, size_t *length)
{
    const struct tg_token *token = &parser->token;
    struct tg_parsed_request *parsed = parser->parsed;
    g_autoptr(json_object) unescaped = NULL;
    const char *text = token->text;

    if ((token->kind != TG_TOKEN_STRING && token->kind != TG_TOKEN_KEY) || token->more ||
        token->length > ESCAPE_LENGTH * max)
        return NULL;
    *length = token->length;
    if (memchr(text, '\\', *length)) {
        g_autofree char *quoted = g_strndup(parser->line + token->start, token->end - token->start);

        text = json_object_get_string(unescaped = json_tokener_parse(quoted));
        *length = json_object_get_string_len(unescaped);
    }
    if (!text || *length > max || *length >= sizeof(parsed->text) - parsed->text_used ||
        memchr(text, '\0', *length))
        return NULL;

    char *copy = parsed->text + parsed->text_used;

    *(char *)mempcpy(copy, text, *length) = '\0';
    parsed->text_used += *length + 1;
    return copy;
}

static bool parse_text(struct parser *parser, const struct member *member, void *value)
{
    size_t length;
    const char *text = copy_string(parser, member->max, &length);

    if (!text || !tg_text_is_printable(text, length))
        return REFUSE_INVALID(parser, member->name,
                              "%s must be text of at most %" PRId64 " bytes, with no control characters",
                              member->name, member->max);
    *(const char **)value = length ? text : NULL;
    return true;
}

/* A malformed key becomes "", which is unknown; it must never be treated as an absent key. */
static bool parse_api_key(struct parser *parser, const struct member *member, void *value)
{
    *(const char **)value = copy_string(parser, TG_KEY_MAX, &(size_t){}) ?: "";
    return parser->token.kind == TG_TOKEN_STRING ||
           REFUSE_INVALID(parser, member->name, "%s must be text", member->name);
}

static bool parse_number(struct parser *parser, const struct member *member, void *value)
{
    int64_t number;

    if (!tg_token_to_integer(&parser->token, &number) || number < member->min || number > member->max)
        return REFUSE_INVALID(parser, member->name, "%s must be a whole number from %" PRId64 " to %" PRId64,
                              member->name, member->min, member->max);
    *(int64_t *)value = number;
    return true;
}

static bool parse_flag(struct parser *parser, const struct member *member, void *value)
{
    *(bool *)value = parser->token.kind == TG_TOKEN_TRUE;
    return *(bool *)value || parser->token.kind == TG_TOKEN_FALSE ||
           REFUSE_INVALID(parser, member->name, "%s must be true or false", member->name);
}

static bool parse_outcome(struct parser *parser, const struct member *member, void *value)
{
    int outcome = tg_text_find(tg_outcome_names, TG_OUTCOMES, copy_string(parser, TG_ID_MAX, &(size_t){}));

    *(enum tg_outcome *)value = MAX(outcome, 0);
    return outcome >= 0 ||
           REFUSE_INVALID(parser, member->name,
                          "outcome must be completed, aborted, failed, rejected or interrupted");
}

static bool parse_endpoint(struct parser *parser, const struct member *member, void *value)
{
    struct tg_error err;

    return tg_endpoint_parse(copy_string(parser, TG_ID_MAX, &(size_t){}) ?: "", value, &err) == 0 ||
           REFUSE_INVALID(parser, member->name,
                          "%s must be an address and port, such as 192.0.2.1:443 or [2001:db8::1]:443",
                          member->name);
}

/* W3C Trace Context requires that a malformed header be ignored. */
static bool parse_traceparent(struct parser *parser, const struct member *, void *value)
{
    size_t used = parser->parsed->text_used;

    tg_traceparent_parse(copy_string(parser, TG_ID_MAX, &(size_t){}), value);
    parser->parsed->text_used = used;
    return true;
}

/* Any JSON value, kept verbatim. It ends at the request's next member or closing brace. */
static bool parse_result(struct parser *parser, const struct member *, void *value)
{
    struct tg_slice *result = value;
    struct tg_tokenizer lookahead = parser->tokenizer;
    struct tg_token next;

    while (tg_tokenizer_next(&lookahead, &next))
        if (next.depth == 0 || (next.depth == 1 && next.kind == TG_TOKEN_KEY)) {
            *result = (struct tg_slice){parser->line + parser->token.start, next.start - parser->token.start};
            while (strchr(", \t\r", result->text[result->length - 1]))
                result->length--;
            /* Invalid UTF-8 would make a later reply unparsable. The charge still applies. */
            if (lookahead.non_ascii && !g_utf8_validate_len(result->text, result->length, NULL))
                *result = (struct tg_slice){};
            break;
        }
    return true;
}

static bool parse_members(struct parser *parser, const struct member *members, bool strict);

#define MEMBER(name, parse, field, ...)                                                                      \
    {name, sizeof(name) - 1, parse, offsetof(struct tg_parsed_request, field), __VA_ARGS__}
#define TEXT(name, field, limit) MEMBER(name, parse_text, field, .max = (limit))
#define NUMBER(name, field, minimum, maximum) MEMBER(name, parse_number, field, minimum, maximum)
#define OTHER(name, parse, field) MEMBER(name, parse, field, .min = 0)

static bool parse_budget(struct parser *parser, const struct member *member, void *value)
{
    static const struct member budget_members[] = {
        NUMBER("calls", request.budget.calls, 0, TG_AMOUNT_MAX),
        NUMBER("tokens", request.budget.tokens, 0, TG_AMOUNT_MAX),
        NUMBER("depth", request.budget.depth, 0, TG_AMOUNT_MAX),
        {},
    };

    if (parser->token.kind != TG_TOKEN_OBJECT)
        return parse_number(parser, member, value);
    /* Strict, because a misspelt limit would otherwise mean no limit. */
    return parse_members(parser, budget_members, true) ||
           REFUSE_INVALID(parser, member->name,
                          "budget has only calls, tokens and depth, each a whole number");
}

static const struct member request_members[] = {
    TEXT("op", op, TG_ID_MAX),
    TEXT("call", request.labels.call, TG_ID_MAX),
    TEXT("tenant", request.labels.tenant, TG_ID_MAX),
    TEXT("model", request.labels.model, TG_ID_MAX),
    NUMBER("input_tokens", request.tokens.input, 0, TG_TOKENS_MAX),
    NUMBER("output_tokens", request.tokens.output, 0, TG_TOKENS_MAX),
    NUMBER("max_tokens", request.max_tokens, 0, TG_TOKENS_MAX),
    NUMBER("admitted_at", request.admitted_at, 1, TG_AMOUNT_MAX),
    NUMBER("cached_tokens", request.tokens.cached, 0, TG_TOKENS_MAX),
    OTHER("api_key", parse_api_key, api_key),
    TEXT("key_id", request.labels.key_id, TG_ID_MAX),
    TEXT("type", request.labels.type, TG_ID_MAX),
    NUMBER("n", request.choice_count, 1, TG_CHOICES_MAX),
    TEXT("digest", request.digest, TG_KEY_MAX),
    NUMBER("retry", request.retry, 0, TG_TOKENS_MAX),
    OTHER("client", parse_endpoint, client),
    OTHER("server", parse_endpoint, server),
    NUMBER("connection", connection_id, 1, TG_AMOUNT_MAX),
    OTHER("proxied", parse_flag, proxied),
    OTHER("finite", parse_flag, request.requires_max_tokens),
    OTHER("estimated", parse_flag, request.estimated),
    OTHER("patient", parse_flag, defer_commit),
    OTHER("outcome", parse_outcome, request.outcome),
    NUMBER("ttl_ms", request.ttl_ms, 1, TG_TTL_MAX_MS),
    TEXT("session", request.labels.session, TG_ID_MAX),
    TEXT("task", request.labels.task, TG_ID_MAX),
    TEXT("parent", request.labels.parent, TG_ID_MAX),
    TEXT("trace", request.labels.trace, TG_ID_MAX),
    OTHER("traceparent", parse_traceparent, request.trace_parent),
    NUMBER("first_token_ms", request.first_token_ms, 0, TG_TOKENS_MAX),
    MEMBER("budget", parse_budget, request.budget.tokens, 0, TG_AMOUNT_MAX),
    TEXT("idempotency_key", request.idempotency_key, TG_KEY_MAX),
    NUMBER("refused_at", request.refused_at, 1, TG_AMOUNT_MAX),
    OTHER("peer", parse_endpoint, peer),
    OTHER("forwarded", parse_flag, forwarded),
    TEXT("owner", owner, TG_ID_MAX),
    OTHER("precheck", parse_flag, precheck),
    OTHER("result", parse_result, request.result),
    {},
};

static const struct member *find_member(struct parser *parser, const struct member *member)
{
    size_t length = parser->token.length, used = parser->parsed->text_used;
    const char *name = parser->token.text;

    if (memchr(name, '\\', length))
        name = copy_string(parser, TG_ID_MAX, &length);
    parser->parsed->text_used = used;
    for (; name && member->name; member++)
        if (member->name_length == length && member->name[0] == name[0] &&
            memcmp(member->name, name, length) == 0)
            return member;
    return NULL;
}

/* Parse the rest of the current object. null means absent; with `strict`, an unknown member is invalid. */
static bool parse_members(struct parser *parser, const struct member *members, bool strict)
{
    struct tg_token *token = &parser->token;
    unsigned depth = token->depth;
    bool valid = true;

    while (tg_tokenizer_next(&parser->tokenizer, token) &&
           (token->kind != TG_TOKEN_END || token->depth > depth)) {
        if (token->kind != TG_TOKEN_KEY || token->depth != depth + 1)
            continue;

        const struct member *member = find_member(parser, members);

        if (member && tg_tokenizer_next(&parser->tokenizer, token) && token->kind != TG_TOKEN_NULL)
            valid &= member->parse(parser, member, (char *)parser->parsed + member->offset);
        valid &= member || !strict;
    }
    return valid;
}

static void reset_request(struct tg_parsed_request *parsed)
{
    memset(parsed, 0, offsetof(struct tg_parsed_request, text));
    parsed->request = (struct tg_request)TG_REQUEST_INIT;
}

bool tg_parse_request(const char *line, size_t length, struct tg_parsed_request *parsed,
                      struct tg_refusal *refusal)
{
    const struct tg_tokens *tokens = &parsed->request.tokens;
    struct parser parser = {.line = line, .parsed = parsed, .refusal = refusal};

    reset_request(parsed);
    if (!line)
        return REFUSE_INVALID(&parser, "line", "the line is longer than %d bytes", TG_LINE_MAX);
    tg_tokenizer_feed(&parser.tokenizer, line, length);
    if (!tg_tokenizer_next(&parser.tokenizer, &parser.token) || parser.token.kind != TG_TOKEN_OBJECT)
        return REFUSE_INVALID(&parser, "line", "the line is not a JSON object");

    bool valid = parse_members(&parser, request_members, false);

    if (tg_tokenizer_next(&parser.tokenizer, &parser.token) || !tg_tokenizer_is_complete(&parser.tokenizer)) {
        reset_request(parsed);
        if (parser.tokenizer.error == -ELOOP)
            return REFUSE_INVALID(&parser, "line", "the line nests more than %d deep", TG_JSON_MAX_DEPTH);
        return REFUSE_INVALID(&parser, "line", "the line is not JSON at byte %zu",
                              (parser.tokenizer.error ? parser.tokenizer.start : length) + 1);
    }
    if (valid && tokens->input != TG_UNSET && tokens->cached > tokens->input)
        return REFUSE_INVALID(&parser, "cached_tokens",
                              "cached_tokens is a part of input_tokens, and cannot be more");
    return valid;
}
