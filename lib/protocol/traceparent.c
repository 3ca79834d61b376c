#include "lib/protocol/traceparent.h"

#include <glib.h>

/* Decode `size` bytes of lowercase hex, and advance `*text` past them and the following dash. */
static bool parse_field(const char **text, uint8_t *bytes, size_t size)
{
    const char *digits = *text, *end = digits + strspn(digits, "0123456789abcdef");

    if ((size_t)(end - digits) != 2 * size || (*end && *end != '-'))
        return false;
    for (size_t i = 0; i < size; i++)
        bytes[i] = g_ascii_xdigit_value(digits[2 * i]) << 4 | g_ascii_xdigit_value(digits[2 * i + 1]);
    *text = end + (*end == '-');
    return true;
}

bool tg_traceparent_parse(const char *text, struct tg_traceparent *parent)
{
    static const struct tg_traceparent zero;
    struct tg_traceparent parsed;
    uint8_t version, flags;

    if (!text || !parse_field(&text, &version, 1) ||
        !parse_field(&text, parsed.trace, sizeof(parsed.trace)) ||
        !parse_field(&text, parsed.span, sizeof(parsed.span)) || !parse_field(&text, &flags, 1))
        return false;
    /* Version ff is invalid, and only versions after 00 may have more fields. */
    if (version == UINT8_MAX || (version == 0 && *text) ||
        memcmp(parsed.trace, zero.trace, sizeof(zero.trace)) == 0 ||
        memcmp(parsed.span, zero.span, sizeof(zero.span)) == 0)
        return false;
    *parent = parsed;
    return true;
}
