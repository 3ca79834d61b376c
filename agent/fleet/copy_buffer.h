/*
 * Buffers committed entries as PostgreSQL binary COPY rows until they are uploaded, because reading them back
 * from SQLite costs several times as much. It is only a cache: missing entries are read from the ledger.
 */
#pragma once

#include "agent/ledger/batch.h"
#include "lib/storage/postgres/connection.h"

struct tg_copy_buffer;

struct tg_copy_buffer *tg_copy_buffer_new(void);
void tg_copy_buffer_free(struct tg_copy_buffer *buffer);

/*
 * A tg_commit_hook, called on the ledger's writer thread. `context` is the buffer. Skips entries when full.
 */
void tg_copy_buffer_add(void *context, const struct tg_batch *batch);

/* COPY the entries with `after_seq` < seq <= `last_seq` into `pg`. Called on the replication thread. */
void tg_copy_buffer_send(struct tg_copy_buffer *buffer, struct tg_db *ledger, int32_t host, int64_t after_seq,
                         int64_t last_seq, struct tg_pg *pg);
