#include "agent/fleet/membership.h"

#include "agent/fleet/join.h"
#include "lib/base/version.h"
#include "lib/storage/sqlite/ledger_schema.h"

#include <errno.h>
#include <sodium.h>

/* Errors are left in `pg`. */
static void send_registration(struct tg_member *member, struct tg_pg *pg)
{
    struct tg_membership *stored = &member->stored;
    g_autofree char *ledger_id = tg_db_run_text(member->identity.ledger, "SELECT host FROM ledger", "");
    char secret[2 * TG_SECRET_SIZE + 1];
    g_autoptr(PGresult) row =
        tg_pg_query(pg, "SELECT host, fleet, secret, hosts, turn FROM tollgate.enrol($1, $2, $3, $4, $5, $6)",
                    "ttttti", member->options.host_name, ledger_id,
                    sodium_bin2hex(secret, sizeof(secret), member->ledger_secret, TG_SECRET_SIZE),
                    *stored->fleet_id ? stored->fleet_id : NULL, TG_VERSION, stored->sequence);
    const char *fleet_secret = tg_pg_get_text(row, 0, 2);

    if (!fleet_secret)
        return;
    member->identity.host_id = tg_pg_get_int(row, 0, 0);
    member->sequence = stored->sequence = tg_pg_get_int(row, 0, 4);
    g_strlcpy(stored->fleet_id, tg_pg_get_text(row, 0, 1), sizeof(stored->fleet_id));
    sodium_hex2bin(stored->secret, TG_SECRET_SIZE, fleet_secret, strlen(fleet_secret), NULL, NULL, NULL);
    stored->host_count = tg_pg_get_int(row, 0, 3);
    tg_outbox_verify(pg, &member->identity);
    PQclear(member->orphan_leases);
    member->orphan_leases =
        tg_pg_query(pg, "SELECT tenant, period_start, period_end FROM tollgate.leases WHERE host = $1", "i",
                    member->identity.host_id);
}

int tg_member_register(struct tg_member *member, struct tg_pg *pg, struct tg_error *err)
{
    tg_pg_run_script(pg, "BEGIN");
    send_registration(member, pg);
    tg_pg_run_script(pg, "COMMIT");

    int status = tg_pg_check(pg, err);

    member->registered = status == 0;
    return status;
}

/* One transaction, so that a host that is rejected leaves no trace in the fleet. */
static int join_fleet(struct tg_member *member, struct tg_db *store, struct tg_pg *pg, struct tg_error *err)
{
    tg_pg_run_script(pg, "BEGIN");
    send_registration(member, pg);
    tg_pg_run_script(pg, "SELECT FROM tollgate.fleet FOR UPDATE");
    tg_db_begin(store);

    int status = tg_pg_check(pg, err);

    if (status == 0)
        status = tg_fleet_merge_policy(pg, store, &member->options, true, err);
    if (status == 0) {
        tg_pg_run_script(pg, "COMMIT");
        status = tg_pg_check(pg, err);
    }
    if (status == 0)
        status = tg_db_commit(store, err);
    member->registered = status == 0;
    return status ? tg_fail(err, status, "cannot join the fleet: %s", err->text) : 0;
}

static int rejoin_fleet(struct tg_member *member, struct tg_db *store, struct tg_pg_worker *worker,
                        struct tg_error *err)
{
    int status = tg_member_register(member, worker->pg, err);

    if (status == -EACCES)
        return tg_fail(err, status, "the fleet refuses this host: %s", err->text);
    if (status) {
        tg_log(LOG_WARNING, "cannot reach %s: %s", worker->peer_name, err->text);
        worker->last_error = *err;
        return 0;
    }
    /* On failure the stored policy stays active; the config updater retries, and reports the cause. */
    tg_db_begin(store);
    if (tg_fleet_merge_policy(worker->pg, store, &member->options, false, err) || tg_db_commit(store, err))
        tg_store_rollback(store);
    return 0;
}

int tg_member_open(struct tg_member *member, const struct tg_fleet_options *options, struct tg_db *store,
                   const uint8_t *ledger_secret, struct tg_pg_worker *worker, struct tg_error *err)
{
    *member = (struct tg_member){*options, .ledger_secret = ledger_secret};

    int status = tg_fleet_state_open(options->state_dir, &member->state_db, &member->stored, err);

    if (status == 0)
        status = tg_db_open(options->state_dir, &tg_ledger_schema, false, &member->identity.ledger, err);
    if (status == 0)
        status = *member->stored.fleet_id ? rejoin_fleet(member, store, worker, err)
                                          : join_fleet(member, store, worker->pg, err);
    if (status)
        return status;
    if (member->registered)
        member->stored.sent_seq = member->identity.sent_seq[TG_OUTBOX_ENTRIES];
    member->stored.drained = false;
    tg_fleet_state_write_membership(member->state_db, &member->stored);
    return tg_db_check(member->state_db, err);
}

void tg_member_close(struct tg_member *member)
{
    PQclear(member->orphan_leases);
    g_clear_pointer(&member->state_db, tg_db_close);
    g_clear_pointer(&member->identity.ledger, tg_db_close);
}

void tg_member_adopt_orphan_leases(struct tg_member *member, struct tg_admission *admission,
                                   struct tg_now now)
{
    g_autoptr(PGresult) leases = g_steal_pointer(&member->orphan_leases);

    for (int i = 0; i < PQntuples(leases); i++)
        tg_leases_restore(admission, tg_pg_get_text(leases, i, 0), tg_pg_get_int(leases, i, 1),
                          tg_pg_get_int(leases, i, 2), NULL, now);
}
