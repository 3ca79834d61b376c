/* The ledger's records other than entries: the audit journal, refused calls and compensation grants. */
#pragma once

#include "lib/storage/ledger_entry.h"

/* The values of `kind`, each with what its `name` is. */
#define TG_JOURNAL_COMPENSATION "compensation" /* the compensation's id */
#define TG_JOURNAL_RESET_MINIMUMS "floors"     /* the reset's id */
#define TG_JOURNAL_POLICY "policy"             /* the policy version */
#define TG_JOURNAL_PERIOD "period"             /* the tenant */

/* One row of the journal. `why` and `detail`, which is JSON text, may be NULL. */
struct tg_journal_record {
    const char *kind, *name, *action, *who, *why, *detail;
    int64_t at;
    int64_t origin; /* as in struct tg_ledger_entry */
};

/* A refused call, kept for `tollctl explain`. Recording them is rate limited. */
struct tg_refused_call {
    union tg_labels labels;
    const char *code, *scope, *dimension;
    int64_t at, cost, depth, digest;
};

/* What a compensation gives one tenant, and in which quota period. */
struct tg_compensation_grant {
    const char *tenant;
    int64_t amount, period_start, period_end;
};
