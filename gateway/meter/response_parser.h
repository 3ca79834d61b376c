/* Extracts usage, text size and errors from a response's JSON documents: its body, or each event's data. */
#pragma once

#include "gateway/meter/api.h"
#include "gateway/meter/repetition_detector.h"
#include "lib/json/tokenizer.h"

#include <glib.h>

#define TG_RESPONSE_MAX_TEXT (256 * 1024)       /* bytes of a Responses stream kept for its terminator */
#define TG_USAGE_MAX_TOKENS INT64_C(1000000000) /* a larger count is a server bug, and is ignored */
#define TG_SHORT_STRING_SIZE 160

/* The request that went upstream. */
struct tg_request_params {
    enum tg_api api;
    int64_t prompt_count, choice_count;
    int64_t max_tokens; /* for each choice, or TG_UNSET */
    int64_t input_estimate;
    bool include_usage; /* the client itself requested the stream's usage event */
    bool detect_repetition;
    /* Set if the gateway, and not the client, requested these. They are then removed from the stream. */
    bool remove_progress, remove_running_usage;
    /* Discard a stream from the server's error event on, and leave it where the caller can append an event.
     */
    bool hide_errors;
};

enum tg_usage_field {
    TG_USAGE_INPUT,
    TG_USAGE_OUTPUT,
    TG_USAGE_CACHED,      /* included in the input */
    TG_USAGE_CACHE_READ,  /* in addition to it */
    TG_USAGE_CACHE_WRITE, /* in addition to it */
    TG_USAGE_TOTAL,
    TG_USAGE_FIELD_COUNT,
};

/* A JSON string, still escaped, without its quotes. `text` is empty if it did not fit. */
struct tg_short_string {
    char text[TG_SHORT_STRING_SIZE];
    size_t length;
};

struct tg_choice_group {
    int64_t count, at_limit_count; /* choices, and those that finished with "length" */
    size_t text_bytes;
};

/* llama.cpp's `prompt_progress`, in tokens. */
struct tg_prefill_progress {
    int64_t total; /* 0 if there was no report */
    int64_t cached, processed;
    int64_t step; /* the largest increase of `processed` between two reports */
};

/* What the filter must do with the event of a document. */
struct tg_event_edit {
    bool remove;
    size_t null_start, null_end; /* a range of the document to replace with null; empty for none */
};

/* The state of the document being parsed. */
struct tg_response_document {
    int64_t usage[TG_USAGE_FIELD_COUNT];          /* TG_UNSET where absent */
    int64_t iteration_sums[TG_USAGE_FIELD_COUNT]; /* over `usage.iterations` */
    struct {
        int64_t cached, evaluated, output; /* `evaluated` is the uncached input; `output` may be TG_UNSET */
    } timings;
    struct tg_prefill_progress prefill;
    size_t usage_start, usage_end; /* the range of the root's `usage` object */
    bool has_usage, has_choice_usage, has_timings, has_progress, in_string;
    int64_t block_index, choice_index, last_choice_index, choice_count;
    size_t text_bytes, text_bytes_before_choice;
    struct tg_short_string type, finish_reason;
    struct tg_choice_group first, others; /* others.text_bytes omits choices that reached the limit */
};

struct tg_response_parser {
    struct tg_request_params params;
    bool streamed;          /* the Content-Type is text/event-stream */
    bool has_events;        /* the body consists of server-sent events, whatever its Content-Type */
    bool ended;             /* the last document has been parsed */
    bool failed;            /* the server reported an error */
    bool has_finish_reason; /* for at least one choice */
    int64_t document_count;
    int64_t error_status; /* the HTTP status that the error names, or 0 */

    int64_t usage[TG_USAGE_FIELD_COUNT];
    bool has_input, has_output, has_cached; /* the server stated the count */
    bool has_running_usage;                 /* it stated the output of a choice before the end */
    bool has_timings;                       /* a document had llama.cpp's `timings` */
    bool has_vllm_fields;                   /* a choice had a member that only vLLM and SGLang send */
    int64_t running_output;                 /* the sum of the choices' running counts, until a final report */
    int32_t *running_output_by_choice;      /* params.choice_count elements; NULL until needed */
    struct tg_prefill_progress prefill;
    int64_t partial_report_count; /* usage reports that covered one choice each */
    bool has_unreported_text;     /* text arrived after the last usage report */
    size_t text_bytes;
    int64_t text_event_count;

    /* What the stream terminator needs. */
    struct tg_short_string id, model, item_id;
    int64_t created, sequence_number;
    int64_t open_block_index; /* or TG_UNSET */
    int64_t open_choice_count;
    uint64_t open_choices[TG_CHOICES_MAX / 64];
    GString *text;
    struct tg_repetition_detector *repetition;

    struct tg_response_document document;
    struct tg_tokenizer tokenizer;
};

void tg_response_parser_init(struct tg_response_parser *parser, const struct tg_request_params *params,
                             bool streamed);
void tg_response_parser_clear(struct tg_response_parser *parser);

/* Parse the next chunk of the current document. Bytes that are not JSON count as generated text. */
void tg_response_parser_feed(struct tg_response_parser *parser, const char *data, size_t length);

/* End the current document, and say how to edit its event for the client. */
struct tg_event_edit tg_response_parser_end_document(struct tg_response_parser *parser);

/* Discard what has been fed of the current document. */
void tg_response_parser_reset_document(struct tg_response_parser *parser);

static inline bool tg_response_parser_is_choice_open(const struct tg_response_parser *parser, int64_t index)
{
    return parser->open_choices[index / 64] >> index % 64 & 1;
}
