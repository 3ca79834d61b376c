#include "tests/support/meter_oracle.h"

#include "gateway/meter/allow_list.h"
#include "lib/json/writer.h"

#include <string.h>

#define GRANTED_MODEL "a \"granted\" model"
#define GRANTED_MAX_TOKENS 7

int oracle_parse_request(struct tg_request_parser *request, enum tg_api api, const char *body, size_t length,
                         size_t step, struct tg_error *err)
{
    tg_request_parser_init(request, api, NULL);
    for (size_t received = 0; received < length;) {
        received += MIN(step, length - received);
        int ret = tg_request_parser_feed(request, body, received, err);
        if (ret)
            return ret;
    }
    return tg_request_parser_finish(request, err);
}

GString *oracle_rewrite_request(const struct tg_request_parser *request, const char *body,
                                const struct tg_request_grant *grant)
{
    g_autoptr(GString) text = g_string_new(NULL);
    GString *out = g_string_new(NULL);
    struct tg_body_edits edits;
    size_t offset = 0;

    tg_request_rewrite(request, grant, &edits, text);
    for (const struct tg_body_edit *edit = edits.items; edit < edits.items + edits.count;
         offset = edit++->end) {
        g_assert_cmpuint(edit->start, >=, offset);
        g_string_append_len(out, body + offset, edit->start - offset);
        g_string_append_len(out, text->str + edit->text_offset, edit->text_length);
    }
    return g_string_append_len(out, body + offset, request->tokenizer.fed_bytes - offset);
}

static json_object *parse_json(const char *text, size_t length)
{
    json_tokener *tokener = json_tokener_new_ex(TG_JSON_MAX_DEPTH + 2);

    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object *value = json_tokener_parse_ex(tokener, text, length);
    json_tokener_free(tokener);
    g_assert_nonnull(value);
    return value;
}

static void remove_fields(json_object *object, const char *prefix)
{
    if (!json_object_is_type(object, json_type_object))
        return;
    json_object_object_foreach(object, key, value)
    {
        g_autofree char *name = g_strconcat(prefix, key, NULL);

        if (tg_classify_body_field(name, NULL) == TG_FIELD_REMOVED)
            json_object_object_del(object, key);
        else if (strcmp(name, "chat_template_kwargs") == 0)
            remove_fields(value, "chat_template_kwargs.");
    }
}

/* `depth` is the number of containers around `value`. */
static void remove_media_cache_keys(json_object *value, int depth, bool in_array)
{
    for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_object_array_length(value);
         i++)
        remove_media_cache_keys(json_object_array_get_idx(value, i), depth + 1, true);
    if (!json_object_is_type(value, json_type_object))
        return;
    json_object_object_foreach(value, key, member)
    {
        if (depth == 4 && in_array && g_ascii_strcasecmp(key, "uuid") == 0)
            json_object_object_del(value, key);
        else
            remove_media_cache_keys(member, depth + 1, false);
    }
}

static bool is_server_tool(json_object *tool)
{
    if (!json_object_is_type(tool, json_type_object))
        return false;
    json_object_object_foreach(tool, key, value)
    {
        if (g_ascii_strcasecmp(key, "type") == 0 && json_object_is_type(value, json_type_string)) {
            g_autofree char *name = g_strconcat("tools.", json_object_get_string(value), NULL);
            return !tg_is_tool_allowed(name, NULL);
        }
    }
    return false;
}

static void apply_allow_list(enum tg_api api, json_object *tree)
{
    json_object *tools = json_object_object_get(tree, "tools");

    remove_fields(tree, "");
    remove_media_cache_keys(json_object_object_get(tree, "messages"), 1, false);
    remove_media_cache_keys(json_object_object_get(tree, "input"), 1, false);
    if ((api == TG_API_RESPONSES || api == TG_API_MESSAGES) && json_object_is_type(tools, json_type_array))
        for (size_t i = json_object_array_length(tools); i-- > 0;)
            if (is_server_tool(json_object_array_get_idx(tools, i)))
                json_object_array_del_idx(tools, i, 1);
}

static void lower_dependent_fields(json_object *tree)
{
    if (tg_json_get_int(tree, "min_tokens") > GRANTED_MAX_TOKENS)
        json_object_object_add(tree, "min_tokens", json_object_new_int(GRANTED_MAX_TOKENS));
    if (tg_json_get_int(json_object_object_get(tree, "thinking"), "budget_tokens") >= GRANTED_MAX_TOKENS)
        json_object_object_add(tree, "thinking", json_tokener_parse("{\"type\":\"disabled\"}"));
}

/* The reference implementation: the same edits on a json-c tree. */
static void edit_tree(const struct tg_request_parser *request, json_object *tree)
{
    int standard = request->api == TG_API_RESPONSES ? TG_BODY_MAX_OUTPUT_TOKENS : TG_BODY_MAX_TOKENS;

    apply_allow_list(request->api, tree);
    if (request->max_tokens != GRANTED_MAX_TOKENS && request->api != TG_API_EMBEDDINGS)
        lower_dependent_fields(tree);
    json_object_object_add(tree, "model", json_object_new_string(GRANTED_MODEL));
    for (int field = TG_BODY_FIRST_OUTPUT_LIMIT;
         field <= TG_BODY_LAST_OUTPUT_LIMIT && request->api != TG_API_EMBEDDINGS; field++) {
        json_object *old = NULL;
        bool present = json_object_object_get_ex(tree, tg_body_field_get_name(field), &old);
        if ((present || field == standard) && json_object_get_double(old) != GRANTED_MAX_TOKENS)
            json_object_object_add(tree, tg_body_field_get_name(field),
                                   json_object_new_int(GRANTED_MAX_TOKENS));
    }
    if (!tg_json_get_int(tree, "stream") || !tg_api_has_choices(request->api))
        return;
    if (!json_object_object_get(tree, "stream_options"))
        json_object_object_add(tree, "stream_options", json_object_new_object());
    json_object_object_add(json_object_object_get(tree, "stream_options"), "include_usage",
                           json_object_new_boolean(1));
}

bool oracle_check_request(enum tg_api api, const char *body, size_t length, size_t step)
{
    struct tg_request_parser whole, chunked;
    struct tg_error err;
    int status = oracle_parse_request(&whole, api, body, length, SIZE_MAX, &err);

    g_assert_cmpint(oracle_parse_request(&chunked, api, body, length, step, &err), ==, status);
    if (status)
        return false;
    g_assert_cmpmem(&whole, offsetof(struct tg_request_parser, fields), &chunked,
                    offsetof(struct tg_request_parser, fields));
    g_autoptr(GString) rewritten = oracle_rewrite_request(
        &chunked, body, &(struct tg_request_grant){GRANTED_MODEL, .max_tokens = GRANTED_MAX_TOKENS});
    g_autoptr(json_object) expected = parse_json(body, length);
    g_autoptr(json_object) actual = parse_json(rewritten->str, rewritten->len);
    edit_tree(&whole, expected);
    /* json-c truncates a key at a NUL, and the meter also removes a tool whose type is escaped or too long.
     */
    g_assert_true(json_object_equal(expected, actual) || memmem(body, length, "\\u0000", 6) ||
                  strstr(whole.removed_names.text, "tools.,") ||
                  g_str_has_suffix(whole.removed_names.text, "tools."));
    return true;
}

struct oracle_response oracle_filter_response(const struct tg_request_params *params, bool streamed,
                                              const char *data, size_t length, size_t first, size_t step)
{
    GString *out = g_string_new(NULL);
    struct tg_response_filter response;

    tg_response_filter_init(&response, params, streamed);
    for (size_t offset = 0, size = first; offset < length; offset += size, size = step) {
        size = MIN(size, length - offset);
        g_autofree char *chunk = g_memdup2(data + offset, size); /* exposes out-of-bounds and stale reads */
        tg_response_filter_feed(&response, chunk ?: "", size, out);
    }
    tg_response_filter_finish(&response, out);
    struct oracle_response result = {tg_token_usage_compute(&response.parser), response.parser.ended,
                                     response.parser.failed, out};
    tg_response_filter_clear(&response);
    return result;
}

static void check_terminator(const struct tg_request_params *params, const char *data, size_t length)
{
    g_autoptr(GString) out = g_string_new(NULL);
    struct tg_response_filter response;

    tg_response_filter_init(&response, params, true);
    tg_response_filter_feed(&response, data, length, out);
    g_string_truncate(out, 0);
    tg_response_filter_stop(&response, "test", out);
    g_auto(GStrv) lines = g_strsplit(out->str, "\n", -1);
    for (char **line = lines; *line; line++)
        if (g_str_has_prefix(*line, "data: {"))
            json_object_put(parse_json(*line + strlen("data: "), strlen(*line) - strlen("data: ")));
    tg_response_filter_clear(&response);
}

void oracle_check_response(const struct tg_request_params *params, bool streamed, const char *data,
                           size_t length, size_t first, size_t step)
{
    struct oracle_response whole = oracle_filter_response(params, streamed, data, length, length, 0);
    struct oracle_response chunked = oracle_filter_response(params, streamed, data, length, first, step);

    g_assert_cmpint(whole.count.input, ==, chunked.count.input);
    g_assert_cmpint(whole.count.cached, ==, chunked.count.cached);
    g_assert_cmpint(whole.count.output, ==, chunked.count.output);
    g_assert_true(whole.count.estimated == chunked.count.estimated && whole.ended == chunked.ended);
    g_assert_true(whole.count.output >= 0 && whole.count.cached >= 0 &&
                  whole.count.cached <= whole.count.input);
    if (length <= TG_RESPONSE_MAX_BUFFERED)
        g_assert_true(g_string_equal(whole.out, chunked.out));
    if (streamed && params->include_usage && !params->detect_repetition && !params->remove_progress &&
        !params->remove_running_usage && !params->hide_errors)
        g_assert_cmpmem(chunked.out->str, chunked.out->len, data, length);
    if (streamed)
        check_terminator(params, data, MIN(first, length));
    g_string_free(whole.out, TRUE);
    g_string_free(chunked.out, TRUE);
}
