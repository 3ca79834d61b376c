/*
 * Meters a response on its way to the client, in bounded memory and however it is chunked. The body's first
 * byte, not its Content-Type, decides whether it is parsed as JSON or as server-sent events (with any framing
 * that the HTML standard allows).
 *
 * A stream is forwarded event by event, without the usage and progress reports that only the gateway
 * requested, and can be terminated between any two events.
 */
#pragma once

#include "gateway/meter/token_usage.h"

#define TG_RESPONSE_MAX_BUFFERED 8192 /* a larger incomplete event is forwarded as it arrives */

struct tg_response_filter {
    struct tg_response_parser parser;
    bool stopped;      /* the filter terminated the stream, and discards the rest */
    bool error_hidden; /* with params.hide_errors: it discarded an error event, and discards the rest */

    const char *stop_reason;
    GString *buffer; /* the incomplete event */
    bool has_format; /* the first significant byte has set parser.has_events */
    bool at_eof;
    bool after_cr;        /* the last byte was a CR that ended a line, so an LF is part of that line ending */
    bool event_removed;   /* the previous event was not forwarded */
    bool event_forwarded; /* part of the current event is already in the output */
    bool event_is_done_marker;
    size_t data_line_count; /* in the current event */
    size_t data_offset;     /* in the current event, of the value of its last data line */
    size_t event_length, line_length;
    size_t unknown_bytes; /* in lines that are not SSE fields or comments */
    char line_prefix[24];
};

void tg_response_filter_init(struct tg_response_filter *filter, const struct tg_request_params *params,
                             bool streamed);
void tg_response_filter_clear(struct tg_response_filter *filter);

/* Parse the next chunk. If `streamed`, append the client's output to `out`; if not, forward `data` itself. */
void tg_response_filter_feed(struct tg_response_filter *filter, const char *data, size_t length,
                             GString *out);

/*
 * Flush to `out` at the end of input. The response was truncated unless parser.ended is then set. With
 * params.hide_errors, a truncated last event is discarded, and the output ends at an event boundary.
 */
void tg_response_filter_finish(struct tg_response_filter *filter, GString *out);

/* Terminate a stream at the next event boundary, which may be now. `reason` must outlive the filter. */
void tg_response_filter_stop(struct tg_response_filter *filter, const char *reason, GString *out);
