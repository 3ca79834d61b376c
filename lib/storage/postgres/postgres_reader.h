/* The tg_ledger_reader for a fleet's PostgreSQL database. */
#pragma once

#include "lib/storage/ledger_reader.h"

[[nodiscard]] int tg_postgres_reader_open(const char *uri, struct tg_ledger_reader **reader,
                                          struct tg_error *err);
