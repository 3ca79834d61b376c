#include "agent/compensation/plan.h"

#include "agent/admission/charge.h"
#include "agent/admission/grant.h"
#include "agent/fleet/coordinator.h"
#include "lib/base/number.h"

struct planner {
    struct tg_ledger_query_job query;
    const struct tg_compensator_deps *deps;
    const struct tg_compensation_spec *spec;
    GPtrArray *accounts; /* all accounts at first; then the recipients, sorted by name */
    guint next_index;
    struct tg_compensation_plan plan;
    tg_compensation_plan_fn *done;
    void *context;
};

static void finish_plan(struct planner *planner, const char *error)
{
    planner->done(planner->context, error ? NULL : &planner->plan, error);
    g_array_unref(planner->plan.grants);
    g_ptr_array_unref(planner->accounts);
    g_clear_pointer(&planner->plan.recipients.amounts, g_hash_table_unref);
    g_clear_pointer(&planner->plan.recipients.last_charge_at, g_hash_table_unref);
    g_free(planner);
}

static int compare_accounts(gconstpointer a, gconstpointer b)
{
    return strcmp((*(struct tg_account *const *)a)->name, (*(struct tg_account *const *)b)->name);
}

/* Runs on a reader thread, which may read only the name of an account. */
static int select_accounts(struct tg_ledger_query_job *query, struct tg_ledger_reader *reader)
{
    struct planner *planner = (struct planner *)query;
    struct tg_compensation_plan *plan = &planner->plan;
    struct tg_recipients *recipients = &plan->recipients;
    struct tg_error *err = &query->job.err;
    GPtrArray *accounts = planner->accounts;
    bool reads_balances = tg_spec_reads_balances(planner->spec);

    /* The remaining quota depends on the other hosts' latest charges and on the predecessors' entries. */
    if (reader->get_replicated_until && reads_balances &&
        tg_recipients_count_predecessors(reader, recipients, err))
        return err->code;
    if ((recipients->amounts || reads_balances) &&
        tg_ledger_reader_wait_complete(reader, &recipients->until, TG_REPLICATION_TIMEOUT_MS, err))
        return err->code;
    if (recipients->amounts) {
        recipients->settled_until = MIN(recipients->settled_until, recipients->until);
        if (tg_recipients_find(reader, planner->spec, recipients, err))
            return err->code;
        plan->skipped_count = recipients->unsettled_count;
    }
    for (guint i = accounts->len; i-- > 0;) {
        const char *name = ((struct tg_account *)accounts->pdata[i])->name;

        if (!tg_spec_includes_tenant(planner->spec, name) ||
            (recipients->amounts && !g_hash_table_contains(recipients->amounts, name)))
            g_ptr_array_remove_index_fast(accounts, i);
    }
    g_ptr_array_sort(accounts, compare_accounts);
    /* Take the array's page faults here, not on the event loop. */
    g_array_set_size(g_array_set_size(plan->grants, accounts->len), 0);
    return 0;
}

static void plan_grant(struct planner *planner, struct tg_account *account, int64_t wall_ms)
{
    const struct tg_compensation_spec *spec = planner->spec;
    struct tg_compensation_plan *plan = &planner->plan;
    int64_t quota = account->tenant ? tg_account_get_field(account, TG_F_QUOTA)->number : TG_UNSET;

    if (quota == TG_UNSET && spec->mode != TG_REFUND) {
        plan->skipped_count +=
            !spec->all || (account->tenant && strcmp(account->name, TG_DEFAULT_TENANT) != 0);
        return;
    }

    const struct tg_period *period = tg_account_get_period(account, wall_ms);
    const struct tg_balance *balance = &period->balance;
    int64_t remaining = quota + tg_account_get_granted(account, period) - balance->used;
    int64_t amount = spec->mode == TG_REFUND
                         ? MAX(*(int64_t *)g_hash_table_lookup(plan->recipients.amounts, account->name), 0)
                         : tg_spec_get_amount(spec, quota, remaining);
    struct tg_planned_grant planned = {
        {account->name, MIN(amount, TG_USED_MAX - balance->granted), balance->start, balance->end},
        quota,
        TG_UNSET,
        .after = TG_UNSET};

    if (quota != TG_UNSET) {
        planned.before = MAX(remaining, 0);
        planned.after = MAX(remaining + planned.grant.amount, 0);
        planned.effective_quota = remaining + balance->used + planned.grant.amount;
        planned.granted = balance->granted + planned.grant.amount;
    }
    plan->credited_count += planned.grant.amount > 0;
    plan->debited_count += planned.grant.amount < 0;
    plan->total = tg_add_saturating(plan->total, planned.grant.amount);
    g_array_append_val(plan->grants, planned);
}

static void plan_batch(void *context, const char *error)
{
    struct planner *planner = context;
    int64_t wall_ms = tg_now().wall_ms;

    for (int i = 0; !error && i < TG_TENANTS_PER_SLICE && planner->next_index < planner->accounts->len; i++)
        plan_grant(planner, planner->accounts->pdata[planner->next_index++], wall_ms);
    if (error || planner->next_index == planner->accounts->len)
        finish_plan(planner, error);
    else
        tg_time_slicer_yield(planner->deps->time_slicer, plan_batch, planner);
}

static void on_accounts_selected(struct tg_ledger_query_job *query)
{
    struct planner *planner = (struct planner *)query;
    g_autoptr(GPtrArray) tenants = g_ptr_array_new_with_free_func((GDestroyNotify)tg_object_unref);

    if (query->job.status) {
        finish_plan(planner, query->job.err.text);
        return;
    }
    for (guint i = 0; planner->deps->fleet && i < planner->accounts->len; i++) {
        const struct tg_account *account = planner->accounts->pdata[i];

        if (account->tenant)
            g_ptr_array_add(tenants, tg_object_ref(account->tenant));
    }
    tg_coordinator_refresh(planner->deps->fleet, tenants, plan_batch, planner);
}

static void list_accounts(void *context, const char *error)
{
    struct planner *planner = context;

    planner->accounts = tg_admission_copy_accounts(planner->deps->admission);
    if (error)
        finish_plan(planner, error);
    else
        tg_async_reader_submit(planner->deps->async_reader, &planner->query);
}

void tg_compensation_plan_build(const struct tg_compensator_deps *deps,
                                const struct tg_compensation_spec *spec, tg_compensation_plan_fn *done,
                                void *context)
{
    struct planner *planner = g_new(struct planner, 1);
    int64_t wall_ms = tg_now().wall_ms;
    tg_time dedup_window = tg_object_get_number(tg_policy_get_host(deps->policy), TG_F_DEDUP_WINDOW);

    *planner = (struct planner){
        .query = {.read = select_accounts, .done = on_accounts_selected},
        .deps = deps,
        .spec = spec,
        .plan = {g_array_new(false, true, sizeof(struct tg_planned_grant)),
                 .recipients = {wall_ms, .settled_until = wall_ms - dedup_window / TG_MILLISECOND}},
        .done = done,
        .context = context,
    };
    if (spec->mode == TG_REFUND || tg_spec_is_for_affected(spec)) {
        planner->plan.recipients.amounts = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
        planner->plan.recipients.last_charge_at =
            g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    }
    /* A refund may go to a removed tenant that only other hosts served. */
    if (spec->mode == TG_REFUND)
        tg_coordinator_sync_periods(deps->fleet, NULL, list_accounts, planner);
    else
        list_accounts(planner, NULL);
}
