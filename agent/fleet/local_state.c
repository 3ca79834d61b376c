#include "agent/fleet/local_state.h"

#include <errno.h>
#include <sodium.h>

#define SHARE_SCALE 1e9 /* rate shares are stored as integers */

static const char step_1[] = {
#embed "schema/1-fleet.sql" suffix(, '\0')
};
static const char *const migrations[] = {step_1};

static const struct tg_schema schema = {"fleet", 0x5447464c, migrations, G_N_ELEMENTS(migrations)};

int tg_fleet_state_open(const char *state_dir, struct tg_db **opened, struct tg_membership *membership,
                        struct tg_error *err)
{
    g_autoptr(tg_db) db = NULL;

    if (tg_db_open(state_dir, &schema, true, &db, err))
        return err->code;

    sqlite3_stmt *row =
        tg_db_query(db, "SELECT fleet, secret, hosts, sent, drained, turn FROM membership", "");

    *membership = (struct tg_membership){};
    while (tg_db_next_row(db, row)) {
        const char *hex = tg_db_get_text(row, 1);

        g_strlcpy(membership->fleet_id, tg_db_get_text(row, 0), sizeof(membership->fleet_id));
        sodium_hex2bin(membership->secret, TG_SECRET_SIZE, hex, strlen(hex), NULL, NULL, NULL);
        membership->host_count = sqlite3_column_int64(row, 2);
        membership->sent_seq = sqlite3_column_int64(row, 3);
        membership->drained = sqlite3_column_int64(row, 4);
        membership->sequence = sqlite3_column_int64(row, 5);
    }
    if (tg_db_check(db, err))
        return err->code;
    *opened = g_steal_pointer(&db);
    return 0;
}

void tg_fleet_state_write_membership(struct tg_db *db, const struct tg_membership *membership)
{
    char hex[2 * TG_SECRET_SIZE + 1];

    tg_db_run(db, "REPLACE INTO membership VALUES (1, ?, ?, ?, ?, ?, ?)", "ttiiii", membership->fleet_id,
              sodium_bin2hex(hex, sizeof(hex), membership->secret, TG_SECRET_SIZE), membership->host_count,
              membership->sent_seq, (int64_t)membership->drained, membership->sequence);
}

void tg_fleet_state_write_lease(struct tg_db *db, const struct tg_lease_request *request,
                                const struct tg_lease_reply *reply)
{
    if (reply->closed)
        tg_db_run(db, "DELETE FROM leases WHERE tenant = ? AND period_start = ?", "ti",
                  request->account->name, request->start);
    else if (request->lease && reply->start == request->start)
        tg_db_run(db, "REPLACE INTO leases VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", "tiiiiiiii",
                  request->account->name, reply->start, reply->end, reply->counts[TG_LEASED_QUOTA],
                  reply->counts[TG_LEASED_IN_FLIGHT], (int64_t)(reply->rates[0].share * SHARE_SCALE),
                  (int64_t)(reply->rates[1].share * SHARE_SCALE), reply->remote.used, reply->remote.granted);
}

int tg_fleet_state_restore(struct tg_db *db, struct tg_admission *admission, struct tg_now now,
                           struct tg_error *err)
{
    sqlite3_stmt *row = tg_db_query(db, "SELECT * FROM leases", "");

    while (tg_db_next_row(db, row)) {
        struct tg_lease_reply reply = {
            .start = sqlite3_column_int64(row, 1),
            .end = sqlite3_column_int64(row, 2),
            .counts = {sqlite3_column_int64(row, 3), sqlite3_column_int64(row, 4)},
            .rates = {{.share = sqlite3_column_int64(row, 5) / SHARE_SCALE},
                      {.share = sqlite3_column_int64(row, 6) / SHARE_SCALE}},
            .remote = {sqlite3_column_int64(row, 7), .granted = sqlite3_column_int64(row, 8)},
        };

        tg_leases_restore(admission, tg_db_get_text(row, 0), reply.start, reply.end, &reply, now);
    }
    return tg_db_check(db, err);
}

int tg_fleet_state_remove(const char *state_dir, struct tg_error *err)
{
    g_autofree char *path = g_build_filename(state_dir, "fleet.db", NULL);
    struct tg_membership membership;
    struct tg_db *db;

    if (!g_file_test(path, G_FILE_TEST_EXISTS))
        return 0;
    if (tg_fleet_state_open(state_dir, &db, &membership, err))
        return err->code;
    tg_db_close(db);
    if (*membership.fleet_id && !membership.drained)
        return tg_fail(
            err, -EINVAL,
            "this host is a member of a fleet, and would give every tenant its whole quota if standalone: "
            "start it with --fleet, or to leave, run `tollctl drain` first or remove %s",
            path);
    return unlink(path) ? tg_fail_errno(err, -errno, "%s", path) : 0;
}
