#include "lib/format/format.h"

#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#define MILLION 1000000

const char *tg_format_number(int64_t number, char text[TG_FORMAT_SIZE])
{
    uint64_t remaining = number < 0 ? -(uint64_t)number : (uint64_t)number;
    char *start = text + TG_FORMAT_SIZE - 1;

    *start = '\0';
    for (int digits = 0; remaining || !digits; remaining /= 10) {
        if (digits++ % 3 == 0 && *start)
            *--start = ',';
        *--start = (char)('0' + remaining % 10);
    }
    if (number < 0)
        *--start = '-';
    return start;
}

const char *tg_format_time(int64_t wall_ms, char text[TG_FORMAT_SIZE])
{
    struct tm parts = {};

    gmtime_r(&(time_t){wall_ms / 1000}, &parts);
    strftime(text, TG_FORMAT_SIZE, "%F %T", &parts);
    return text;
}

const char *tg_format_decimal(int64_t millionths, char text[TG_FORMAT_SIZE])
{
    char *end = text + snprintf(text, TG_FORMAT_SIZE, "%ld.%06ld", millionths / MILLION,
                                imaxabs(millionths % MILLION));

    while (end[-1] == '0')
        end--;
    end[end[-1] == '.' ? -1 : 0] = '\0';
    return text;
}
