/* Quota periods: days, weeks or months counted from an anchor, in the local time of a time zone. */
#pragma once

#include <glib.h>
#include <stdint.h>

struct tg_calendar {
    int32_t unit_s; /* TG_DAY_S, TG_WEEK_S or TG_MONTH_S */
    int64_t anchor; /* local date and time, as Unix seconds if it were UTC */
    GTimeZone *zone;
};

/* Get the period that contains `at`; all times are Unix ms. A month without the anchor's day uses its last
 * day, and a local time that daylight saving skips maps to the transition. */
void tg_calendar_get_period(const struct tg_calendar *calendar, int64_t at, int64_t *start, int64_t *end);
