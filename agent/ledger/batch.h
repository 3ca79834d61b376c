/* The writes that the event loop collects for one commit. Ownership then passes to the writer thread. */
#pragma once

#include "lib/storage/sqlite/ledger_schema.h"

#define TG_LEDGER_BACKLOG_MAX 65536 /* uncommitted entries at which an outage starts */

/* SQL to run inside a commit, on the writer thread. `write` runs again if the commit is retried. */
struct tg_commit_task {
    void (*write)(struct tg_db *db, const void *data);
    GDestroyNotify free; /* may be NULL */
    void *data;
};

struct tg_batch {
    int64_t number;   /* from 1 in each process */
    int64_t last_seq; /* of its last entry; if it has none, of the previous entry */
    int64_t earliest_period_end;
    GPtrArray *entries;
    GHashTable *checkpoints, *refusal_counts; /* NULL while empty */
    GQueue commit_tasks;
};

typedef void tg_commit_hook(void *context, const struct tg_batch *batch);

struct tg_batch *tg_batch_new(int64_t number, int64_t last_seq);
void tg_batch_free(struct tg_batch *batch);

void tg_batch_add_entry(struct tg_batch *batch, const struct tg_ledger_entry *entry);
/* Replaces the batch's earlier checkpoint with the same kind and name. */
void tg_batch_add_checkpoint(struct tg_batch *batch, const struct tg_checkpoint *checkpoint);

/*
 * Add `refusal` to the per-minute sums in `*counts`, creating the table if it is NULL. The strings of
 * `refusal` are compared by address, and must outlive the ledger.
 */
void tg_refusal_counts_add(GHashTable **counts, const struct tg_refusal_count *refusal);

void tg_batch_write(struct tg_db *db, const struct tg_batch *batch);
