/* The primitives of tenant blocks and summaries: LEB128 numbers, and NUL-terminated labels ("" for NULL). */
#pragma once

#include <glib.h>
#include <stdint.h>

#define TG_VARINT_MAX 10

/* `out` must have TG_VARINT_MAX bytes free. Returns the end of what was written. */
static inline char *tg_write_varint(char *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *out++ = (char)(value | 0x80);
    *out++ = (char)value;
    return out;
}

static inline void tg_write_label(GString *out, const char *label)
{
    g_string_append_len(out, label ?: "", strlen(label ?: "") + 1);
}

/* A read past `end` returns 0 or NULL, and sets `corrupt`. */
struct tg_varint_reader {
    const uint8_t *next, *end;
    bool corrupt;
};

static inline uint64_t tg_read_varint(struct tg_varint_reader *bytes)
{
    uint64_t value = 0;

    for (int shift = 0; shift < 64 && bytes->next < bytes->end; shift += 7) {
        value |= (uint64_t)(*bytes->next & 0x7f) << shift;
        if (*bytes->next++ < 0x80)
            return value;
    }
    bytes->corrupt = true;
    return 0;
}

/* The result points into the input, or is NULL for an empty label. */
static inline const char *tg_read_label(struct tg_varint_reader *bytes)
{
    const uint8_t *label = bytes->next,
                  *end = label < bytes->end ? memchr(label, 0, bytes->end - label) : NULL;

    bytes->corrupt |= !end;
    bytes->next = end ? end + 1 : bytes->end;
    return end && *label ? (const char *)label : NULL;
}
