/* The admin operations `show` and `list`: policy objects with their live state. docs/cli.md has the fields.
 */
#include "agent/admin/ops.h"
#include "agent/admin/params.h"
#include "agent/fleet/coordinator.h"
#include "agent/metering/account_json.h"

#include <errno.h>

struct object_ops {
    const struct tg_policy *policy;
    struct tg_admission *admission;
    struct tg_datapath *datapath;
    struct tg_fleet *fleet;
};

static void write_effective_rates(GString *out, const struct tg_datapath_stats *stats)
{
    tg_json_open(out, "budgets", '{');
    for (int i = 0; i < TG_RATE_COUNT; i++) {
        if (stats->effective_rates[i].per_second < 0) {
            tg_json_string(out, tg_kernel_dimension_names[i], NULL);
            continue;
        }
        tg_json_open(out, tg_kernel_dimension_names[i], '{');
        tg_json_double(out, "per_second", stats->effective_rates[i].per_second);
        tg_json_double(out, "burst", stats->effective_rates[i].burst);
        tg_json_close(out, '}');
    }
    tg_json_close(out, '}');
}

static void write_limit_hits(GString *out, const char *key, const struct tg_datapath_stats *stats,
                             enum tg_mode mode)
{
    tg_json_open(out, key, '{');
    for (int i = 0; i < TG_KERNEL_DIMENSION_COUNT; i++)
        tg_json_int(out, tg_kernel_dimension_names[i], stats->limit_hits[i][mode]);
    tg_json_close(out, '}');
}

/* `tenant` is NULL for the host. */
static void write_kernel_stats(GString *out, struct tg_datapath *datapath, const char *tenant)
{
    struct tg_datapath_stats stats;
    bool found = datapath && tg_datapath_get_stats(datapath, tenant, &stats);

    tg_json_int(out, "connections", found ? stats.connection_count : 0);
    if (!found) {
        tg_json_string(out, "kernel", NULL);
        return;
    }
    tg_json_open(out, "kernel", '{');
    write_effective_rates(out, &stats);
    tg_json_int(out, "passed_packets", stats.passed_packets);
    tg_json_int(out, "passed_bytes", stats.passed_bytes);
    tg_json_int(out, "egress_bytes", stats.egress_bytes);
    write_limit_hits(out, "refused", &stats, TG_ENFORCE);
    write_limit_hits(out, "observed", &stats, TG_OBSERVE);
    tg_json_open(out, "unverified", '{');
    for (int i = 0; i < TG_KERNEL_DIMENSION_COUNT; i++)
        tg_json_int(out, tg_kernel_dimension_names[i], stats.unverified_hits[i]);
    tg_json_close(out, '}');
    tg_json_int(out, "answered_syns", stats.answered_syns);
    tg_json_close(out, '}');
}

static void write_model_state(GString *out, struct tg_model *model, tg_time now)
{
    tg_json_int(out, "running", model->running_count);
    tg_json_limit(out, "ceiling", model->concurrency.limit ?: TG_UNSET);
    tg_json_int(out, "queued", model->queue.length);
    tg_json_int(out, "resident_tokens", model->resident_tokens);
    tg_limiter_write_json(out, &model->limiter, now);
}

static void write_object(GString *out, const struct object_ops *ops, const struct tg_policy_object *object)
{
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);

    if (object->kind == TG_TENANT) {
        tg_account_write_json(out, ops->admission, ops->fleet,
                              tg_admission_find_account(ops->admission, object->name));
        write_kernel_stats(out, ops->datapath, object->name);
        tg_object_write_json(out, "effective", object, tg_policy_get_plan(ops->policy, object));
    } else if (object->kind == TG_HOST) {
        tg_json_string(out, "mode", tg_object_get(object, TG_F_MODE)->text);
        tg_limiter_write_json(out, tg_admission_get_host_limiter(ops->admission), now);
        write_kernel_stats(out, ops->datapath, NULL);
    } else {
        tg_json_string(out, "name", object->name);
    }
    if (object->kind == TG_MODEL)
        write_model_state(out, tg_admission_find_model(ops->admission, object->name), now);
    tg_object_write_json(out, "policy", object, NULL);
}

/* Call `resume` once the usage of rows.items is current. While disconnected, the last known usage is shown.
 */
static int refresh_items(struct tg_admin_request *request, int kind, tg_continuation *resume)
{
    const struct object_ops *ops = request->context;

    if (kind == TG_TENANT)
        tg_coordinator_refresh(ops->fleet, request->rows.items, resume, request);
    else
        resume(request, NULL);
    return TG_ADMIN_PENDING;
}

static void finish_show(void *context, const char *)
{
    struct tg_admin_request *request = context;
    const struct object_ops *ops = request->context;
    /* The object may have been replaced or removed during the refresh. */
    const struct tg_policy_object *object = tg_admin_find_object(
        request, ops->policy, tg_admin_parse_kind(request->params, &request->err), "name");

    if (object)
        write_object(request->result, ops, object);
    tg_admin_request_finish(request, object ? 0 : -ENOENT);
}

static int run_show(struct tg_admin_request *request)
{
    const struct object_ops *ops = request->context;
    int kind = tg_admin_parse_kind(request->params, &request->err);

    if (kind < 0)
        return kind;

    struct tg_policy_object *object = tg_admin_find_object(request, ops->policy, kind, "name");

    if (!object)
        return -ENOENT;
    g_ptr_array_add(request->rows.items = g_ptr_array_new(), object);
    return refresh_items(request, kind, finish_show);
}

static enum tg_stream_state write_object_row(struct tg_admin_request *request, GString *out)
{
    const struct object_ops *ops = request->context;
    const struct tg_policy_object *listed = tg_admin_request_next_item(request);
    const struct tg_policy_object *current =
        listed ? tg_policy_find(ops->policy, listed->kind, listed->name) : NULL;

    if (current)
        write_object(out, ops, current);
    return listed ? TG_STREAM_MORE : TG_STREAM_DONE;
}

static void finish_list(void *request, const char *)
{
    tg_admin_request_finish(request, 0);
}

static int run_list(struct tg_admin_request *request)
{
    const struct object_ops *ops = request->context;
    int kind = tg_admin_parse_kind(request->params, &request->err);

    if (kind < 0)
        return kind;
    request->rows = (struct tg_admin_rows){write_object_row, .items = tg_policy_list(ops->policy, kind)};
    tg_policy_sort(request->rows.items);
    return refresh_items(request, kind, finish_list);
}

void tg_object_ops_register(struct tg_admin *admin, const struct tg_policy *policy,
                            struct tg_admission *admission, struct tg_datapath *datapath,
                            struct tg_fleet *fleet)
{
    static const struct tg_admin_op ops[] = {{"show", .run = run_show}, {"list", .run = run_list}, {}};
    struct object_ops context = {policy, admission, datapath, fleet};

    tg_admin_register(admin, ops, g_memdup2(&context, sizeof(context)), g_free);
}
