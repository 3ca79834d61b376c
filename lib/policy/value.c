#include "lib/policy/value.h"

#include "include/tollgate/protocol.h"
#include "lib/base/address.h"
#include "lib/base/text.h"
#include "lib/policy/time_parse.h"
#include "lib/policy/units.h"

#include <errno.h>

int tg_name_check(const char *name, size_t max, struct tg_error *err)
{
    size_t length = strlen(name);

    if (length == 0 || length > max)
        return tg_fail(err, -EINVAL, "a name must have 1 to %zu bytes", max);
    if (!tg_text_is_printable(name, length))
        return tg_fail(err, -EINVAL, "a name must be UTF-8 with no control characters");
    if (strchr(name, ',') || strstr(name, "\u00a0") || name[0] == ' ' || name[length - 1] == ' ')
        return tg_fail(err, -EINVAL,
                       "'%s': a name cannot hold a comma or a no-break space, or start or end with a space",
                       name);
    return 0;
}

static int parse_word(const char *const *words, int count, const char *text, int64_t *index)
{
    g_autofree char *lower = g_ascii_strdown(text, -1);

    *index = tg_text_find(words, count, lower);
    return *index < 0 ? -EINVAL : 0;
}

static int parse_flag(const char *text, int64_t *flag, struct tg_error *err)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};

    if (parse_word(words, G_N_ELEMENTS(words), text, flag))
        return tg_fail(err, -EINVAL, "'%.60s' is neither true nor false", text);
    *flag %= 2;
    return 0;
}

static int parse_zone(const char *text, GTimeZone **zone, struct tg_error *err)
{
    /* GLib would also open a path, and read UTC+2 the POSIX way, as two hours west. */
    bool offset = text[0] == '+' || text[0] == '-';
    bool named =
        g_ascii_isalpha(text[0]) && !strchr(text, '.') && (strchr(text, '/') || !strpbrk(text, "0123456789"));

    *zone =
        offset || named ? g_time_zone_new_identifier(g_ascii_strcasecmp(text, "UTC") ? text : "UTC") : NULL;
    if (!*zone)
        return tg_fail(err, -EINVAL, "'%.60s' is not a time zone, such as Europe/Berlin, UTC or +02:00",
                       text);
    return 0;
}

static int parse_scalar(enum tg_syntax syntax, const char *text, struct tg_value *value, struct tg_error *err)
{
    switch (syntax) {
    case TG_AS_COUNT:
    case TG_AS_BYTES:
        return tg_amount_parse(text, syntax == TG_AS_BYTES, &value->number, err);
    case TG_AS_RATE:
    case TG_AS_BYTE_RATE:
        return tg_rate_parse(text, syntax == TG_AS_BYTE_RATE, &value->number, &value->period_s, err);
    case TG_AS_QUOTA:
        return tg_quota_parse(text, &value->number, &value->period_s, err);
    case TG_AS_RATIO:
        return tg_ratio_parse(text, &value->number, err);
    case TG_AS_DURATION:
        return tg_duration_parse(text, &value->number, err);
    case TG_AS_DATE:
        return tg_local_time_parse(text, &value->number, err);
    case TG_AS_ZONE:
        return parse_zone(text, &value->zone, err);
    case TG_AS_FLAG:
        return parse_flag(text, &value->number, err);
    case TG_AS_MODE:
        if (parse_word(tg_mode_names, TG_MODE_COUNT, text, &value->number))
            return tg_fail(err, -EINVAL, "'%.60s' is not enforce, observe or suspended", text);
        return 0;
    default:
        return tg_name_check(text, TG_ID_MAX, err);
    }
}

static int check_range(const struct tg_field_spec *spec, const char *text, int64_t number,
                       struct tg_error *err)
{
    struct tg_value bound = {};

    if (spec->min && parse_scalar(spec->syntax, spec->min, &bound, err) == 0 && number < bound.number)
        return tg_fail(err, -EINVAL, "'%.60s' is below the minimum, %s", text, spec->min);
    if (spec->max && parse_scalar(spec->syntax, spec->max, &bound, err) == 0 && number > bound.number)
        return tg_fail(err, -EINVAL, "'%.60s' is above the maximum, %s", text, spec->max);
    return 0;
}

static int parse_item(enum tg_syntax syntax, const char *item, struct tg_value *value, struct tg_error *err)
{
    uint32_t index = value->count++;

    if (syntax == TG_AS_PREFIXES)
        return tg_prefix_parse(item, &value->prefixes[index], err);
    if (syntax == TG_AS_PORTS)
        return tg_port_range_parse(item, &value->ports[index], err);
    value->names[index] = g_strdup(item);
    if (syntax == TG_AS_NAMES)
        return tg_name_check(item, TG_ID_MAX, err);
    if (!(g_str_has_prefix(item, "http://") || g_str_has_prefix(item, "https://")) ||
        !g_uri_is_valid(item, G_URI_FLAGS_NONE, NULL))
        return tg_fail(err, -EINVAL, "'%.60s' is not an http:// or https:// URL", item);
    return 0;
}

/* Also rewrites `text` in place without whitespace or empty items. */
static int parse_list(enum tg_syntax syntax, char *text, struct tg_value *value, struct tg_error *err)
{
    g_auto(GStrv) items = g_strsplit(text, ",", -1);
    size_t count = g_strv_length(items);
    char *end = text;

    if (syntax == TG_AS_PREFIXES)
        value->prefixes = g_new(struct tg_prefix, count);
    else if (syntax == TG_AS_PORTS)
        value->ports = g_new(struct tg_port_range, count);
    else
        value->names = g_new0(char *, count + 1);
    for (char **item = items; *item; item++) {
        if (!*g_strstrip(*item))
            continue;
        if (parse_item(syntax, *item, value, err))
            return -EINVAL;
        end = stpcpy(stpcpy(end, end == text ? "" : ","), *item);
    }
    *end = '\0';
    return 0;
}

static bool is_limit(enum tg_syntax syntax)
{
    return syntax == TG_AS_COUNT || syntax == TG_AS_BYTES || syntax == TG_AS_RATE ||
           syntax == TG_AS_BYTE_RATE || syntax == TG_AS_QUOTA;
}

int tg_value_parse(enum tg_field field, const char *text, struct tg_value *value, struct tg_error *err)
{
    const struct tg_field_spec *spec = &tg_fields[field];
    struct tg_value parsed = {.number = TG_UNSET};
    g_autofree char *trimmed = g_strstrip(g_strdup(text));
    int status = 0;

    if (strlen(trimmed) > TG_VALUE_MAX)
        return tg_fail(err, -EINVAL, "longer than %d bytes", TG_VALUE_MAX);
    if (!tg_text_is_printable(trimmed, strlen(trimmed)))
        return tg_fail(err, -EINVAL, "not UTF-8, or holds a control character");
    if (tg_field_is_list(field))
        status = parse_list(spec->syntax, trimmed, &parsed, err);
    else if (*trimmed && parse_scalar(spec->syntax, trimmed, &parsed, err))
        status = -EINVAL;
    else if (*trimmed)
        status = check_range(spec, trimmed, parsed.number, err);
    if (status && *trimmed == '-' && g_ascii_isdigit(trimmed[1]) && !spec->default_text &&
        is_limit(spec->syntax))
        tg_fail(err, status, "%s (leave the field unset for no limit)", err->text);
    if (status || !*trimmed)
        tg_value_clear(field, &parsed);
    else if (spec->syntax == TG_AS_FLAG)
        parsed.text = g_strdup(parsed.number ? "true" : "false");
    else
        parsed.text = g_strdup(spec->syntax == TG_AS_MODE ? tg_mode_names[parsed.number] : trimmed);
    if (status == 0)
        *value = parsed;
    return status;
}

void tg_value_clear(enum tg_field field, struct tg_value *value)
{
    enum tg_syntax syntax = tg_fields[field].syntax;

    g_free(value->text);
    if (syntax == TG_AS_ZONE && value->zone)
        g_time_zone_unref(value->zone);
    else if (syntax == TG_AS_NAMES || syntax == TG_AS_URLS)
        g_strfreev(value->names);
    else
        g_free(value->items);
    *value = (struct tg_value){.number = TG_UNSET};
}

const struct tg_value *tg_value_get_default(enum tg_field field)
{
    static struct tg_value defaults[TG_FIELD_COUNT];
    static gsize parsed;
    struct tg_error err;

    if (g_once_init_enter(&parsed)) {
        for (int each = 0; each < TG_FIELD_COUNT; each++)
            if (tg_value_parse(each, tg_fields[each].default_text ?: "", &defaults[each], &err))
                g_error("the default of %s is invalid: %s", tg_fields[each].name, err.text);
        g_once_init_leave(&parsed, 1);
    }
    return &defaults[field];
}
