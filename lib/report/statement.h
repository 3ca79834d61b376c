/* The history that a tenant sees of itself. Every query filters by tenant, and each list is bounded. */
#pragma once

#include "lib/storage/ledger_reader.h"

#define TG_STATEMENT_CALLS_MAX 50
#define TG_STATEMENT_EVENTS_MAX 50
#define TG_STATEMENT_COMPENSATIONS_MAX 50

/* Write `calls`, `events` and `compensation` as JSON members, each with the newest first. */
[[nodiscard]] int tg_statement_write(struct tg_ledger_reader *reader, const char *tenant, bool has_quota,
                                     int64_t wall_ms, GString *out, struct tg_error *err);
