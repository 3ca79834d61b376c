#include "agent/fleet/query.h"

#include "agent/fleet/pg_worker.h"

#include <errno.h>

/* Each takes a prefix of the parameters (first, second, host_id). */
static const struct {
    const char *types, *sql;
} queries[TG_FLEET_QUERY_COUNT] = {
    [TG_FLEET_QUERY_MEMBERS] =
        {"", "SELECT coalesce(json_agg(m ORDER BY name, seen_at), '[]') FROM tollgate.members m"},
    [TG_FLEET_QUERY_LEASES] = {"tt",
                               "SELECT coalesce(json_agg(h), '[]') FROM (SELECT * FROM tollgate.holdings"
                               "  WHERE ($1::text IS NULL OR host = $1) AND ($2::text IS NULL OR tenant = $2)"
                               "  ORDER BY leased DESC, tenant, host LIMIT " G_STRINGIFY(
                                   TG_LISTED_LEASES_MAX) ") h"},
    [TG_FLEET_QUERY_WRITE_OFF] = {"t", "SELECT to_json(w) FROM tollgate.write_off($1) w"},
    [TG_FLEET_QUERY_CLAIM] = {"tti", "SELECT to_json(c) FROM tollgate.claim($3, $1, $2) c"},
    [TG_FLEET_QUERY_PERIODS] =
        {"tti", "SELECT coalesce(json_agg(p), '[]') FROM tollgate.last_periods($3, $1, $2) p"},
};

struct query {
    struct tg_job job;
    struct tg_pg *pg;
    enum tg_fleet_query_kind kind;
    char *first, *second;
    int64_t host_id;
    tg_fleet_query_fn *done;
    void *context;
    json_object *result;
};

static int try_query(struct query *query)
{
    g_autoptr(PGresult) row = tg_pg_query(query->pg, queries[query->kind].sql, queries[query->kind].types,
                                          query->first, query->second, query->host_id);

    query->result = json_tokener_parse(tg_pg_get_text(row, 0, 0) ?: "");
    return tg_pg_check(query->pg, &query->job.err);
}

/* Retry once, because the connection may have been closed while it was idle. */
static int run_query(struct tg_job *job)
{
    int status = try_query((struct query *)job);

    return status == -EIO ? try_query((struct query *)job) : status;
}

static void on_query_done(struct tg_job *job)
{
    g_autofree struct query *query = (struct query *)job;

    query->done(query->context, query->result, job->status ? job->err.text : NULL);
    json_object_put(query->result);
    g_free(query->first);
    g_free(query->second);
}

void tg_fleet_query_submit(struct tg_pg_worker *worker, int64_t host_id, enum tg_fleet_query_kind kind,
                           const char *first, const char *second, tg_fleet_query_fn *done, void *context)
{
    struct query query = {{run_query, .done = on_query_done},
                          worker->pg,
                          kind,
                          g_strdup(first),
                          g_strdup(second),
                          host_id,
                          done,
                          .context = context};

    tg_worker_post(worker->worker, g_memdup2(&query, sizeof(query)));
}
