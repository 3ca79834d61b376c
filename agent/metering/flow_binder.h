/*
 * Attributes a call's TCP connection to its tenant in the kernel, which then applies the tenant's packet and
 * connection limits to it. This is how a tenant that has only an API key gets those limits.
 */
#pragma once

#include "agent/admission/admission.h"
#include "agent/datapath/datapath.h"
#include "agent/metering/request_parser.h"

struct tg_flow_binder;

struct tg_flow_binder *tg_flow_binder_new(struct tg_admission *admission, struct tg_datapath *datapath);
void tg_flow_binder_free(struct tg_flow_binder *binder);

/*
 * Bind the connection of an authenticated request, before its call is admitted or refused. Returns false,
 * with a refusal in `result`, if the tenant's max_connections or connection_rate does not allow it.
 */
bool tg_flow_binder_bind(struct tg_flow_binder *binder, const struct tg_parsed_request *parsed,
                         struct tg_now now, struct tg_admission_result *result);

/* Evidence of a layer-7 proxy in front of the gateway. */
struct tg_proxy_stats {
    double share; /* of recent requests that were `proxied` or `forwarded`, from 0 to 1 */
    struct tg_endpoint last_proxy;
    bool trusted; /* the last such request was `proxied` */
};

const struct tg_proxy_stats *tg_flow_binder_get_proxy_stats(const struct tg_flow_binder *binder);
