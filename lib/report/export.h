/* Exports ledger.db as CSV or JSON. Read-only. */
#pragma once

#include "lib/storage/sqlite/ledger_schema.h"

#include <stdio.h>

struct tg_export_request {
    const char *tenant; /* NULL for all */
    bool rollups;       /* export `rollups` in place of `entries` */
    bool json;          /* JSON Lines in place of CSV */
    bool journal;       /* export `journal` in place of `entries` */
};

[[nodiscard]] int tg_ledger_export(struct tg_db *db, const struct tg_export_request *request, FILE *file,
                                   struct tg_error *err);
