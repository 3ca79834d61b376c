#include "lib/policy/units.h"

#include <errno.h>
#include <glib.h>
#include <string.h>

#define KIB INT64_C(1024)
#define DURATION_MAX (INT64_C(36500) * TG_DAY_S * TG_SECOND)

struct unit {
    const char *spellings; /* each one delimited by spaces */
    int64_t factor;
};

static const struct unit count_units[] = {
    {"  ", 1}, {" k ", 1000}, {" m ", 1000000}, {" g ", 1000000000}, {}};

/* In bits, so that every factor is an integer. */
static const struct unit size_units[] = {
    {"  b byte bytes ", 8},
    {" k kb ", 8000},
    {" m mb ", 8000000},
    {" g gb ", 8000000000},
    {" tb ", 8000000000000},
    {" kib ", 8 * KIB},
    {" mib ", 8 * KIB * KIB},
    {" gib ", 8 * KIB * KIB * KIB},
    {" tib ", 8 * KIB * KIB * KIB * KIB},
    {" bit ", 1},
    {" kbit ", 1000},
    {" mbit ", 1000000},
    {" gbit ", 1000000000},
    {" tbit ", 1000000000000},
    {},
};

static const struct unit duration_units[] = {
    {" ms ", TG_MILLISECOND},
    {" s sec second seconds ", TG_SECOND},
    {" m min minute minutes ", 60 * TG_SECOND},
    {" h hr hour hours ", 3600 * TG_SECOND},
    {" d day days ", TG_DAY_S * TG_SECOND},
    {" w week weeks ", (int64_t)TG_WEEK_S * TG_SECOND},
    {},
};

static const struct unit rate_periods[] = {
    {" s sec second ", 1}, {" m min minute ", 60}, {" h hr hour ", 3600}, {}};

static const struct unit quota_periods[] = {
    {" d day ", TG_DAY_S}, {" w week ", TG_WEEK_S}, {" mo month ", TG_MONTH_S}, {}};

/* The factor of the unit `text`, ignoring case; 0 if it is unknown. */
static int64_t find_unit(const struct unit *units, const char *text)
{
    g_autofree char *lower = g_strstrip(g_ascii_strdown(text, -1));
    g_autofree char *word = g_strconcat(" ", lower, " ", NULL);

    for (; !strchr(lower, ' ') && units->spellings; units++)
        if (strstr(units->spellings, word))
            return units->factor;
    return 0;
}

/* The exact value digits / scale, and the text that follows it. */
struct decimal {
    __int128 digits;
    int64_t scale;
    const char *unit;
};

static int parse_decimal(const char *text, struct decimal *number, struct tg_error *err)
{
    const char *next = text;
    bool fraction = false;
    int digits = 0;

    *number = (struct decimal){.scale = 1, .unit = ""};
    for (; g_ascii_isdigit(*next) || (*next == '_' && digits) || (*next == '.' && !fraction); next++) {
        fraction |= *next == '.';
        if (!g_ascii_isdigit(*next))
            continue;
        if (++digits > 18)
            return tg_fail(err, -EINVAL, "'%.60s' has too many digits", text);
        number->digits = number->digits * 10 + (*next - '0');
        number->scale *= fraction ? 10 : 1;
    }
    if (*text == '-')
        return tg_fail(err, -EINVAL, "'%.60s' is negative", text);
    if (!digits)
        return tg_fail(err, -EINVAL, "'%.60s' is not a number", text);
    if (*next == ',')
        return tg_fail(err, -EINVAL, "'%.60s': a comma may mean thousands or decimals; write 1500 or 1.5k",
                       text);
    number->unit = next;
    return 0;
}

static int apply_factor(const char *text, const struct decimal *number, int64_t factor, int64_t divisor,
                        int64_t max, int64_t *result, struct tg_error *err)
{
    __int128 product = number->digits * factor, denominator = (__int128)number->scale * divisor;

    if (product % denominator)
        return tg_fail(err, -EINVAL, "'%.60s' has too many decimal places", text);
    if (product / denominator > max)
        return tg_fail(err, -EINVAL, "'%.60s' is too large", text);
    *result = product / denominator;
    return 0;
}

int tg_amount_parse(const char *text, bool bytes, int64_t *amount, struct tg_error *err)
{
    struct decimal number;

    if (parse_decimal(text, &number, err))
        return -EINVAL;

    int64_t factor = find_unit(bytes ? size_units : count_units, number.unit);

    if (!factor)
        return tg_fail(err, -EINVAL, "'%.60s' has an unknown unit (use %s)", text,
                       bytes ? "kB, MB, GB, KiB, MiB, GiB, kbit, Mbit or Gbit" : "k, M or G");
    if (g_str_has_suffix(number.unit, "b") && !strchr(number.unit, 'i'))
        return tg_fail(err, -EINVAL, "'%.60s': b may mean bits or bytes; write Mbit or MB", text);
    if (!bytes && number.digits * factor % number.scale)
        return tg_fail(err, -EINVAL, "'%.60s' is not a whole number (for 0.5/s write 30/min)", text);
    if (*number.unit == '\0' && number.scale == 1000)
        return tg_fail(err, -EINVAL, "'%.60s': the point may mean thousands or decimals; leave it out", text);
    return apply_factor(text, &number, factor, bytes ? 8 : 1, TG_AMOUNT_MAX, amount, err);
}

static int parse_per_period(const char *text, bool bytes, const struct unit *periods, const char *forms,
                            int64_t *amount, int32_t *period_s, struct tg_error *err)
{
    const char *slash = strchr(text, '/');
    /* "0" needs no period. */
    int64_t period = slash ? find_unit(periods, slash + 1) : strcmp(text, "0") == 0 ? periods->factor : 0;

    if (!period)
        return tg_fail(err, -EINVAL, "'%.60s' is not of the form %s", text, forms);

    g_autofree char *number = g_strchomp(g_strndup(text, strcspn(text, "/")));

    if (tg_amount_parse(number, bytes, amount, err))
        return -EINVAL;
    *period_s = period;
    return 0;
}

int tg_rate_parse(const char *text, bool bytes, int64_t *amount, int32_t *period_s, struct tg_error *err)
{
    return parse_per_period(text, bytes, rate_periods, "N/s, N/min or N/h", amount, period_s, err);
}

int tg_quota_parse(const char *text, int64_t *amount, int32_t *period_s, struct tg_error *err)
{
    return parse_per_period(text, false, quota_periods, "N/day, N/week or N/month", amount, period_s, err);
}

int tg_ratio_parse(const char *text, int64_t *ratio, struct tg_error *err)
{
    struct decimal number;

    if (parse_decimal(text, &number, err))
        return -EINVAL;
    if (*number.unit)
        return tg_fail(err, -EINVAL, "'%.60s' is not a plain decimal, such as 0.25", text);
    return apply_factor(text, &number, TG_RATIO_ONE, 1, TG_AMOUNT_MAX, ratio, err);
}

int tg_duration_parse(const char *text, tg_time *duration, struct tg_error *err)
{
    struct decimal number;

    if (parse_decimal(text, &number, err))
        return -EINVAL;

    int64_t factor = strcmp(text, "0") == 0 ? 1 : find_unit(duration_units, number.unit);

    if (!factor)
        return tg_fail(err, -EINVAL, "'%.60s' needs a unit of time: ms, s, min, h or d", text);
    return apply_factor(text, &number, factor, 1, DURATION_MAX, duration, err);
}
