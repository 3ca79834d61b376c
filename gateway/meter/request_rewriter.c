#include "gateway/meter/request_rewriter.h"

#include "lib/json/writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define THINKING_BUDGET_MIN 1024 /* of the Messages API, which also requires a budget below max_tokens */

struct rewriter {
    const struct tg_request_parser *request;
    struct tg_body_edits *edits;
    GString *text;
    uint32_t extended_mask; /* bit f is set once a field has been added to the object f */
};

/* Replace the bytes from `start` to `end` with the text from `text_offset` on. */
static void add_edit(struct rewriter *rewriter, size_t start, size_t end, size_t text_offset)
{
    struct tg_body_edit *items = rewriter->edits->items;
    size_t i = rewriter->edits->count++;

    for (; i > 0 && items[i - 1].start > start; i--)
        items[i] = items[i - 1];
    items[i] = (struct tg_body_edit){start, end, text_offset, rewriter->text->len - text_offset};
}

/* Set `field` of the object `parent` to `json`: in place, or as a new field after the opening brace. */
static void set_field(struct rewriter *rewriter, enum tg_body_field parent, enum tg_body_field field,
                      const char *json)
{
    const struct tg_json_range *range = &rewriter->request->fields[field];
    const struct tg_json_range *object = &rewriter->request->fields[parent];
    GString *text = rewriter->text;
    size_t text_offset = text->len;

    if (range->end) {
        g_string_append(text, json);
        add_edit(rewriter, range->start, range->end, text_offset);
        return;
    }
    g_string_append(text, object->is_empty_object && rewriter->extended_mask >> parent & 1 ? ",\"" : "\"");
    g_string_append(text, tg_body_field_get_name(field));
    g_string_append(text, "\":");
    g_string_append(text, json);
    g_string_append(text, object->is_empty_object ? "" : ",");
    rewriter->extended_mask |= 1U << parent;
    add_edit(rewriter, object->end, object->end, text_offset);
}

static void set_true(struct rewriter *rewriter, enum tg_body_field parent, enum tg_body_field field)
{
    if (rewriter->request->fields[field].kind != TG_TOKEN_TRUE)
        set_field(rewriter, parent, field, "true");
}

static void set_number(struct rewriter *rewriter, enum tg_body_field parent, enum tg_body_field field,
                       int64_t number)
{
    const struct tg_json_range *range = &rewriter->request->fields[field];
    char json[24];

    if (range->kind == TG_TOKEN_NUMBER && range->number == number)
        return;
    snprintf(json, sizeof(json), "%" PRId64, number);
    set_field(rewriter, parent, field, json);
}

/* Request the final usage, and running usage from a `server` that can report it. */
static void request_usage(struct rewriter *rewriter, enum tg_server_kind server)
{
    if (rewriter->request->fields[TG_BODY_STREAM_OPTIONS].kind != TG_TOKEN_OBJECT) {
        set_field(rewriter, TG_BODY_ROOT, TG_BODY_STREAM_OPTIONS,
                  server == TG_SERVER_VLLM ? "{\"include_usage\":true,\"continuous_usage_stats\":true}"
                                           : "{\"include_usage\":true}");
    } else {
        set_true(rewriter, TG_BODY_STREAM_OPTIONS, TG_BODY_INCLUDE_USAGE);
        if (server == TG_SERVER_VLLM)
            set_true(rewriter, TG_BODY_STREAM_OPTIONS, TG_BODY_CONTINUOUS_USAGE);
    }
    if (server == TG_SERVER_LLAMA_CPP) {
        set_true(rewriter, TG_BODY_ROOT, TG_BODY_TIMINGS_PER_TOKEN);
        set_true(rewriter, TG_BODY_ROOT, TG_BODY_RETURN_PROGRESS);
    }
}

static bool has_output_limit(const struct tg_request_parser *request, const struct tg_request_grant *grant)
{
    return grant->max_tokens != TG_UNSET && request->api != TG_API_EMBEDDINGS;
}

static bool is_model_changed(const struct tg_request_parser *request, const struct tg_request_grant *grant)
{
    return grant->model && strcmp(grant->model, request->model) != 0;
}

/* The parser reads a limit of 0 as 1, because some servers reject 0 and Ollama takes it for unlimited. */
static bool is_output_limit_changed(const struct tg_request_parser *request,
                                    const struct tg_request_grant *grant)
{
    bool is_changed = grant->max_tokens != request->max_tokens;

    for (int field = TG_BODY_FIRST_OUTPUT_LIMIT; field <= TG_BODY_LAST_OUTPUT_LIMIT; field++)
        is_changed |= request->fields[field].kind == TG_TOKEN_NUMBER && request->fields[field].number == 0;
    return is_changed && has_output_limit(request, grant);
}

/* Whether the granted limit would make the server reject `field`, which is min_tokens or
 * thinking.budget_tokens. */
static bool exceeds_lowered_limit(const struct tg_request_parser *request,
                                  const struct tg_request_grant *grant, enum tg_body_field field)
{
    int64_t number = request->fields[field].number;

    return request->fields[field].kind == TG_TOKEN_NUMBER && is_output_limit_changed(request, grant) &&
           (field == TG_BODY_MIN_TOKENS ? number > grant->max_tokens : number >= grant->max_tokens);
}

/* Leave half of `max_tokens` for the text after the thinking, or disable thinking if no valid budget fits. */
static void lower_thinking_budget(struct rewriter *rewriter, int64_t max_tokens)
{
    const struct tg_request_parser *request = rewriter->request;
    size_t text_offset = rewriter->text->len;

    if (max_tokens > THINKING_BUDGET_MIN) {
        set_number(rewriter, TG_BODY_THINKING, TG_BODY_BUDGET_TOKENS,
                   MAX(max_tokens / 2, THINKING_BUDGET_MIN));
        return;
    }
    g_string_append(rewriter->text, "{\"type\":\"disabled\"}");
    add_edit(rewriter, request->fields[TG_BODY_THINKING].start, request->thinking_end, text_offset);
}

/* Servers differ in which field wins, so set every one that is present, and always the API's standard one. */
static void set_output_limit(struct rewriter *rewriter, const struct tg_request_grant *grant)
{
    const struct tg_request_parser *request = rewriter->request;
    int standard = request->api == TG_API_RESPONSES ? TG_BODY_MAX_OUTPUT_TOKENS : TG_BODY_MAX_TOKENS;

    for (int field = TG_BODY_FIRST_OUTPUT_LIMIT; field <= TG_BODY_LAST_OUTPUT_LIMIT; field++)
        if (request->fields[field].end || field == standard)
            set_number(rewriter, TG_BODY_ROOT, field, grant->max_tokens);
    if (exceeds_lowered_limit(request, grant, TG_BODY_MIN_TOKENS))
        set_number(rewriter, TG_BODY_ROOT, TG_BODY_MIN_TOKENS, grant->max_tokens);
    if (exceeds_lowered_limit(request, grant, TG_BODY_BUDGET_TOKENS))
        lower_thinking_budget(rewriter, grant->max_tokens);
}

void tg_request_rewrite(const struct tg_request_parser *request, const struct tg_request_grant *grant,
                        struct tg_body_edits *edits, GString *text)
{
    struct rewriter rewriter = {.request = request, .edits = edits, .text = text};

    edits->count = 0;
    if (request->stream && tg_api_has_choices(request->api))
        request_usage(&rewriter, grant->observe ? TG_SERVER_UNKNOWN : grant->server);
    if (grant->observe)
        return;
    if (has_output_limit(request, grant))
        set_output_limit(&rewriter, grant);
    if (is_model_changed(request, grant)) {
        g_autoptr(GString) json = g_string_new(NULL);
        tg_json_string(json, NULL, grant->model);
        set_field(&rewriter, TG_BODY_ROOT, TG_BODY_MODEL, json->str);
    }
    /* Last, so that a field added after the opening brace precedes a removal that starts there. */
    for (size_t i = 0; i < request->removal_count; i++)
        add_edit(&rewriter, request->removals[i].start, request->removals[i].end, text->len);
}

static void add_change_if(struct tg_change_list *changes, bool is_changed, const char *name)
{
    if (is_changed)
        tg_change_list_add(changes, name, strlen(name));
}

void tg_request_list_changes(const struct tg_request_parser *request, const struct tg_request_grant *grant,
                             struct tg_change_list *changes)
{
    tg_change_list_reset(changes);
    if (grant->observe)
        return;
    add_change_if(changes, is_model_changed(request, grant), "model");
    add_change_if(changes, is_output_limit_changed(request, grant), "max_tokens");
    add_change_if(changes, exceeds_lowered_limit(request, grant, TG_BODY_MIN_TOKENS), "min_tokens");
    add_change_if(changes, exceeds_lowered_limit(request, grant, TG_BODY_BUDGET_TOKENS), "thinking");
    for (const char *name = request->removed_names.text; *name; name += strspn(name, ", ")) {
        size_t length = strcspn(name, ",");

        tg_change_list_add(changes, name, length);
        name += length;
    }
}
