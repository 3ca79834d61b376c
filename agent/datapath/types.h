/* The options, policy and result types that the files of the datapath share. */
#pragma once

#include "include/tollgate/maps.h"
#include "lib/base/address.h"
#include "lib/base/clock.h"
#include "lib/base/error.h"
#include "lib/base/number.h"

#include <glib.h>

struct event_base;

#define TG_DATAPATH_NAME_MAX (TG_NAME_SIZE - 1)   /* bytes in a tenant name */
#define TG_DATAPATH_MAX_TENANTS 1000000           /* upper bound of max_tenants */
#define TG_DATAPATH_MAX_FLOWS 16777216            /* upper bound of max_flows */
#define TG_DATAPATH_MAX_AMOUNT 1000000000000000LL /* upper bound of a rate's amount and burst */

enum tg_attach_mode {
    TG_ATTACH_AUTO,
    TG_ATTACH_XDP,
    TG_ATTACH_TC,
};

struct tg_datapath_options {
    char *const *interfaces;           /* NULL-terminated */
    const struct tg_port_range *ports; /* the protected ports */
    size_t port_count;
    enum tg_attach_mode attach_mode;
    const char *pin_dir;
    uint32_t max_tenants; /* excluding `default` */
    uint32_t max_flows;
};

struct tg_datapath_rate {
    int64_t amount; /* packets, bytes or connections per period; TG_UNSET for no limit */
    int64_t period_s;
    int64_t burst; /* TG_UNSET for the same as `amount` */
};

struct tg_datapath_limits {
    enum tg_mode mode;
    struct tg_datapath_rate rates[TG_RATE_COUNT];
    int64_t max_connections; /* TG_UNSET for no limit */
};

/* A tenant, with the fields inherited from its plan. "default" gets all unmatched sources. */
struct tg_datapath_tenant {
    const char *name;
    struct tg_datapath_limits limits;
    const struct tg_prefix *prefixes;
    size_t prefix_count;
    const struct tg_port_range *ports;
    size_t port_count;
};

struct tg_datapath_host {
    struct tg_datapath_limits limits;
    const struct tg_prefix *shared_sources;
    size_t shared_source_count;
    tg_time idle_timeout;
};

/* Tenants to create or replace, and tenants to remove. The datapath copies what it needs. */
struct tg_datapath_change {
    const struct tg_datapath_host *host; /* NULL if unchanged */
    const struct tg_datapath_tenant *tenants;
    size_t tenant_count;
    const char *const *removed_names;
    size_t removed_count;
};

/* Rates per second that are scaled in place of unset ones, for a tenant in a retry storm. */
#define TG_RETRY_STORM_PACKET_RATE 200
#define TG_RETRY_STORM_CONNECTION_RATE 20

/* A packet that exceeded a limit. */
struct tg_drop_sample {
    tg_time wall_time;
    const char *tenant;
    enum tg_kernel_dimension dimension;
    bool global;   /* the limit is the host's, not the tenant's */
    bool observed; /* counted, but passed */
    const char *protocol;
    struct tg_endpoint client, server;
};

struct tg_interface_status {
    const char *name;
    const char *ingress; /* "xdp", "tc", or "none" while it is missing or detached */
    const char *reason;  /* why `ingress` is not "xdp"; otherwise "" */
};
