/* The values that /metrics and `tollctl top` show for one tenant, from admission and the kernel. */
#pragma once

#include "agent/admission/admission.h"
#include "agent/datapath/datapath.h"

enum tg_tenant_metric {
    TG_OF_TENANT_SHARE,
    TG_OF_TENANT_DEBT,
    TG_OF_TENANT_IN_FLIGHT,
    TG_OF_TENANT_QUOTA,
    TG_OF_TENANT_USED,
    TG_OF_TENANT_HELD,
    TG_OF_TENANT_CALLS,
    TG_OF_TENANT_CHARGED,
    TG_OF_TENANT_INPUT,
    TG_OF_TENANT_OUTPUT,
    TG_OF_TENANT_CONNECTIONS,
    TG_OF_TENANT_PACKETS,
    TG_OF_TENANT_BYTES,
    TG_OF_TENANT_EGRESS,
    TG_OF_TENANT_UNVERIFIED_DROPS,
    TG_OF_TENANT_STATELESS_SYNS,
    TG_TENANT_METRIC_COUNT,
};

/* Fill `values`, with NAN where a metric does not apply, and append a struct tg_limit_hit to `limit_hits` for
 * each limit that has been hit. `datapath` may be NULL. */
void tg_read_tenant_metrics(struct tg_admission *admission, struct tg_datapath *datapath,
                            struct tg_account *account, struct tg_now now,
                            double values[TG_TENANT_METRIC_COUNT], GArray *limit_hits);

/* Append the hits of the host's kernel limits, which belong to no tenant. */
void tg_read_host_limit_hits(struct tg_datapath *datapath, GArray *limit_hits);
