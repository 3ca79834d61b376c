#include "lib/json/tokenizer.h"

#include "lib/base/text.h"
#include "lib/json/writer.h"

#include <errno.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum state : uint8_t {
    VALUE,
    VALUE_OR_CLOSE,
    KEY,
    KEY_OR_CLOSE,
    COLON,
    AFTER_VALUE,
    IN_STRING,
    IN_WORD,
};

/* tokenizer->escape is the number of hex digits still expected, or this value right after a backslash. */
#define AFTER_BACKSLASH 5
#define UNICODE_ESCAPE_LENGTH 6 /* \uXXXX */
#define WINDOW_SIZE 32
#define MAX_EXACT_DIGITS 15 /* any integer with this many digits is below 2^53 */

typedef uint8_t bytes16 __attribute__((vector_size(16)));
typedef uint64_t words2 __attribute__((vector_size(16)));

void tg_tokenizer_reset(struct tg_tokenizer *tokenizer)
{
    memset(tokenizer, 0, offsetof(struct tg_tokenizer, open));
}

void tg_tokenizer_feed(struct tg_tokenizer *tokenizer, const char *data, size_t length)
{
    tokenizer->next = data;
    tokenizer->limit = data + length;
    tokenizer->fed_bytes += length;
}

/* Return the offset of the next byte in the whole document. */
static size_t get_offset(const struct tg_tokenizer *tokenizer)
{
    return tokenizer->fed_bytes - (tokenizer->limit - tokenizer->next);
}

bool tg_tokenizer_is_complete(const struct tg_tokenizer *tokenizer)
{
    return tokenizer->state == AFTER_VALUE && tokenizer->depth == 0 && !tokenizer->error;
}

static bool set_error(struct tg_tokenizer *tokenizer, int error)
{
    tokenizer->error = error;
    return false;
}

/* Return a bit for each quote, backslash or control character in 16 bytes at `p`; OR them into *byte_union.
 */
static uint32_t find_special_bytes(const char *p, bytes16 *byte_union)
{
    bytes16 bytes;

    memcpy(&bytes, p, sizeof(bytes));
    *byte_union |= bytes;

    words2 specials = (words2)((bytes == '"') | (bytes == '\\') | (bytes < ' '));

#ifdef __SSE2__
    return _mm_movemask_epi8((__m128i)specials);
#else
    const uint64_t lowest = 0x0101010101010101, gather = 0x0102040810204080;

    return (GUINT64_FROM_LE(specials[0]) & lowest) * gather >> 56 |
           (GUINT64_FROM_LE(specials[1]) & lowest) * gather >> 56 << 8;
#endif
}

static bool is_short_escape(char c)
{
    static const bool escapes[256] = {['"'] = 1, ['\\'] = 1, ['/'] = 1, ['b'] = 1,
                                      ['f'] = 1, ['n'] = 1,  ['r'] = 1, ['t'] = 1};

    return escapes[(uint8_t)c];
}

/* Skip ordinary bytes and two-byte escapes (counted in *escapes). This is the hot loop for prompts. */
static const char *skip_plain(const char *p, const char *limit, bytes16 *byte_union, size_t *escapes)
{
    while (limit - p > WINDOW_SIZE) {
        uint64_t specials = find_special_bytes(p, byte_union) |
                            find_special_bytes(p + sizeof(bytes16), byte_union) << sizeof(bytes16);
        const char *next = p + WINDOW_SIZE;

        for (int index; specials; specials &= ~(UINT64_C(3) << index)) {
            index = __builtin_ctzll(specials);
            if (p[index] != '\\' || !is_short_escape(p[index + 1]))
                return p + index;
            ++*escapes;
            if (G_UNLIKELY(index == WINDOW_SIZE - 1))
                next++;
        }
        p = next;
    }
    for (; p < limit && *p != '"' && *p != '\\' && (uint8_t)*p >= ' '; p++)
        *byte_union |= (uint8_t)*p;
    return p;
}

static inline bool is_unicode_escape(const char *p, const char *limit)
{
    return limit - p >= UNICODE_ESCAPE_LENGTH && p[0] == '\\' && p[1] == 'u' && g_ascii_isxdigit(p[2]) &&
           g_ascii_isxdigit(p[3]) && g_ascii_isxdigit(p[4]) && g_ascii_isxdigit(p[5]);
}

static bool consume_escape_byte(struct tg_tokenizer *tokenizer, char c, size_t *size)
{
    if (tokenizer->escape != AFTER_BACKSLASH) {
        tokenizer->escape--;
        return g_ascii_isxdigit(c);
    }
    tokenizer->escape = c == 'u' ? 4 : 0;
    *size += c == 'u' ? 3 : 1;
    return c == 'u' || is_short_escape(c);
}

/* Keys and numbers are returned whole: buffer one that a chunk boundary splits until its end arrives. */
static inline void join_word(struct tg_tokenizer *tokenizer, struct tg_token *token)
{
    token->length = MIN(token->length, (size_t)TG_JSON_MAX_WORD - tokenizer->word_length);
    if (tokenizer->word_length == 0 && !token->more)
        return;
    memcpy(tokenizer->word + tokenizer->word_length, token->text, token->length);
    token->text = tokenizer->word;
    token->length += tokenizer->word_length;
    tokenizer->word_length = token->more ? token->length : 0;
}

/* Advance to the closing quote, a syntax error or the end of the chunk. Returns the decoded size skipped. */
static size_t skip_string(struct tg_tokenizer *tokenizer)
{
    const char *p = tokenizer->next, *limit = tokenizer->limit;
    bytes16 byte_union = {};
    size_t size = 0;

    while (p < limit) {
        if (tokenizer->escape) {
            if (!consume_escape_byte(tokenizer, *p, &size)) {
                tokenizer->error = -EINVAL;
                break;
            }
            p++;
            continue;
        }
        const char *plain = p;
        size_t escapes = 0;
        p = skip_plain(p, limit, &byte_union, &escapes);
        size += p - plain - escapes;
        if (p == limit || *p != '\\')
            break;
        if (!is_unicode_escape(p, limit)) {
            tokenizer->escape = AFTER_BACKSLASH;
            p++;
        }
        for (; !tokenizer->escape && is_unicode_escape(p, limit); p += UNICODE_ESCAPE_LENGTH)
            size += 3;
    }
    words2 high = (words2)(byte_union & 0x80);
    tokenizer->non_ascii |= high[0] || high[1];
    tokenizer->next = p;
    return size;
}

static bool read_string(struct tg_tokenizer *tokenizer, struct tg_token *token)
{
    token->text = tokenizer->next;
    token->size = skip_string(tokenizer);
    const char *p = tokenizer->next;
    token->length = p - token->text;
    token->more = p == tokenizer->limit || *p != '"' || tokenizer->error;
    token->kind = tokenizer->in_key ? TG_TOKEN_KEY : TG_TOKEN_STRING;
    if (!token->more) {
        tokenizer->next++;
        tokenizer->state = tokenizer->in_key ? COLON : AFTER_VALUE;
    } else if (p < tokenizer->limit) {
        /* Return the text before the error too, so that the result does not depend on chunk boundaries. */
        tokenizer->error = -EINVAL;
        tokenizer->start = get_offset(tokenizer);
    }
    if (tokenizer->in_key)
        join_word(tokenizer, token);
    return !(tokenizer->in_key && token->more);
}

static bool skip_digits(const char **p, const char *end)
{
    const char *first = *p;

    while (*p < end && g_ascii_isdigit(**p))
        ++*p;
    return *p > first;
}

static bool skip_either(const char **p, const char *end, char one, char other)
{
    bool found = *p < end && (**p == one || **p == other);

    *p += found;
    return found;
}

static bool is_number(const char *p, const char *end)
{
    skip_either(&p, end, '-', '-');
    if (!skip_either(&p, end, '0', '0') && !skip_digits(&p, end))
        return false;
    if (skip_either(&p, end, '.', '.') && !skip_digits(&p, end))
        return false;
    if (skip_either(&p, end, 'e', 'E')) {
        skip_either(&p, end, '+', '-');
        return skip_digits(&p, end) && p == end;
    }
    return p == end;
}

static bool read_word(struct tg_tokenizer *tokenizer, struct tg_token *token)
{
    const char *p = token->text = tokenizer->next;

    skip_digits(&p, tokenizer->limit);

    const char *digits_end = p;

    while (p < tokenizer->limit && (g_ascii_isalnum(*p) || *p == '.' || *p == '-' || *p == '+'))
        p++;
    tokenizer->next = p;
    token->length = p - token->text;
    token->more = p == tokenizer->limit;

    bool plain = p == digits_end && token->length && *token->text != '0' && !tokenizer->word_length;

    join_word(tokenizer, token);
    if (token->more)
        return false;
    tokenizer->state = AFTER_VALUE;
    if (token->length < TG_JSON_MAX_WORD && (plain || is_number(token->text, token->text + token->length)))
        token->kind = TG_TOKEN_NUMBER;
    else if (token->length == 4 && memcmp(token->text, "null", 4) == 0)
        token->kind = TG_TOKEN_NULL;
    else if (token->length == 4 && memcmp(token->text, "true", 4) == 0)
        token->kind = TG_TOKEN_TRUE;
    else if (token->length == 5 && memcmp(token->text, "false", 5) == 0)
        token->kind = TG_TOKEN_FALSE;
    else
        return set_error(tokenizer, -EINVAL);
    return true;
}

static bool open_container(struct tg_tokenizer *tokenizer, bool object, struct tg_token *token)
{
    if (tokenizer->depth == TG_JSON_MAX_DEPTH)
        return set_error(tokenizer, -ELOOP);
    tokenizer->open[tokenizer->depth].path_id = tokenizer->path_id;
    tokenizer->open[tokenizer->depth++].object = object;
    tokenizer->state = object ? KEY_OR_CLOSE : VALUE_OR_CLOSE;
    tokenizer->next++;
    token->kind = object ? TG_TOKEN_OBJECT : TG_TOKEN_ARRAY;
    return true;
}

/* A comma, or the bracket that closes the innermost container. */
static bool read_separator(struct tg_tokenizer *tokenizer, char c, struct tg_token *token)
{
    if (tokenizer->depth == 0)
        return set_error(tokenizer, -EINVAL);
    bool object = tokenizer->open[tokenizer->depth - 1].object;
    if (c != ',' && c != (object ? '}' : ']'))
        return set_error(tokenizer, -EINVAL);
    tokenizer->next++;
    tokenizer->path_id = tokenizer->open[tokenizer->depth - 1].path_id;
    if (c == ',') {
        tokenizer->state = object ? KEY : VALUE;
        return false;
    }
    tokenizer->depth--;
    tokenizer->state = AFTER_VALUE;
    token->kind = TG_TOKEN_END;
    return object;
}

/* Process the next byte between tokens. Returns true if that produced a token. */
static bool read_next_byte(struct tg_tokenizer *tokenizer, struct tg_token *token)
{
    char c = *tokenizer->next;
    enum state state = tokenizer->state;

    if (c == ' ' || c == '\n' || c == '\r' || c == '\t') {
        tokenizer->next++;
        return false;
    }
    tokenizer->start = get_offset(tokenizer);
    if (state == AFTER_VALUE || (state == KEY_OR_CLOSE && c == '}') || (state == VALUE_OR_CLOSE && c == ']'))
        return read_separator(tokenizer, c, token);
    if (state == COLON) {
        if (c != ':')
            return set_error(tokenizer, -EINVAL);
        tokenizer->next++;
        tokenizer->state = VALUE;
        return false;
    }
    tokenizer->in_key = state == KEY || state == KEY_OR_CLOSE;
    if (c == '"') {
        tokenizer->next++;
        tokenizer->state = IN_STRING;
        return read_string(tokenizer, token);
    }
    if (tokenizer->in_key)
        return set_error(tokenizer, -EINVAL);
    if (c == '{' || c == '[')
        return open_container(tokenizer, c == '{', token);
    tokenizer->state = IN_WORD;
    return read_word(tokenizer, token);
}

bool tg_tokenizer_next(struct tg_tokenizer *tokenizer, struct tg_token *token)
{
    while (tokenizer->next < tokenizer->limit && !tokenizer->error) {
        bool found = tokenizer->state == IN_STRING ? read_string(tokenizer, token)
                     : tokenizer->state == IN_WORD ? read_word(tokenizer, token)
                                                   : read_next_byte(tokenizer, token);
        if (!found)
            continue;
        token->path_id = tokenizer->path_id;
        token->depth = tokenizer->depth - (token->kind == TG_TOKEN_OBJECT || token->kind == TG_TOKEN_ARRAY);
        token->start = tokenizer->start;
        token->end = get_offset(tokenizer);
        return true;
    }
    return false;
}

uint8_t tg_tokenizer_match_key(struct tg_tokenizer *tokenizer, const struct tg_token *key,
                               const struct tg_json_path_rule *rules, uint8_t default_path_id)
{
    for (; rules->key; rules++)
        if (rules->from == key->path_id && rules->length == key->length && rules->key[0] == key->text[0] &&
            memcmp(rules->key, key->text, key->length) == 0)
            return tokenizer->path_id = rules->to;
    return tokenizer->path_id = default_path_id;
}

bool tg_token_to_integer(const struct tg_token *token, int64_t *value)
{
    char text[TG_JSON_MAX_WORD];
    size_t digits = 0;
    int64_t integer = 0;

    if (token->kind != TG_TOKEN_NUMBER)
        return false;
    for (; digits < MIN(token->length, MAX_EXACT_DIGITS) && g_ascii_isdigit(token->text[digits]); digits++)
        integer = integer * 10 + (token->text[digits] - '0');
    if (digits == token->length) {
        *value = integer;
        return true;
    }
    *(char *)mempcpy(text, token->text, token->length) = '\0';
    double number = g_ascii_strtod(text, NULL);
    if (ABS(number) >= 0x1p53 || number != (double)(int64_t)number)
        return false;
    *value = (int64_t)number;
    return true;
}

bool tg_token_decode_text(const struct tg_token *token, const char *document, char *text, size_t size)
{
    size_t length = token->end - token->start - 2;
    const char *raw = document + token->start + 1;
    g_autoptr(json_object) decoded = NULL;

    if (length > 6 * size)
        return false;
    if (memchr(raw, '\\', length)) {
        g_autofree char *quoted = g_strndup(raw - 1, length + 2);
        decoded = json_tokener_parse(quoted);
        raw = json_object_get_string(decoded);
        length = json_object_get_string_len(decoded);
    }
    if (!raw || length >= size || !tg_text_is_printable(raw, length))
        return false;
    *(char *)mempcpy(text, raw, length) = '\0';
    return true;
}
