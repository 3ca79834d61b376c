/* Fuzzes the parsers of field values, times, ranges and addresses. */
#include "lib/base/address.h"
#include "lib/base/text.h"
#include "lib/policy/time_parse.h"
#include "lib/policy/value.h"

#define NOW INT64_C(1772280000000)

int LLVMFuzzerTestOneInput(const char *data, size_t length);

/* The normalised text, which is what is stored, must parse to the same value. */
static void check_value(enum tg_field field, const char *text)
{
    struct tg_value value, reparsed;
    struct tg_error err;

    if (tg_value_parse(field, text, &value, &err) || !value.text)
        return;
    g_assert(value.number >= TG_UNSET || tg_fields[field].syntax == TG_AS_DATE);
    g_assert(tg_value_parse(field, value.text, &reparsed, &err) == 0 &&
             strcmp(reparsed.text, value.text) == 0);
    g_assert(reparsed.number == value.number && reparsed.period_s == value.period_s &&
             reparsed.count == value.count);
    tg_value_clear(field, &value);
    tg_value_clear(field, &reparsed);
}

int LLVMFuzzerTestOneInput(const char *data, size_t length)
{
    g_autofree char *text = g_strndup(data, length);
    char printed[TG_RFC3339_SIZE];
    uint32_t syntaxes = 0;
    struct tg_endpoint endpoint;
    struct tg_range range;
    struct tg_error err;
    int64_t time_ms, reparsed;

    for (int field = 0; field < TG_FIELD_COUNT; syntaxes |= 1U << tg_fields[field++].syntax)
        if (!(syntaxes >> tg_fields[field].syntax & 1))
            check_value(field, text);
    if (tg_time_parse(text, NOW, &time_ms, &err) == 0)
        g_assert(tg_time_parse(tg_format_rfc3339(time_ms, printed), NOW, &reparsed, &err) == 0 &&
                 reparsed == time_ms);
    if (tg_range_parse(text, NOW, &range, &err) == 0)
        g_assert(range.from >= 0 && range.to > range.from);
    (void)tg_endpoint_parse(text, &endpoint, &err);
    return 0;
}
