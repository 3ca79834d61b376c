/* Numbers and times for display. A macro's result is valid until the end of the enclosing block. */
#pragma once

#include <stdint.h>

#define TG_FORMAT_SIZE 32

/* Format with thousands separators: 1,234,567. */
const char *tg_format_number(int64_t number, char text[TG_FORMAT_SIZE]);
#define TG_FORMAT_NUMBER(number) tg_format_number(number, (char[TG_FORMAT_SIZE]){})

/* Expand to the number and its plural suffix, for a format such as "%s call%s". */
#define TG_FORMAT_COUNT(number) TG_FORMAT_NUMBER(number), (number) == 1 ? "" : "s"

/* Format milliseconds since 1970 in UTC: 2027-01-02 13:04:05. */
const char *tg_format_time(int64_t wall_ms, char text[TG_FORMAT_SIZE]);
#define TG_FORMAT_TIME(wall_ms) tg_format_time(wall_ms, (char[TG_FORMAT_SIZE]){})

/* Format millionths as a decimal without trailing zeros: 1500000 is 1.5. */
const char *tg_format_decimal(int64_t millionths, char text[TG_FORMAT_SIZE]);
#define TG_FORMAT_DECIMAL(millionths) tg_format_decimal(millionths, (char[TG_FORMAT_SIZE]){})
