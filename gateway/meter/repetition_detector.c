#include "gateway/meter/repetition_detector.h"

#include <glib.h>
#include <string.h>

/* The shortest period that repeats at the window's end at least twice and TG_REPETITION_MIN_BYTES, or 0. */
static size_t find_period(const struct tg_repetition_detector *detector)
{
    const char *end = detector->window + detector->length;

    if (detector->length < TG_REPETITION_MIN_BYTES)
        return 0;
    for (size_t period = 1; 2 * period <= detector->length; period++) {
        size_t span = MAX(2 * period, TG_REPETITION_MIN_BYTES);
        if (end[-1] == end[-1 - (ptrdiff_t)period] && !memcmp(end - span, end - span + period, span - period))
            return period;
    }
    return 0;
}

/* Reads one byte before and one after `text`; both lie in the window. */
static bool is_prose(const struct tg_repetition_detector *detector, const char *text, size_t length)
{
    bool has_letters = false, has_digits = false, is_blank = true;

    for (const char *c = text; c < text + length; c++) {
        bool escaped = c[-1] == '\\';
        bool bare_comma = *c == ',' && c[1] != ' ' && c[1] != '\\';
        if (strchr("|{}[];=<>_", *c) || bare_comma || (escaped && *c == 't'))
            return false;
        if (*c == '\\' || *c == ' ' || (escaped && (*c == 'n' || *c == 'r')))
            continue;
        is_blank = false;
        has_letters |= g_ascii_isalpha(*c) || (guchar)*c >= 0x80;
        has_digits |= g_ascii_isdigit(*c);
    }
    /* Endless white space is the usual failure of a model that is constrained to JSON. */
    return is_blank || (!detector->in_code_fence && !detector->is_json && (has_letters || !has_digits));
}

static void check_window(struct tg_repetition_detector *detector)
{
    size_t period = find_period(detector);

    detector->run_bytes = period == detector->period ? detector->run_bytes + TG_REPETITION_STRIDE
                                                     : MAX(2 * period, TG_REPETITION_MIN_BYTES);
    detector->period = period;
    if (period && detector->run_bytes >= TG_REPETITION_MIN_REPEATS * period)
        detector->detected |= is_prose(detector, detector->window + detector->length - period - 1, period);
    if (detector->length == sizeof(detector->window)) {
        detector->length -= TG_REPETITION_STRIDE;
        memmove(detector->window, detector->window + TG_REPETITION_STRIDE, detector->length);
    }
}

void tg_repetition_detector_feed(struct tg_repetition_detector *detector, const char *text, size_t length)
{
    for (const char *c = text; c < text + length; c++) {
        if (!detector->has_text && !strchr(" \\n", *c)) {
            detector->has_text = true;
            detector->is_json = *c == '{' || *c == '[';
        }
        detector->backtick_count = *c == '`' ? detector->backtick_count + 1 : 0;
        detector->in_code_fence ^= detector->backtick_count == 3;
        detector->window[detector->length++] = *c;
        if (detector->length % TG_REPETITION_STRIDE == 0)
            check_window(detector);
    }
}
