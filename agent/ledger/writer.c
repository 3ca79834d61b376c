#include "agent/ledger/writer.h"

#include "agent/admission/dedup_cache.h"

#include "lib/base/background.h"
#include "lib/base/log.h"
#include "lib/storage/sqlite/entry_index.h"
#include "lib/storage/sqlite/tenant_block.h"

#include <sys/eventfd.h>

#define NICENESS 5
#define RETRY_US 200000
#define IDLE_US 500000
#define FILTER_IDLE_TIMEOUT_US 600000000
#define LOOKUP_TIME_SLICE_US 1000 /* the longest run of lookups between commits */

/* State that only the writer thread uses. */
struct writer_state {
    struct tg_ledger_writer *writer;
    GQueue batches, lookups;
    struct tg_retention retention;
    bool stopping;
    struct tg_maintenance maintenance;
    struct tg_block_builder *block_builder;
    struct tg_bloom_cache filters;
    int64_t last_lookup_us; /* 0 once the filters have been freed */
    int64_t startup_seq;    /* the last entry written before this process started */
    bool maintenance_failing;
    struct tg_writer_status status;
};

static void move_queue(GQueue *from, GQueue *to)
{
    for (GList *link; (link = g_queue_pop_head_link(from));)
        g_queue_push_tail_link(to, link);
}

static void wait_for_work(struct writer_state *state, int64_t timeout_us)
{
    struct tg_ledger_writer *writer = state->writer;
    int64_t deadline_us = g_get_monotonic_time() + timeout_us;

    g_mutex_lock(&writer->lock);
    while (!writer->stopping && !writer->pending_lookups.head &&
           (!writer->batches.head || state->status.failing))
        if (!g_cond_wait_until(&writer->work_available, &writer->lock, deadline_us))
            break;
    move_queue(&writer->batches, &state->batches);
    move_queue(&writer->pending_lookups, &state->lookups);
    state->retention = writer->retention;
    state->stopping = writer->stopping;
    g_mutex_unlock(&writer->lock);
}

static void publish_status(struct writer_state *state, GQueue *completed_lookups)
{
    struct tg_ledger_writer *writer = state->writer;

    g_mutex_lock(&writer->lock);
    writer->status = state->status;
    if (completed_lookups)
        move_queue(completed_lookups, &writer->completed_lookups);
    g_mutex_unlock(&writer->lock);
    eventfd_write(writer->wake_fd, 1);
}

static void commit_batches(struct writer_state *state)
{
    struct tg_db *db = state->writer->db;
    struct tg_writer_status *status = &state->status;

    tg_db_begin(db);
    for (GList *link = state->batches.head; link; link = link->next) {
        const struct tg_batch *batch = link->data;

        tg_batch_write(db, batch);
        state->maintenance.earliest_period_end =
            MIN(state->maintenance.earliest_period_end, batch->earliest_period_end);
    }
    status->failing = tg_db_commit(db, &status->error);
    if (status->failing) {
        status->failed_commit_count++;
        /* On a full disk, a checkpoint lets the WAL reuse the space that it already has. */
        sqlite3_wal_checkpoint_v2(tg_db_get_handle(db), NULL, SQLITE_CHECKPOINT_PASSIVE, NULL, NULL);
    } else {
        const struct tg_batch *last = state->batches.tail->data;

        status->commit_count++;
        status->durable_seq = last->last_seq;
        status->stored_batch = last->number;
    }
    publish_status(state, NULL);
    for (struct tg_batch *batch; !status->failing && (batch = g_queue_pop_head(&state->batches));) {
        if (state->writer->commit_hook)
            state->writer->commit_hook(state->writer->commit_hook_context, batch);
        tg_batch_free(batch);
    }
}

/* Returns whether more work is due now. */
static bool run_maintenance(struct writer_state *state)
{
    struct tg_error err;
    int status = tg_maintenance_run(state->writer->db, &state->maintenance, state->status.durable_seq,
                                    &state->retention, &err);

    /* Lookups go first: settles wait for them, and nothing waits for tenant blocks. */
    if (status == 0 && !state->lookups.head)
        status = tg_block_builder_run(state->block_builder, state->status.durable_seq,
                                      tg_read_clock(CLOCK_MONOTONIC), &err);
    if (status < 0 && !state->maintenance_failing)
        tg_log(LOG_WARNING, "the ledger's index and balances are falling behind: %s", err.text);
    state->maintenance_failing = status < 0;
    if (state->status.indexed_seq != state->maintenance.indexed_seq) {
        state->status.indexed_seq = state->maintenance.indexed_seq;
        publish_status(state, NULL);
    }
    return status > 0;
}

static void run_lookups(struct writer_state *state)
{
    /* The index may lag only by entries that admission's deduplication cache still has. */
    bool is_index_complete = state->maintenance.indexed_seq >= state->startup_seq &&
                             state->status.durable_seq - state->maintenance.indexed_seq <
                                 TG_DEDUP_CACHE_CAPACITY - TG_LEDGER_BACKLOG_MAX;
    int64_t deadline_us = g_get_monotonic_time() + LOOKUP_TIME_SLICE_US;
    GQueue completed = G_QUEUE_INIT;
    struct tg_error err;
    struct tg_db *db = state->writer->db;

    /* One transaction for all lookups, so that the file is locked once. */
    tg_db_run(db, "BEGIN", "");
    do {
        struct tg_ledger_lookup *lookup = g_queue_pop_head(&state->lookups);

        if (is_index_complete)
            lookup->entries =
                tg_index_find_call(db, &state->filters, lookup->tenant, lookup->call, lookup->since_ms);
        g_queue_push_tail(&completed, lookup);
    } while (state->lookups.head && (state->stopping || g_get_monotonic_time() < deadline_us));
    if (tg_db_commit(db, &err)) {
        tg_log(LOG_ERR, "cannot look up settled calls in the ledger: %s", err.text);
        for (GList *link = completed.head; link; link = link->next)
            g_clear_pointer(&((struct tg_ledger_lookup *)link->data)->entries, g_ptr_array_unref);
    }
    state->last_lookup_us = deadline_us;
    publish_status(state, &completed);
}

static void free_filters(struct writer_state *state)
{
    tg_bloom_cache_clear(&state->filters);
    state->last_lookup_us = 0;
}

void *tg_ledger_writer_run(void *context)
{
    struct tg_ledger_writer *writer = context;
    struct writer_state state = {writer, .status = writer->status, .startup_seq = writer->status.durable_seq};
    bool has_more = true;

    tg_thread_lower_priority(NICENESS);
    tg_maintenance_load(writer->db, &state.maintenance);
    state.block_builder = tg_block_builder_new(writer->db);
    while (!state.stopping) {
        wait_for_work(&state, has_more || state.lookups.head ? 0 : state.status.failing ? RETRY_US : IDLE_US);
        if (state.batches.head)
            commit_batches(&state);
        has_more = !state.status.failing && !state.stopping && run_maintenance(&state);
        if (state.lookups.head)
            run_lookups(&state);
        else if (state.last_lookup_us &&
                 g_get_monotonic_time() - state.last_lookup_us > FILTER_IDLE_TIMEOUT_US)
            free_filters(&state);
    }
    g_queue_clear_full(&state.batches, (GDestroyNotify)tg_batch_free);
    free_filters(&state);
    tg_block_builder_free(state.block_builder);
    return NULL;
}
