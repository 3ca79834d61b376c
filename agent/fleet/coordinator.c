#include "agent/fleet/coordinator.h"

void tg_coordinator_refresh(struct tg_fleet *fleet, const GPtrArray *tenants, tg_continuation *done,
                            void *context)
{
    if (!fleet) {
        done(context, NULL);
        return;
    }

    GPtrArray *accounts = g_ptr_array_sized_new(tenants->len);

    for (guint i = 0; i < tenants->len; i++) {
        const struct tg_policy_object *tenant = tenants->pdata[i];

        g_ptr_array_add(accounts, tg_admission_find_account(tg_fleet_get_admission(fleet), tenant->name));
    }
    tg_fleet_refresh(fleet, accounts, done, context);
}

/* Periods are loaded one page of tenants at a time, so that the event loop is never blocked for long. */
struct period_sync {
    struct tg_fleet *fleet;
    bool all_tenants;
    tg_continuation *done;
    void *context;
    json_object *page; /* grouped by tenant, the latest period first */
};

static tg_fleet_query_fn on_page_received;

static void finish_period_sync(struct period_sync *sync, const char *error)
{
    sync->done(sync->context, error);
    json_object_put(sync->page);
    g_free(sync);
}

/* Add the period in `row` to `account` if it is a past one, ending no later than `next_start`. */
static void add_past_period(struct tg_account *account, json_object *row, int64_t next_start, int64_t wall_ms)
{
    int64_t current_start = tg_account_get_period(account, wall_ms)->balance.start;
    struct tg_balance bounds = {tg_json_get_int(row, "period_start"),
                                .end = tg_json_get_int(row, "period_end")};
    struct tg_remote_usage remote = {tg_json_get_int(row, "used"),
                                     .granted = tg_json_get_int(row, "granted")};

    if (bounds.start >= current_start)
        return;

    struct tg_period *period = tg_account_set_fleet_period(account, &bounds, INT64_MIN, 0);

    tg_period_truncate(period, MIN(next_start, current_start));
    if (!period->lease)
        tg_period_set_remote_usage(period, &remote);
}

static void on_page_refreshed(void *context, const char *error)
{
    struct period_sync *sync = context;
    struct tg_admission *admission = tg_fleet_get_admission(sync->fleet);
    int64_t wall_ms = tg_now().wall_ms, next_start = INT64_MAX;
    const char *tenant = NULL;

    for (size_t i = 0; !error && i < json_object_array_length(sync->page); i++) {
        json_object *row = json_object_array_get_idx(sync->page, i);

        if (g_strcmp0(tenant, tg_json_get_string(row, "tenant")) != 0)
            next_start = INT64_MAX;
        tenant = tg_json_get_string(row, "tenant");
        add_past_period(tg_admission_find_account(admission, tenant), row, next_start, wall_ms);
        next_start = tg_json_get_int(row, "period_start");
    }
    if (tenant && sync->all_tenants)
        tg_fleet_run_query(sync->fleet, TG_FLEET_QUERY_PERIODS, NULL, tenant, on_page_received, sync);
    else
        finish_period_sync(sync, error);
}

static void on_page_received(void *context, json_object *page, const char *error)
{
    struct period_sync *sync = context;

    if (error) {
        finish_period_sync(sync, error);
        return;
    }

    GPtrArray *accounts = g_ptr_array_new();

    json_object_put(sync->page);
    sync->page = json_object_get(page);
    for (size_t i = 0; i < json_object_array_length(page); i++) {
        const char *tenant = tg_json_get_string(json_object_array_get_idx(page, i), "tenant");
        struct tg_account *account = tg_admission_ensure_account(tg_fleet_get_admission(sync->fleet), tenant);

        if (!accounts->len || accounts->pdata[accounts->len - 1] != account)
            g_ptr_array_add(accounts, account);
    }
    tg_fleet_refresh(sync->fleet, accounts, on_page_refreshed, sync);
}

void tg_coordinator_sync_periods(struct tg_fleet *fleet, const char *tenant, tg_continuation *done,
                                 void *context)
{
    struct period_sync sync = {fleet, !tenant, done, .context = context};

    if (fleet)
        tg_fleet_run_query(fleet, TG_FLEET_QUERY_PERIODS, tenant, "", on_page_received,
                           g_memdup2(&sync, sizeof(sync)));
    else
        done(context, NULL);
}

struct pending_claim {
    tg_claim_fn *done;
    void *context;
};

static void on_claim_result(void *context, json_object *result, const char *error)
{
    g_autofree struct pending_claim *pending = context;
    struct tg_claim_result claim = {error, tg_json_get_string(result, "host"),
                                    tg_json_get_string(result, "terms")};

    pending->done(pending->context, &claim);
}

void tg_coordinator_claim(struct tg_fleet *fleet, const char *key, const char *value, tg_claim_fn *done,
                          void *context)
{
    struct pending_claim pending = {done, context};

    if (fleet)
        tg_fleet_run_query(fleet, TG_FLEET_QUERY_CLAIM, key, value, on_claim_result,
                           g_memdup2(&pending, sizeof(pending)));
    else
        done(context, &(struct tg_claim_result){.value = value});
}
