#include "agent/recording/async_reader.h"

#include "lib/base/background.h"
#include "lib/storage/postgres/postgres_reader.h"

#include <errno.h>
#include <event2/event.h>

#define NICE_INCREMENT 10
#define IDLE_TIMEOUT_S 30

struct tg_async_reader {
    struct tg_flush_barrier *barrier;
    const char *state_dir, *fleet_uri;
    struct tg_worker *operator_worker, *tenant_worker;
    /* Reused between tenants' queries, which cost PostgreSQL less than a connection. tenant_worker owns it.
     */
    struct tg_ledger_reader *cached_connection;
    struct event *idle_timer;
    bool stopped;
};

struct disconnect_job {
    struct tg_job job;
    struct tg_async_reader *reader;
};

static int close_cached_connection(struct tg_job *job)
{
    g_clear_pointer(&((struct disconnect_job *)job)->reader->cached_connection, tg_ledger_reader_close);
    return 0;
}

static void free_job(struct tg_job *job)
{
    g_free(job);
}

static void on_idle_timeout(evutil_socket_t, short, void *context)
{
    struct disconnect_job disconnect = {{close_cached_connection, .done = free_job}, context};

    tg_worker_post(disconnect.reader->tenant_worker, g_memdup2(&disconnect, sizeof(disconnect)));
}

static int run_query(struct tg_job *job)
{
    struct tg_ledger_query_job *query = (struct tg_ledger_query_job *)job;
    struct tg_async_reader *reader = query->reader;
    bool uses_cache = reader->fleet_uri && query->for_tenant;
    g_autoptr(tg_ledger_reader) ledger = uses_cache ? g_steal_pointer(&reader->cached_connection) : NULL;
    int status = 0;

    tg_thread_lower_priority(NICE_INCREMENT);
    /* The cached connection may have broken while it was idle. */
    if (ledger && ledger->get_time(ledger, &(int64_t){}, &job->err))
        g_clear_pointer(&ledger, tg_ledger_reader_close);
    if (!ledger)
        status = reader->fleet_uri ? tg_postgres_reader_open(reader->fleet_uri, &ledger, &job->err)
                                   : tg_sqlite_reader_open(reader->state_dir, &ledger, &job->err);
    if (status == 0)
        status = query->read(query, ledger);
    if (status == 0 && uses_cache)
        reader->cached_connection = g_steal_pointer(&ledger);
    return status;
}

static void finish_query(struct tg_job *job)
{
    struct tg_ledger_query_job *query = (struct tg_ledger_query_job *)job;

    query->done(query);
}

static void post_query(void *context, const char *error)
{
    struct tg_ledger_query_job *query = context;
    struct tg_async_reader *reader = query->reader;

    if (reader->stopped || (error && !query->for_tenant)) {
        query->job.status = tg_fail(&query->job.err, reader->stopped ? -ECANCELED : -EBUSY, "%s",
                                    error ?: TG_STOPPING_MESSAGE);
        query->done(query);
    } else {
        tg_worker_post(query->for_tenant ? reader->tenant_worker : reader->operator_worker, &query->job);
    }
}

void tg_async_reader_submit(struct tg_async_reader *reader, struct tg_ledger_query_job *query)
{
    query->job = (struct tg_job){run_query, .done = finish_query};
    query->reader = reader;
    if (query->for_tenant && reader->fleet_uri)
        evtimer_add(reader->idle_timer, &(struct timeval){.tv_sec = IDLE_TIMEOUT_S});
    tg_flush_barrier_wait(reader->barrier, post_query, query);
}

struct tg_async_reader *tg_async_reader_new(struct event_base *loop, struct tg_flush_barrier *barrier,
                                            const char *state_dir, const char *fleet_uri)
{
    struct tg_async_reader *reader = g_new(struct tg_async_reader, 1);

    *reader = (struct tg_async_reader){
        .barrier = barrier,
        .state_dir = state_dir,
        .fleet_uri = fleet_uri,
        .operator_worker = tg_worker_new(loop),
        .tenant_worker = tg_worker_new(loop),
        .idle_timer = evtimer_new(loop, on_idle_timeout, reader),
    };
    return reader;
}

void tg_async_reader_stop(struct tg_async_reader *reader)
{
    reader->stopped = true;
    tg_worker_free(reader->operator_worker);
    tg_worker_free(reader->tenant_worker);
    g_clear_pointer(&reader->cached_connection, tg_ledger_reader_close);
}

void tg_async_reader_free(struct tg_async_reader *reader)
{
    event_free(reader->idle_timer);
    g_free(reader);
}
