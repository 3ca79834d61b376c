#include "gateway/meter/request_parser.h"

#include "gateway/meter/allow_list.h"

#include <errno.h>
#include <glib.h>
#include <string.h>

/* Path ids for the tokenizer: every enum tg_body_field, and these. */
enum {
    ROOT = TG_BODY_ROOT,
    CONTENT = TG_BODY_FIELD_COUNT, /* messages, which may contain media */
    MEDIA_SOURCE,                  /* an object that wraps media */
    MEDIA,                         /* a URL or base64 data */
    OPAQUE,                        /* encrypted or signed data, which is far longer than its tokens */
    PROMPT_EMBEDS,                 /* base64 tensors, each of which is a prompt */
    TEMPLATE_VARIABLES,
    TOOL_TYPE,
    IGNORED,        /* not part of the prompt */
    STORED_CONTEXT, /* refers to input that the server has stored */
    TEXT,
};

#define MEDIA_SAMPLE_BYTES 256
#define OPAQUE_BYTES_PER_TEXT_BYTE 16
#define TOOL_DEPTH 2               /* of an element of `tools` */
#define PART_KEY_DEPTH 5           /* of a key in messages[].content[] */
#define MAX_OUTPUT_LIMIT INT32_MAX /* servers store it in an int, where more would wrap to "unlimited" */

static const struct tg_json_path_rule field_rules[] = {
    TG_PATH_RULE(ROOT, "model", TG_BODY_MODEL),
    TG_PATH_RULE(ROOT, "messages", CONTENT),
    TG_PATH_RULE(ROOT, "input", CONTENT),
    TG_PATH_RULE(ROOT, "prompt", TG_BODY_PROMPT),
    TG_PATH_RULE(ROOT, "max_tokens", TG_BODY_MAX_TOKENS),
    TG_PATH_RULE(ROOT, "max_completion_tokens", TG_BODY_MAX_COMPLETION_TOKENS),
    TG_PATH_RULE(ROOT, "max_output_tokens", TG_BODY_MAX_OUTPUT_TOKENS),
    TG_PATH_RULE(ROOT, "max_new_tokens", TG_BODY_MAX_NEW_TOKENS),
    TG_PATH_RULE(ROOT, "n_predict", TG_BODY_N_PREDICT),
    TG_PATH_RULE(ROOT, "n", TG_BODY_N),
    TG_PATH_RULE(ROOT, "n_cmpl", TG_BODY_N_CMPL),
    TG_PATH_RULE(ROOT, "best_of", TG_BODY_BEST_OF),
    TG_PATH_RULE(ROOT, "stream", TG_BODY_STREAM),
    TG_PATH_RULE(ROOT, "stream_options", TG_BODY_STREAM_OPTIONS),
    TG_PATH_RULE(ROOT, "background", TG_BODY_BACKGROUND),
    TG_PATH_RULE(ROOT, "previous_response_id", STORED_CONTEXT),
    TG_PATH_RULE(ROOT, "conversation", STORED_CONTEXT),
    TG_PATH_RULE(ROOT, "tools", TG_BODY_TOOLS),
    TG_PATH_RULE(ROOT, "thinking", TG_BODY_THINKING),
    TG_PATH_RULE(ROOT, "min_tokens", TG_BODY_MIN_TOKENS),
    TG_PATH_RULE(ROOT, "timings_per_token", TG_BODY_TIMINGS_PER_TOKEN),
    TG_PATH_RULE(ROOT, "return_progress", TG_BODY_RETURN_PROGRESS),
    TG_PATH_RULE(ROOT, "prompt_embeds", PROMPT_EMBEDS),
    TG_PATH_RULE(ROOT, "chat_template_kwargs", TEMPLATE_VARIABLES),
    TG_PATH_RULE(TG_BODY_THINKING, "budget_tokens", TG_BODY_BUDGET_TOKENS),
    TG_PATH_RULE(TG_BODY_STREAM_OPTIONS, "include_usage", TG_BODY_INCLUDE_USAGE),
    TG_PATH_RULE(TG_BODY_STREAM_OPTIONS, "continuous_usage_stats", TG_BODY_CONTINUOUS_USAGE),
    {},
};

static const struct tg_json_path_rule media_rules[] = {
    TG_PATH_RULE(CONTENT, "image_url", MEDIA),
    TG_PATH_RULE(CONTENT, "audio_url", MEDIA),
    TG_PATH_RULE(CONTENT, "video_url", MEDIA),
    TG_PATH_RULE(CONTENT, "file_data", MEDIA),
    TG_PATH_RULE(CONTENT, "input_audio", MEDIA_SOURCE),
    TG_PATH_RULE(CONTENT, "source", MEDIA_SOURCE),
    TG_PATH_RULE(CONTENT, "image_embeds", MEDIA),
    TG_PATH_RULE(CONTENT, "audio_embeds", MEDIA),
    TG_PATH_RULE(CONTENT, "encrypted_content", OPAQUE),
    TG_PATH_RULE(CONTENT, "signature", OPAQUE),
    TG_PATH_RULE(CONTENT, "data", OPAQUE),
    TG_PATH_RULE(CONTENT, "result", OPAQUE),
    TG_PATH_RULE(CONTENT, "input", TEXT), /* a tool call's arguments are text, whatever their keys */
    TG_PATH_RULE(CONTENT, "arguments", TEXT),
    TG_PATH_RULE(MEDIA, "url", MEDIA),
    TG_PATH_RULE(MEDIA_SOURCE, "url", MEDIA),
    TG_PATH_RULE(MEDIA_SOURCE, "data", MEDIA),
    {},
};

const char *tg_body_field_get_name(enum tg_body_field field)
{
    const struct tg_json_path_rule *rule = field_rules;

    while (rule->key && rule->to != field)
        rule++;
    return rule->key;
}

void tg_request_parser_init(struct tg_request_parser *parser, enum tg_api api, const char *const *pass_fields)
{
    memset(parser, 0, offsetof(struct tg_request_parser, tokenizer));
    parser->api = api;
    parser->pass_fields = pass_fields;
    tg_change_list_reset(&parser->removed_names);
    tg_tokenizer_reset(&parser->tokenizer);
}

/* Case-fold `key` as Go servers do ("ſ" is "s", the Kelvin sign is "k"). False if it is lower-case ASCII. */
static bool fold_case(char *key)
{
    bool is_folded = true;

    for (const char *c = key; *c; c++)
        is_folded &= !g_ascii_isupper(*c) && (uint8_t)*c < 0x80;
    if (is_folded)
        return false;
    g_autofree char *folded = g_utf8_casefold(key, -1);
    g_strlcpy(key, folded, strlen(key) + 1);
    return true;
}

/* The offset of the comma or opening bracket before the key or element at `start`. */
static size_t find_separator(const char *body, size_t start)
{
    while (g_ascii_isspace(body[--start]))
        ;
    return start;
}

/* Start a removal at the key or element at `start`. It takes the comma before it, if something is kept there.
 */
static int begin_removal(struct tg_request_parser *parser, const char *body, size_t start,
                         struct tg_error *err)
{
    size_t separator = find_separator(body, start);
    size_t previous_end = parser->removal_count ? parser->removals[parser->removal_count - 1].end : 0;

    parser->removal_is_leading =
        body[separator] != ',' || (parser->removal_is_leading && previous_end == start);
    if (!parser->removal_is_leading)
        start = separator;
    if (start == previous_end)
        return 0;
    if (parser->removal_count == TG_BODY_MAX_REMOVALS)
        return tg_fail(err, -EINVAL,
                       "the body has more than %d fields that this server does not accept: %.300s",
                       TG_BODY_MAX_REMOVALS, parser->removed_names.text);
    parser->removals[parser->removal_count++] = (struct tg_byte_range){start, 0};
    return 0;
}

static int remove_field(struct tg_request_parser *parser, const char *body, const struct tg_token *key,
                        const char *name, struct tg_error *err)
{
    tg_change_list_add(&parser->removed_names, name, strlen(name));
    parser->tokenizer.path_id = IGNORED;
    parser->removed_key_depth = key->depth;
    return begin_removal(parser, body, key->start, err);
}

/* Arrays produce no end token, so a removed field ends at the next key or at its object's closing brace. */
static void end_removed_field(struct tg_request_parser *parser, const char *body,
                              const struct tg_token *token)
{
    bool is_key = token->kind == TG_TOKEN_KEY;

    if (is_key ? token->depth != parser->removed_key_depth
               : token->kind != TG_TOKEN_END || token->depth + 1 != parser->removed_key_depth)
        return;
    parser->removals[parser->removal_count - 1].end =
        is_key && !parser->removal_is_leading ? find_separator(body, token->start) : token->start;
    parser->removed_key_depth = 0;
}

/* A key of the body, or of `stream_options`, `thinking` or `chat_template_kwargs`. */
static int parse_field_key(struct tg_request_parser *parser, const char *body, const struct tg_token *key,
                           struct tg_error *err)
{
    char path[TG_CHANGE_NAME_MAX + 1], folded[sizeof(path)];
    char *name = stpcpy(path, key->path_id == TEMPLATE_VARIABLES ? "chat_template_kwargs." : "");

    if (++parser->field_count > TG_BODY_MAX_FIELDS)
        return tg_fail(err, -EINVAL, "the body has more than %d members", TG_BODY_MAX_FIELDS);
    tg_token_decode_text(key, body, name, sizeof(path) - (name - path));

    struct tg_token decoded = {.path_id = key->path_id, .text = folded};

    g_strlcpy(folded, name, sizeof(folded));
    bool was_folded = fold_case(folded);
    decoded.length = strlen(folded);
    uint8_t field = tg_tokenizer_match_key(&parser->tokenizer, &decoded, field_rules, TEXT);
    if (field < TG_BODY_FIELD_COUNT && was_folded)
        return tg_fail(err, -EINVAL, "`%s` must be written in lower case", folded);
    if (field < TG_BODY_FIELD_COUNT && parser->fields[field].end)
        return tg_fail(err, -EINVAL, "`%s` is given twice", name);

    /* Every field in `field_rules` is allowed, which saves searching the allow-list for the most common ones.
     */
    bool is_filtered =
        (key->path_id == ROOT || key->path_id == TEMPLATE_VARIABLES) && (field == TEXT || was_folded);
    enum tg_field_class class =
        is_filtered ? tg_classify_body_field(path, parser->pass_fields) : TG_FIELD_OPTION;

    if (class == TG_FIELD_REMOVED)
        return remove_field(parser, body, key, path, err);
    if (class == TG_FIELD_OPTION && field == TEXT)
        parser->tokenizer.path_id = IGNORED;
    if (key->path_id < TG_BODY_FIELD_COUNT)
        parser->fields[key->path_id].is_empty_object = false;
    return 0;
}

/* Whether `key` spells the ASCII `word` in any letter case, with or without \u escapes. It allocates nothing.
 */
static bool is_key_equal(const struct tg_token *key, const char *word)
{
    const char *next = key->text, *end = next + key->length;

    for (; next < end && *word; word++) {
        bool escaped = end - next >= 6 && memcmp(next, "\\u00", 4) == 0;
        int c = escaped ? g_ascii_xdigit_value(next[4]) * 16 + g_ascii_xdigit_value(next[5]) : *next;

        if (g_ascii_tolower((char)c) != *word)
            return false;
        next += escaped ? 6 : 1;
    }
    return next == end && !*word;
}

/* vLLM caches media under a content part's `uuid`, for all tenants: one could read or replace another's
 * image. */
static bool is_media_cache_key(const struct tg_request_parser *parser, const struct tg_token *key)
{
    return key->depth == PART_KEY_DEPTH && parser->tokenizer.open[1].path_id == CONTENT &&
           !parser->tokenizer.open[PART_KEY_DEPTH - 2].object && is_key_equal(key, "uuid");
}

static int parse_key(struct tg_request_parser *parser, const char *body, const struct tg_token *key,
                     struct tg_error *err)
{
    uint8_t parent = key->path_id;

    if (parent == ROOT || (key->depth == 2 && (parent == TG_BODY_STREAM_OPTIONS ||
                                               parent == TG_BODY_THINKING || parent == TEMPLATE_VARIABLES)))
        return parse_field_key(parser, body, key, err);
    if (parent == IGNORED)
        return 0;
    if (is_media_cache_key(parser, key) &&
        tg_classify_body_field("uuid", parser->pass_fields) == TG_FIELD_REMOVED)
        return remove_field(parser, body, key, "uuid", err);
    parser->input.text_bytes += key->length;
    tg_tokenizer_match_key(&parser->tokenizer, key, media_rules,
                           parent == CONTENT || parent == MEDIA_SOURCE ? CONTENT
                           : parent == MEDIA                           ? OPAQUE
                                                                       : TEXT);
    if (parent != TG_BODY_TOOLS || key->depth != TOOL_DEPTH + 1 || !is_key_equal(key, "type"))
        return 0;
    if (parser->tool.has_type)
        return tg_fail(err, -EINVAL, "a tool's `type` is given twice");
    parser->tool.has_type = true;
    parser->tokenizer.path_id = TOOL_TYPE;
    return 0;
}

/* Only the Responses and Messages APIs have tools that the server runs. */
static void check_tool_type(struct tg_request_parser *parser, const char *body, const struct tg_token *type)
{
    char path[TG_CHANGE_NAME_MAX + 1] = "tools.";

    if (type->kind != TG_TOKEN_STRING || type->depth != TOOL_DEPTH + 1 ||
        (parser->api != TG_API_RESPONSES && parser->api != TG_API_MESSAGES))
        return;
    /* No type needs an escape, and decoding one for each of many tools would be slow. */
    if (!memchr(body + type->start, '\\', type->end - type->start))
        tg_token_decode_text(type, body, path + strlen(path), sizeof(path) - strlen(path));
    parser->tool.is_removed = !tg_is_tool_allowed(path, parser->pass_fields);
    if (parser->tool.is_removed)
        tg_change_list_add(&parser->removed_names, path, strlen(path));
}

/* `token` starts or ends an element of `tools`. */
static int track_tool(struct tg_request_parser *parser, const char *body, const struct tg_token *token,
                      struct tg_error *err)
{
    if (token->kind != TG_TOKEN_END) {
        if (parser->tool.is_removed && parser->removal_is_leading)
            parser->removals[parser->removal_count - 1].end = token->start;
        parser->tool = (typeof(parser->tool)){.start = token->start};
    } else if (parser->tool.is_removed) {
        if (begin_removal(parser, body, parser->tool.start, err))
            return -EINVAL;
        parser->removals[parser->removal_count - 1].end = token->end;
    }
    return 0;
}

/* Plain text can use the same field as a URL or base64 data. Sample the start and the whole for white space.
 */
static bool is_encoded(const char *body, const struct tg_token *token)
{
    size_t stride = (token->end - token->start) / MEDIA_SAMPLE_BYTES + 1;

    for (size_t i = token->start; i < token->end; i += i < token->start + MEDIA_SAMPLE_BYTES ? 1 : stride)
        if (!g_ascii_isgraph(body[i]))
            return false;
    return true;
}

static void measure_text(struct tg_request_parser *parser, const char *body, const struct tg_token *token)
{
    uint8_t field = token->depth > 1 ? parser->tokenizer.open[1].path_id : token->path_id;

    parser->input.text_bytes += token->size;
    tg_prompt_profile_add(&parser->input.profile, body + token->start + 1, token->end - token->start - 2,
                          field == CONTENT || field == TG_BODY_PROMPT);
}

static void measure_string(struct tg_request_parser *parser, const char *body, const struct tg_token *token)
{
    uint8_t path_id = token->path_id;

    parser->embedded_prompt_count += path_id == PROMPT_EMBEDS;
    if (path_id == PROMPT_EMBEDS || (path_id == MEDIA && is_encoded(body, token)))
        parser->input.media_count++;
    else if (path_id == OPAQUE && is_encoded(body, token))
        parser->input.text_bytes += token->size / OPAQUE_BYTES_PER_TEXT_BYTE;
    else
        measure_text(parser, body, token);
}

static void measure_input(struct tg_request_parser *parser, const char *body, const struct tg_token *token)
{
    struct tg_input_size *input = &parser->input;
    bool in_array = token->depth > 1 && !parser->tokenizer.open[1].object &&
                    !parser->tokenizer.open[token->depth - 1].object;

    if (token->path_id == TG_BODY_PROMPT && token->depth == 2 && in_array && token->kind != TG_TOKEN_NUMBER &&
        token->kind != TG_TOKEN_END)
        parser->prompt_count++;
    if (token->path_id == STORED_CONTEXT)
        input->has_stored_context |= token->kind != TG_TOKEN_NULL;
    else if (token->kind == TG_TOKEN_STRING)
        measure_string(parser, body, token);
    else if (token->kind == TG_TOKEN_NUMBER && in_array &&
             (token->path_id == TG_BODY_PROMPT || token->path_id == CONTENT))
        input->token_id_count++;
    else if (token->kind == TG_TOKEN_NUMBER && token->depth > 1)
        input->text_bytes += token->length;
}

static int parse_field_value(struct tg_request_parser *parser, const char *body, const struct tg_token *token,
                             struct tg_error *err)
{
    enum tg_body_field field = token->path_id;
    struct tg_json_range *range = &parser->fields[field];
    const char *expected;

    *range = (struct tg_json_range){token->start, token->end, token->kind, .is_empty_object = true};
    if (field == TG_BODY_ROOT)
        return token->kind == TG_TOKEN_OBJECT ? 0 : tg_fail(err, -EINVAL, "the body must be a JSON object");
    if (token->kind == TG_TOKEN_NULL || field >= TG_BODY_THINKING)
        return 0;
    if (field == TG_BODY_MODEL) {
        if (token->kind == TG_TOKEN_STRING &&
            tg_token_decode_text(token, body, parser->model, sizeof(parser->model)))
            return 0;
        expected = "a name of at most " G_STRINGIFY(TG_ID_MAX) " bytes";
    } else if (field <= TG_BODY_BEST_OF) {
        expected = tg_token_to_integer(token, &range->number) ? NULL : "an integer";
    } else if (field == TG_BODY_STREAM_OPTIONS) {
        expected = token->kind == TG_TOKEN_OBJECT ? NULL : "an object";
    } else {
        expected = token->kind == TG_TOKEN_TRUE || token->kind == TG_TOKEN_FALSE ? NULL : "true or false";
    }
    return expected ? tg_fail(err, -EINVAL, "`%s` must be %s", tg_body_field_get_name(field), expected) : 0;
}

static int parse_token(struct tg_request_parser *parser, const char *body, struct tg_token *token,
                       struct tg_error *err)
{
    if (parser->removed_key_depth)
        end_removed_field(parser, body, token);
    if (token->kind == TG_TOKEN_KEY)
        return parse_key(parser, body, token, err);
    if (token->path_id == IGNORED)
        return 0;
    if (token->kind == TG_TOKEN_STRING) {
        token->size += parser->string_bytes;
        parser->string_bytes = token->more ? token->size : 0;
        if (token->more)
            return 0;
    }
    if (token->path_id >= TG_BODY_PROMPT)
        measure_input(parser, body, token);
    if (token->path_id == TOOL_TYPE)
        check_tool_type(parser, body, token);
    if (token->path_id >= TG_BODY_FIELD_COUNT)
        return 0;
    if (token->path_id == TG_BODY_TOOLS && token->depth == TOOL_DEPTH)
        return track_tool(parser, body, token, err);
    if (token->path_id == TG_BODY_THINKING && token->kind == TG_TOKEN_END)
        parser->thinking_end = token->end;
    return parser->fields[token->path_id].end ? 0 : parse_field_value(parser, body, token, err);
}

/* A character that is split between two chunks is validated with the second. */
static int validate_utf8(struct tg_request_parser *parser, const char *body, size_t length,
                         struct tg_error *err)
{
    struct tg_tokenizer *tokenizer = &parser->tokenizer;
    const char *end = body + length;

    if (tokenizer->non_ascii)
        g_utf8_validate_len(body + parser->valid_utf8_bytes, length - parser->valid_utf8_bytes, &end);
    parser->valid_utf8_bytes = end - body;
    tokenizer->non_ascii = parser->valid_utf8_bytes < length;
    if (length - parser->valid_utf8_bytes >= 4 ||
        (tokenizer->non_ascii && tg_tokenizer_is_complete(tokenizer)))
        return tg_fail(err, -EINVAL, "the body is not UTF-8 at byte %zu", parser->valid_utf8_bytes);
    return 0;
}

int tg_request_parser_feed(struct tg_request_parser *parser, const char *body, size_t length,
                           struct tg_error *err)
{
    struct tg_tokenizer *tokenizer = &parser->tokenizer;
    struct tg_token token;

    tg_tokenizer_feed(tokenizer, body + tokenizer->fed_bytes, length - tokenizer->fed_bytes);
    while (tg_tokenizer_next(tokenizer, &token)) {
        int ret = parse_token(parser, body, &token, err);
        if (ret)
            return ret;
    }
    if (tokenizer->error == -ELOOP)
        return tg_fail(err, -EINVAL, "the body is nested more than %d deep", TG_JSON_MAX_DEPTH);
    if (tokenizer->error)
        return tg_fail(err, -EINVAL, "the body is not JSON at byte %zu", tokenizer->start);
    return validate_utf8(parser, body, length, err);
}

/* To llama.cpp a negative limit is unlimited, and 0 is one token. To Ollama 0 is unlimited. */
static int64_t find_output_limit(const struct tg_request_parser *parser)
{
    int64_t limit = TG_UNSET;

    for (int field = TG_BODY_FIRST_OUTPUT_LIMIT; field <= TG_BODY_LAST_OUTPUT_LIMIT; field++) {
        const struct tg_json_range *range = &parser->fields[field];
        if (range->kind == TG_TOKEN_NUMBER && range->number >= 0 &&
            (limit == TG_UNSET || range->number < limit))
            limit = CLAMP(range->number, 1, MAX_OUTPUT_LIMIT);
    }
    return limit;
}

int tg_request_parser_finish(struct tg_request_parser *parser, struct tg_error *err)
{
    const struct tg_json_range *fields = parser->fields;
    int64_t n = 1;

    if (!tg_tokenizer_is_complete(&parser->tokenizer))
        return tg_fail(err, -EINVAL, "the body is %s",
                       parser->tokenizer.fed_bytes ? "truncated JSON" : "empty");
    if (fields[TG_BODY_BACKGROUND].kind == TG_TOKEN_TRUE)
        return tg_fail(err, -EINVAL, "a `background` call cannot be metered; stream it instead");
    for (int field = TG_BODY_N; field <= TG_BODY_BEST_OF; field++)
        n = MAX(n, fields[field].number);
    if (n > 1 && !tg_api_has_choices(parser->api))
        return tg_fail(err, -EINVAL, "`n` must be 1 on this endpoint, got %" G_GINT64_FORMAT, n);
    if (fields[TG_BODY_PROMPT].end && fields[TG_BODY_PROMPT].kind != TG_TOKEN_NULL)
        parser->prompt_count = MAX(parser->prompt_count, 1);
    parser->prompt_count =
        parser->api == TG_API_COMPLETIONS ? MAX(parser->prompt_count + parser->embedded_prompt_count, 1) : 1;
    if (n > TG_CHOICES_MAX / parser->prompt_count)
        return tg_fail(err, -EINVAL,
                       "a call may request at most %d choices (`n` times the number of prompts)",
                       TG_CHOICES_MAX);
    parser->choice_count = n * parser->prompt_count;
    parser->max_tokens = parser->api == TG_API_EMBEDDINGS ? 0 : find_output_limit(parser);
    parser->stream = fields[TG_BODY_STREAM].kind == TG_TOKEN_TRUE;
    parser->include_usage = fields[TG_BODY_INCLUDE_USAGE].kind == TG_TOKEN_TRUE;
    return 0;
}
