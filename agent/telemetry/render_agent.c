/* The metric families of the agent as a whole. */
#include "agent/admission/idempotency.h"
#include "agent/admission/quota/task_budget.h"
#include "agent/datapath/datapath.h"
#include "agent/fleet/fleet.h"
#include "agent/ledger/ledger.h"
#include "agent/telemetry/render.h"
#include "lib/base/version.h"

#include <math.h>
#include <unistd.h>

static void begin_family(struct tg_renderer *renderer, const char *name, const char *help)
{
    tg_expose_family(&renderer->out, name, help, NULL);
}

static void write_single(struct tg_renderer *renderer, const char *name, const char *help, double value)
{
    begin_family(renderer, name, help);
    tg_expose(&renderer->out, value);
}

static void write_histogram(struct tg_renderer *renderer, const char *name, const char *help,
                            const struct tg_histogram *histogram, const struct tg_histogram_bounds *bounds)
{
    tg_expose_family(&renderer->out, name, help, bounds);
    tg_expose_histogram(&renderer->out, histogram, bounds, TG_METRIC_LABELS());
}

static double get_resident_bytes(void)
{
    g_autofree char *sizes = NULL;
    const char *second =
        g_file_get_contents("/proc/self/statm", &sizes, NULL, NULL) ? strchr(sizes, ' ') : NULL;

    return second ? g_ascii_strtod(second, NULL) * sysconf(_SC_PAGESIZE) : NAN;
}

static void write_health(struct tg_renderer *renderer)
{
    const struct tg_telemetry_sources *sources = &renderer->telemetry->sources;

    begin_family(renderer, "build_info", "The agent's version.");
    tg_expose(&renderer->out, 1, "version", TG_VERSION);
    write_single(renderer, "policy_version", "The active policy version.", *sources->policy_version);
    write_single(renderer, "start_time_seconds", "When the agent started, since 1970.",
                 sources->started_at / 1e3);
    write_single(renderer, "cpu_seconds_total", "CPU time of all the agent's threads.",
                 (double)tg_read_clock(CLOCK_PROCESS_CPUTIME_ID) / TG_SECOND);
    write_single(renderer, "resident_memory_bytes", "The agent's resident memory.", get_resident_bytes());
    write_histogram(renderer, "loop_lag_seconds", "How late the event loop ran a timer.",
                    &renderer->telemetry->loop_lag, &tg_time_bounds);
}

static void write_calls(struct tg_renderer *renderer)
{
    struct tg_admission_stats stats = tg_admission_get_stats(renderer->telemetry->sources.admission);
    const struct tg_call_metrics *calls = renderer->telemetry->calls;
    struct tg_exposition *out = &renderer->out;

    begin_family(renderer, "call_events_total",
                 "Calls admitted, settled and expired, and settles that were repeated or too late.");
    tg_expose(out, stats.admitted, "event", "admitted");
    tg_expose(out, stats.settled, "event", "settled");
    tg_expose(out, stats.expired_holds, "event", "expired");
    tg_expose(out, stats.repeated_settles, "event", "repeated_settle");
    tg_expose(out, stats.late_settles, "event", "late_settle");
    begin_family(renderer, "refusals_total", "Requests that admission refused.");
    for (int code = TG_OK + 1; code < TG_CANCELLED; code++)
        tg_expose(out, stats.refused[code], "code", tg_code_names[code]);
    write_histogram(renderer, "task_subcalls", "The calls of a task after its first.", &calls->subcalls,
                    &tg_count_bounds);
    write_histogram(renderer, "call_depth", "A call's depth below its task's main call.", &calls->depth,
                    &tg_count_bounds);
}

static void write_refused_costs(struct tg_renderer *renderer)
{
    tg_expose_family(&renderer->out, "refused_cost_tokens",
                     "The weighted tokens that a refused call asked for.", &tg_token_bounds);
    for (int code = TG_OK + 1; code < TG_CANCELLED; code++)
        for (int observed = 0; observed < 2; observed++) {
            const struct tg_histogram *costs = &renderer->telemetry->calls->refused_cost[code][observed];

            if (costs->count)
                tg_expose_histogram(&renderer->out, costs, &tg_token_bounds,
                                    TG_METRIC_LABELS("code", tg_code_names[code], "mode",
                                                     tg_mode_names[observed ? TG_OBSERVE : TG_ENFORCE]));
        }
}

static void write_tables(struct tg_renderer *renderer, const struct tg_datapath_info *kernel)
{
    struct tg_admission_stats stats = tg_admission_get_stats(renderer->telemetry->sources.admission);
    const struct tg_lru_table *tasks = &renderer->telemetry->calls->tasks;
    const struct {
        const char *name;
        double values[3];
    } tables[] = {
        {"open_calls", {stats.in_flight, TG_OPEN_CALLS_MAX, NAN}},
        {"budgets", {stats.budget_count, TG_BUDGETS_MAX, stats.budgets_evicted}},
        {"idempotency_keys",
         {stats.idempotency_key_count, TG_RETRY_GROUPS_MAX, stats.idempotency_keys_evicted}},
        {"result_bytes", {stats.result_bytes, TG_RESULT_BYTES_MAX, NAN}},
        {"counted_tasks", {g_hash_table_size(tasks->entries), TG_TASKS_MAX, tasks->evicted_count}},
        {"tenants", {kernel->tenant_count, kernel->max_tenants, NAN}},
        {"flows", {kernel->flow_count, kernel->max_flows, NAN}},
    };
    static const char *const families[][2] = {
        {"table_entries", "Entries in each bounded table."},
        {"table_capacity_entries", "The capacity of each bounded table."},
        {"table_forgotten_total", "Idle entries evicted early because the table was full."},
    };

    for (size_t family = 0; family < G_N_ELEMENTS(families); family++) {
        begin_family(renderer, families[family][0], families[family][1]);
        for (size_t i = 0; i < G_N_ELEMENTS(tables); i++)
            if (tables[i].values[1] > 0)
                tg_expose(&renderer->out, tables[i].values[family], "table", tables[i].name);
    }
}

static void write_kernel(struct tg_renderer *renderer)
{
    struct tg_datapath_info status = {};

    if (renderer->telemetry->sources.datapath)
        tg_datapath_get_status(renderer->telemetry->sources.datapath, &status);
    write_tables(renderer, &status);
    begin_family(renderer, "interface_attached", "1 while the interface is protected.");
    for (size_t i = 0; i < status.interface_count; i++) {
        const struct tg_interface_status *interface = &status.interfaces[i];

        tg_expose(&renderer->out, strcmp(interface->ingress, "none") != 0, "interface", interface->name,
                  "ingress", interface->ingress);
    }
    begin_family(renderer, "kernel_events_total", "Kernel counters that belong to no tenant.");
    for (size_t i = 0; i < status.counter_count; i++)
        tg_expose(&renderer->out, status.counters[i].value, "event", status.counters[i].name);
}

static void write_ledger(struct tg_renderer *renderer)
{
    const struct tg_ledger_status *ledger = tg_ledger_status(renderer->telemetry->sources.ledger);

    write_single(renderer, "ledger_up", "1 while the ledger can be written.", !ledger->outage);
    write_single(renderer, "ledger_entries_total", "Entries ever stored.", ledger->durable_seq);
    write_single(renderer, "ledger_pending_entries", "Entries that wait for the disk.",
                 ledger->added_seq - ledger->durable_seq);
    write_single(renderer, "ledger_unindexed_entries", "Stored entries that are not yet indexed.",
                 ledger->durable_seq - ledger->indexed_seq);
    begin_family(renderer, "ledger_commits_total", "Commits of the ledger.");
    tg_expose(&renderer->out, ledger->commit_count, "result", "ok");
    tg_expose(&renderer->out, ledger->failed_commit_count, "result", "failed");
}

static void write_spans(struct tg_renderer *renderer)
{
    const struct tg_otlp_stats *spans =
        renderer->telemetry->exporter ? tg_otlp_exporter_get_stats(renderer->telemetry->exporter) : NULL;

    write_single(renderer, "queued_spans", "Spans that wait for the collector.",
                 spans ? (double)spans->queued : NAN);
    begin_family(renderer, "spans_total",
                 "Spans sent, rejected by the collector, or dropped because the buffer was full.");
    if (!spans)
        return;
    tg_expose(&renderer->out, spans->sent, "result", "sent");
    tg_expose(&renderer->out, spans->rejected, "result", "rejected");
    tg_expose(&renderer->out, spans->dropped, "result", "dropped");
}

static void write_fleet(struct tg_renderer *renderer)
{
    const struct tg_fleet *membership = renderer->telemetry->sources.fleet;
    struct tg_fleet_status fleet = membership ? tg_fleet_status(membership) : (struct tg_fleet_status){};
    const struct {
        const char *name, *help;
        double value;
    } families[] = {
        {"fleet_connected", "1 while the fleet's database can be reached.", fleet.connected},
        {"fleet_healthy", "0 while the host is disconnected, or cannot upload entries or apply the policy.",
         !fleet.error},
        {"fleet_draining", "1 once the host has been told to drain.", fleet.draining},
        {"fleet_hosts", "Hosts in the fleet.", fleet.host_count},
        {"fleet_unsent_entries", "Ledger entries not yet uploaded.", fleet.unsent_count},
        {"fleet_lag_seconds", "How long the upload has been behind.", fleet.lag_ms / 1e3},
        {"fleet_leases", "Leases that this host holds.", fleet.lease_count},
        {"fleet_waiting_calls", "Calls that wait for a lease.", fleet.waiting_count},
        {"fleet_waits_total", "Calls that have waited for a lease.", fleet.wait_count},
        {"fleet_exchanges_total", "Heartbeats exchanged with the database.", fleet.heartbeat_count},
        {"fleet_failures_total", "Failed database operations.", fleet.failure_count},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(families); i++)
        write_single(renderer, families[i].name, families[i].help, membership ? families[i].value : NAN);
}

enum tg_render_next tg_render_agent(struct tg_renderer *renderer)
{
    static void (*const parts[])(struct tg_renderer *) = {
        write_health, write_calls, write_refused_costs, write_kernel, write_ledger, write_spans, write_fleet,
    };

    parts[renderer->family](renderer);
    return renderer->family + 1 < (int)G_N_ELEMENTS(parts) ? TG_RENDER_NEXT_FAMILY : TG_RENDER_NEXT_SECTION;
}
