#include "lib/policy/time_parse.h"

#include "lib/base/text.h"
#include "lib/policy/units.h"

#include <errno.h>

#define TEXT_MAX 100
#define LAST_MS INT64_C(253370764800000) /* the start of the year 9999 */

#define DATE "(?<year>\\d{4})[-/.](?<month>\\d\\d?)(?:[-/.](?<day>\\d\\d?))?"
#define CLOCK "(?<hour>\\d\\d?):(?<minute>\\d\\d)(?::(?<second>\\d\\d)(?:[.,](?<fraction>\\d{1,9}))?)?"
#define ZONE "(?<zone>z|utc|(?<sign>[-+])(?<zone_hours>[01]\\d)(?::?(?<zone_minutes>[0-5]\\d))?)"

/* Match a date, a time of day and a zone as named groups. Returns NULL if `text` has another form. */
static GMatchInfo *match_date_time(const char *text)
{
    static GRegex *regex;
    GMatchInfo *match;

    if (g_once_init_enter(&regex))
        g_once_init_leave(&regex,
                          g_regex_new("^(?=.)(?:" DATE ")?(?:(?:^|[T ]+)" CLOCK ")?(?:(?<=\\d) *" ZONE ")?$",
                                      G_REGEX_CASELESS | G_REGEX_RAW | G_REGEX_DOLLAR_ENDONLY, 0, NULL));
    if (!g_regex_match(regex, text, 0, &match))
        g_clear_pointer(&match, g_match_info_free);
    return match;
}

static bool has_group(const GMatchInfo *match, const char *name)
{
    g_autofree char *text = g_match_info_fetch_named(match, name);

    return text && *text;
}

/* The group `name`, with `prefix` prepended, as a number; 0 if the group is missing. */
static double get_group_number(const GMatchInfo *match, const char *prefix, const char *name)
{
    g_autofree char *digits = g_match_info_fetch_named(match, name),
                    *text = g_strconcat(prefix, digits, NULL);

    return g_ascii_strtod(text, NULL);
}

static int64_t get_zone_offset_ms(const GMatchInfo *match)
{
    g_autofree char *sign = g_match_info_fetch_named(match, "sign");
    int64_t minutes =
        get_group_number(match, "", "zone_hours") * 60 + get_group_number(match, "", "zone_minutes");

    return (sign && *sign == '-' ? -minutes : minutes) * 60000;
}

/* Set `span` to the month, day or instant in `match`. With no date, the day is that of `day_ms`. */
static int build_span(const char *text, const GMatchInfo *match, int64_t day_ms, struct tg_range *span,
                      struct tg_error *err)
{
    int64_t offset = get_zone_offset_ms(match);
    g_autoptr(GDateTime) day =
        has_group(match, "year")
            ? g_date_time_new_utc(get_group_number(match, "", "year"), get_group_number(match, "", "month"),
                                  has_group(match, "day") ? get_group_number(match, "", "day") : 1, 0, 0, 0)
            : g_date_time_new_from_unix_utc((day_ms + offset) / TG_DAY_MS * TG_DAY_S);
    int64_t hour = get_group_number(match, "", "hour"), minute = get_group_number(match, "", "minute"),
            second = get_group_number(match, "", "second");

    if (!day || hour > 23 || minute > 59 || second > 59)
        return tg_fail(err, -EINVAL, "'%.60s' is not in the calendar", text);
    if (has_group(match, "year") && has_group(match, "hour") && !has_group(match, "day"))
        return tg_fail(err, -EINVAL, "'%.60s' has a time of day, but no day", text);

    int days = has_group(match, "hour") ? 0
               : has_group(match, "day")
                   ? 1
                   : g_date_get_days_in_month(g_date_time_get_month(day), g_date_time_get_year(day));

    span->from = (g_date_time_to_unix(day) + hour * 3600 + minute * 60 + second) * 1000 +
                 (int64_t)(get_group_number(match, "0.", "fraction") * 1e9 + 0.5) / 1000000 - offset;
    span->to = span->from + days * TG_DAY_MS;
    return 0;
}

int tg_local_time_parse(const char *text, int64_t *seconds, struct tg_error *err)
{
    g_autoptr(GMatchInfo) match = match_date_time(text);
    struct tg_range span = {};

    if (!match || !has_group(match, "day") || has_group(match, "zone") || has_group(match, "fraction"))
        return tg_fail(err, -EINVAL,
                       "'%.60s' is not a date with the year first, such as 2026-01-31 or 2026-01-31T09:00 "
                       "(its zone goes in timezone)",
                       text);
    if (build_span(text, match, 0, &span, err))
        return -EINVAL;
    *seconds = span.from / 1000;
    return 0;
}

/* Strip a marker such as "now-" or " ago" from `*text`. Returns -1 (past), 1 (future) or 0 (no marker). */
static int strip_relative_marker(char **text)
{
    static const struct {
        const char *before, *after;
        int sign;
    } forms[] = {{"-", "", -1}, {"now-", "", -1}, {"", " ago", -1},
                 {"+", "", 1},  {"now+", "", 1},  {"in ", "", 1}};

    for (size_t i = 0; i < G_N_ELEMENTS(forms); i++) {
        if (!g_str_has_prefix(*text, forms[i].before) || !g_str_has_suffix(*text, forms[i].after))
            continue;
        (*text)[strlen(*text) - strlen(forms[i].after)] = '\0';
        *text = g_strchug(*text + strlen(forms[i].before));
        return forms[i].sign;
    }
    return 0;
}

/* Parse `word`, which is `text` in lower case. For an instant, span->from equals span->to. */
static int parse_word(const char *text, char *word, int64_t now_ms, int64_t day_ms, struct tg_range *span,
                      struct tg_error *err)
{
    static const char *const days[] = {"yesterday", "today", "tomorrow"};
    g_autoptr(GMatchInfo) match = match_date_time(word);
    int day = tg_text_find(days, G_N_ELEMENTS(days), word);
    tg_time duration;
    guint64 count;

    if (match)
        return build_span(text, match, day_ms, span, err);
    if (day >= 0) {
        span->from = (now_ms / TG_DAY_MS + day - 1) * TG_DAY_MS;
        span->to = span->from + TG_DAY_MS;
    } else if (strcmp(word, "now") == 0) {
        span->from = span->to = now_ms;
    } else if (*word == '@' && g_ascii_string_to_unsigned(word + 1, 10, 0, LAST_MS / 1000, &count, NULL)) {
        span->from = span->to = count * 1000;
    } else if (strlen(word + (*word == '@')) == 13 &&
               g_ascii_string_to_unsigned(word + (*word == '@'), 10, 0, LAST_MS, &count, NULL)) {
        span->from = span->to = count;
    } else {
        int sign = strip_relative_marker(&word);

        if (sign == 0)
            return tg_fail(
                err, -EINVAL,
                "'%.60s' is not a time, such as 2026-01-31T09:00 (year first, in UTC unless it ends as "
                "+02:00 does), 09:00, yesterday, now-2h or +30min",
                text);
        if (tg_duration_parse(word, &duration, err))
            return -EINVAL;
        span->from = span->to = now_ms + sign * duration / TG_MILLISECOND;
    }
    return 0;
}

/* Units ignore case, so "3M" would parse as minutes although users often mean months. */
static int reject_ambiguous_m(const char *text, struct tg_error *err)
{
    for (const char *unit = strchr(text, 'M'); unit; unit = strchr(unit + 1, 'M'))
        if (unit > text && !g_ascii_isalpha(unit[-1]) && !g_ascii_isalpha(unit[1]))
            return tg_fail(err, -EINVAL,
                           "'%.60s': M may mean minutes or months; write min, or days as in 90d", text);
    return 0;
}

static int parse_span(const char *text, int64_t now_ms, int64_t day_ms, struct tg_range *span,
                      struct tg_error *err)
{
    if (strlen(text) > TEXT_MAX)
        return tg_fail(err, -EINVAL, "a time has at most %d characters", TEXT_MAX);

    g_autofree char *word = g_strstrip(g_ascii_strdown(text, -1));

    if (reject_ambiguous_m(text, err) || parse_word(text, word, now_ms, day_ms, span, err))
        return -EINVAL;
    if (span->from < 0 || span->to > LAST_MS)
        return tg_fail(err, -EINVAL, "'%.60s' is outside the years 1970 to 9998", text);
    return 0;
}

int tg_time_parse(const char *text, int64_t now_ms, int64_t *time_ms, struct tg_error *err)
{
    struct tg_range span = {};

    if (parse_span(text, now_ms, now_ms, &span, err))
        return -EINVAL;
    *time_ms = span.from;
    return 0;
}

static int parse_single_term(const char *text, int64_t now_ms, struct tg_range *range, struct tg_error *err)
{
    tg_time duration;

    if (reject_ambiguous_m(text, err))
        return -EINVAL;
    if (tg_duration_parse(text, &duration, err) == 0) {
        *range = (struct tg_range){MAX(now_ms - duration / TG_MILLISECOND, 0), now_ms + 1};
        return 0;
    }
    if (parse_span(text, now_ms, now_ms, range, err))
        return -EINVAL;
    if (range->from == range->to)
        return tg_fail(err, -EINVAL,
                       "'%.60s' is an instant; a range is FROM..TO, a day, a month or a duration", text);
    return 0;
}

/* Whether `text` has a nonzero zone offset while `other_text` is a date or a time with no zone. */
static bool is_only_zoned_end(const char *text, const char *other_text)
{
    g_autoptr(GMatchInfo) end = match_date_time(text), other = match_date_time(other_text);

    return end && other && get_zone_offset_ms(end) && !has_group(other, "zone");
}

static int parse_endpoints(const char *first, const char *last, int64_t now_ms, struct tg_range *range,
                           struct tg_error *err)
{
    struct tg_range end = {};

    if (!*first)
        return tg_fail(err, -EINVAL, "a range needs its start: FROM..TO");
    if (parse_span(first, now_ms, now_ms, range, err) ||
        parse_span(*last ? last : "now", now_ms, range->from, &end, err))
        return -EINVAL;
    if (is_only_zoned_end(first, last) || is_only_zoned_end(last, first))
        return tg_fail(err, -EINVAL,
                       "only one end of the range names a zone; write it after both (Z is UTC)");
    /* A range that ends now includes the current millisecond. */
    range->to = end.to + (end.from == now_ms && end.to == now_ms);
    return 0;
}

int tg_range_parse(const char *text, int64_t now_ms, struct tg_range *range, struct tg_error *err)
{
    g_auto(GStrv) ends = g_strsplit(text, "..", 2);
    char from[TG_RFC3339_SIZE], to[TG_RFC3339_SIZE];
    struct tg_range parsed = {};

    if (!ends[0])
        return tg_fail(err, -EINVAL, "the range is empty; write FROM..TO");
    if (ends[1] ? parse_endpoints(g_strstrip(ends[0]), g_strstrip(ends[1]), now_ms, &parsed, err)
                : parse_single_term(g_strstrip(ends[0]), now_ms, &parsed, err))
        return -EINVAL;
    if (parsed.to <= parsed.from)
        return tg_fail(err, -EINVAL, "the range does not end after it starts: %s to %s",
                       tg_format_rfc3339(parsed.from, from), tg_format_rfc3339(parsed.to, to));
    *range = parsed;
    return 0;
}
