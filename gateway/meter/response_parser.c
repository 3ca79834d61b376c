#include "gateway/meter/response_parser.h"

#include "gateway/meter/token_estimator.h"

#include <string.h>

enum path_id {
    ROOT,
    ENVELOPE, /* the message or response object inside an event */
    CHOICE,
    CHOICE_INDEX,
    FINISH_REASON,
    PART,  /* a container of generated text, or that text */
    PROSE, /* generated text that is checked for repetition */
    DELTA,
    ARGUMENTS, /* generated in full, keys included */
    USAGE,
    DETAILS,
    ITERATION,
    VENDOR, /* an extension object that may contain `usage` */
    TYPE,
    ID,
    MODEL,
    ITEM_ID,
    CREATED,
    SEQUENCE_NUMBER,
    BLOCK_INDEX,
    TIMINGS,
    PROGRESS,
    VLLM_FIELD,
    ERROR,
    ERROR_CODE,
    IGNORED,
    TIMINGS_CACHED, /* this and the following are token counts */
    TIMINGS_EVALUATED,
    TIMINGS_OUTPUT,
    PROGRESS_TOTAL,
    PROGRESS_CACHED,
    PROGRESS_PROCESSED,
    COUNT, /* plus an enum tg_usage_field, as is the next */
    ITERATION_COUNT = COUNT + TG_USAGE_FIELD_COUNT,
    PATH_ID_COUNT = ITERATION_COUNT + TG_USAGE_FIELD_COUNT,
};

static const struct tg_json_path_rule root_rules[] = {
    TG_PATH_RULE(ROOT, "id", ID),
    TG_PATH_RULE(ROOT, "choices", CHOICE),
    TG_PATH_RULE(ROOT, "created", CREATED),
    TG_PATH_RULE(ROOT, "model", MODEL),
    TG_PATH_RULE(ROOT, "usage", USAGE),
    TG_PATH_RULE(ROOT, "type", TYPE),
    TG_PATH_RULE(ROOT, "delta", DELTA),
    TG_PATH_RULE(ROOT, "index", BLOCK_INDEX),
    TG_PATH_RULE(ROOT, "item_id", ITEM_ID),
    TG_PATH_RULE(ROOT, "sequence_number", SEQUENCE_NUMBER),
    TG_PATH_RULE(ROOT, "message", ENVELOPE),
    TG_PATH_RULE(ROOT, "response", ENVELOPE),
    TG_PATH_RULE(ROOT, "content", PART),
    TG_PATH_RULE(ROOT, "output", PART),
    TG_PATH_RULE(ROOT, "timings", TIMINGS),
    TG_PATH_RULE(ROOT, "error", ERROR),
    TG_PATH_RULE(ROOT, "prompt_progress", PROGRESS),
    TG_PATH_RULE(ROOT, "x_groq", VENDOR),
    {},
};

static const struct tg_json_path_rule envelope_rules[] = {
    TG_PATH_RULE(ENVELOPE, "id", ID),
    TG_PATH_RULE(ENVELOPE, "model", MODEL),
    TG_PATH_RULE(ENVELOPE, "created_at", CREATED),
    TG_PATH_RULE(ENVELOPE, "usage", USAGE),
    {},
};

static const struct tg_json_path_rule choice_rules[] = {
    TG_PATH_RULE(CHOICE, "index", CHOICE_INDEX),
    TG_PATH_RULE(CHOICE, "finish_reason", FINISH_REASON),
    TG_PATH_RULE(CHOICE, "delta", PART),
    TG_PATH_RULE(CHOICE, "message", PART),
    TG_PATH_RULE(CHOICE, "text", PROSE),
    TG_PATH_RULE(CHOICE, "stop_reason", VLLM_FIELD),
    TG_PATH_RULE(CHOICE, "matched_stop", VLLM_FIELD),
    TG_PATH_RULE(CHOICE, "token_ids", VLLM_FIELD),
    TG_PATH_RULE(CHOICE, "usage", USAGE),
    {},
};

static const struct tg_json_path_rule part_rules[] = {
    TG_PATH_RULE(PART, "content", PROSE),
    TG_PATH_RULE(PART, "text", PROSE),
    TG_PATH_RULE(PART, "reasoning", PROSE),
    TG_PATH_RULE(PART, "reasoning_content", PROSE),
    TG_PATH_RULE(PART, "thinking", PROSE),
    TG_PATH_RULE(PART, "refusal", PROSE),
    TG_PATH_RULE(PART, "summary", PART),
    TG_PATH_RULE(PART, "tool_calls", PART),
    TG_PATH_RULE(PART, "function", PART),
    TG_PATH_RULE(PART, "function_call", PART),
    TG_PATH_RULE(PART, "name", ARGUMENTS),
    TG_PATH_RULE(PART, "arguments", ARGUMENTS),
    TG_PATH_RULE(PART, "partial_json", ARGUMENTS),
    TG_PATH_RULE(PART, "input", ARGUMENTS),
    {},
};

static const struct tg_json_path_rule usage_rules[] = {
    TG_PATH_RULE(USAGE, "prompt_tokens", COUNT + TG_USAGE_INPUT),
    TG_PATH_RULE(USAGE, "input_tokens", COUNT + TG_USAGE_INPUT),
    TG_PATH_RULE(USAGE, "completion_tokens", COUNT + TG_USAGE_OUTPUT),
    TG_PATH_RULE(USAGE, "output_tokens", COUNT + TG_USAGE_OUTPUT),
    TG_PATH_RULE(USAGE, "total_tokens", COUNT + TG_USAGE_TOTAL),
    TG_PATH_RULE(USAGE, "prompt_tokens_details", DETAILS),
    TG_PATH_RULE(USAGE, "input_tokens_details", DETAILS),
    TG_PATH_RULE(DETAILS, "cached_tokens", COUNT + TG_USAGE_CACHED),
    TG_PATH_RULE(USAGE, "prompt_cache_hit_tokens", COUNT + TG_USAGE_CACHED),
    TG_PATH_RULE(USAGE, "num_cached_tokens", COUNT + TG_USAGE_CACHED),
    TG_PATH_RULE(USAGE, "cached_tokens", COUNT + TG_USAGE_CACHED),
    TG_PATH_RULE(USAGE, "iterations", ITERATION),
    TG_PATH_RULE(USAGE, "cache_read_input_tokens", COUNT + TG_USAGE_CACHE_READ),
    TG_PATH_RULE(USAGE, "cache_creation_input_tokens", COUNT + TG_USAGE_CACHE_WRITE),
    {},
};

static const struct tg_json_path_rule iteration_rules[] = {
    TG_PATH_RULE(ITERATION, "input_tokens", ITERATION_COUNT + TG_USAGE_INPUT),
    TG_PATH_RULE(ITERATION, "output_tokens", ITERATION_COUNT + TG_USAGE_OUTPUT),
    TG_PATH_RULE(ITERATION, "cache_read_input_tokens", ITERATION_COUNT + TG_USAGE_CACHE_READ),
    TG_PATH_RULE(ITERATION, "cache_creation_input_tokens", ITERATION_COUNT + TG_USAGE_CACHE_WRITE),
    {},
};

static const struct tg_json_path_rule other_rules[] = {
    TG_PATH_RULE(TIMINGS, "cache_n", TIMINGS_CACHED),
    TG_PATH_RULE(TIMINGS, "prompt_n", TIMINGS_EVALUATED),
    TG_PATH_RULE(TIMINGS, "predicted_n", TIMINGS_OUTPUT),
    TG_PATH_RULE(PROGRESS, "total", PROGRESS_TOTAL),
    TG_PATH_RULE(PROGRESS, "cache", PROGRESS_CACHED),
    TG_PATH_RULE(PROGRESS, "processed", PROGRESS_PROCESSED),
    TG_PATH_RULE(VENDOR, "usage", USAGE),
    TG_PATH_RULE(ERROR, "code", ERROR_CODE),
    TG_PATH_RULE(ERROR, "status_code", ERROR_CODE),
    TG_PATH_RULE(ERROR, "failed_generation", ARGUMENTS),
    {},
};

static const struct tg_json_path_rule *const rules_by_path[PATH_ID_COUNT] = {
    [ROOT] = root_rules,     [ENVELOPE] = envelope_rules, [CHOICE] = choice_rules,
    [PART] = part_rules,     [PROSE] = part_rules,        [DELTA] = part_rules,
    [USAGE] = usage_rules,   [DETAILS] = usage_rules,     [ITERATION] = iteration_rules,
    [TIMINGS] = other_rules, [PROGRESS] = other_rules,    [VENDOR] = other_rules,
    [ERROR] = other_rules,
};

void tg_response_parser_reset_document(struct tg_response_parser *parser)
{
    memset(&parser->document, 0, sizeof(parser->document));
    memset(parser->document.usage, TG_UNSET, sizeof(parser->document.usage));
    parser->document.timings.cached = parser->document.timings.output = TG_UNSET;
    tg_tokenizer_reset(&parser->tokenizer);
}

void tg_response_parser_init(struct tg_response_parser *parser, const struct tg_request_params *params,
                             bool streamed)
{
    memset(parser, 0, offsetof(struct tg_response_parser, document));
    parser->params = *params;
    parser->streamed = parser->has_events = streamed;
    parser->open_block_index = TG_UNSET;
    if (streamed && params->api == TG_API_RESPONSES)
        parser->text = g_string_new(NULL);
    /* Repetition in one choice must not end the others. */
    if (streamed && params->detect_repetition && params->choice_count == 1)
        parser->repetition = g_new0(struct tg_repetition_detector, 1);
    tg_response_parser_reset_document(parser);
}

void tg_response_parser_clear(struct tg_response_parser *parser)
{
    if (parser->text)
        g_string_free(g_steal_pointer(&parser->text), TRUE);
    g_clear_pointer(&parser->repetition, g_free);
    g_clear_pointer(&parser->running_output_by_choice, g_free);
}

static void copy_string(struct tg_short_string *string, const struct tg_token *token, bool first_chunk)
{
    size_t offset = first_chunk ? 0 : string->length;

    string->length = offset + token->length;
    if (string->length >= sizeof(string->text)) {
        string->text[0] = '\0';
        return;
    }
    memcpy(string->text + offset, token->text, token->length);
    string->text[string->length] = '\0';
}

/* In the Responses API every kind of text is a bare `delta`, identified by the preceding `type`. */
static void parse_text(struct tg_response_parser *parser, const struct tg_token *token)
{
    const char *type = parser->document.type.text;
    bool is_delta = token->path_id == DELTA;

    parser->document.text_bytes += token->size;
    if (parser->repetition && (token->path_id == PROSE || (is_delta && g_str_has_suffix(type, "text.delta"))))
        tg_repetition_detector_feed(parser->repetition, token->text, token->length);
    if (parser->text && is_delta && g_str_equal(type, "response.output_text.delta") &&
        parser->text->len <= TG_RESPONSE_MAX_TEXT)
        g_string_append_len(parser->text, token->text, token->length);
}

static void parse_string(struct tg_response_parser *parser, const struct tg_token *token)
{
    bool first_chunk = !parser->document.in_string;

    parser->document.in_string = token->more;
    if (token->path_id >= PART && token->path_id <= ARGUMENTS)
        parse_text(parser, token);
    else if (token->path_id == TYPE)
        copy_string(&parser->document.type, token, first_chunk);
    else if (token->path_id == FINISH_REASON)
        copy_string(&parser->document.finish_reason, token, first_chunk);
    else if (token->path_id == ID)
        copy_string(&parser->id, token, first_chunk);
    else if (token->path_id == MODEL)
        copy_string(&parser->model, token, first_chunk);
    else if (token->path_id == ITEM_ID)
        copy_string(&parser->item_id, token, first_chunk);
    else if (token->path_id == ERROR)
        parser->failed |= token->length > 0;
}

/* Where the number at `path_id` is stored, or NULL. */
static int64_t *get_number_target(struct tg_response_parser *parser, uint8_t path_id)
{
    struct tg_response_document *document = &parser->document;

    switch (path_id) {
    case CHOICE_INDEX:
        return &document->choice_index;
    case BLOCK_INDEX:
        return &document->block_index;
    case SEQUENCE_NUMBER:
        return &parser->sequence_number;
    case ERROR_CODE:
        return &parser->error_status;
    case CREATED:
        return parser->created ? NULL : &parser->created;
    case TIMINGS_CACHED:
        return &document->timings.cached;
    case TIMINGS_EVALUATED:
        return &document->timings.evaluated;
    case TIMINGS_OUTPUT:
        return &document->timings.output;
    case PROGRESS_TOTAL:
        return &document->prefill.total;
    case PROGRESS_CACHED:
        return &document->prefill.cached;
    case PROGRESS_PROCESSED:
        return &document->prefill.processed;
    default:
        if (path_id >= ITERATION_COUNT)
            return &document->iteration_sums[path_id - ITERATION_COUNT];
        return path_id >= COUNT ? &document->usage[path_id - COUNT] : NULL;
    }
}

static void parse_number(struct tg_response_parser *parser, const struct tg_token *token)
{
    int64_t *target = get_number_target(parser, token->path_id), value;

    if (!target || !tg_token_to_integer(token, &value) || value < 0 ||
        (token->path_id >= TIMINGS_CACHED && value > TG_USAGE_MAX_TOKENS))
        return;
    *target = token->path_id >= ITERATION_COUNT ? MIN(*target + value, TG_USAGE_MAX_TOKENS) : value;
}

static void begin_object(struct tg_response_parser *parser, const struct tg_token *token)
{
    struct tg_response_document *document = &parser->document;

    if (token->path_id == USAGE) {
        document->has_usage = true;
        if (token->depth == 1)
            document->usage_start = token->start;
        /* Only a choice is this deep: the root, `choices` and the choice enclose it. */
        document->has_choice_usage |= token->depth == 3;
    }
    document->has_timings |= token->path_id == TIMINGS;
    document->has_progress |= token->path_id == PROGRESS;
    parser->failed |= token->path_id == ERROR;
}

static void end_choice(struct tg_response_parser *parser)
{
    struct tg_response_document *document = &parser->document;
    int64_t index = MIN(document->choice_index, TG_CHOICES_MAX - 1);
    bool is_open = document->finish_reason.length == 0;
    bool at_limit = g_str_equal(document->finish_reason.text, "length");
    struct tg_choice_group *group = document->choice_count++ ? &document->others : &document->first;

    group->count++;
    group->at_limit_count += at_limit;
    if (!at_limit || group == &document->first)
        group->text_bytes += document->text_bytes - document->text_bytes_before_choice;
    parser->has_finish_reason |= !is_open;
    if (is_open != tg_response_parser_is_choice_open(parser, index)) {
        parser->open_choices[index / 64] ^= UINT64_C(1) << index % 64;
        parser->open_choice_count += is_open ? 1 : -1;
    }
    document->last_choice_index = index;
    document->choice_index = 0;
    document->text_bytes_before_choice = document->text_bytes;
    document->finish_reason.length = 0;
    document->finish_reason.text[0] = '\0';
}

static void parse_key(struct tg_response_parser *parser, struct tg_token *key)
{
    const struct tg_json_path_rule *rules = rules_by_path[key->path_id];

    if (key->path_id == ARGUMENTS) {
        parser->document.text_bytes += key->length;
    } else if (rules) {
        key->path_id = rules == part_rules ? PART : key->path_id;
        if (tg_tokenizer_match_key(&parser->tokenizer, key, rules, IGNORED) == VLLM_FIELD) {
            parser->has_vllm_fields = true;
            parser->tokenizer.path_id = IGNORED;
        }
    } else {
        parser->tokenizer.path_id = IGNORED;
    }
}

void tg_response_parser_feed(struct tg_response_parser *parser, const char *data, size_t length)
{
    struct tg_token token;

    tg_tokenizer_feed(&parser->tokenizer, data, length);
    while (tg_tokenizer_next(&parser->tokenizer, &token)) {
        if (token.path_id == IGNORED)
            continue;
        if (token.kind == TG_TOKEN_KEY) {
            parse_key(parser, &token);
        } else if (token.kind == TG_TOKEN_STRING) {
            parse_string(parser, &token);
        } else if (token.kind == TG_TOKEN_NUMBER) {
            parse_number(parser, &token);
        } else if (token.kind == TG_TOKEN_END && token.path_id == CHOICE) {
            end_choice(parser);
        } else if (token.kind == TG_TOKEN_END && token.path_id == USAGE && token.depth == 1) {
            parser->document.usage_end = token.end;
        } else if (token.kind == TG_TOKEN_OBJECT) {
            begin_object(parser, &token);
        }
    }
}

/* Add the other choices' tokens to `*output`, which covers only the first. Returns true if that is exact. */
static bool add_other_choices(const struct tg_response_parser *parser, int64_t *output)
{
    const struct tg_choice_group *first = &parser->document.first, *others = &parser->document.others;
    int64_t limit = first->at_limit_count ? *output : MAX(parser->params.max_tokens, *output);
    int64_t below_limit_count = others->count - others->at_limit_count;
    int64_t estimate = first->text_bytes ? (int64_t)((double)*output * others->text_bytes / first->text_bytes)
                                         : tg_estimate_output_from_text(others->text_bytes, 0);

    limit = MIN(limit, TG_USAGE_MAX_TOKENS);
    if (parser->params.max_tokens != TG_UNSET)
        estimate = MIN(estimate, below_limit_count * limit);
    *output += others->at_limit_count * limit + MAX(estimate, below_limit_count);
    return below_limit_count == 0;
}

/* llama.cpp, identified by `timings`, reports each choice of a stream separately, and the first of a body. */
static bool is_partial_report(const struct tg_response_parser *parser)
{
    int64_t limit = parser->params.max_tokens;

    return parser->params.choice_count > 1 && parser->document.has_timings &&
           (limit == TG_UNSET || parser->document.usage[TG_USAGE_OUTPUT] <= limit);
}

/* Correct `counts` for the tokens that a server reports only in `iterations` or in `total_tokens`. */
static void add_unlisted_tokens(const struct tg_response_parser *parser, int64_t *counts)
{
    /* Anthropic's top-level counts omit compaction iterations. */
    for (int i = 0; i < TG_USAGE_FIELD_COUNT; i++)
        if (parser->document.iteration_sums[i] > 0)
            counts[i] = MAX(counts[i], parser->document.iteration_sums[i]);
    if (counts[TG_USAGE_TOTAL] <= 0)
        return;
    if (parser->params.api == TG_API_EMBEDDINGS && counts[TG_USAGE_INPUT] <= 0)
        counts[TG_USAGE_INPUT] = counts[TG_USAGE_TOTAL];
    if (counts[TG_USAGE_INPUT] <= 0)
        return;

    int64_t output = MAX(counts[TG_USAGE_OUTPUT], 0);
    int64_t surplus = counts[TG_USAGE_TOTAL] - counts[TG_USAGE_INPUT] - output;
    int64_t cache_tokens = MAX(counts[TG_USAGE_CACHE_READ], 0) + MAX(counts[TG_USAGE_CACHE_WRITE], 0);

    /* A surplus is first the cache tokens, if the input omits them, and then reasoning. */
    if (surplus >= cache_tokens) {
        counts[TG_USAGE_INPUT] += parser->params.api == TG_API_MESSAGES ? 0 : cache_tokens;
        surplus -= cache_tokens;
    }
    if (surplus > 0)
        counts[TG_USAGE_OUTPUT] = output + surplus;
}

/* Record the running counts of the document's choice. Each may be TG_UNSET; `input` includes `cached`. */
static void merge_running_usage(struct tg_response_parser *parser, int64_t input, int64_t cached,
                                int64_t output)
{
    int64_t index = MIN(parser->document.last_choice_index, parser->params.choice_count - 1);

    /* In a batch, it is the count of only one prompt. */
    if (!parser->has_input && input > 0 && parser->params.prompt_count == 1) {
        parser->usage[TG_USAGE_INPUT] = input;
        parser->usage[TG_USAGE_CACHED] = MAX(cached, 0);
        parser->has_input = true;
        parser->has_cached = cached >= 0;
    }
    if (output < (parser->document.text_bytes > 0))
        return;
    if (!parser->running_output_by_choice)
        parser->running_output_by_choice = g_new0(int32_t, parser->params.choice_count);

    int32_t *previous = &parser->running_output_by_choice[index];

    parser->running_output += MAX(output - *previous, 0);
    *previous = (int32_t)MAX(output, *previous);
    parser->has_output = parser->has_running_usage = true;
    parser->has_unreported_text = false;
}

/* With several choices, vLLM, SGLang and Moonshot attach to a choice's event the usage of that choice alone.
 */
static bool is_choice_report(const struct tg_response_parser *parser)
{
    const struct tg_response_document *document = &parser->document;

    return parser->has_events && parser->params.choice_count > 1 && document->choice_count == 1 &&
           !document->has_timings &&
           (document->has_choice_usage || parser->has_vllm_fields || parser->params.remove_running_usage);
}

/* Later counts replace earlier ones, field by field. An impossible 0 is a placeholder, and is ignored. */
static void merge_usage(struct tg_response_parser *parser)
{
    int64_t *counts = parser->document.usage;
    bool partial = is_partial_report(parser), exact = true;

    if (counts[TG_USAGE_OUTPUT] == 0 && parser->text_bytes > 0)
        counts[TG_USAGE_OUTPUT] = TG_UNSET;
    if (counts[TG_USAGE_INPUT] == 0 && counts[TG_USAGE_CACHE_READ] <= 0 && counts[TG_USAGE_CACHE_WRITE] <= 0)
        counts[TG_USAGE_INPUT] = TG_UNSET;
    if (partial && !parser->has_events && counts[TG_USAGE_OUTPUT] >= 0)
        exact = add_other_choices(parser, &counts[TG_USAGE_OUTPUT]);
    for (int i = 0; i < TG_USAGE_FIELD_COUNT; i++)
        if (counts[i] >= 0)
            parser->usage[i] = counts[i] + (partial && parser->partial_report_count ? parser->usage[i] : 0);
    parser->partial_report_count = partial ? parser->partial_report_count + 1 : 0;
    parser->has_input |= counts[TG_USAGE_INPUT] >= 0;
    parser->has_cached |= counts[TG_USAGE_CACHED] >= 0 || counts[TG_USAGE_CACHE_READ] >= 0;
    if (counts[TG_USAGE_OUTPUT] >= 0) {
        parser->has_output = exact;
        parser->has_running_usage |= parser->has_events && parser->open_choice_count > 0 && !partial;
        parser->running_output = partial ? parser->running_output : 0;
        parser->has_unreported_text = false;
    }
}

static void merge_progress(struct tg_prefill_progress *prefill, struct tg_prefill_progress report)
{
    report.step = prefill->total ? MAX(prefill->step, report.processed - prefill->processed) : 0;
    *prefill = report;
}

static void merge_counts(struct tg_response_parser *parser)
{
    struct tg_response_document *document = &parser->document;
    int64_t *counts = document->usage;

    parser->has_timings |= document->has_timings;
    if (document->has_usage) {
        add_unlisted_tokens(parser, counts);
        if (is_choice_report(parser))
            merge_running_usage(parser, counts[TG_USAGE_INPUT], counts[TG_USAGE_CACHED],
                                counts[TG_USAGE_OUTPUT]);
        else
            merge_usage(parser);
    } else if (document->has_progress) {
        /* The `timings` of this event are left over from the slot's previous call. */
        merge_progress(&parser->prefill, document->prefill);
    } else if (document->timings.output >= 0 && document->choice_count <= 1) {
        int64_t cached = document->timings.cached;

        /* Without `cache_n`, `prompt_n` may be only a part of the input. */
        merge_running_usage(parser, cached < 0 ? TG_UNSET : cached + document->timings.evaluated, cached,
                            document->timings.output);
    }
}

static struct tg_event_edit get_event_edit(const struct tg_response_parser *parser)
{
    const struct tg_response_document *document = &parser->document;
    const struct tg_request_params *params = &parser->params;

    if (!tg_api_has_choices(params->api) || parser->failed || parser->tokenizer.error)
        return (struct tg_event_edit){};
    if (document->has_usage && document->choice_count == 0)
        return (struct tg_event_edit){.remove = !params->include_usage};
    if (document->has_progress && params->remove_progress && document->text_bytes == 0)
        return (struct tg_event_edit){.remove = true};
    if (params->remove_running_usage && document->usage_end > document->usage_start)
        return (struct tg_event_edit){.null_start = document->usage_start, .null_end = document->usage_end};
    return (struct tg_event_edit){};
}

static void apply_event_type(struct tg_response_parser *parser, const char *type)
{
    if (g_str_equal(type, "content_block_start"))
        parser->open_block_index = parser->document.block_index;
    else if (g_str_equal(type, "content_block_stop"))
        parser->open_block_index = TG_UNSET;
    else if (g_str_equal(type, "message_delta"))
        parser->has_finish_reason = true;
    else if (g_str_equal(type, "error") || g_str_equal(type, "response.failed"))
        parser->failed = true;
    else if (g_str_equal(type, "message_stop") || g_str_equal(type, "response.completed") ||
             g_str_equal(type, "response.incomplete"))
        parser->ended = true;
}

/* A truncated string may end inside an escape sequence, so it must not be copied into a terminator. */
static void discard_strings(struct tg_response_parser *parser)
{
    parser->id = parser->model = parser->item_id = (struct tg_short_string){};
    if (parser->text)
        g_string_truncate(parser->text, 0);
}

struct tg_event_edit tg_response_parser_end_document(struct tg_response_parser *parser)
{
    const struct tg_response_document *document = &parser->document;
    const struct tg_tokenizer *tokenizer = &parser->tokenizer;
    struct tg_event_edit edit = get_event_edit(parser);
    size_t text_bytes = document->text_bytes;

    if (document->in_string)
        discard_strings(parser);
    if (tokenizer->error)
        text_bytes += tokenizer->fed_bytes - tokenizer->start;
    parser->document_count++;
    parser->text_bytes += text_bytes;
    parser->text_event_count += text_bytes > 0 && parser->has_events;
    parser->has_unreported_text |= text_bytes > 0;
    merge_counts(parser);
    if (document->type.length)
        apply_event_type(parser, document->type.text);
    parser->ended |= !parser->has_events && (tg_tokenizer_is_complete(tokenizer) || tokenizer->error);
    tg_response_parser_reset_document(parser);
    return edit;
}
