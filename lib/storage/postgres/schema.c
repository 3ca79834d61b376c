#include "lib/storage/postgres/schema.h"

#include <errno.h>

/*
 * Uploads and heartbeats lock these tables first, so a migration cannot deadlock with them. It times out, to
 * be retried, before the hosts that it blocks count as disconnected.
 */
#define LOCK_HOSTS "SET LOCAL lock_timeout = 500; LOCK tollgate.outboxes, tollgate.hosts"

/* Never edit a released step; add one. */
static const char step_1[] = {
#embed "schema/1-tables.sql" suffix(, )
#embed "schema/1-members.sql" suffix(, )
#embed "schema/1-leases.sql" suffix(, )
#embed "schema/1-ledger.sql" suffix(, '\0')
};

static const char step_2[] = {
#embed "schema/2-retries.sql" suffix(, '\0')
};

static const char *const steps[TG_PG_SCHEMA_VERSION] = {step_1, step_2};

void tg_pg_check_schema_version(struct tg_pg *pg, int64_t oldest_version)
{
    if (oldest_version > TG_PG_SCHEMA_VERSION)
        tg_pg_fail(pg, -EACCES,
                   "the fleet's schema is from a newer Tollgate: it needs a build for version %ld, and this "
                   "one is for %d; upgrade this host",
                   oldest_version, TG_PG_SCHEMA_VERSION);
}

static int64_t read_version(struct tg_pg *pg)
{
    if (!tg_pg_run(pg, "SELECT count(*) FROM pg_tables WHERE schemaname = 'tollgate' AND tablename = 'fleet'",
                   ""))
        return 0;

    g_autoptr(PGresult) row =
        tg_pg_query(pg, "SELECT schema_version, oldest_version FROM tollgate.fleet", "");

    tg_pg_check_schema_version(pg, tg_pg_get_int(row, 0, 1));
    return tg_pg_get_int(row, 0, 0);
}

static void check_settings(struct tg_pg *pg)
{
    g_autoptr(PGresult) row =
        tg_pg_query(pg,
                    "SELECT current_setting('server_version_num')::int < 140000,"
                    "  current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII'),"
                    "  current_setting('default_transaction_isolation') <> 'read committed'",
                    "");
    static const char *const requirements[] = {"PostgreSQL 14 or later", "a database in UTF8",
                                               "default_transaction_isolation = 'read committed'"};

    for (size_t i = 0; i < G_N_ELEMENTS(requirements); i++)
        if (tg_pg_get_int(row, 0, i))
            tg_pg_fail(pg, -EACCES, "a fleet needs %s", requirements[i]);
}

static void migrate_schema(struct tg_pg *pg)
{
    check_settings(pg);
    if (read_version(pg) >= TG_PG_SCHEMA_VERSION)
        return;
    tg_pg_run_script(pg, "BEGIN; SELECT pg_advisory_xact_lock(hashtext('tollgate.schema'))");
    for (int64_t version = read_version(pg); version < TG_PG_SCHEMA_VERSION; version++) {
        if (version)
            tg_pg_run_script(pg, LOCK_HOSTS);
        tg_pg_run_script(pg, steps[version]);
        tg_pg_run(pg, "UPDATE tollgate.fleet SET schema_version = $1", "i", version + 1);
    }
    tg_pg_run_script(pg, "COMMIT");
}

struct tg_pg *tg_pg_new(const char *uri, int timeout_ms)
{
    return tg_pg_new_with_hook(uri, timeout_ms, migrate_schema);
}
