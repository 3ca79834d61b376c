#include "lib/storage/entry_columns.h"

#include "lib/base/number.h"

#include <glib.h>

/* The index is the stored code, so a new row goes at the end. */
static const struct {
    const char *name;
    enum tg_entry_kind kind;
    enum tg_outcome outcome;
} stored_outcomes[] = {
    {"completed", TG_ENTRY_CHARGE, TG_COMPLETED},
    {"aborted", TG_ENTRY_CHARGE, TG_ABORTED},
    {"failed", TG_ENTRY_CHARGE, TG_FAILED},
    {"rejected", TG_ENTRY_CHARGE, TG_REJECTED},
    {"granted", .kind = TG_ENTRY_GRANT},
    {"refunded", .kind = TG_ENTRY_REFUND},
    {"interrupted", TG_ENTRY_CHARGE, TG_INTERRUPTED},
};
constexpr int64_t CODE_COUNT = G_N_ELEMENTS(stored_outcomes);
static_assert(CODE_COUNT == TG_OUTCOMES + 2, "each enum tg_outcome needs a row in stored_outcomes");

void tg_entry_clear_details(struct tg_ledger_entry *entry)
{
#define KEEP(column, member)
#define CLEAR(column, member) entry->member = 0;
    TG_ENTRY_NUMBER_COUNT(KEEP, CLEAR)
}

int64_t tg_entry_get_outcome_code(const struct tg_ledger_entry *entry)
{
    enum tg_entry_kind kind = entry->kind == TG_ENTRY_PERIOD_END ? TG_ENTRY_GRANT : entry->kind;

    for (int64_t code = 0; code < CODE_COUNT; code++)
        if (stored_outcomes[code].kind == kind &&
            (kind != TG_ENTRY_CHARGE || stored_outcomes[code].outcome == entry->outcome))
            return code;
    return TG_UNSET;
}

void tg_entry_set_outcome_code(struct tg_ledger_entry *entry, int64_t code)
{
    bool is_valid = code >= 0 && code < CODE_COUNT;

    entry->kind = is_valid ? stored_outcomes[code].kind : TG_ENTRY_UNKNOWN;
    entry->outcome = is_valid ? stored_outcomes[code].outcome : TG_COMPLETED;
    if (entry->kind == TG_ENTRY_GRANT && g_strcmp0(entry->labels.call, TG_PERIOD_END_CALL) == 0)
        entry->kind = TG_ENTRY_PERIOD_END;
}

const char *tg_entry_get_outcome_name(const struct tg_ledger_entry *entry)
{
    int64_t code = tg_entry_get_outcome_code(entry);

    return code == TG_UNSET ? NULL : stored_outcomes[code].name;
}

void tg_entry_set_outcome_name(struct tg_ledger_entry *entry, const char *name)
{
    int64_t code = 0;

    while (code < CODE_COUNT && g_strcmp0(stored_outcomes[code].name, name) != 0)
        code++;
    tg_entry_set_outcome_code(entry, code);
}
