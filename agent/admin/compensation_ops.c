/* The admin operations on compensations and refunds. */
#include "agent/admin/ops.h"
#include "agent/compensation/revoke.h"

#include <errno.h>

struct compensation_ops {
    struct tg_compensator *compensator;
    const struct tg_compensator_deps *deps;
};

/* The request's state is the plan's array of grants. */
static enum tg_stream_state write_grant_row(struct tg_admin_request *request, GString *out)
{
    const GArray *grants = request->state;

    if (request->rows.cursor == grants->len)
        return TG_STREAM_DONE;

    const struct tg_planned_grant *planned =
        &g_array_index(grants, struct tg_planned_grant, request->rows.cursor++);

    tg_json_string(out, "tenant", planned->grant.tenant);
    tg_json_int(out, "quota", planned->quota);
    tg_json_int(out, "before", planned->before);
    tg_json_int(out, "change", planned->grant.amount);
    tg_json_int(out, "after", planned->after);
    tg_json_int(out, "expires_at", planned->grant.period_end);
    return TG_STREAM_MORE;
}

static void finish_plan(void *context, const struct tg_compensation_plan *plan, const char *error)
{
    struct tg_admin_request *request = context;

    tg_spec_free(g_steal_pointer(&request->state));
    if (plan) {
        tg_json_int(request->result, "gainers", plan->credited_count);
        tg_json_int(request->result, "losers", plan->debited_count);
        tg_json_int(request->result, "skipped", plan->skipped_count);
        tg_json_int(request->result, "total", plan->total);
        request->state = g_array_ref(plan->grants);
        request->free_state = (GDestroyNotify)g_array_unref;
        request->rows.write_next = write_grant_row;
    }
    tg_admin_request_resume(request, error);
}

static int run_plan(struct tg_admin_request *request)
{
    const struct compensation_ops *ops = request->context;
    g_autoptr(tg_compensation_spec) spec = NULL;

    if (tg_spec_parse(tg_json_get_string(request->params, "terms"), &spec, &request->err) ||
        tg_compensator_check(ops->compensator, spec, &request->err))
        return -EINVAL;
    request->state = g_steal_pointer(&spec);
    tg_compensation_plan_build(ops->deps, request->state, finish_plan, request);
    return TG_ADMIN_PENDING;
}

static void finish_submit(void *context, bool repeated, const struct tg_error *err)
{
    struct tg_admin_request *request = context;

    tg_json_bool(request->result, "repeated", repeated);
    if (err)
        request->err = *err;
    tg_admin_request_finish(request, err ? err->code : 0);
}

static int submit_request(struct tg_admin_request *request,
                          void (*submit)(struct tg_compensator *, const struct tg_compensation_request *))
{
    const struct compensation_ops *ops = request->context;
    json_object *params = request->params;

    submit(ops->compensator,
           &(struct tg_compensation_request){tg_json_get_string(params, "id"), request->session->user,
                                             tg_json_get_string(params, "reason"),
                                             tg_json_get_string(params, "terms"), finish_submit, request});
    return TG_ADMIN_PENDING;
}

static int run_compensate(struct tg_admin_request *request)
{
    return submit_request(request, tg_compensator_submit);
}

static int run_revoke(struct tg_admin_request *request)
{
    return submit_request(request, tg_compensator_revoke);
}

static int run_get_progress(struct tg_admin_request *request)
{
    const struct compensation_ops *ops = request->context;
    struct tg_job_progress progress = {};
    const char *id = tg_json_get_string(request->params, "id") ?: "";

    tg_json_bool(request->result, "active", tg_compensator_get_progress(ops->compensator, id, &progress));
    tg_json_int(request->result, "applied", progress.applied);
    tg_json_int(request->result, "size", progress.size);
    tg_json_message(request->result, "stall", progress.last_error);
    return 0;
}

void tg_compensation_ops_register(struct tg_admin *admin, struct tg_compensator *compensator,
                                  const struct tg_compensator_deps *deps)
{
    static const struct tg_admin_op ops[] = {
        {"compensation_plan", .run = run_plan},
        {"compensate", run_compensate, .needs_user = true},
        {"compensation_revoke", run_revoke, .needs_user = true},
        {"compensation_work", .run = run_get_progress},
        {},
    };
    struct compensation_ops context = {compensator, deps};

    tg_admin_register(admin, ops, g_memdup2(&context, sizeof(context)), g_free);
}
