/*
 * The event loop's interface to ledger.db. Entries get their `seq` when added, and a writer thread commits
 * them in batches, so no function here waits for the disk once it has started. A failed commit is retried
 * until it succeeds.
 */
#pragma once

#include "agent/admission/admission.h"
#include "agent/ledger/batch.h"

struct event_base;
struct tg_ledger;

/* `on_change` runs on `loop` when more entries are durable, and when an outage starts or ends. */
[[nodiscard]] int tg_ledger_open(const char *directory, struct event_base *loop,
                                 void (*on_change)(void *context), void *context, struct tg_ledger **ledger,
                                 struct tg_error *err);

/* The key for admission's keyed hashes: TG_SECRET_SIZE bytes. */
const uint8_t *tg_ledger_get_secret(const struct tg_ledger *ledger);

/* Call `hook` on the writer thread with each committed batch. Set it before tg_ledger_start. */
void tg_ledger_set_commit_hook(struct tg_ledger *ledger, tg_commit_hook *hook, void *context);

/* Restore `admission` from the file. Call it before tg_ledger_start. */
[[nodiscard]] int tg_ledger_restore(struct tg_ledger *ledger, struct tg_admission *admission,
                                    struct tg_now now, struct tg_error *err);
void tg_ledger_start(struct tg_ledger *ledger);

/* Try once to commit pending writes, join the writer thread, and call `on_change` a last time. */
void tg_ledger_stop(struct tg_ledger *ledger);
void tg_ledger_close(struct tg_ledger *ledger);

/* Writes are delayed by 20 ms to share a commit. This ends the delay after the current loop iteration. */
void tg_ledger_request_commit(struct tg_ledger *ledger);
void tg_ledger_add_entry(struct tg_ledger *ledger, const struct tg_ledger_entry *entry);
void tg_ledger_add_checkpoint(struct tg_ledger *ledger, const struct tg_checkpoint *checkpoint);
void tg_ledger_count_refusal(struct tg_ledger *ledger, const struct tg_refusal_count *refusal);

/* `task` runs in the same transaction as the entries added in this iteration of the event loop. */
void tg_ledger_add_commit_task(struct tg_ledger *ledger, const struct tg_commit_task *task);

/* Request a commit that includes the refusal counts. It is done when `stored_batch` reaches the result. */
int64_t tg_ledger_flush(struct tg_ledger *ledger);

/* Never roll up an entry after `seq`, whatever its age. */
void tg_ledger_set_rollup_limit(struct tg_ledger *ledger, int64_t seq);

/* Entries older than `retention_ms` are rolled up. */
void tg_ledger_set_retention(struct tg_ledger *ledger, int64_t retention_ms);
int64_t tg_ledger_get_retention(const struct tg_ledger *ledger);

/* Search the index for the charges of `call`. `on_result` runs on the loop, with NULL after an error. */
void tg_ledger_lookup_call(struct tg_ledger *ledger, const char *tenant, const char *call, int64_t since_ms,
                           void (*on_result)(void *context, const GPtrArray *entries), void *context);

struct tg_ledger_status {
    int64_t added_seq, durable_seq, indexed_seq;
    uint64_t commit_count, failed_commit_count;
    const char *outage;   /* why callers should stop adding entries, or NULL */
    int64_t stored_batch; /* see tg_ledger_flush */
};

const struct tg_ledger_status *tg_ledger_status(const struct tg_ledger *ledger);
