#include "agent/telemetry/exposition.h"

#include <math.h>

#define PREFIX "tollgate_"
#define NUMBER_SIZE G_ASCII_DTOSTR_BUF_SIZE
#define EXACT_MAX 9e18

void tg_expose_family(struct tg_exposition *out, const char *name, const char *help,
                      const struct tg_histogram_bounds *bounds)
{
    const char *type = bounds ? "histogram" : g_str_has_suffix(name, "_total") ? "counter" : "gauge";

    out->name = name;
    g_string_append_printf(out->text, "# HELP " PREFIX "%s %s\n# TYPE " PREFIX "%s %s\n", name, help, name,
                           type);
}

static char *write_number(char *next, double value)
{
    if (value < 0 || value > EXACT_MAX || value != (double)(int64_t)value)
        return strchr(g_ascii_formatd(next, NUMBER_SIZE, "%.15g", value), '\0');

    int length = 1;

    for (int64_t rest = value; rest >= 10; rest /= 10)
        length++;
    for (int64_t rest = value, at = length; at-- > 0; rest /= 10)
        next[at] = '0' + rest % 10;
    return next + length;
}

static char *write_label(char *next, char separator, const char *name, const char *value)
{
    *next++ = separator;
    next = stpcpy(stpcpy(next, name), "=\"");
    for (; *value; value++) {
        if (*value == '"' || *value == '\\')
            *next++ = '\\';
        *next++ = *value;
    }
    *next++ = '"';
    return next;
}

/* `bound` is the value of the label `le`, or NULL. */
static void write_line(struct tg_exposition *out, const char *suffix, const char *const *labels,
                       const char *bound, double value)
{
    GString *text = out->text;
    size_t start = text->len;
    size_t capacity = sizeof(PREFIX "_bucket{le=\"\"} \n") + strlen(out->name) + (size_t)2 * NUMBER_SIZE;

    for (int i = 0; labels[i]; i++)
        capacity += 2 * strlen(labels[i]) + 2;
    g_string_set_size(text, start + capacity);

    char *next = stpcpy(stpcpy(stpcpy(text->str + start, PREFIX), out->name), suffix);

    for (int i = 0; labels[i] && labels[i + 1]; i += 2)
        next = write_label(next, i ? ',' : '{', labels[i], labels[i + 1]);
    if (bound)
        next = write_label(next, labels[0] ? ',' : '{', "le", bound);
    next = write_number(stpcpy(next, labels[0] || bound ? "} " : " "), value);
    text->len = stpcpy(next, "\n") - text->str;
}

void tg_expose_sample(struct tg_exposition *out, double value, const char *const *labels)
{
    if (!isnan(value))
        write_line(out, "", labels, NULL, value);
}

void tg_expose_histogram(struct tg_exposition *out, const struct tg_histogram *histogram,
                         const struct tg_histogram_bounds *bounds, const char *const *labels)
{
    char bound[NUMBER_SIZE];
    uint64_t cumulative = 0;

    for (int i = 0; i < bounds->count; i++) {
        *write_number(bound, (double)bounds->upper[i] / bounds->unit) = '\0';
        write_line(out, "_bucket", labels, bound, cumulative += histogram->buckets[i]);
    }
    write_line(out, "_bucket", labels, "+Inf", histogram->count);
    write_line(out, "_sum", labels, NULL, histogram->sum / bounds->unit);
    write_line(out, "_count", labels, NULL, histogram->count);
}
