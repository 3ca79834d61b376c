/* Balances by tenant and period. Memory grows with the number of balances, not of entries added. */
#pragma once

#include "lib/storage/ledger_entry.h"

#include <glib.h>

struct tg_tenant_balance {
    const char *tenant;
    struct tg_balance balance;
};

/* Returns a set of struct tg_tenant_balance. */
GHashTable *tg_balance_table_new(void);

/* Find the balance of `tenant` for `period_start`, or insert a zero one. */
struct tg_tenant_balance *tg_balance_table_get(GHashTable *table, const char *tenant, int64_t period_start);

void tg_balance_table_add(GHashTable *table, const char *tenant, const struct tg_balance *balance);

/* Returns the balances sorted by tenant. `table` still owns them. */
GPtrArray *tg_balance_table_get_sorted(GHashTable *table);
