/*
 * Replicates the ledger to the fleet. PostgreSQL stores each table's position, and updates it in the
 * transaction that inserts the rows, so each row arrives exactly once. These functions block.
 */
#pragma once

#include "agent/fleet/copy_buffer.h"

enum tg_outbox_table {
    TG_OUTBOX_ENTRIES,
    TG_OUTBOX_JOURNAL,
    TG_OUTBOX_REFUSED_CALLS,
    TG_OUTBOX_REFUSALS,
    TG_OUTBOX_TABLE_COUNT,
};

struct tg_outbox {
    struct tg_db *ledger; /* read-only */
    struct tg_copy_buffer *copy_buffer;
    int64_t host_id;
    int64_t dedup_window_ms;
    bool verified;                           /* sent_seq is known to match the database */
    int64_t sent_seq[TG_OUTBOX_TABLE_COUNT]; /* the last replicated `seq` of each table */
    unsigned backlog_mask;                   /* bit t: the last upload left rows of table t */
};

/* Lock and load sent_seq. Fails `pg` if the replicated entries came from another copy of the ledger. */
void tg_outbox_verify(struct tg_pg *pg, struct tg_outbox *outbox);

/* Upload one batch of each table. If nothing is pending, it does not use the network. */
[[nodiscard]] int tg_outbox_upload(struct tg_pg *pg, struct tg_outbox *outbox, struct tg_error *err);
