/*
 * The admin operation behind `tollctl top`: a row for each tenant, and a result with the host and its models.
 * Counters are totals, from which the client computes rates. A tenant's metric that is zero is omitted.
 */
#include "agent/admin/ops.h"
#include "agent/telemetry/tenant_metrics.h"

#include <math.h>

struct top_op {
    const struct tg_policy *policy;
    struct tg_admission *admission;
    struct tg_ledger *ledger;
    struct tg_datapath *datapath;
    struct tg_time_slicer *slicer;
};

/* A request's state. Rows are written only during its time slices. */
struct tenant_scan {
    struct tg_sliced_job job;
    struct tg_time_slicer *slicer;
    GArray *limit_hits;
    tg_time deadline; /* 0 between slices */
};

static void start_slice(void *context, tg_time deadline)
{
    struct tg_admin_request *request = context;

    ((struct tenant_scan *)request->state)->deadline = deadline;
    tg_admin_request_wake(request);
}

static void free_scan(void *context)
{
    struct tenant_scan *scan = context;

    tg_time_slicer_cancel(scan->slicer, &scan->job);
    g_array_unref(scan->limit_hits);
    g_free(scan);
}

static void write_limit_hits(GString *out, const GArray *limit_hits)
{
    if (limit_hits->len == 0)
        return;
    tg_json_open(out, "drops", '{');
    for (guint i = 0; i < limit_hits->len; i++) {
        const struct tg_limit_hit *hit = &g_array_index(limit_hits, struct tg_limit_hit, i);
        const char *scope = hit->scope == TG_SCOPE_GLOBAL  ? "host."
                            : hit->scope == TG_SCOPE_MODEL ? "model."
                                                           : "";
        g_autofree char *key = g_strconcat(scope, hit->dimension, hit->observed ? "?" : "", NULL);

        tg_json_int(out, key, hit->count);
    }
    tg_json_close(out, '}');
}

static void write_tenant(GString *out, const char *name, const double metrics[TG_TENANT_METRIC_COUNT])
{
    static const char *const keys[TG_TENANT_METRIC_COUNT] = {
        [TG_OF_TENANT_IN_FLIGHT] = "in_flight", [TG_OF_TENANT_USED] = "used",
        [TG_OF_TENANT_HELD] = "held",           [TG_OF_TENANT_CALLS] = "calls",
        [TG_OF_TENANT_CHARGED] = "tokens",      [TG_OF_TENANT_CONNECTIONS] = "connections",
        [TG_OF_TENANT_PACKETS] = "packets",
    };

    tg_json_string(out, "name", name);
    if (metrics[TG_OF_TENANT_SHARE] < 1)
        tg_json_double(out, "share", metrics[TG_OF_TENANT_SHARE]);
    if (!isnan(metrics[TG_OF_TENANT_QUOTA]))
        tg_json_int(out, "quota", metrics[TG_OF_TENANT_QUOTA]);
    for (int i = 0; i < TG_TENANT_METRIC_COUNT; i++)
        if (keys[i] && metrics[i] > 0)
            tg_json_int(out, keys[i], metrics[i]);
}

static enum tg_stream_state write_tenant_row(struct tg_admin_request *request, GString *out)
{
    const struct top_op *op = request->context;
    const GPtrArray *accounts = tg_admission_get_accounts(op->admission);
    struct tenant_scan *scan = request->state;
    double metrics[TG_TENANT_METRIC_COUNT];

    if (request->rows.cursor == accounts->len)
        return TG_STREAM_DONE;
    if (!scan->deadline)
        return TG_STREAM_WAIT;

    struct tg_account *account = accounts->pdata[request->rows.cursor++];
    struct tg_now now = tg_now();

    if (account->tenant) {
        tg_read_tenant_metrics(op->admission, op->datapath, account, now, metrics,
                               g_array_set_size(scan->limit_hits, 0));
        write_tenant(out, account->name, metrics);
        write_limit_hits(out, scan->limit_hits);
    }
    if (now.mono >= scan->deadline) {
        scan->deadline = 0;
        tg_time_slicer_schedule(op->slicer, &scan->job);
    }
    return TG_STREAM_MORE;
}

static void write_model(GString *out, const struct tg_model *model)
{
    const struct tg_adaptive_concurrency *concurrency = &model->concurrency;

    tg_json_open(out, NULL, '{');
    tg_json_string(out, "name", model->name);
    tg_json_int(out, "in_flight", model->running_count);
    tg_json_int(out, "queued", model->queue.length);
    tg_json_limit(out, "slots", tg_object_get_number(model->object, TG_F_SLOTS));
    tg_json_limit(out, "ceiling", concurrency->limit ?: TG_UNSET);
    tg_json_int(out, "calls", model->settled_calls);
    tg_json_int(out, "tokens", model->settled_cost);
    tg_json_int(out, "refused", model->refused_calls);
    tg_json_int(out, "failed", model->failed_calls);
    tg_json_int(out, "call_ms", llround(model->mean_duration_ms));
    tg_json_int(out, "server_queue", concurrency->backend_waiting);
    if (tg_object_get(model->object, TG_F_METRICS_URL)->count)
        tg_json_string(out, "server",
                       !concurrency->replica_count ? "unread"
                       : concurrency->saturated    ? "saturated"
                                                   : "ok");
    tg_json_close(out, '}');
}

static int run_top(struct tg_admin_request *request)
{
    const struct top_op *op = request->context;
    g_autoptr(GPtrArray) models = tg_policy_list(op->policy, TG_MODEL);
    struct tg_admission_stats stats = tg_admission_get_stats(op->admission);
    struct tenant_scan *scan = g_new(struct tenant_scan, 1);
    GString *out = request->result;

    *scan = (struct tenant_scan){{.run = start_slice, .context = request},
                                 op->slicer,
                                 .limit_hits = g_array_new(false, false, sizeof(struct tg_limit_hit))};
    tg_json_int(out, "in_flight", stats.in_flight - stats.queued);
    tg_json_int(out, "queued", stats.queued);
    tg_json_int(out, "refused", stats.refused[TG_UNKNOWN_TENANT]); /* these belong to no tenant */
    tg_json_bool(out, "kernel", op->datapath);
    tg_json_bool(out, "ledger_up", !tg_ledger_status(op->ledger)->outage);
    tg_read_host_limit_hits(op->datapath, scan->limit_hits);
    write_limit_hits(out, scan->limit_hits);
    tg_json_open(out, "models", '[');
    for (guint i = 0; i < models->len; i++)
        write_model(
            out, tg_admission_find_model(op->admission, ((struct tg_policy_object *)models->pdata[i])->name));
    tg_json_close(out, ']');
    request->state = scan;
    request->free_state = free_scan;
    request->rows.write_next = write_tenant_row;
    tg_time_slicer_schedule(op->slicer, &scan->job);
    return 0;
}

void tg_top_op_register(struct tg_admin *admin, const struct tg_policy *policy,
                        struct tg_admission *admission, struct tg_ledger *ledger,
                        struct tg_datapath *datapath, struct tg_time_slicer *slicer)
{
    static const struct tg_admin_op ops[] = {{"top", .run = run_top}, {}};
    struct top_op context = {policy, admission, ledger, datapath, slicer};

    tg_admin_register(admin, ops, g_memdup2(&context, sizeof(context)), g_free);
}
