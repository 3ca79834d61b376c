/* Parsing of times and time ranges. */
#include "lib/base/text.h"
#include "lib/policy/time_parse.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define NOW INT64_C(1772280000000) /* 2026-02-28T12:00:00Z */

static void assert_time(int64_t wall_ms, const char *expected)
{
    char text[TG_RFC3339_SIZE];

    assert_string_equal(tg_format_rfc3339(wall_ms, text), expected);
}

static void test_parses_each_time_format(void **)
{
    static const char *const cases[][2] = {
        {"2026-01-31", "2026-01-31T00:00:00.000Z"},
        {" 2026/1/31 9:05 ", "2026-01-31T09:05:00.000Z"},
        {"2026-01-31t09:00:30.29z", "2026-01-31T09:00:30.290Z"},
        {"2026-01-31 09:00:30,123456789 +0230", "2026-01-31T06:30:30.123Z"},
        {"2026-01-31T23:00-05:00", "2026-02-01T04:00:00.000Z"},
        {"2026-01-31 09:00 UTC", "2026-01-31T09:00:00.000Z"},
        {"2026-01", "2026-01-01T00:00:00.000Z"},
        {"9:30", "2026-02-28T09:30:00.000Z"},
        {"01:00+13", "2026-02-28T12:00:00.000Z"},
        {"Tomorrow", "2026-03-01T00:00:00.000Z"},
        {"now", "2026-02-28T12:00:00.000Z"},
        {"-2h", "2026-02-28T10:00:00.000Z"},
        {"now-90s", "2026-02-28T11:58:30.000Z"},
        {"3 days ago", "2026-02-25T12:00:00.000Z"},
        {"in 30min", "2026-02-28T12:30:00.000Z"},
        {"+12", NULL},
        {"@1772280001", "2026-02-28T12:00:01.000Z"},
        {"1772280000007", "2026-02-28T12:00:00.007Z"},
        {"1772280000", NULL},
        {"01/02/2026", NULL},
        {"2026-02-29", NULL},
        {"2026-01 09:00", NULL},
        {"24:00", NULL},
        {"1969-12-31", NULL},
        {"2026-01-31 09:00 CET", NULL},
        {"", NULL},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        struct tg_error err;
        int64_t time_ms = -1;

        if ((tg_time_parse(cases[i][0], NOW, &time_ms, &err) == 0) != (cases[i][1] != NULL))
            fail_msg("%s", cases[i][0]);
        if (cases[i][1])
            assert_time(time_ms, cases[i][1]);
        else
            assert_int_equal(time_ms, -1);
    }
}

static void test_range_includes_its_last_day(void **)
{
    static const char *const cases[][3] = {
        {"2026-01-01..2026-01-31", "2026-01-01T00:00:00.000Z", "2026-02-01T00:00:00.000Z"},
        {"2024-02", "2024-02-01T00:00:00.000Z", "2024-03-01T00:00:00.000Z"},
        {"yesterday", "2026-02-27T00:00:00.000Z", "2026-02-28T00:00:00.000Z"},
        {"2026-01-05 09:00 .. 10:30", "2026-01-05T09:00:00.000Z", "2026-01-05T10:30:00.000Z"},
        {"2h", "2026-02-28T10:00:00.000Z", "2026-02-28T12:00:00.001Z"},
        {"-1h..", "2026-02-28T11:00:00.000Z", "2026-02-28T12:00:00.001Z"},
        {"09:00+02:00..11:30+02:00", "2026-02-28T07:00:00.000Z", "2026-02-28T09:30:00.000Z"},
        {"@1772270000123..30MIN ago", "2026-02-28T09:13:20.123Z", "2026-02-28T11:30:00.000Z"},
        {"now-2h..now-1h", "2026-02-28T10:00:00.000Z", "2026-02-28T11:00:00.000Z"},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        struct tg_range range;
        struct tg_error err;

        assert_int_equal(tg_range_parse(cases[i][0], NOW, &range, &err), 0);
        assert_time(range.from, cases[i][1]);
        assert_time(range.to, cases[i][2]);
    }
}

static void test_invalid_range_error_names_the_cause(void **)
{
    static const char *const cases[][2] = {
        {"10:00..09:00", "does not end after"},
        {"..now", "needs its start"},
        {"09:00", "is an instant"},
        {"now-1h..soon", "'soon' is not a time"},
        {"", "empty"},
        {"09:00..11:30+02:00", "only one end"},
        {"2026-01-05T09:00-05:00..2026-01-06", "only one end"},
        {"3M", "minutes or months"},
        {"-3M..now", "minutes or months"},
        {"2026-13", "not in the calendar"},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        struct tg_range range;
        struct tg_error err;

        assert_int_not_equal(tg_range_parse(cases[i][0], NOW, &range, &err), 0);
        assert_non_null(strstr(err.text, cases[i][1]));
    }
}

static void test_formatted_times_round_trip(void **)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(1);

    for (int i = 0; i < 2000; i++) {
        int64_t printed = g_rand_double_range(random, 0, 2e14), parsed;
        char text[TG_RFC3339_SIZE];
        struct tg_error err;

        assert_int_equal(tg_time_parse(tg_format_rfc3339(printed, text), NOW, &parsed, &err), 0);
        assert_int_equal(parsed, printed);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_parses_each_time_format),
        cmocka_unit_test(test_range_includes_its_last_day),
        cmocka_unit_test(test_invalid_range_error_names_the_cause),
        cmocka_unit_test(test_formatted_times_round_trip),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
