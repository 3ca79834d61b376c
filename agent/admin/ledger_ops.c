/* The admin operations that support reports, which tollctl computes itself from the ledger. */
#include "agent/admin/ops.h"
#include "agent/admission/grant.h"
#include "agent/fleet/coordinator.h"

#include <errno.h>

struct ledger_ops {
    const struct tg_policy *policy;
    struct tg_admission *admission;
    struct tg_ledger *ledger;
    struct tg_flush_barrier *barrier;
    struct tg_fleet *fleet;
    const char *state_dir;
};

struct balance_snapshot {
    const char *tenant;
    int64_t period_start, used;
};

static enum tg_stream_state write_balance_row(struct tg_admin_request *request, GString *out)
{
    const struct balance_snapshot *balance = tg_admin_request_next_item(request);

    if (!balance)
        return TG_STREAM_DONE;
    tg_json_string(out, "tenant", balance->tenant);
    tg_json_int(out, "period_start", balance->period_start);
    tg_json_int(out, "used", balance->used);
    return TG_STREAM_MORE;
}

/* The ledger's location and last entry. With params.balances, also the enforced usage as of that entry. */
static int run_ledger(struct tg_admin_request *request)
{
    const struct ledger_ops *ops = request->context;

    tg_json_message(request->result, "state_dir", ops->state_dir);
    tg_json_int(request->result, "seq", tg_ledger_status(ops->ledger)->added_seq);
    tg_json_message(request->result, "outage", tg_ledger_status(ops->ledger)->outage);
    if (!tg_json_get_int(request->params, "balances"))
        return 0;

    g_autoptr(GPtrArray) tenants = tg_policy_list(ops->policy, TG_TENANT);
    int64_t wall_ms = tg_now().wall_ms;

    request->rows =
        (struct tg_admin_rows){write_balance_row, .items = g_ptr_array_new_with_free_func(g_free)};
    for (guint i = 0; i < tenants->len; i++) {
        const struct tg_policy_object *tenant = tenants->pdata[i];
        struct tg_account *account = tg_admission_find_account(ops->admission, tenant->name);
        const struct tg_period *period = tg_account_get_period(account, wall_ms);
        struct balance_snapshot balance = {account->name, period->balance.start,
                                           tg_period_get_local_usage(period)};

        g_ptr_array_add(request->rows.items, g_memdup2(&balance, sizeof(balance)));
    }
    return 0;
}

/* A ledger outage is not an error here: the report then shows what is committed. */
static void finish_flush(void *context, const char *error)
{
    struct tg_admin_request *request = context;
    const struct ledger_ops *ops = request->context;

    tg_json_message(request->result, "state_dir", ops->state_dir);
    tg_json_message(request->result, "fleet", ops->fleet ? tg_fleet_get_conninfo(ops->fleet) : NULL);
    tg_json_bool(request->result, "knows_tenant",
                 tg_admission_find_account(ops->admission, tg_json_get_string(request->params, "tenant")));
    tg_json_int(request->result, "kept_ms", tg_ledger_get_retention(ops->ledger));
    tg_json_message(request->result, "behind", error);
    tg_admin_request_finish(request, 0);
}

/* Commit everything recorded so far, then reply with how to open the ledger. */
static int run_flush(struct tg_admin_request *request)
{
    tg_flush_barrier_wait(((struct ledger_ops *)request->context)->barrier, finish_flush, request);
    return TG_ADMIN_PENDING;
}

static enum tg_stream_state write_period_row(struct tg_admin_request *request, GString *out)
{
    const struct ledger_ops *ops = request->context;
    struct tg_account *account = tg_admin_request_next_item(request);
    int64_t wall_ms = tg_now().wall_ms;

    if (!account)
        return TG_STREAM_DONE;

    struct tg_period period = tg_json_get_int(request->params, "previous")
                                  ? tg_account_get_previous_period(account, wall_ms)
                                  : *tg_account_get_period(account, wall_ms);
    tg_time dedup_window = tg_object_get_number(tg_policy_get_host(ops->policy), TG_F_DEDUP_WINDOW);

    /* Otherwise a later report would close the period again. */
    tg_admission_record_truncations(ops->admission, account, wall_ms);
    if (period.balance.first_at || period.balance.used ||
        (account->tenant && !tg_policy_is_permanent(account->tenant)) || request->rows.items->len == 1) {
        tg_json_string(out, "tenant", account->name);
        tg_json_int(out, "start", period.balance.start);
        tg_json_int(out, "end", period.balance.end);
        tg_json_int(out, "final_at", period.balance.end + dedup_window / TG_MILLISECOND);
        tg_json_int(out, "open_calls", period.ref_count);
    }
    return TG_STREAM_MORE;
}

static void finish_periods(void *context, const char *error)
{
    struct tg_admin_request *request = context;
    const struct ledger_ops *ops = request->context;
    const char *name = tg_json_get_string(request->params, "tenant");
    struct tg_account *account = tg_admission_find_account(ops->admission, name);

    if (!error && name && !account) {
        tg_admin_request_finish(request,
                                tg_fail(&request->err, -ENOENT, "there is no tenant named %s", name));
        return;
    }
    request->rows = (struct tg_admin_rows){
        write_period_row, .items = name ? g_ptr_array_new() : tg_admission_copy_accounts(ops->admission)};
    if (name)
        g_ptr_array_add(request->rows.items, account);
    tg_admin_request_resume(request, error);
}

/* The current period, or with params.previous the one before, of params.tenant or of every tenant. */
static int run_periods(struct tg_admin_request *request)
{
    const struct ledger_ops *ops = request->context;

    tg_coordinator_sync_periods(ops->fleet, tg_json_get_string(request->params, "tenant"), finish_periods,
                                request);
    return TG_ADMIN_PENDING;
}

void tg_ledger_ops_register(struct tg_admin *admin, const struct tg_policy *policy,
                            struct tg_admission *admission, struct tg_ledger *ledger,
                            struct tg_flush_barrier *barrier, struct tg_fleet *fleet, const char *state_dir)
{
    static const struct tg_admin_op ops[] = {
        {"ledger", .run = run_ledger},
        {"books", .run = run_flush},
        {"periods", .run = run_periods},
        {},
    };
    struct ledger_ops context = {policy, admission, ledger, barrier, fleet, state_dir};

    tg_admin_register(admin, ops, g_memdup2(&context, sizeof(context)), g_free);
}
