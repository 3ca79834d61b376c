/* Opens the ledger that a report reads: the agent's, its fleet's, or the one in --state-dir. */
#include "ctl/commands/report.h"

#include "lib/base/background.h"
#include "lib/base/log.h"
#include "lib/format/format.h"
#include "lib/policy/units.h"
#include "lib/report/impact.h"
#include "lib/storage/postgres/postgres_reader.h"

#define NICENESS 10

#define REPLICATION_TIMEOUT_MS 2000

/* From the agent's reply to the `books` op. */
static struct {
    bool has_replied, knows_tenant;
    char *fleet_uri;
    int64_t retention_ms;
} agent;

int tg_ctl_locate_ledger(struct tg_ctl_context *ctl)
{
    tg_thread_lower_priority(NICENESS);
    if (ctl->json && tg_ctl_layout.csv)
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "give --json or --csv, not both");
    if (ctl->state_dir && !agent.has_replied)
        return 0;
    tg_json_message(tg_ctl_begin_request(ctl, "books"), "tenant", ctl->tenant);

    int status = tg_ctl_send_request(ctl, NULL, NULL);

    if (status)
        return status;
    if (tg_json_get_string(ctl->result, "behind"))
        tg_log(LOG_WARNING, "the latest entries are not stored, and are missing here: %s",
               tg_json_get_string(ctl->result, "behind"));
    if (!agent.has_replied) {
        ctl->state_dir = g_strdup(tg_json_get_string(ctl->result, "state_dir"));
        agent.fleet_uri = g_strdup(tg_json_get_string(ctl->result, "fleet"));
        agent.retention_ms = tg_json_get_int(ctl->result, "kept_ms");
        agent.knows_tenant = tg_json_get_int(ctl->result, "knows_tenant");
    }
    agent.has_replied = true;
    return 0;
}

int tg_ctl_open_reader(struct tg_ctl_context *ctl, struct tg_ledger_reader **reader, int64_t *complete_until)
{
    int64_t now_ms = tg_now().wall_ms, until = now_ms;
    int status = tg_ctl_locate_ledger(ctl);

    if (status == 0)
        status = agent.fleet_uri ? tg_postgres_reader_open(agent.fleet_uri, reader, &ctl->err)
                                 : tg_sqlite_reader_open(ctl->state_dir, reader, &ctl->err);
    if (status == 0)
        status = tg_ledger_reader_wait_complete(*reader, &until, REPLICATION_TIMEOUT_MS, &ctl->err);

    if (status == 0 && until < now_ms)
        tg_log(LOG_WARNING, "a host has sent nothing since %s UTC, and what it did since is missing here",
               TG_FORMAT_TIME(until));
    if (complete_until)
        *complete_until = until;
    return status;
}

int tg_ctl_check_tenant(struct tg_ctl_context *ctl)
{
    return ctl->tenant && agent.has_replied && !agent.knows_tenant
               ? tg_fail(&ctl->err, -ENOENT, "there is no tenant named %.80s", ctl->tenant)
               : 0;
}

static void advance_past_rollup(const struct tg_rollup *rollup, void *retained_from)
{
    *(int64_t *)retained_from = MAX(*(int64_t *)retained_from, rollup->total.at + TG_DAY_MS);
}

int tg_ctl_check_retention(struct tg_ctl_context *ctl, struct tg_ledger_reader *reader, int64_t from)
{
    int64_t retained_from = agent.has_replied ? tg_now().wall_ms - agent.retention_ms : 0;
    int status = agent.has_replied
                     ? 0
                     : reader->read_rollups(reader, &(struct tg_ledger_query){.from = from, .to = INT64_MAX},
                                            advance_past_rollup, &retained_from, &ctl->err);

    return status ? status : tg_impact_check_window(from, retained_from, &ctl->err);
}
