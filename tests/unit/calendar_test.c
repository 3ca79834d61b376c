/* Quota periods on real calendars. */
#include "lib/policy/calendar.h"
#include "lib/policy/time_parse.h"
#include "lib/policy/units.h"
#include "tests/support/admission_fixture.h"

static void periods_follow_short_months_leap_years_and_daylight_saving(void **)
{
    static const struct {
        int32_t unit_s;
        const char *anchor, *zone, *at, *start, *end;
    } cases[] = {
        {TG_MONTH_S, "2026-01-31", "UTC", "2026-03-01T00:00:00Z", "2026-02-28T00:00:00Z",
         "2026-03-31T00:00:00Z"},
        {TG_MONTH_S, "2026-01-31", "UTC", "2028-02-28T23:59:59Z", "2028-01-31T00:00:00Z",
         "2028-02-29T00:00:00Z"},
        {TG_MONTH_S, "2030-06-15 09:30", "Asia/Kolkata", "2026-01-15T04:00:00Z", "2026-01-15T04:00:00Z",
         "2026-02-15T04:00:00Z"},
        {TG_WEEK_S, "2001-01-01", "UTC", "2026-01-18T23:00:00Z", "2026-01-12T00:00:00Z",
         "2026-01-19T00:00:00Z"},
        {TG_DAY_S, "2001-01-01", "Europe/Berlin", "2026-03-29T12:00:00Z", "2026-03-28T23:00:00Z",
         "2026-03-29T22:00:00Z"},
        {TG_DAY_S, "2001-01-01", "Europe/Berlin", "2026-10-25T12:00:00Z", "2026-10-24T22:00:00Z",
         "2026-10-25T23:00:00Z"},
        /* 02:30 does not happen on the first of these days, and happens twice on the second. */
        {TG_DAY_S, "2001-01-01T02:30", "Europe/Berlin", "2026-03-29T12:00:00Z", "2026-03-29T01:00:00Z",
         "2026-03-30T00:30:00Z"},
        {TG_DAY_S, "2001-01-01T02:30", "Europe/Berlin", "2026-10-25T01:15:00Z", "2026-10-25T00:30:00Z",
         "2026-10-26T01:30:00Z"},
        /* Samoa had no 30 December 2011. */
        {TG_DAY_S, "2001-01-01", "Pacific/Apia", "2011-12-30T10:00:00Z", "2011-12-30T10:00:00Z",
         "2011-12-31T10:00:00Z"},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_autoptr(GTimeZone) zone = g_time_zone_new_identifier(cases[i].zone);
        struct tg_calendar calendar = {cases[i].unit_s, .zone = zone};
        struct tg_error err;
        int64_t start, end;

        assert_int_equal(tg_local_time_parse(cases[i].anchor, &calendar.anchor, &err), 0);
        tg_calendar_get_period(&calendar, parse_time_ms(cases[i].at), &start, &end);
        assert_int_equal(start, parse_time_ms(cases[i].start));
        assert_int_equal(end, parse_time_ms(cases[i].end));
    }
}

static void periods_have_no_gap_or_overlap(void **)
{
    static const char *const zones[] = {
        "UTC", "America/Havana", "Australia/Lord_Howe", "Africa/Casablanca", "Europe/Dublin", "-09:30"};
    static const int32_t units[] = {TG_DAY_S, TG_WEEK_S, TG_MONTH_S};
    g_autoptr(GRand) rng = g_rand_new_with_seed(1);

    for (int round = 0; round < 180; round++) {
        g_autoptr(GTimeZone) zone = g_time_zone_new_identifier(zones[round % 6]);
        struct tg_calendar calendar = {units[round / 6 % 3],
                                       g_rand_int_range(rng, 0, 1200000) * INT64_C(1800), zone};
        int64_t at = g_rand_int_range(rng, 1500000000, 2100000000) * INT64_C(1000), start, end;

        for (int step = 0; step < 400; step++, at = end) {
            int64_t same_start, same_end;

            tg_calendar_get_period(&calendar, at, &start, &end);
            assert_true(step ? start == at : start <= at);
            assert_in_range(end - start, calendar.unit_s * INT64_C(890), calendar.unit_s * INT64_C(1050));
            tg_calendar_get_period(&calendar, end - 1, &same_start, &same_end);
            assert_true(same_start == start && same_end == end);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(periods_follow_short_months_leap_years_and_daylight_saving),
        cmocka_unit_test(periods_have_no_gap_or_overlap),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
