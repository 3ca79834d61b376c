#include "agent/telemetry/tenant_metrics.h"

#include <math.h>

static bool read_kernel_stats(struct tg_datapath *datapath, const char *tenant,
                              struct tg_datapath_stats *stats, GArray *limit_hits)
{
    if (!datapath || !tg_datapath_get_stats(datapath, tenant, stats))
        return false;
    for (int i = 0; i < TG_KERNEL_DIMENSION_COUNT; i++)
        for (int mode = TG_ENFORCE; mode <= TG_OBSERVE; mode++)
            if (stats->limit_hits[i][mode])
                g_array_append_vals(limit_hits,
                                    &(struct tg_limit_hit){tenant ? TG_SCOPE_TENANT : TG_SCOPE_GLOBAL,
                                                           mode == TG_OBSERVE, tg_kernel_dimension_names[i],
                                                           stats->limit_hits[i][mode]},
                                    1);
    return true;
}

/* Both the kernel and admission refuse a suspended tenant under `mode`; their counts form one series. */
static void merge_limit_hit(GArray *limit_hits, guint first, const struct tg_limit_hit *hit)
{
    for (guint i = first; i < limit_hits->len; i++) {
        struct tg_limit_hit *other = &g_array_index(limit_hits, struct tg_limit_hit, i);

        if (other->scope == hit->scope && other->observed == hit->observed &&
            strcmp(other->dimension, hit->dimension) == 0) {
            other->count += hit->count;
            return;
        }
    }
    g_array_append_vals(limit_hits, hit, 1);
}

void tg_read_tenant_metrics(struct tg_admission *admission, struct tg_datapath *datapath,
                            struct tg_account *account, struct tg_now now,
                            double values[TG_TENANT_METRIC_COUNT], GArray *limit_hits)
{
    struct tg_rate_scale scale = tg_admission_get_rate_scale(admission, account, now);
    const struct tg_period *period = tg_account_get_period(account, now.wall_ms);
    int64_t quota = tg_account_get_effective_quota(account, period);
    guint first = limit_hits->len;
    struct tg_datapath_stats stats;
    bool kernel = read_kernel_stats(datapath, account->name, &stats, limit_hits);

    for (uint32_t i = 0; i < account->limit_hit_count; i++)
        merge_limit_hit(limit_hits, first, &account->limit_hits[i]);
    values[TG_OF_TENANT_SHARE] = scale.factor;
    values[TG_OF_TENANT_DEBT] = tg_bucket_is_limited(&account->limiter.tokens) ? (double)scale.debt : NAN;
    values[TG_OF_TENANT_IN_FLIGHT] = account->limiter.in_flight;
    values[TG_OF_TENANT_QUOTA] = quota == TG_UNSET ? NAN : (double)quota;
    values[TG_OF_TENANT_USED] = period->balance.used;
    values[TG_OF_TENANT_HELD] = period->held;
    values[TG_OF_TENANT_CALLS] = account->settled_calls;
    values[TG_OF_TENANT_CHARGED] = account->settled_cost;
    values[TG_OF_TENANT_INPUT] = account->settled_input;
    values[TG_OF_TENANT_OUTPUT] = account->settled_output;
    values[TG_OF_TENANT_CONNECTIONS] = kernel ? (double)stats.connection_count : NAN;
    values[TG_OF_TENANT_PACKETS] = kernel ? (double)stats.passed_packets : NAN;
    values[TG_OF_TENANT_BYTES] = kernel ? (double)stats.passed_bytes : NAN;
    values[TG_OF_TENANT_EGRESS] = kernel ? (double)stats.egress_bytes : NAN;

    /* These two are omitted while 0, as they are for most tenants. */
    uint64_t unverified_drops = 0;

    for (int i = 0; kernel && i < TG_KERNEL_DIMENSION_COUNT; i++)
        unverified_drops += stats.unverified_hits[i];
    values[TG_OF_TENANT_UNVERIFIED_DROPS] = unverified_drops ? (double)unverified_drops : NAN;
    values[TG_OF_TENANT_STATELESS_SYNS] = kernel && stats.answered_syns ? (double)stats.answered_syns : NAN;
}

void tg_read_host_limit_hits(struct tg_datapath *datapath, GArray *limit_hits)
{
    read_kernel_stats(datapath, NULL, &(struct tg_datapath_stats){}, limit_hits);
}
