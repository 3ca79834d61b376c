#include "agent/fleet/fleet.h"

#include "agent/fleet/lease_worker.h"
#include "lib/storage/postgres/schema.h"

#include <errno.h>
#include <event2/event.h>

#define HEARTBEAT_TIMEOUT_MS 10000
#define UPLOAD_TIMEOUT_MS 120000

struct tg_fleet {
    char *conninfo;
    struct event *timer;
    tg_time started_at;
    struct tg_lease_worker leasing;
    struct tg_replication_worker replication;
};

static void poll_workers(evutil_socket_t, short, void *context)
{
    struct tg_fleet *fleet = context;
    struct tg_now now = tg_now();
    tg_time upload_due = fleet->leasing.reconnecting
                             ? INT64_MAX
                             : tg_replication_worker_poll(&fleet->replication, fleet->leasing.host_id, now);
    tg_time heartbeat_due = tg_lease_worker_poll(&fleet->leasing, now);
    int64_t wait_us = CLAMP(MIN(heartbeat_due, upload_due) - now.mono, 0, TG_LEASE_TICK) / 1000 + 1;

    event_add(fleet->timer, &(struct timeval){.tv_usec = wait_us});
}

/* Poll after the other events of this loop iteration, so that their lease requests share one heartbeat. */
static void schedule_poll(void *context)
{
    struct tg_fleet *fleet = context;

    if (fleet->timer)
        event_active(fleet->timer, EV_TIMEOUT, 0);
}

int tg_fleet_open(const struct tg_fleet_options *options, struct tg_db *store, struct tg_ledger *ledger,
                  struct tg_fleet **fleet, struct tg_error *err)
{
    if (tg_pg_check_uri(options->uri, err))
        return -EINVAL;
    if (tg_name_check(options->host_name, TG_NAME_MAX, err))
        return tg_fail(err, -EINVAL, "--host-name: %s", err->text);

    struct tg_fleet *opened = g_new0(struct tg_fleet, 1);

    opened->leasing.base = (struct tg_pg_worker){.pg = tg_pg_new(options->uri, HEARTBEAT_TIMEOUT_MS),
                                                 .peer_name = "the fleet",
                                                 .on_idle = schedule_poll,
                                                 .context = opened};
    opened->replication.base = (struct tg_pg_worker){.pg = tg_pg_new(options->uri, UPLOAD_TIMEOUT_MS),
                                                     .peer_name = "the fleet's ledger",
                                                     .on_idle = schedule_poll,
                                                     .context = opened};
    opened->leasing.replication = &opened->replication;
    opened->leasing.reconnecting = true;

    struct tg_member *member = &opened->leasing.member;
    int status =
        tg_member_open(member, options, store, tg_ledger_get_secret(ledger), &opened->leasing.base, err);

    if (status == 0)
        status = tg_replication_worker_open(&opened->replication, options->state_dir, ledger,
                                            member->stored.sent_seq, err);
    if (status) {
        tg_fleet_close(opened);
        return status;
    }
    opened->leasing.host_id = member->identity.host_id;
    opened->leasing.host_count = member->stored.host_count;
    opened->conninfo = tg_pg_get_conninfo(opened->leasing.base.pg);
    *fleet = opened;
    return 0;
}

int tg_fleet_restore(struct tg_fleet *fleet, struct tg_admission *admission, struct tg_error *err)
{
    struct tg_member *member = &fleet->leasing.member;
    struct tg_now now = tg_now();

    fleet->leasing.admission = fleet->replication.admission = admission;
    tg_leases_start(admission, schedule_poll, fleet);

    int status = tg_fleet_state_restore(member->state_db, admission, now, err);

    tg_member_adopt_orphan_leases(member, admission, now);
    if (!member->registered)
        tg_lease_worker_disconnect(&fleet->leasing, now);
    return status;
}

void tg_fleet_start(struct tg_fleet *fleet, struct event_base *loop, const struct tg_fleet_hooks *hooks)
{
    fleet->leasing.hooks = *hooks;
    fleet->started_at = tg_read_clock(CLOCK_MONOTONIC);
    fleet->leasing.base.worker = tg_worker_new(loop);
    fleet->replication.base.worker = tg_worker_new(loop);
    fleet->timer = evtimer_new(loop, poll_workers, fleet);
    schedule_poll(fleet);
}

void tg_fleet_stop(struct tg_fleet *fleet)
{
    struct tg_lease_worker *leasing = &fleet->leasing;

    leasing->base.stopping = fleet->replication.base.stopping = true;
    g_clear_pointer(&fleet->timer, event_free);
    tg_worker_free(leasing->base.worker);
    tg_fail(&leasing->base.last_error, -ECANCELED, "the agent is stopping");
    tg_lease_worker_disconnect(leasing, tg_now());
    tg_worker_free(fleet->replication.base.worker);
    leasing->member.stored.sent_seq = fleet->replication.sent_seq;
    leasing->member.stored.sequence = leasing->member.sequence;
    leasing->member.stored.drained = tg_fleet_status(fleet).drained;
    tg_fleet_state_write_membership(leasing->member.state_db, &leasing->member.stored);
}

void tg_fleet_close(struct tg_fleet *fleet)
{
    tg_pg_free(fleet->leasing.base.pg);
    tg_pg_free(fleet->replication.base.pg);
    tg_member_close(&fleet->leasing.member);
    tg_replication_worker_close(&fleet->replication);
    g_free(fleet->conninfo);
    g_free(fleet);
}

struct tg_admission *tg_fleet_get_admission(const struct tg_fleet *fleet)
{
    return fleet->leasing.admission;
}

const uint8_t *tg_fleet_get_secret(const struct tg_fleet *fleet)
{
    return fleet->leasing.member.stored.secret;
}

const char *tg_fleet_get_conninfo(const struct tg_fleet *fleet)
{
    return fleet->conninfo;
}

void tg_fleet_set_policy(struct tg_fleet *fleet, const struct tg_policy *policy, int64_t version,
                         const char *error)
{
    const struct tg_policy_object *host = tg_policy_get_host(policy);
    tg_time dedup_window = tg_object_get_number(host, TG_F_DEDUP_WINDOW);

    fleet->replication.dedup_window_ms = dedup_window / TG_MILLISECOND;
    fleet->replication.retention_ms =
        MAX(tg_object_get_number(host, TG_F_RETENTION), dedup_window) / TG_MILLISECOND;
    fleet->leasing.policy_version = version;
    tg_fail(&fleet->leasing.policy_error, 0, "%s", error ?: "");
}

void tg_fleet_refresh(struct tg_fleet *fleet, GPtrArray *accounts, tg_continuation *done, void *context)
{
    tg_lease_worker_refresh(&fleet->leasing, accounts, done, context);
    schedule_poll(fleet);
}

void tg_fleet_run_query(struct tg_fleet *fleet, enum tg_fleet_query_kind kind, const char *first,
                        const char *second, tg_fleet_query_fn *done, void *context)
{
    if (fleet->leasing.disconnected)
        done(context, NULL, fleet->leasing.base.last_error.text);
    else
        tg_fleet_query_submit(&fleet->replication.base, fleet->leasing.host_id, kind, first, second, done,
                              context);
}

void tg_fleet_set_draining(struct tg_fleet *fleet, bool draining)
{
    if (draining == tg_leases_get_stats(fleet->leasing.admission).draining)
        return;
    tg_log(LOG_INFO, "%s",
           draining ? "draining: new calls are refused" : "drain cancelled: admitting calls again");
    fleet->replication.replicated.idle = fleet->replication.target.idle = false;
    tg_leases_set_draining(fleet->leasing.admission, draining, tg_now());
}

void tg_fleet_block_drain(struct tg_fleet *fleet, bool blocked)
{
    fleet->replication.drain_blocked = blocked;
    if (blocked)
        fleet->replication.replicated.idle = fleet->replication.target.idle = false;
}

struct tg_fleet_status tg_fleet_status(const struct tg_fleet *fleet)
{
    const struct tg_lease_worker *leasing = &fleet->leasing;
    const struct tg_replication_worker *replication = &fleet->replication;
    struct tg_lease_stats leases = tg_leases_get_stats(leasing->admission);
    int64_t unsent_count = tg_replication_worker_count_unsent(replication);
    tg_time lag = tg_read_clock(CLOCK_MONOTONIC) - MAX(replication->replicated.at, fleet->started_at);
    const char *error = *leasing->base.last_error.text ? leasing->base.last_error.text
                                                       : tg_lease_worker_get_reported_error(leasing)->text;

    return (struct tg_fleet_status){
        .host_name = leasing->member.options.host_name,
        .error = *error ? error : NULL,
        .connected = !leasing->disconnected,
        .overdrawing = leases.fail_open,
        .draining = leases.draining,
        .drained = leasing->drained && leases.draining && !unsent_count && replication->replicated.idle,
        .host_count = leasing->host_count,
        .other_host_count = leasing->host_count - !leasing->drained,
        .compensation_version = leasing->compensation_version,
        .unsent_count = unsent_count,
        .lag_ms = unsent_count ? lag / TG_MILLISECOND : 0,
        .lease_count = leases.lease_count,
        .waiting_count = leases.waiting_count,
        .wait_count = leases.wait_total,
        .heartbeat_count = leasing->heartbeat_count,
        .failure_count = leasing->base.failure_count + replication->base.failure_count,
    };
}
