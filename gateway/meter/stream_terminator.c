#include "gateway/meter/stream_terminator.h"

#include <inttypes.h>

#define STOP_FIELD "\"tollgate\":{\"stopped\":\"%s\"}"

bool tg_stream_can_terminate(const struct tg_response_parser *parser)
{
    if (parser->ended || parser->failed)
        return false;
    return tg_api_has_choices(parser->params.api) ? parser->open_choice_count > 0
                                                  : parser->document_count > 0 && !parser->has_finish_reason;
}

static void begin_chunk(const struct tg_response_parser *parser, const char *reason, GString *out)
{
    g_string_append_printf(out,
                           "data: {\"id\":\"%s\",\"object\":\"%s\",\"created\":%" PRId64
                           ",\"model\":\"%s\"," STOP_FIELD ",\"choices\":[",
                           parser->id.text,
                           parser->params.api == TG_API_CHAT ? "chat.completion.chunk" : "text_completion",
                           parser->created, parser->model.text, reason);
}

static void end_choices(const struct tg_response_parser *parser, struct tg_token_usage usage,
                        const char *reason, GString *out)
{
    for (int choice = 0; choice < TG_CHOICES_MAX; choice++) {
        if (!tg_response_parser_is_choice_open(parser, choice))
            continue;
        begin_chunk(parser, reason, out);
        g_string_append_printf(out, "{\"index\":%d,%s,\"logprobs\":null,\"finish_reason\":\"length\"}]}\n\n",
                               choice, parser->params.api == TG_API_CHAT ? "\"delta\":{}" : "\"text\":\"\"");
    }
    if (parser->params.include_usage) {
        begin_chunk(parser, reason, out);
        g_string_append_printf(out,
                               "],\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                               ",\"total_tokens\":%" PRId64 "}}\n\n",
                               usage.input, usage.output, usage.input + usage.output);
    }
    g_string_append(out, "data: [DONE]\n\n");
}

static void end_message(const struct tg_response_parser *parser, struct tg_token_usage usage,
                        const char *reason, GString *out)
{
    if (parser->open_block_index >= 0)
        g_string_append_printf(
            out,
            "event: content_block_stop\ndata: {\"type\":\"content_block_stop\",\"index\":%" PRId64 "}\n\n",
            parser->open_block_index);
    g_string_append_printf(out,
                           "event: message_delta\ndata: {\"type\":\"message_delta\","
                           "\"delta\":{\"stop_reason\":\"max_tokens\",\"stop_sequence\":null},"
                           "\"usage\":{\"output_tokens\":%" PRId64 "}," STOP_FIELD "}\n\n"
                           "event: message_stop\ndata: {\"type\":\"message_stop\"," STOP_FIELD "}\n\n",
                           usage.output, reason, reason);
}

/* The SDK replaces its accumulated text with this event's response, which must therefore contain it. */
static void end_response(const struct tg_response_parser *parser, struct tg_token_usage usage,
                         const char *reason, GString *out)
{
    g_string_append_printf(
        out,
        "event: response.incomplete\ndata: {\"type\":\"response.incomplete\","
        "\"sequence_number\":%" PRId64 "," STOP_FIELD ",\"response\":{\"id\":\"%s\","
        "\"object\":\"response\",\"created_at\":%" PRId64 ",\"model\":\"%s\","
        "\"status\":\"incomplete\",\"incomplete_details\":{\"reason\":\"max_output_tokens\"},"
        "\"output\":[",
        MAX(parser->sequence_number + 1, parser->document_count), reason, parser->id.text, parser->created,
        parser->model.text);
    if (parser->text->len > 0 && parser->text->len <= TG_RESPONSE_MAX_TEXT)
        g_string_append_printf(
            out,
            "{\"type\":\"message\",\"id\":\"%s\",\"role\":\"assistant\",\"status\":\"incomplete\","
            "\"content\":[{\"type\":\"output_text\",\"annotations\":[],\"text\":\"%s\"}]}",
            parser->item_id.text, parser->text->str);
    g_string_append_printf(out,
                           "],\"usage\":{\"input_tokens\":%" PRId64 ",\"output_tokens\":%" PRId64
                           ",\"total_tokens\":%" PRId64
                           ",\"input_tokens_details\":{\"cached_tokens\":%" PRId64
                           "},\"output_tokens_details\":{\"reasoning_tokens\":0}}}}\n\n",
                           usage.input, usage.output, usage.input + usage.output, usage.cached);
}

void tg_stream_write_terminator(const struct tg_response_parser *parser, const char *reason, GString *out)
{
    struct tg_token_usage usage = tg_token_usage_compute(parser);

    if (parser->params.api == TG_API_MESSAGES)
        end_message(parser, usage, reason, out);
    else if (parser->params.api == TG_API_RESPONSES)
        end_response(parser, usage, reason, out);
    else
        end_choices(parser, usage, reason, out);
}
