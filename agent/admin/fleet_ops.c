/* The admin operations on this host's fleet membership. */
#include "agent/admin/fleet_json.h"
#include "agent/admin/ops.h"
#include "agent/admission/lease/lease_renewal.h"
#include "agent/compensation/scheduler.h"
#include "lib/base/log.h"

#include <errno.h>

struct fleet_ops {
    struct tg_fleet *fleet;
    struct tg_admission *admission;
    struct tg_compensator *compensator;
};

static int reject_standalone(struct tg_admin_request *request)
{
    return tg_fail(&request->err, -EINVAL, "this host is not in a fleet (tollgated has no --fleet)");
}

static int start_query(struct tg_admin_request *request, enum tg_fleet_query_kind kind,
                       tg_fleet_query_fn *done)
{
    const struct fleet_ops *ops = request->context;

    if (!ops->fleet)
        return reject_standalone(request);
    tg_fleet_run_query(ops->fleet, kind, tg_json_get_string(request->params, "host"),
                       tg_json_get_string(request->params, "tenant"), done, request);
    return TG_ADMIN_PENDING;
}

/* Replies at once with the progress; tollctl polls until the host is drained. */
static int run_drain(struct tg_admin_request *request)
{
    const struct fleet_ops *ops = request->context;

    if (!ops->fleet)
        return reject_standalone(request);
    if (json_object_object_get(request->params, "draining"))
        tg_fleet_set_draining(ops->fleet, tg_json_get_int(request->params, "draining"));
    tg_compensator_tick(ops->compensator);
    tg_fleet_write_json(request->result, ops->fleet, NULL);
    tg_json_int(request->result, "in_flight", tg_admission_get_stats(ops->admission).in_flight);
    return 0;
}

static int run_overdraw(struct tg_admin_request *request)
{
    const struct fleet_ops *ops = request->context;
    bool allowed = tg_json_get_int(request->params, "allowed");

    if (!ops->fleet)
        return reject_standalone(request);
    if (allowed && tg_fleet_status(ops->fleet).connected)
        return tg_fail(&request->err, -EINVAL, "this host reaches its fleet, and can lease what it needs");
    tg_leases_set_fail_open(ops->admission, allowed);
    tg_log(LOG_WARNING, allowed ? "overdraw is on: quota leases are not enforced until the fleet is reachable"
                                : "overdraw is off: quota leases are enforced");
    tg_fleet_write_json(request->result, ops->fleet, NULL);
    return 0;
}

static void finish_leases(void *context, json_object *leases, const char *error)
{
    struct tg_admin_request *request = context;

    request->rows =
        (struct tg_admin_rows){tg_admin_write_prepared_row, .items = g_ptr_array_new_with_free_func(g_free)};
    for (size_t i = 0; leases && i < json_object_array_length(leases); i++) {
        const char *lease =
            json_object_to_json_string_ext(json_object_array_get_idx(leases, i), JSON_C_TO_STRING_PLAIN);

        g_ptr_array_add(request->rows.items,
                        g_strndup(lease + 1, strlen(lease) - 2)); /* without its braces */
    }
    tg_admin_request_resume(request, error);
}

static int run_leases(struct tg_admin_request *request)
{
    return start_query(request, TG_FLEET_QUERY_LEASES, finish_leases);
}

static void finish_write_off(void *context, json_object *freed, const char *error)
{
    struct tg_admin_request *request = context;
    const char *host = tg_json_get_string(request->params, "host");

    tg_json_string(request->result, "host", host);
    tg_json_int(request->result, "leases", tg_json_get_int(freed, "leases"));
    tg_json_int(request->result, "freed", tg_json_get_int(freed, "leased"));
    tg_json_int(request->result, "unsent", tg_json_get_int(freed, "unsent"));
    if (!error)
        tg_log(LOG_WARNING, "host %s is written off", host);
    tg_admin_request_resume(request, error);
}

static int run_write_off(struct tg_admin_request *request)
{
    return start_query(request, TG_FLEET_QUERY_WRITE_OFF, finish_write_off);
}

void tg_fleet_ops_register(struct tg_admin *admin, struct tg_fleet *fleet, struct tg_admission *admission,
                           struct tg_compensator *compensator)
{
    static const struct tg_admin_op ops[] = {
        {"drain", .run = run_drain},
        {"overdraw", .run = run_overdraw},
        {"leases", .run = run_leases},
        {"write_off", .run = run_write_off},
        {},
    };
    struct fleet_ops context = {fleet, admission, compensator};

    tg_admin_register(admin, ops, g_memdup2(&context, sizeof(context)), g_free);
}
