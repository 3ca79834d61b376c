/*
 * Incremental parser of a request body: its input size, the fields that determine its cost, and the parts
 * that the allow-list removes. It rejects anything that a server might parse differently: a duplicate field,
 * another letter case, a coerced type.
 */
#pragma once

#include "gateway/meter/api.h"
#include "gateway/meter/change_list.h"
#include "gateway/meter/prompt_profile.h"
#include "lib/base/error.h"
#include "lib/json/tokenizer.h"

#define TG_BODY_MAX_FIELDS 512 /* at the top level, where every key has to be decoded */

#define TG_BODY_MAX_REMOVALS 64 /* separate byte ranges */

enum tg_body_field {
    TG_BODY_ROOT, /* the body itself */
    TG_BODY_MODEL,
    TG_BODY_MAX_TOKENS,
    TG_BODY_MAX_COMPLETION_TOKENS,
    TG_BODY_MAX_OUTPUT_TOKENS,
    TG_BODY_MAX_NEW_TOKENS,
    TG_BODY_N_PREDICT,
    TG_BODY_MIN_TOKENS,
    TG_BODY_BUDGET_TOKENS, /* in `thinking` */
    TG_BODY_N,
    TG_BODY_N_CMPL,
    TG_BODY_BEST_OF,
    TG_BODY_STREAM,
    TG_BODY_BACKGROUND,
    TG_BODY_INCLUDE_USAGE,
    TG_BODY_CONTINUOUS_USAGE,
    TG_BODY_TIMINGS_PER_TOKEN,
    TG_BODY_RETURN_PROGRESS,
    TG_BODY_STREAM_OPTIONS,
    TG_BODY_THINKING,
    TG_BODY_PROMPT,
    TG_BODY_TOOLS,
    TG_BODY_FIELD_COUNT,
    TG_BODY_FIRST_OUTPUT_LIMIT = TG_BODY_MAX_TOKENS,
    TG_BODY_LAST_OUTPUT_LIMIT = TG_BODY_N_PREDICT,
};

/* A field's value and its byte range in the body. */
struct tg_json_range {
    size_t start, end; /* both 0 if the field is absent; for an object, only the opening brace */
    enum tg_token_kind kind;
    int64_t number;
    bool is_empty_object; /* after removals */
};

/* What the input estimate is computed from. */
struct tg_input_size {
    size_t text_bytes;
    int64_t token_id_count;
    int64_t media_count;     /* images, audio clips and files */
    bool has_stored_context; /* the server prepends the input of earlier calls */
    struct tg_prompt_profile profile;
};

struct tg_request_parser {
    enum tg_api api;
    struct tg_input_size input;
    char model[TG_ID_MAX + 1]; /* "" if absent */
    int64_t max_tokens;        /* the minimum of the output limit fields, or TG_UNSET */
    int64_t prompt_count;      /* above 1 in a batch of completions */
    int64_t choice_count;      /* over all prompts */
    bool stream, include_usage;

    struct tg_json_range fields[TG_BODY_FIELD_COUNT];
    size_t field_count;
    size_t valid_utf8_bytes;
    size_t string_bytes; /* decoded so far, of a string that spans chunks */
    size_t thinking_end; /* the offset after the `thinking` object */
    int64_t embedded_prompt_count;
    const char *const *pass_fields;
    struct {
        size_t start;
        bool has_type, is_removed;
    } tool; /* the current element of `tools` */
    size_t removal_count;
    unsigned removed_key_depth; /* nonzero while inside the value of a removed field */
    bool removal_is_leading; /* the last removal began its object or array, so it takes the comma after it */

    /* Not zeroed by tg_request_parser_init(). */
    struct tg_tokenizer tokenizer;
    struct tg_change_list removed_names;
    struct tg_byte_range {
        size_t start, end;
    } removals[TG_BODY_MAX_REMOVALS];
};

/* `pass_fields` extends the allow-list (see allow_list.h), and must outlive the parser. */
void tg_request_parser_init(struct tg_request_parser *parser, enum tg_api api,
                            const char *const *pass_fields);

/* Parse the new bytes of `body`, which holds all `length` bytes received so far. Returns 0 or -EINVAL. */
[[nodiscard]] int tg_request_parser_feed(struct tg_request_parser *parser, const char *body, size_t length,
                                         struct tg_error *err);

/* Call at the end of the body. On success, the members above `fields` are final. */
[[nodiscard]] int tg_request_parser_finish(struct tg_request_parser *parser, struct tg_error *err);

const char *tg_body_field_get_name(enum tg_body_field field);
