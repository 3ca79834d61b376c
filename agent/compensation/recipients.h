/* Finds a compensation's recipients, and a refund's amounts, in the ledger. It runs on a reader thread. */
#pragma once

#include "lib/report/compensation_spec.h"

struct tg_recipients {
    int64_t until;         /* input: entries from this time on are ignored */
    int64_t settled_until; /* input: provisional charges from this time on are skipped, as they may change */
    /* The caller creates both tables, which own their string keys and int64_t values. */
    GHashTable *amounts;        /* by tenant: the amount to refund, or 0 for an affected tenant */
    GHashTable *last_charge_at; /* by TG_ORIGIN_KEY(): the time of that host's last matching charge */
    int64_t unsettled_count;
    int64_t predecessor_count; /* the earlier refunds, or top-ups and resets, that were taken into account */
};

[[nodiscard]] int tg_recipients_find(struct tg_ledger_reader *reader, const struct tg_compensation_spec *spec,
                                     struct tg_recipients *recipients, struct tg_error *err);

/* For a top-up or reset in a fleet: count the finished ones, and advance `until` past their entries. */
[[nodiscard]] int tg_recipients_count_predecessors(struct tg_ledger_reader *reader,
                                                   struct tg_recipients *recipients, struct tg_error *err);
