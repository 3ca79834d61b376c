#include "lib/policy/calendar.h"

#include "lib/policy/units.h"

#include <time.h>

#define AVERAGE_MONTH_S 2629746

static int64_t add_months(time_t local, int64_t months)
{
    struct tm parts;

    gmtime_r(&local, &parts);
    months += parts.tm_year * INT64_C(12) + parts.tm_mon + 1900 * 12;

    int days = g_date_get_days_in_month(months % 12 + 1, months / 12);

    parts.tm_year = months / 12 - 1900;
    parts.tm_mon = months % 12;
    parts.tm_mday = MIN(parts.tm_mday, days);
    return timegm(&parts);
}

/* The start of period `index` in Unix ms. The anchor starts period 0. */
static int64_t get_period_start(const struct tg_calendar *calendar, int64_t index)
{
    gint64 local = calendar->unit_s == TG_MONTH_S ? add_months(calendar->anchor, index)
                                                  : calendar->anchor + index * calendar->unit_s;
    int interval = g_time_zone_adjust_time(calendar->zone, G_TIME_TYPE_DAYLIGHT, &local);

    return (local - g_time_zone_get_offset(calendar->zone, interval)) * 1000;
}

void tg_calendar_get_period(const struct tg_calendar *calendar, int64_t at, int64_t *start, int64_t *end)
{
    int64_t index = (at / 1000 - calendar->anchor) /
                    (calendar->unit_s == TG_MONTH_S ? AVERAGE_MONTH_S : calendar->unit_s);

    while ((*start = get_period_start(calendar, index)) > at)
        index--;
    while ((*end = get_period_start(calendar, ++index)) <= at)
        *start = *end;
}
