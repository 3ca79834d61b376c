#include "agent/fleet/lease_worker.h"

#include <errno.h>

#define DISCONNECT_TIMEOUT (1500 * TG_MILLISECOND) /* well below TG_LEASE_WAIT_TIMEOUT */
#define RETRY_INTERVAL (2 * TG_LEASE_TICK)

struct refresh {
    GPtrArray *accounts;
    guint requested_count;
    tg_continuation *done;
    void *context;
};

static void finish_first_refresh(struct tg_lease_worker *worker, const char *error)
{
    g_autofree struct refresh *refresh = g_queue_pop_head(&worker->refreshes);

    g_ptr_array_unref(refresh->accounts);
    refresh->done(refresh->context, error);
}

void tg_lease_worker_refresh(struct tg_lease_worker *worker, GPtrArray *accounts, tg_continuation *done,
                             void *context)
{
    struct refresh refresh = {accounts, 0, done, context};

    g_queue_push_tail(&worker->refreshes, g_memdup2(&refresh, sizeof(refresh)));
    if (worker->disconnected)
        finish_first_refresh(worker, worker->base.last_error.text);
}

/* Fill the heartbeat from the refreshes in round-robin order, so that a long one delays no other. */
static void add_refresh_requests(struct tg_lease_worker *worker, struct tg_now now)
{
    struct tg_heartbeat *heartbeat = &worker->heartbeat;
    int *count = &heartbeat->request_count;

    for (guint left = worker->refreshes.length; left > 0 && *count < TG_HEARTBEAT_REQUESTS_MAX; left--) {
        struct refresh *refresh = g_queue_pop_head(&worker->refreshes);

        while (refresh->requested_count < refresh->accounts->len && *count < TG_HEARTBEAT_REQUESTS_MAX)
            tg_leases_make_query(refresh->accounts->pdata[refresh->requested_count++], now,
                                 &heartbeat->requests[(*count)++]);
        g_queue_push_tail(&worker->refreshes, refresh);
    }
}

static void finish_complete_refreshes(struct tg_lease_worker *worker)
{
    for (guint left = worker->refreshes.length; left > 0; left--) {
        const struct refresh *refresh = g_queue_peek_head(&worker->refreshes);

        if (refresh->requested_count == refresh->accounts->len)
            finish_first_refresh(worker, NULL);
        else
            g_queue_push_tail(&worker->refreshes, g_queue_pop_head(&worker->refreshes));
    }
}

void tg_lease_worker_disconnect(struct tg_lease_worker *worker, struct tg_now now)
{
    if (!worker->disconnected && !worker->base.stopping)
        tg_log(LOG_WARNING,
               "disconnected: calls beyond the leased quota are refused (see `tollctl fleet overdraw`)");
    worker->disconnected = worker->reconnecting = true;
    tg_leases_set_disconnected(worker->admission, true, worker->host_count, now);
    while (worker->refreshes.head)
        finish_first_refresh(worker, worker->base.last_error.text);
}

/* Commit the replies to fleet.db before they are used, so that a restart never finds a lease too large. */
static int store_replies(struct tg_member *member, const struct tg_heartbeat *heartbeat, struct tg_error *err)
{
    struct tg_membership next = member->stored;
    bool has_leases =
        heartbeat->request_count && heartbeat->requests[0].lease; /* read-only requests come last */

    if (!has_leases && heartbeat->drained == next.drained && heartbeat->host_count == next.host_count)
        return 0;
    next.drained = heartbeat->drained;
    next.host_count = heartbeat->host_count;
    next.sequence = heartbeat->sequence;
    tg_db_begin(member->state_db);
    tg_fleet_state_write_membership(member->state_db, &next);
    for (int i = 0; i < heartbeat->request_count; i++)
        tg_fleet_state_write_lease(member->state_db, &heartbeat->requests[i], &heartbeat->replies[i]);

    int status = tg_db_commit(member->state_db, err);

    if (status == 0)
        member->stored = next;
    return status;
}

static int run_heartbeat(struct tg_job *job)
{
    struct tg_lease_worker *worker = (struct tg_lease_worker *)job;
    struct tg_member *member = &worker->member;
    int status = member->registered ? 0 : tg_member_register(member, worker->base.pg, &job->err);

    if (status)
        return status;
    worker->heartbeat.host_id = member->identity.host_id;
    worker->heartbeat.sequence = ++member->sequence;
    status = tg_heartbeat_send(worker->base.pg, &worker->heartbeat, &job->err);
    return status ? status : store_replies(member, &worker->heartbeat, &job->err);
}

static void apply_heartbeat(struct tg_lease_worker *worker, struct tg_now now)
{
    struct tg_heartbeat *heartbeat = &worker->heartbeat;
    bool reconnected = worker->reconnecting;

    worker->host_id = heartbeat->host_id;
    worker->host_count = heartbeat->host_count;
    worker->drained = heartbeat->drained;
    worker->compensation_version = heartbeat->compensation_version;
    worker->replication->must_verify |= reconnected;
    worker->disconnected = worker->reconnecting = false;
    worker->heartbeat_count++;
    tg_leases_set_disconnected(worker->admission, false, worker->host_count, now);
    tg_heartbeat_finish(heartbeat, true, worker->admission, now);
    tg_member_adopt_orphan_leases(&worker->member, worker->admission, now);
    finish_complete_refreshes(worker);
    worker->hooks.on_heartbeat(worker->hooks.context, heartbeat->config_version, reconnected);
}

static void on_heartbeat_done(struct tg_job *job)
{
    struct tg_lease_worker *worker = (struct tg_lease_worker *)job;
    struct tg_now now = tg_now();

    tg_pg_worker_finish(&worker->base);
    if (job->status == 0) {
        apply_heartbeat(worker, now);
    } else {
        worker->next_heartbeat = now.mono + RETRY_INTERVAL;
        tg_heartbeat_finish(&worker->heartbeat, false, worker->admission, now);
        tg_lease_worker_disconnect(worker, now);
    }
    worker->hooks.on_admission_changed(worker->hooks.context);
}

static void start_heartbeat(struct tg_lease_worker *worker, struct tg_now now)
{
    struct tg_heartbeat *heartbeat = &worker->heartbeat;
    const struct tg_watermark *replicated = &worker->replication->replicated;
    struct tg_lease_stats leases = tg_leases_get_stats(worker->admission);

    heartbeat->at = now.wall_ms;
    heartbeat->unsent_count = tg_replication_worker_count_unsent(worker->replication);
    heartbeat->lag_ms = replicated->at ? (now.mono - replicated->at) / TG_MILLISECOND : TG_UNSET;
    heartbeat->policy_version = worker->policy_version;
    heartbeat->last_error = *tg_lease_worker_get_reported_error(worker);
    heartbeat->drained =
        leases.draining && replicated->idle && !leases.lease_count && !heartbeat->unsent_count;
    /* A request that waited for a reconnection would be stale on arrival. */
    if (!worker->disconnected) {
        tg_heartbeat_collect(heartbeat, worker->admission, now);
        add_refresh_requests(worker, now);
    }
    worker->member.stored.sent_seq = worker->replication->sent_seq;
    worker->next_heartbeat = (now.mono / TG_LEASE_TICK + 1) * TG_LEASE_TICK;
    tg_pg_worker_submit(&worker->base, run_heartbeat, on_heartbeat_done);
}

tg_time tg_lease_worker_poll(struct tg_lease_worker *worker, struct tg_now now)
{
    struct tg_pg_worker *base = &worker->base;
    tg_time due = worker->next_heartbeat;

    if (base->busy && !worker->disconnected && now.mono - base->started_at >= DISCONNECT_TIMEOUT) {
        tg_fail(&base->last_error, -ETIMEDOUT, "no response from PostgreSQL for %ld ms",
                DISCONNECT_TIMEOUT / TG_MILLISECOND);
        tg_log(LOG_WARNING, "cannot reach the fleet: %s", base->last_error.text);
        tg_lease_worker_disconnect(worker, now);
        worker->hooks.on_admission_changed(worker->hooks.context);
    }
    if (base->busy)
        return INT64_MAX;
    if (!worker->disconnected)
        due = worker->refreshes.head ? 0 : MIN(due, tg_leases_get_next_due(worker->admission));
    if (due > now.mono)
        return due;
    start_heartbeat(worker, now);
    return INT64_MAX;
}
