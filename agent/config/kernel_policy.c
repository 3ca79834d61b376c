#include "agent/config/kernel_policy.h"

#include "lib/policy/units.h"

static_assert(TG_NAME_MAX <= TG_DATAPATH_NAME_MAX && TG_AMOUNT_MAX <= TG_DATAPATH_MAX_AMOUNT &&
                  TG_TENANTS_MAX <= TG_DATAPATH_MAX_TENANTS,
              "the datapath must accept every valid policy");

static struct tg_datapath_limits get_limits(const struct tg_policy_object *object,
                                            const struct tg_policy_object *plan)
{
    static const struct {
        enum tg_field rate, burst;
    } fields[TG_RATE_COUNT] = {
        [TG_PACKET_RATE] = {TG_F_PACKET_RATE, TG_F_PACKET_BURST},
        [TG_BYTE_RATE] = {TG_F_BYTE_RATE, TG_F_BYTE_BURST},
        [TG_CONNECTION_RATE] = {TG_F_CONNECTION_RATE, TG_F_CONNECTION_BURST},
        [TG_EGRESS_RATE] = {TG_F_EGRESS_RATE, TG_FIELD_COUNT},
    };
    struct tg_datapath_limits limits = {
        .mode = tg_object_get_effective(object, plan, TG_F_MODE)->number,
        .max_connections = tg_object_get_effective(object, plan, TG_F_MAX_CONNECTIONS)->number,
    };

    for (int i = 0; i < TG_RATE_COUNT; i++) {
        const struct tg_value *rate = tg_object_get_effective(object, plan, fields[i].rate);
        bool has_burst = rate->text && fields[i].burst != TG_FIELD_COUNT;

        limits.rates[i] = (struct tg_datapath_rate){
            rate->number, rate->period_s ?: 1,
            has_burst ? tg_object_get_effective(object, plan, fields[i].burst)->number : TG_UNSET};
    }
    return limits;
}

static struct tg_datapath_host *create_host(const struct tg_policy_object *object)
{
    const struct tg_value *shared = tg_object_get(object, TG_F_SHARED_SOURCES);
    struct tg_datapath_host host = {get_limits(object, NULL), shared->prefixes, shared->count,
                                    tg_object_get_number(object, TG_F_IDLE_TIMEOUT)};

    return g_memdup2(&host, sizeof(host));
}

struct tg_datapath_change *tg_kernel_policy_new(const struct tg_policy *policy,
                                                const struct tg_change *change)
{
    g_autoptr(GPtrArray) affected =
        change ? tg_policy_list_affected_tenants(policy, change) : tg_policy_list(policy, TG_TENANT);
    struct tg_datapath_change *result = g_new0(struct tg_datapath_change, 1);
    struct tg_datapath_tenant *tenants = g_new(struct tg_datapath_tenant, affected->len);
    const char **removed = g_new(const char *, change ? change->edits->len : 0);

    for (guint i = 0; i < affected->len; i++) {
        const struct tg_policy_object *tenant = affected->pdata[i];
        const struct tg_value *match = tg_object_get(tenant, TG_F_MATCH),
                              *ports = tg_object_get(tenant, TG_F_PORTS);

        tenants[i] = (struct tg_datapath_tenant){
            tenant->name,    get_limits(tenant, tg_policy_get_plan(policy, tenant)),
            match->prefixes, match->count,
            ports->ports,    ports->count};
    }
    for (guint i = 0; change && i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);

        if (edit->kind == TG_TENANT && !edit->after)
            removed[result->removed_count++] = edit->name;
    }
    if (!change || g_hash_table_size(change->names[TG_HOST]))
        result->host = create_host(tg_policy_get_host(policy));
    result->tenants = tenants;
    result->tenant_count = affected->len;
    result->removed_names = removed;
    return result;
}

void tg_kernel_policy_free(struct tg_datapath_change *kernel_policy)
{
    g_free((void *)kernel_policy->host);
    g_free((void *)kernel_policy->tenants);
    g_free((void *)kernel_policy->removed_names);
    g_free(kernel_policy);
}
