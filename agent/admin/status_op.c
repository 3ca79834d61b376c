/* The admin operation `status`. docs/cli.md has the fields. */
#include "agent/admin/fleet_json.h"
#include "agent/admin/ops.h"
#include "lib/base/version.h"

struct status_op {
    const struct tg_config *config;
    struct tg_admission *admission;
    struct tg_ledger *ledger;
    struct tg_datapath *datapath;
    struct tg_fleet *fleet;
    int64_t started_at;
};

static void write_datapath(GString *out, struct tg_datapath *datapath)
{
    struct tg_datapath_info info = {};

    if (datapath)
        tg_datapath_get_status(datapath, &info);
    tg_json_open(out, "interfaces", '[');
    for (size_t i = 0; i < info.interface_count; i++) {
        tg_json_open(out, NULL, '{');
        tg_json_message(out, "name", info.interfaces[i].name);
        tg_json_string(out, "ingress", info.interfaces[i].ingress);
        tg_json_message(out, "reason", info.interfaces[i].reason);
        tg_json_close(out, '}');
    }
    tg_json_close(out, ']');
    if (!datapath) {
        tg_json_string(out, "kernel", NULL);
        return;
    }
    tg_json_open(out, "kernel", '{');
    tg_json_int(out, "tenants", info.tenant_count);
    tg_json_int(out, "max_tenants", info.max_tenants);
    tg_json_int(out, "flows", info.flow_count);
    tg_json_int(out, "max_flows", info.max_flows);
    tg_json_open(out, "counters", '{');
    for (size_t i = 0; i < info.counter_count; i++)
        tg_json_int(out, info.counters[i].name, info.counters[i].value);
    tg_json_close(out, '}');
    tg_json_close(out, '}');
}

static void finish_status(void *context, json_object *hosts, const char *error)
{
    struct tg_admin_request *request = context;
    const struct status_op *op = request->context;
    const struct tg_ledger_status *ledger = tg_ledger_status(op->ledger);
    struct tg_admission_stats stats = tg_admission_get_stats(op->admission);
    GString *out = request->result;

    tg_json_string(out, "version", TG_VERSION);
    tg_json_int(out, "started_at", op->started_at);
    tg_json_string(out, "mode", tg_object_get(tg_policy_get_host(op->config->policy), TG_F_MODE)->text);
    tg_json_int(out, "policy_version", op->config->policy_version);
    tg_json_int(out, "tenants", tg_policy_count(op->config->policy, TG_TENANT) - 1);
    tg_json_int(out, "in_flight", stats.in_flight);
    tg_json_int(out, "queued", stats.queued);
    tg_json_open(out, "ledger", '{');
    tg_json_int(out, "entries", ledger->durable_seq);
    tg_json_int(out, "pending", ledger->added_seq - ledger->durable_seq);
    tg_json_int(out, "unindexed", ledger->durable_seq - ledger->indexed_seq);
    tg_json_message(out, "error", ledger->outage);
    tg_json_close(out, '}');
    write_datapath(out, op->datapath);
    if (op->fleet) {
        tg_json_open(out, "fleet", '{');
        tg_fleet_write_json(out, op->fleet, error);
        tg_json_raw(out, "hosts", json_object_to_json_string_ext(hosts, JSON_C_TO_STRING_PLAIN));
        tg_json_close(out, '}');
    } else {
        tg_json_string(out, "fleet", NULL);
    }
    tg_admin_request_finish(request, 0);
}

static int run_status(struct tg_admin_request *request)
{
    const struct status_op *op = request->context;

    if (op->fleet)
        tg_fleet_run_query(op->fleet, TG_FLEET_QUERY_MEMBERS, NULL, NULL, finish_status, request);
    else
        finish_status(request, NULL, NULL);
    return TG_ADMIN_PENDING;
}

void tg_status_op_register(struct tg_admin *admin, const struct tg_config *config,
                           struct tg_admission *admission, struct tg_ledger *ledger,
                           struct tg_datapath *datapath, struct tg_fleet *fleet, int64_t started_at)
{
    static const struct tg_admin_op ops[] = {{"status", .run = run_status}, {}};
    struct status_op context = {config, admission, ledger, datapath, fleet, started_at};

    tg_admin_register(admin, ops, g_memdup2(&context, sizeof(context)), g_free);
}
