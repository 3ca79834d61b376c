/* The value of one policy field: its text as the operator wrote it, and the parsed form. */
#pragma once

#include "lib/base/number.h"
#include "lib/policy/fields.h"

#include <glib.h>

struct tg_value {
    char *text;       /* NULL if unset; a list's items are joined by commas */
    int64_t number;   /* an amount, a ratio, a duration, a date, a flag or a mode; TG_UNSET if unset */
    int32_t period_s; /* of a rate or a quota */
    uint32_t count;   /* of a list's items */
    union {
        void *items;
        char **names; /* ends with NULL */
        struct tg_prefix *prefixes;
        struct tg_port_range *ports;
        GTimeZone *zone;
    };
};

/* Parse and validate `text` for `field`. Blank text or an empty list gives an unset value. Free with
 * tg_value_clear(). */
[[nodiscard]] int tg_value_parse(enum tg_field field, const char *text, struct tg_value *value,
                                 struct tg_error *err);
void tg_value_clear(enum tg_field field, struct tg_value *value);

/* The value of `field` when it is unset. The result is static. */
const struct tg_value *tg_value_get_default(enum tg_field field);

/* A name has 1 to `max` bytes of printable UTF-8, with no comma and no space at either end. */
[[nodiscard]] int tg_name_check(const char *name, size_t max, struct tg_error *err);
