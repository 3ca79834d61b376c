/*
 * A streaming JSON tokenizer. It validates a document that arrives in chunks and reports each value's
 * offsets. It builds no tree, so its memory is fixed: for some 4 MB bodies, json-c's tree takes seconds and a
 * gigabyte.
 *
 * Callers identify values by a path id, a small number that they choose. The root has id 0, an element has
 * its array's id, and a member has its object's id until tg_tokenizer_match_key() assigns another.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TG_JSON_MAX_DEPTH 128
#define TG_JSON_MAX_WORD 128 /* a longer number is an error; a longer key is truncated */

enum tg_token_kind {
    TG_TOKEN_KEY,
    TG_TOKEN_OBJECT,
    TG_TOKEN_ARRAY,
    TG_TOKEN_END, /* of an object */
    TG_TOKEN_STRING,
    TG_TOKEN_NUMBER,
    TG_TOKEN_TRUE,
    TG_TOKEN_FALSE,
    TG_TOKEN_NULL,
};

struct tg_token {
    enum tg_token_kind kind;
    uint8_t path_id; /* for a key, that of its object */
    unsigned depth;  /* the number of enclosing objects and arrays */
    size_t start;    /* offsets in the document; a string's range includes its quotes */
    size_t end;
    const char *text; /* a key, a number or one chunk's part of a string, still escaped */
    size_t length;
    size_t size; /* `length` after unescaping, counting \uXXXX as 3 bytes */
    bool more;   /* the string continues in the next chunk */
};

/* Zero-initialise it before the first chunk. */
struct tg_tokenizer {
    const char *next, *limit;
    size_t fed_bytes;
    size_t start;   /* of the current token, or of the error */
    int error;      /* -EINVAL for a syntax error, -ELOOP beyond TG_JSON_MAX_DEPTH */
    bool non_ascii; /* set when a string may contain a byte above 127; the caller may clear it */
    bool in_key;
    uint8_t state, escape, path_id, depth, word_length;
    struct {
        uint8_t path_id;
        bool object;
    } open[TG_JSON_MAX_DEPTH];
    char word[TG_JSON_MAX_WORD];
};

/* In an object with path id `from`, the member `key` has path id `to`. */
struct tg_json_path_rule {
    uint8_t from, to, length;
    const char *key;
};

#define TG_PATH_RULE(from, key, to) {from, to, sizeof(key) - 1, key}

/* Prepare for a new document. */
void tg_tokenizer_reset(struct tg_tokenizer *tokenizer);

/* Supply the next chunk. `data` must stay valid until tg_tokenizer_next() returns false. */
void tg_tokenizer_feed(struct tg_tokenizer *tokenizer, const char *data, size_t length);

/* Read one token. Returns false at the end of the chunk, or with tokenizer->error set. */
bool tg_tokenizer_next(struct tg_tokenizer *tokenizer, struct tg_token *token);

/* Set and return the path id of the value after `key`: from `rules` (ending in {}), or `default_path_id`. */
uint8_t tg_tokenizer_match_key(struct tg_tokenizer *tokenizer, const struct tg_token *key,
                               const struct tg_json_path_rule *rules, uint8_t default_path_id);

/* Return whether the root value has ended. */
bool tg_tokenizer_is_complete(const struct tg_tokenizer *tokenizer);

/* Convert an integral number (20, 20.0, 2e1) of magnitude below 2^53. Returns false for any other token. */
bool tg_token_to_integer(const struct tg_token *token, int64_t *value);

/*
 * Decode a key, or the string that `token` ends, from `document` into `text`, which has `size` bytes. Returns
 * false and leaves `text` unchanged if the result does not fit or contains a control character.
 */
bool tg_token_decode_text(const struct tg_token *token, const char *document, char *text, size_t size);
