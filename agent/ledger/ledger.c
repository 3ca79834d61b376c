#include "agent/ledger/ledger.h"

#include "agent/admission/dedup_cache.h"
#include "agent/ledger/restore.h"
#include "agent/ledger/writer.h"
#include "lib/base/fd.h"
#include "lib/base/log.h"
#include "lib/base/thread.h"

#include <errno.h>
#include <event2/event.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#define COMMIT_DELAY_US 20000
#define REFUSAL_COUNTS_MAX 262144 /* distinct refusal counts buffered during an outage */

struct tg_ledger {
    struct tg_ledger_writer writer;
    struct tg_writer_status writer_status; /* the last copy taken from `writer` */
    struct tg_ledger_status status;
    struct tg_batch *batch; /* NULL while no write is pending */
    int64_t batch_count;
    GHashTable *refusal_counts;
    struct event *submit_timer, *writer_event, *refusal_timer;
    void (*on_change)(void *context);
    void *context;
    uint8_t secret[TG_SECRET_SIZE];
};

static void submit_batch(evutil_socket_t, short, void *context)
{
    struct tg_ledger *ledger = context;

    if (!ledger->batch)
        return;
    g_mutex_lock(&ledger->writer.lock);
    g_queue_push_tail(&ledger->writer.batches, g_steal_pointer(&ledger->batch));
    g_mutex_unlock(&ledger->writer.lock);
    g_cond_signal(&ledger->writer.work_available);
}

static struct tg_batch *open_batch(struct tg_ledger *ledger)
{
    if (!ledger->batch) {
        ledger->batch = tg_batch_new(++ledger->batch_count, ledger->status.added_seq);
        event_add(ledger->submit_timer, &(struct timeval){.tv_usec = COMMIT_DELAY_US});
    }
    return ledger->batch;
}

/* The event runs after the others of this loop iteration, so that their entries share the commit. */
void tg_ledger_request_commit(struct tg_ledger *ledger)
{
    if (ledger->batch)
        event_active(ledger->submit_timer, EV_TIMEOUT, 0);
}

static void update_outage(struct tg_ledger *ledger)
{
    struct tg_ledger_status *status = &ledger->status;
    bool is_backlogged = status->added_seq - status->durable_seq >= TG_LEDGER_BACKLOG_MAX;

    status->outage =
        ledger->writer_status.failing ? ledger->writer_status.error.text
        : is_backlogged
            ? "the disk is too slow: " G_STRINGIFY(TG_LEDGER_BACKLOG_MAX) " ledger entries are uncommitted"
            : NULL;
}

static void on_writer_event(evutil_socket_t, short, void *context)
{
    struct tg_ledger *ledger = context;
    struct tg_writer_status *writer_status = &ledger->writer_status;
    bool was_failing = writer_status->failing;

    g_mutex_lock(&ledger->writer.lock);
    GQueue completed_lookups = ledger->writer.completed_lookups;

    g_queue_init(&ledger->writer.completed_lookups);
    *writer_status = ledger->writer.status;
    g_mutex_unlock(&ledger->writer.lock);

    if (writer_status->failing && !was_failing)
        tg_log(LOG_ERR, "refusing calls until the ledger can be written: %s", writer_status->error.text);
    else if (was_failing && !writer_status->failing)
        tg_log(LOG_INFO, "the ledger can be written again");
    ledger->status = (struct tg_ledger_status){ledger->status.added_seq,
                                               writer_status->durable_seq,
                                               writer_status->indexed_seq,
                                               writer_status->commit_count,
                                               .failed_commit_count = writer_status->failed_commit_count,
                                               .stored_batch = writer_status->stored_batch};
    update_outage(ledger);
    ledger->on_change(ledger->context);
    for (struct tg_ledger_lookup *lookup; (lookup = g_queue_pop_head(&completed_lookups));) {
        lookup->on_result(lookup->context, lookup->entries);
        g_clear_pointer(&lookup->entries, g_ptr_array_unref);
        g_free(lookup->tenant);
        g_free(lookup->call);
        g_free(lookup);
    }
}

static void flush_refusal_counts(struct tg_ledger *ledger)
{
    if (ledger->refusal_counts && !ledger->status.outage && !open_batch(ledger)->refusal_counts)
        ledger->batch->refusal_counts = g_steal_pointer(&ledger->refusal_counts);
}

static void on_refusal_timer(evutil_socket_t, short, void *ledger)
{
    flush_refusal_counts(ledger);
}

static int load_secret_and_seq(struct tg_ledger *ledger, struct tg_error *err)
{
    struct tg_db *db = ledger->writer.db;
    sqlite3_stmt *row =
        tg_db_query(db, "SELECT secret FROM ledger WHERE length(secret) = ?", "i", (int64_t)TG_SECRET_SIZE);
    bool has_secret = false;

    while (tg_db_next_row(db, row))
        has_secret = memcpy(ledger->secret, sqlite3_column_blob(row, 0), TG_SECRET_SIZE);
    ledger->status.added_seq = ledger->status.durable_seq = ledger->writer.status.durable_seq =
        tg_ledger_get_last_seq(db);
    if (!has_secret && !tg_db_has_failed(db))
        return tg_fail(err, -EBADMSG, "ledger.db has no `ledger.secret` of %d bytes: restore a backup",
                       TG_SECRET_SIZE);
    return tg_db_check(db, err);
}

int tg_ledger_open(const char *directory, struct event_base *loop, void (*on_change)(void *context),
                   void *context, struct tg_ledger **ledger, struct tg_error *err)
{
    struct tg_ledger *opened = g_new0(struct tg_ledger, 1);
    struct tg_ledger_writer *writer = &opened->writer;
    g_autofree char *path = g_strdup_printf("%s/%s.db", directory, tg_ledger_schema.name);
    struct stat file;

    if (stat(path, &file) ? errno == ENOENT : file.st_size == 0)
        tg_log(LOG_WARNING, "starting a new ledger in %s: every tenant's usage starts at 0", path);
    opened->on_change = on_change;
    opened->context = context;
    writer->retention.rollup_limit_seq = INT64_MAX;
    writer->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    opened->submit_timer = event_new(loop, -1, 0, submit_batch, opened);
    /* Edge-triggered, so that the counter need never be read. */
    opened->writer_event =
        event_new(loop, writer->wake_fd, EV_READ | EV_PERSIST | EV_ET, on_writer_event, opened);
    opened->refusal_timer = event_new(loop, -1, EV_PERSIST, on_refusal_timer, opened);

    int status = writer->wake_fd < 0 ? tg_fail_errno(err, -errno, "eventfd")
                                     : tg_db_open(directory, &tg_ledger_schema, true, &writer->db, err);

    if (status == 0)
        status = load_secret_and_seq(opened, err);
    if (status)
        tg_ledger_close(opened);
    else
        *ledger = opened;
    return status;
}

const uint8_t *tg_ledger_get_secret(const struct tg_ledger *ledger)
{
    return ledger->secret;
}

void tg_ledger_set_commit_hook(struct tg_ledger *ledger, tg_commit_hook *hook, void *context)
{
    ledger->writer.commit_hook = hook;
    ledger->writer.commit_hook_context = context;
}

int tg_ledger_restore(struct tg_ledger *ledger, struct tg_admission *admission, struct tg_now now,
                      struct tg_error *err)
{
    return tg_restore_admission(ledger->writer.db, admission, TG_DEDUP_CACHE_CAPACITY, now, err);
}

void tg_ledger_start(struct tg_ledger *ledger)
{
    event_add(ledger->writer_event, NULL);
    event_add(ledger->refusal_timer, &(struct timeval){.tv_sec = 1});
    ledger->writer.thread = tg_thread_start("ledger", tg_ledger_writer_run, &ledger->writer);
}

void tg_ledger_stop(struct tg_ledger *ledger)
{
    flush_refusal_counts(ledger);
    submit_batch(-1, 0, ledger);
    g_mutex_lock(&ledger->writer.lock);
    ledger->writer.stopping = true;
    g_mutex_unlock(&ledger->writer.lock);
    g_cond_signal(&ledger->writer.work_available);
    g_thread_join(ledger->writer.thread);
    on_writer_event(-1, 0, ledger);
}

void tg_ledger_close(struct tg_ledger *ledger)
{
    event_free(ledger->submit_timer);
    event_free(ledger->writer_event);
    event_free(ledger->refusal_timer);
    tg_close(&ledger->writer.wake_fd);
    g_clear_pointer(&ledger->writer.db, tg_db_close);
    g_clear_pointer(&ledger->batch, tg_batch_free);
    g_clear_pointer(&ledger->refusal_counts, g_hash_table_unref);
    g_free(ledger);
}

void tg_ledger_add_entry(struct tg_ledger *ledger, const struct tg_ledger_entry *entry)
{
    tg_batch_add_entry(open_batch(ledger), entry);
    ledger->status.added_seq++;
    update_outage(ledger);
}

void tg_ledger_add_checkpoint(struct tg_ledger *ledger, const struct tg_checkpoint *checkpoint)
{
    tg_batch_add_checkpoint(open_batch(ledger), checkpoint);
}

void tg_ledger_count_refusal(struct tg_ledger *ledger, const struct tg_refusal_count *refusal)
{
    if (!ledger->status.outage || !ledger->refusal_counts ||
        g_hash_table_size(ledger->refusal_counts) < REFUSAL_COUNTS_MAX)
        tg_refusal_counts_add(&ledger->refusal_counts, refusal);
}

void tg_ledger_add_commit_task(struct tg_ledger *ledger, const struct tg_commit_task *task)
{
    g_queue_push_tail(&open_batch(ledger)->commit_tasks, g_memdup2(task, sizeof(*task)));
}

int64_t tg_ledger_flush(struct tg_ledger *ledger)
{
    flush_refusal_counts(ledger);
    tg_ledger_request_commit(ledger);
    return ledger->batch_count;
}

void tg_ledger_set_rollup_limit(struct tg_ledger *ledger, int64_t seq)
{
    g_mutex_lock(&ledger->writer.lock);
    ledger->writer.retention.rollup_limit_seq = seq;
    g_mutex_unlock(&ledger->writer.lock);
}

void tg_ledger_set_retention(struct tg_ledger *ledger, int64_t retention_ms)
{
    g_mutex_lock(&ledger->writer.lock);
    ledger->writer.retention.max_age_ms = retention_ms;
    g_mutex_unlock(&ledger->writer.lock);
}

void tg_ledger_lookup_call(struct tg_ledger *ledger, const char *tenant, const char *call, int64_t since_ms,
                           void (*on_result)(void *context, const GPtrArray *entries), void *context)
{
    struct tg_ledger_lookup lookup = {g_strdup(tenant), g_strdup(call), since_ms, NULL, on_result, context};

    g_mutex_lock(&ledger->writer.lock);
    g_queue_push_tail(&ledger->writer.pending_lookups, g_memdup2(&lookup, sizeof(lookup)));
    g_mutex_unlock(&ledger->writer.lock);
    g_cond_signal(&ledger->writer.work_available);
}

const struct tg_ledger_status *tg_ledger_status(const struct tg_ledger *ledger)
{
    return &ledger->status;
}

/* Needs no lock: only the event loop writes the value. */
int64_t tg_ledger_get_retention(const struct tg_ledger *ledger)
{
    return ledger->writer.retention.max_age_ms;
}
