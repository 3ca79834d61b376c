/* The tenants' metric families. A family's lines must be contiguous, so all tenants are first copied to a
 * snapshot. */
#include "agent/telemetry/render.h"
#include "agent/telemetry/tenant_metrics.h"

#define READ_STEP 8
#define WRITE_STEP 32

static const struct {
    const char *name, *help;
} families[TG_TENANT_METRIC_COUNT] = {
    [TG_OF_TENANT_SHARE] = {"tenant_share", "The factor on the tenant's kernel ingress rates."},
    [TG_OF_TENANT_DEBT] = {"tenant_debt_tokens", "Weighted tokens spent beyond the token_rate."},
    [TG_OF_TENANT_IN_FLIGHT] = {"tenant_calls_in_flight", "Calls running or queued."},
    [TG_OF_TENANT_QUOTA] = {"tenant_quota_tokens", "The period's quota, grants included."},
    [TG_OF_TENANT_USED] = {"tenant_used_tokens", "Weighted tokens charged in this period."},
    [TG_OF_TENANT_HELD] = {"tenant_held_tokens", "Weighted tokens held by calls in flight."},
    [TG_OF_TENANT_CALLS] = {"tenant_charged_calls_total", "Calls entered in the ledger."},
    [TG_OF_TENANT_CHARGED] = {"tenant_charged_tokens_total",
                              "Weighted tokens charged; refunds are not subtracted."},
    [TG_OF_TENANT_INPUT] = {"tenant_input_tokens_total", "Input tokens, unweighted."},
    [TG_OF_TENANT_OUTPUT] = {"tenant_output_tokens_total", "Output tokens, unweighted."},
    [TG_OF_TENANT_CONNECTIONS] = {"connections", "Open connections."},
    [TG_OF_TENANT_PACKETS] = {"passed_packets_total", "Packets passed to protected ports."},
    [TG_OF_TENANT_BYTES] = {"passed_bytes_total", "Bytes passed to protected ports."},
    [TG_OF_TENANT_EGRESS] = {"egress_bytes_total", "Bytes sent from protected ports."},
    [TG_OF_TENANT_UNVERIFIED_DROPS] = {"unverified_dropped_packets_total",
                                       "Dropped packets whose source may be forged."},
    [TG_OF_TENANT_STATELESS_SYNS] = {"answered_syns_total", "SYNs that got a stateless cookie or challenge."},
};

struct row {
    const char *name;
    guint hits_end; /* its limit hits start at the previous row's hits_end */
    double values[TG_TENANT_METRIC_COUNT];
};

struct tg_tenant_snapshot {
    guint account_count, count;
    GStringChunk *names; /* contiguous copies, for cache locality */
    GArray *limit_hits;
    guint host_hit_count; /* the host's are first in limit_hits */
    struct row rows[];
};

static struct tg_tenant_snapshot *new_snapshot(const struct tg_telemetry_sources *sources)
{
    guint account_count = tg_admission_get_accounts(sources->admission)->len;
    struct tg_tenant_snapshot *snapshot = g_malloc(sizeof(*snapshot) + account_count * sizeof(struct row));

    *snapshot =
        (struct tg_tenant_snapshot){account_count, .names = g_string_chunk_new(1 << 14),
                                    .limit_hits = g_array_new(false, false, sizeof(struct tg_limit_hit))};
    tg_read_host_limit_hits(sources->datapath, snapshot->limit_hits);
    snapshot->host_hit_count = snapshot->limit_hits->len;
    return snapshot;
}

void tg_tenant_snapshot_free(struct tg_tenant_snapshot *snapshot)
{
    g_string_chunk_free(snapshot->names);
    g_array_unref(snapshot->limit_hits);
    g_free(snapshot);
}

enum tg_render_next tg_render_snapshot_tenants(struct tg_renderer *renderer)
{
    const struct tg_telemetry_sources *sources = &renderer->telemetry->sources;
    struct tg_tenant_snapshot *snapshot = renderer->tenants = renderer->tenants ?: new_snapshot(sources);
    const GPtrArray *accounts = tg_admission_get_accounts(sources->admission);
    struct tg_now now = tg_now();

    for (guint end = MIN(renderer->item + READ_STEP, snapshot->account_count); renderer->item < end;
         renderer->item++) {
        struct tg_account *account = accounts->pdata[renderer->item];
        struct row *row = &snapshot->rows[snapshot->count];

        if (!account->tenant)
            continue;
        tg_read_tenant_metrics(sources->admission, sources->datapath, account, now, row->values,
                               snapshot->limit_hits);
        row->name = g_string_chunk_insert(snapshot->names, account->name);
        row->hits_end = snapshot->limit_hits->len;
        snapshot->count++;
    }
    return renderer->item < snapshot->account_count ? TG_RENDER_SAME_FAMILY : TG_RENDER_NEXT_SECTION;
}

static void write_limit_hits(struct tg_renderer *renderer, const char *tenant, guint first, guint end)
{
    for (guint i = first; i < end; i++) {
        const struct tg_limit_hit *hit =
            &g_array_index(renderer->tenants->limit_hits, struct tg_limit_hit, i);

        tg_expose(&renderer->out, hit->count, "tenant", tenant, "scope", tg_scope_names[hit->scope],
                  "dimension", hit->dimension, "mode",
                  tg_mode_names[hit->observed ? TG_OBSERVE : TG_ENFORCE]);
    }
}

enum tg_render_next tg_render_limit_hits(struct tg_renderer *renderer)
{
    const struct tg_tenant_snapshot *snapshot = renderer->tenants;

    if (renderer->item == 0) {
        tg_expose_family(&renderer->out, "limit_triggers_total",
                         "Packets and calls that a limit refused, or in observe mode would have.", NULL);
        write_limit_hits(renderer, "", 0, snapshot->host_hit_count);
    }
    for (guint end = MIN(renderer->item + READ_STEP, snapshot->count); renderer->item < end;
         renderer->item++) {
        const struct row *row = &snapshot->rows[renderer->item];

        write_limit_hits(renderer, row->name, renderer->item ? row[-1].hits_end : snapshot->host_hit_count,
                         row->hits_end);
    }
    return renderer->item < snapshot->count ? TG_RENDER_SAME_FAMILY : TG_RENDER_NEXT_SECTION;
}

enum tg_render_next tg_render_tenants(struct tg_renderer *renderer)
{
    const struct tg_tenant_snapshot *snapshot = renderer->tenants;

    if (renderer->family == TG_TENANT_METRIC_COUNT)
        return TG_RENDER_NEXT_SECTION;
    if (renderer->item == 0)
        tg_expose_family(&renderer->out, families[renderer->family].name, families[renderer->family].help,
                         NULL);
    for (guint end = MIN(renderer->item + WRITE_STEP, snapshot->count); renderer->item < end;
         renderer->item++) {
        const struct row *row = &snapshot->rows[renderer->item];

        tg_expose(&renderer->out, row->values[renderer->family], "tenant", row->name);
    }
    return renderer->item < snapshot->count ? TG_RENDER_SAME_FAMILY : TG_RENDER_NEXT_FAMILY;
}
