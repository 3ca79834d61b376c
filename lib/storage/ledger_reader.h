/*
 * The read interface of reports and compensation plans, over one host's ledger.db or a fleet's PostgreSQL. A
 * reader blocks, so never use one on the event loop; use it from one thread at a time.
 *
 * Each read_* function passes rows to a visitor, and returns 0 or -errno. A row is valid only during the
 * visit, and a visitor must not call the reader. Rows are unordered unless stated.
 */
#pragma once

#include "lib/base/error.h"
#include "lib/storage/block_summary.h"
#include "lib/storage/journal_record.h"

#include <glib.h>

/* A row filter. Times are milliseconds since 1970. */
struct tg_ledger_query {
    const char *tenant;   /* NULL for all */
    const char *id;       /* a call, session, task or trace; NULL for all */
    int64_t from, to;     /* rows that overlap [from, to); an entry spans `admitted_at` to `at` */
    int64_t newest_count; /* only this many of the tenant's entries, newest first; 0 for all */
    /* Entries that are not tg_entry_is_linked may lack `call`, `parent`, `trace` and the DETAIL columns. */
    bool summary_columns_only;
    /* With `summary_columns_only`: may receive block summaries in place of their calls. May be NULL. */
    const struct tg_summary_visitor *summary_visitor;
};

#define TG_ALL_TIME .from = 0, .to = INT64_MAX

/* One tenant's refusals of one kind within a minute. An absent string is "". */
struct tg_refusal_summary {
    const char *tenant, *model, *code, *scope, *dimension, *mode;
    int64_t first_at, last_at, count, cost;
};

/* The totals of entries older than retention. `at` and `admitted_at` are the start of their UTC day. */
struct tg_rollup {
    struct tg_ledger_entry total; /* tenant, key_id, model, type, kind, outcome, period_start and sums */
    int64_t call_count;
};

/* `host` is NULL on a standalone host, and may be NULL with `summary_columns_only`. */
typedef void tg_entry_visitor(const struct tg_ledger_entry *entry, const char *host, void *context);
typedef void tg_rollup_visitor(const struct tg_rollup *rollup, void *context);
typedef void tg_refusal_visitor(const struct tg_refusal_summary *refusals, void *context);
typedef void tg_refused_call_visitor(const struct tg_refused_call *call, void *context);
typedef void tg_journal_visitor(const struct tg_journal_record *record, void *context);
typedef void tg_grant_visitor(const struct tg_compensation_grant *grant, void *context);

struct tg_ledger_reader {
    /* Entries of every kind. */
    int (*read_entries)(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                        tg_entry_visitor *visit, void *context, struct tg_error *err);

    /* By `tenant`, `from` and `to`. */
    int (*read_rollups)(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                        tg_rollup_visitor *visit, void *context, struct tg_error *err);

    /* By `tenant`, `from` and `to`, in order of minute. In a fleet, each host has its own rows. */
    int (*read_refusals)(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                         tg_refusal_visitor *visit, void *context, struct tg_error *err);

    /* By `id`, or else by `tenant`, `from` and `to`. */
    int (*read_refused_calls)(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                              tg_refused_call_visitor *visit, void *context, struct tg_error *err);

    /* The records with this `kind` and `name`, oldest first. NULL matches any. */
    int (*read_journal)(struct tg_ledger_reader *reader, const char *kind, const char *name,
                        tg_journal_visitor *visit, void *context, struct tg_error *err);

    /* The applied grants of `compensation` to `tenant`, or to every tenant if NULL. Ignores revocation. */
    int (*read_grants)(struct tg_ledger_reader *reader, const char *compensation, const char *tenant,
                       tg_grant_visitor *visit, void *context, struct tg_error *err);

    void (*close)(struct tg_ledger_reader *reader);

    /* The time up to which every host has uploaded its entries. NULL on a standalone host. */
    int (*get_replicated_until)(struct tg_ledger_reader *reader, int64_t *until, struct tg_error *err);

    /* The database server's time. NULL on a standalone host. */
    int (*get_time)(struct tg_ledger_reader *reader, int64_t *now_ms, struct tg_error *err);
};

static inline void tg_ledger_reader_close(struct tg_ledger_reader *reader)
{
    reader->close(reader);
}

typedef struct tg_ledger_reader tg_ledger_reader;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_ledger_reader, tg_ledger_reader_close)

/* Open a snapshot of ledger.db in `state_dir`. Use one reader for each report. */
[[nodiscard]] int tg_sqlite_reader_open(const char *state_dir, struct tg_ledger_reader **reader,
                                        struct tg_error *err);

/* Wait up to `timeout_ms` for all entries before `*until`; on timeout, lower `*until` to what is complete. */
[[nodiscard]] int tg_ledger_reader_wait_complete(struct tg_ledger_reader *reader, int64_t *until,
                                                 int timeout_ms, struct tg_error *err);
