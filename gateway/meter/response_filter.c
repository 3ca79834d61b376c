#include "gateway/meter/response_filter.h"

#include "gateway/meter/stream_terminator.h"

#include <string.h>

#define DATA "data:"
#define EVENT "event:"

void tg_response_filter_init(struct tg_response_filter *filter, const struct tg_request_params *params,
                             bool streamed)
{
    size_t offset = offsetof(struct tg_response_filter, stopped);

    tg_response_parser_init(&filter->parser, params, streamed);
    memset((char *)filter + offset, 0, sizeof(*filter) - offset);
}

void tg_response_filter_clear(struct tg_response_filter *filter)
{
    tg_response_parser_clear(&filter->parser);
    if (filter->buffer)
        g_string_free(g_steal_pointer(&filter->buffer), TRUE);
}

static bool has_line_prefix(const struct tg_response_filter *filter, const char *prefix)
{
    return filter->line_length >= strlen(prefix) && memcmp(filter->line_prefix, prefix, strlen(prefix)) == 0;
}

/* Parse part of one line. `data` ends with the first byte of the line ending, if that has arrived. */
static void parse_line(struct tg_response_filter *filter, const char *data, size_t length)
{
    size_t name_bytes = filter->line_length < strlen(DATA) ? strlen(DATA) - filter->line_length : 0;

    if (filter->line_length < sizeof(filter->line_prefix))
        memcpy(filter->line_prefix + filter->line_length, data,
               MIN(length, sizeof(filter->line_prefix) - filter->line_length));
    filter->line_length += length;
    if (has_line_prefix(filter, DATA)) {
        if (name_bytes) {
            filter->data_line_count++;
            filter->data_offset = filter->event_length + name_bytes;
        }
        tg_response_parser_feed(&filter->parser, data + name_bytes, length - name_bytes);
    }
    filter->event_length += length;
}

/* Whether the complete line, with its one byte of line ending, sets the event type to `type`. */
static bool is_event_type_line(const struct tg_response_filter *filter, const char *type)
{
    size_t offset = strlen(EVENT) + has_line_prefix(filter, EVENT " ");

    return has_line_prefix(filter, EVENT) && filter->line_length == offset + strlen(type) + 1 &&
           memcmp(filter->line_prefix + offset, type, strlen(type)) == 0;
}

static void end_line(struct tg_response_filter *filter)
{
    if (has_line_prefix(filter, DATA))
        filter->event_is_done_marker |=
            has_line_prefix(filter, DATA " [DONE]") || has_line_prefix(filter, DATA "[DONE]");
    else if (has_line_prefix(filter, "error:") || is_event_type_line(filter, "error") ||
             is_event_type_line(filter, "response.failed"))
        filter->parser.failed = true;
    else if (filter->line_length > 1 && !has_line_prefix(filter, ":") && !has_line_prefix(filter, EVENT) &&
             !has_line_prefix(filter, "id:") && !has_line_prefix(filter, "retry:"))
        filter->unknown_bytes += filter->line_length;
    filter->line_length = 0;
}

static void stop_if_requested(struct tg_response_filter *filter, GString *out)
{
    if (!filter->stop_reason && filter->parser.repetition && filter->parser.repetition->detected)
        filter->stop_reason = "repetition";
    if (!filter->stop_reason || filter->stopped || !filter->parser.streamed || !filter->parser.has_events ||
        filter->at_eof || filter->line_length || filter->data_line_count || filter->event_forwarded ||
        !tg_stream_can_terminate(&filter->parser))
        return;
    if (filter->after_cr && !filter->event_removed)
        g_string_append_c(out, '\n');
    tg_stream_write_terminator(&filter->parser, filter->stop_reason, out);
    filter->stopped = filter->parser.ended = true;
}

static void forward_event(struct tg_response_filter *filter, const char *tail, size_t length, GString *out)
{
    if (filter->buffer && filter->buffer->len)
        g_string_append_len(out, filter->buffer->str, filter->buffer->len);
    g_string_append_len(out, tail, length);
}

/* A server's error can contain generated text and internals. `out` is NULL if the output cannot be edited. */
static bool must_hide_error(const struct tg_response_filter *filter, const GString *out)
{
    return out && filter->parser.params.hide_errors && filter->parser.failed &&
           !tg_api_is_rejection(filter->parser.error_status);
}

static void hide_error(struct tg_response_filter *filter, GString *out)
{
    filter->error_hidden = true;
    if (filter->event_forwarded)
        g_string_append(out, "\n\n");
}

/* `tail` is the part of the event that is not in the buffer. `out` is NULL if the response is not streamed.
 */
static void end_event(struct tg_response_filter *filter, const char *tail, size_t length, GString *out)
{
    struct tg_response_parser *parser = &filter->parser;
    size_t text_bytes = parser->text_bytes;
    int64_t text_event_count = parser->text_event_count;
    bool has_unreported_text = parser->has_unreported_text;
    struct tg_event_edit edit = {};

    if (filter->event_is_done_marker) {
        parser->ended = true;
        tg_response_parser_reset_document(parser);
    } else if (filter->data_line_count) {
        edit = tg_response_parser_end_document(parser);
    }
    if (must_hide_error(filter, out)) {
        hide_error(filter, out);
        if (!filter->event_forwarded) { /* its text never reaches the client */
            parser->text_bytes = text_bytes;
            parser->text_event_count = text_event_count;
            parser->has_unreported_text = has_unreported_text;
        }
        return;
    }
    filter->event_removed = edit.remove && !filter->event_forwarded;
    if (out && !filter->event_removed) {
        size_t data_start = out->len + filter->data_offset;

        forward_event(filter, tail, length, out);
        /* The range is in the document, which is contiguous in the event only if it has one data line. */
        if (edit.null_end && filter->data_line_count == 1 && !filter->event_forwarded) {
            g_string_erase(out, data_start + edit.null_start, edit.null_end - edit.null_start);
            g_string_insert(out, data_start + edit.null_start, "null");
        }
    }
    if (filter->buffer)
        g_string_truncate(filter->buffer, 0);
    filter->data_line_count = filter->event_length = 0;
    filter->event_forwarded = filter->event_is_done_marker = false;
}

static void buffer_event(struct tg_response_filter *filter, const char *data, size_t length, GString *out)
{
    if (!filter->buffer)
        filter->buffer = g_string_new(NULL);
    if (!filter->event_forwarded && filter->buffer->len + length <= TG_RESPONSE_MAX_BUFFERED) {
        g_string_append_len(filter->buffer, data, length);
    } else if (must_hide_error(filter, out)) {
        hide_error(filter, out);
    } else {
        filter->event_forwarded = true;
        forward_event(filter, data, length, out);
        g_string_truncate(filter->buffer, 0);
    }
}

static bool is_discarding(const struct tg_response_filter *filter)
{
    return filter->stopped || filter->error_hidden;
}

/* Returns the first `byte` in [data, end), or `end`. */
static const char *find_byte(const char *data, const char *end, char byte)
{
    return memchr(data, byte, end - data) ?: end;
}

static void feed_events(struct tg_response_filter *filter, const char *data, const char *end, GString *out)
{
    const char *event = data, *next_lf = NULL, *next_cr = NULL;

    while (data < end && !is_discarding(filter)) {
        bool is_second_half_of_crlf = filter->after_cr && *data == '\n';

        filter->after_cr = false;
        if (is_second_half_of_crlf) {
            data++;
            if (filter->event_length) {
                filter->event_length++;
                continue;
            }
            /* Its event ended at the CR. A client may be waiting for the LF, so it is not buffered. */
            if (out && !filter->event_removed)
                g_string_append_c(out, '\n');
            event = data;
            continue;
        }
        /* Each search is reused until it is passed, so that the chunk is scanned once for each byte. */
        next_lf = next_lf && next_lf >= data ? next_lf : find_byte(data, end, '\n');
        next_cr = next_cr && next_cr >= data ? next_cr : find_byte(data, end, '\r');

        const char *line = data, *line_end = MIN(next_lf, next_cr);

        data = line_end < end ? line_end + 1 : end;
        parse_line(filter, line, data - line);
        if (line_end == end)
            break;

        bool is_blank = filter->line_length == 1;

        filter->after_cr = *line_end == '\r';
        end_line(filter);
        if (is_blank) {
            end_event(filter, event, data - event, out);
            if (out)
                stop_if_requested(filter, out);
            event = data;
        }
    }
    if (out && event < end && !is_discarding(filter))
        buffer_event(filter, event, end - event, out);
}

/* Skip a byte order mark and white space, and detect the format if another byte follows. Returns their
 * length. */
static size_t detect_format(struct tg_response_filter *filter, const char *data, size_t length)
{
    size_t offset = 0;

    while (offset < length && data[offset] && strchr("\xef\xbb\xbf \t\r\n", data[offset]))
        offset++;
    if (offset < length) {
        filter->has_format = true;
        filter->parser.has_events = data[offset] != '{' && data[offset] != '[';
    }
    return offset;
}

void tg_response_filter_feed(struct tg_response_filter *filter, const char *data, size_t length, GString *out)
{
    size_t offset = filter->has_format ? 0 : detect_format(filter, data, length);
    bool streamed = filter->parser.streamed, has_events = filter->parser.has_events;

    if (streamed && (offset || !has_events))
        g_string_append_len(out, data, has_events ? offset : length);
    if (has_events)
        feed_events(filter, data + offset, data + length, streamed ? out : NULL);
    else
        tg_response_parser_feed(&filter->parser, data + offset, length - offset);
}

/* End the event that the input ended in, if any. */
static void end_last_event(struct tg_response_filter *filter, GString *out)
{
    const struct tg_response_parser *parser = &filter->parser;
    bool is_plain_text = parser->document_count == 0 && !filter->data_line_count && filter->unknown_bytes;

    if (!out || !parser->params.hide_errors || !filter->event_length || is_plain_text)
        end_event(filter, "", 0, out);
    else if (filter->event_forwarded || filter->event_is_done_marker ||
             tg_tokenizer_is_complete(&parser->tokenizer))
        end_event(filter, "\n\n", 2, out);
}

void tg_response_filter_finish(struct tg_response_filter *filter, GString *out)
{
    struct tg_response_parser *parser = &filter->parser;

    if (filter->at_eof || is_discarding(filter))
        return;
    filter->at_eof = true;
    if (!parser->has_events) {
        tg_response_parser_end_document(parser);
        return;
    }
    end_line(filter);
    end_last_event(filter, parser->streamed ? out : NULL);
    parser->ended |= parser->has_finish_reason && parser->open_choice_count == 0;
    /* A body that is neither JSON nor events, such as plain text or a compressed one, is all generated text.
     */
    if (parser->document_count == 0 && filter->unknown_bytes) {
        parser->text_bytes += filter->unknown_bytes;
        parser->has_unreported_text = parser->ended = true;
    }
}

void tg_response_filter_stop(struct tg_response_filter *filter, const char *reason, GString *out)
{
    filter->stop_reason = reason;
    stop_if_requested(filter, out);
}
