#include "agent/metering/flow_binder.h"

#include "agent/admission/precheck.h"

#define PROXY_SHARE_WEIGHT (1.0 / 16) /* of the latest request in the moving average */

struct tg_flow_binder {
    struct tg_admission *admission;
    struct tg_datapath *datapath;
    struct tg_proxy_stats proxy_stats;
};

struct tg_flow_binder *tg_flow_binder_new(struct tg_admission *admission, struct tg_datapath *datapath)
{
    return g_memdup2(&(struct tg_flow_binder){admission, .datapath = datapath},
                     sizeof(struct tg_flow_binder));
}

void tg_flow_binder_free(struct tg_flow_binder *binder)
{
    g_free(binder);
}

const struct tg_proxy_stats *tg_flow_binder_get_proxy_stats(const struct tg_flow_binder *binder)
{
    return &binder->proxy_stats;
}

static void update_proxy_stats(struct tg_proxy_stats *stats, const struct tg_parsed_request *parsed,
                               const struct tg_endpoint *peer)
{
    bool via_proxy = parsed->proxied || parsed->forwarded;

    stats->share += (via_proxy - stats->share) * PROXY_SHARE_WEIGHT;
    if (via_proxy)
        *stats = (struct tg_proxy_stats){stats->share, *peer, parsed->proxied};
}

static void refuse_connection(struct tg_account *account, struct tg_binding_refusal cause,
                              struct tg_refusal *refusal)
{
    enum tg_field field = cause.dimension == TG_MAX_CONNECTIONS ? TG_F_MAX_CONNECTIONS : TG_F_CONNECTION_RATE;
    const struct tg_value *limit = tg_account_get_field(account, field);

    tg_refuse(refusal, TG_RATE_LIMITED, TG_SCOPE_TENANT, tg_fields[field].name,
              "this connection exceeds the tenant's %s of %s; reuse an open connection",
              tg_fields[field].name, limit->text ?: "0");
    refusal->suggestion = "reuse_connections";
    refusal->retry_after_ms = limit->number ? cause.retry_after / TG_MILLISECOND + 1 : 0;
}

bool tg_flow_binder_bind(struct tg_flow_binder *binder, const struct tg_parsed_request *parsed,
                         struct tg_now now, struct tg_admission_result *result)
{
    const struct tg_endpoint *peer = parsed->peer.port ? &parsed->peer : &parsed->client;
    struct tg_account *account =
        peer->port ? tg_admission_find_tenant(binder->admission, &parsed->request) : NULL;

    if (!account)
        return true;
    update_proxy_stats(&binder->proxy_stats, parsed, peer);
    if (parsed->proxied)
        return true;

    struct tg_binding binding = {
        .tenant = account->name,
        .client = peer,
        .server = parsed->server.port ? &parsed->server : NULL,
        .connection_id = parsed->connection_id,
        .flags = (parsed->peer.port ? TG_BIND_DEDICATED : 0) |
                 (tg_retry_storm_is_active(&account->retry_storm, now.mono) ? TG_BIND_RETRY_STORM : 0),
    };
    struct tg_binding_refusal cause;

    if (tg_datapath_bind_flow(binder->datapath, &binding, &cause))
        return true;
    result->labels.tenant = account->name;
    refuse_connection(account, cause, &result->refusal);
    tg_admission_record_connection_refusal(binder->admission, account, &result->refusal, now);
    return false;
}
