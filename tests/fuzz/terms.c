/* Fuzzes a compensation's terms: those that are taken equal themselves, and only a confirmed reset takes
 * away. */
#include "lib/policy/units.h"
#include "lib/report/compensation_spec.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const char *data, size_t length);

int LLVMFuzzerTestOneInput(const char *data, size_t length)
{
    g_autofree char *text = g_strndup(data, length);
    g_autoptr(tg_compensation_spec) spec = NULL, again = NULL;
    g_autoptr(GString) words = g_string_new(NULL);
    struct tg_error err;

    if (tg_spec_parse(text, &spec, &err))
        return 0;
    if (tg_spec_parse(text, &again, &err) || !tg_spec_equal(spec, again))
        abort();
    tg_spec_format_amount(spec, words);
    tg_spec_format_recipients(spec, words);
    if (spec->mode != TG_REFUND && tg_spec_get_amount(spec, TG_AMOUNT_MAX, TG_AMOUNT_MAX) < 0 &&
        !(spec->mode == TG_RESET && spec->confirmed))
        abort();
    return 0;
}
