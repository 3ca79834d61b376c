#include "agent/admission/grant.h"

struct tg_account *tg_admission_grant(struct tg_admission *admission, const struct tg_ledger_entry *entry)
{
    struct tg_account *account = tg_admission_ensure_account(admission, entry->labels.tenant);
    struct tg_balance added = tg_entry_to_balance(entry);

    tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_LEDGER_ENTRY, .entry = entry});
    tg_account_add_balance(account, &added);
    /* The retry storm may have been caused by the quota that this grant raises. */
    if (entry->granted > 0)
        account->retry_storm = (struct tg_retry_storm){};
    return account;
}

void tg_admission_record_truncations(struct tg_admission *admission, struct tg_account *account,
                                     int64_t wall_ms)
{
    for (struct tg_period *period = account->periods; period; period = period->next) {
        const struct tg_balance *balance = &period->balance;

        if (period->original_end && balance->used && balance->end > balance->start) {
            struct tg_ledger_entry entry = {
                .labels = {.call = TG_PERIOD_END_CALL, .tenant = account->name},
                .at = wall_ms,
                .admitted_at = balance->first_at ?: balance->start,
                .period_start = balance->start,
                .period_end = balance->end,
                .kind = TG_ENTRY_PERIOD_END,
            };

            tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_LEDGER_ENTRY, .entry = &entry});
        }
        period->original_end = 0;
    }
}
