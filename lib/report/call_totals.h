/* Merges the entries of each call: a provisional charge and its corrections become one total. */
#pragma once

#include "lib/report/table_format.h"
#include "lib/storage/ledger_reader.h"

struct tg_call_total {
    struct tg_ledger_entry total; /* `correction` is set if only corrections were added */
    const char *host;             /* the host that charged it; NULL on a standalone host */
};

/* Returns a set of struct tg_call_total, keyed by tenant and call. */
GHashTable *tg_call_totals_new(void);

/* A tg_entry_visitor that adds to the set `calls`. Entries may come in any order. Only charges count. */
void tg_call_totals_add(const struct tg_ledger_entry *entry, const char *host, void *calls);

/* The JSON columns of a call, for any struct that starts with a struct tg_ledger_entry. */
extern const struct tg_table_column tg_call_columns[];
