#include "agent/admission/admission.h"

#include "agent/admission/hold.h"
#include "agent/admission/internal.h"
#include "agent/admission/lease/lease_state.h"
#include "lib/policy/units.h"

static void configure_tenant(struct tg_admission *admission, const char *name,
                             struct tg_policy_object *tenant, struct tg_now now)
{
    struct tg_account *account = tg_admission_ensure_account(admission, name);
    bool changed =
        tg_account_configure(account, tenant, tg_policy_get_plan(admission->policy, tenant), now.mono);

    account->observed =
        admission->mode == TG_OBSERVE || tg_account_get_field(account, TG_F_MODE)->number == TG_OBSERVE;
    if (changed)
        tg_admission_checkpoint_limiter(admission, &account->limiter, now);
}

static void configure_model(struct tg_admission *admission, const char *name, struct tg_policy_object *object,
                            struct tg_now now)
{
    struct tg_model *model = tg_admission_find_model(admission, name);

    if (!model) {
        model = tg_model_new(name);
        g_hash_table_insert(admission->models, model->name, model);
    }
    if (tg_model_configure(model, object, now.mono))
        tg_admission_checkpoint_limiter(admission, &model->limiter, now);
}

/* Returns whether every tenant is affected. */
static bool configure_host(struct tg_admission *admission, struct tg_now now)
{
    const struct tg_policy_object *host = tg_policy_get_host(admission->policy);
    enum tg_mode old_mode = admission->mode;
    double old_min_rate_scale = admission->min_rate_scale;

    admission->mode = tg_object_get_number(host, TG_F_MODE);
    admission->min_rate_scale = (double)tg_object_get_number(host, TG_F_SHARE_FLOOR) / TG_RATIO_ONE;
    admission->idempotency.groups.ttl = tg_object_get_number(host, TG_F_DEDUP_WINDOW);
    admission->dedup_window_ms = admission->idempotency.groups.ttl / TG_MILLISECOND;
    if (tg_limiter_configure(&admission->host, host, NULL, now.mono))
        tg_admission_checkpoint_limiter(admission, &admission->host, now);
    return admission->mode != old_mode || admission->min_rate_scale != old_min_rate_scale;
}

struct tg_admission *tg_admission_new(const struct tg_policy *policy, const uint8_t secret[TG_SECRET_SIZE],
                                      uint32_t dedup_capacity, struct tg_now now)
{
    struct tg_admission *admission = g_new0(struct tg_admission, 1);
    g_autoptr(GPtrArray) tenants = tg_policy_list(policy, TG_TENANT),
                         models = tg_policy_list(policy, TG_MODEL);

    admission->policy = policy;
    memcpy(admission->secret, secret, TG_SECRET_SIZE);
    admission->accounts =
        g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)tg_account_free);
    admission->models = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)tg_model_free);
    admission->account_list = g_ptr_array_new();
    admission->calls = g_hash_table_new(tg_call_id_hash, tg_call_id_equal);
    admission->deadlines = g_sequence_new(NULL);
    tg_limiter_init(&admission->host, TG_SCOPE_GLOBAL, "");
    tg_dedup_cache_init(&admission->dedup_cache, dedup_capacity);
    tg_holder_table_init(&admission->queued_calls);
    tg_budget_table_init(&admission->budgets);
    tg_idempotency_init(&admission->idempotency);
    configure_host(admission, now);
    for (guint i = 0; i < tenants->len; i++)
        configure_tenant(admission, ((struct tg_policy_object *)tenants->pdata[i])->name, tenants->pdata[i],
                         now);
    for (guint i = 0; i < models->len; i++)
        configure_model(admission, ((struct tg_policy_object *)models->pdata[i])->name, models->pdata[i],
                        now);
    return admission;
}

void tg_admission_free(struct tg_admission *admission)
{
    for (struct tg_call *call; (call = tg_call_find_next_expiring(admission));) {
        tg_call_release_hold(admission, call, (struct tg_now){});
        tg_call_free(admission, call);
    }
    if (admission->leases)
        tg_lease_table_free(admission->leases);
    g_sequence_free(admission->deadlines);
    g_hash_table_unref(admission->calls);
    tg_holder_table_clear(&admission->queued_calls);
    tg_limiter_clear(&admission->host);
    tg_idempotency_clear(&admission->idempotency);
    tg_lru_table_clear(&admission->budgets);
    tg_dedup_cache_clear(&admission->dedup_cache);
    g_hash_table_unref(admission->models);
    g_hash_table_unref(admission->accounts);
    g_ptr_array_unref(admission->account_list);
    g_free(admission);
}

void tg_admission_configure(struct tg_admission *admission, const struct tg_change *change, struct tg_now now)
{
    g_autoptr(GPtrArray) tenants = configure_host(admission, now)
                                       ? tg_policy_list(admission->policy, TG_TENANT)
                                       : tg_policy_list_affected_tenants(admission->policy, change);

    for (guint i = 0; i < tenants->len; i++) {
        struct tg_policy_object *tenant = tenants->pdata[i];

        configure_tenant(admission, tenant->name, tenant, now);
        tg_admission_notify_rate_scale(admission, tg_admission_find_account(admission, tenant->name), now);
    }
    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);

        if (edit->kind == TG_MODEL)
            configure_model(admission, edit->name, edit->after, now);
        else if (edit->kind == TG_TENANT && !edit->after)
            configure_tenant(admission, edit->name, NULL, now);
    }

    g_autoptr(GList) models = g_hash_table_get_values(admission->models);

    for (GList *model = models; model; model = model->next)
        tg_dispatch_queue(admission, model->data, now);
}

void tg_admission_set_outage(struct tg_admission *admission, bool outage)
{
    admission->outage = outage;
}

void tg_admission_report_load(struct tg_admission *admission, struct tg_model *model,
                              const struct tg_replica_load *loads, int count, struct tg_now now)
{
    tg_adaptive_concurrency_update(&model->concurrency, loads, count, model->running_count,
                                   model->queue.length, now.mono);
    tg_dispatch_queue(admission, model, now);
}

void tg_admission_clear_load(struct tg_admission *admission, struct tg_model *model, struct tg_now now)
{
    model->concurrency = (struct tg_adaptive_concurrency){};
    tg_dispatch_queue(admission, model, now);
}

struct tg_admission_stats tg_admission_get_stats(const struct tg_admission *admission)
{
    struct tg_admission_stats stats = admission->stats;

    stats.in_flight = admission->host.in_flight;
    stats.budget_count = g_hash_table_size(admission->budgets.entries);
    stats.budgets_evicted = admission->budgets.evicted_count;
    stats.idempotency_key_count = g_hash_table_size(admission->idempotency.groups.entries);
    stats.idempotency_keys_evicted = admission->idempotency.groups.evicted_count;
    stats.result_bytes = admission->idempotency.result_bytes;
    return stats;
}
