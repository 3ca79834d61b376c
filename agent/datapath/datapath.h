/*
 * The agent's interface to the kernel: loads and attaches the BPF programs, writes limits, reads counters and
 * flows. Tenants are identified by name. Call every function on the event loop's thread.
 */
#pragma once

#include "agent/datapath/types.h"

struct tg_datapath;

/* The `dimension` label of each enum tg_kernel_dimension, such as "packet_rate". */
extern const char *const tg_kernel_dimension_names[TG_KERNEL_DIMENSION_COUNT];

/*
 * Start enforcing `policy`, which has the host and every tenant. Programs that a previous agent pinned are
 * replaced atomically, and their counters are kept. On failure the kernel's state is unchanged.
 */
[[nodiscard]] int tg_datapath_open(const struct tg_datapath_options *options,
                                   const struct tg_datapath_change *policy, struct event_base *loop,
                                   struct tg_datapath **result, struct tg_error *err);

/* Free `datapath`, which may be NULL. The pinned programs keep enforcing. */
void tg_datapath_close(struct tg_datapath *datapath);

/*
 * Two-phase policy change, so that the store can commit in between. Only prepare can fail; packets and the
 * other functions use the old policy until commit. A successful prepare needs one commit or abort.
 */
[[nodiscard]] int tg_datapath_prepare(struct tg_datapath *datapath, const struct tg_datapath_change *change,
                                      struct tg_error *err);
void tg_datapath_commit(struct tg_datapath *datapath);
void tg_datapath_abort(struct tg_datapath *datapath);

/*
 * Multiply the ingress rates and bursts of `tenant` by `rate_scale`, in (0, 1]. The kernel restores the
 * configured ones after `duration`; a `rate_scale` of 1 restores them now.
 */
void tg_datapath_scale_rates(struct tg_datapath *datapath, const char *tenant, double rate_scale,
                             bool retry_storm, tg_time duration);

struct tg_datapath_stats {
    struct {
        double per_second, burst; /* after scaling; negative if unlimited */
    } effective_rates[TG_RATE_COUNT];
    int64_t connection_count;
    uint64_t passed_packets, passed_bytes, egress_bytes;
    uint64_t limit_hits[TG_KERNEL_DIMENSION_COUNT][2]; /* by mode: enforce, observe */
    uint64_t
        unverified_hits[TG_KERNEL_DIMENSION_COUNT]; /* the enforced hits by SYNs, stray segments and UDP */
    uint64_t answered_syns;                         /* with a SYN cookie or a challenge */
};

/* Read the stats of `tenant`, or of the host if it is NULL. Returns false for an unknown tenant. */
bool tg_datapath_get_stats(struct tg_datapath *datapath, const char *tenant, struct tg_datapath_stats *stats);

struct tg_datapath_flow {
    struct tg_endpoint client, server;
    const char *tenant;
    const char *state; /* "opening", "open" or "closing" */
    bool bound;        /* by tg_datapath_bind_flow, not matched by prefix or port */
    tg_time age, idle;
};

/* Call `visit` for each flow of `tenant`, or of all tenants if it is NULL, until it returns false. */
[[nodiscard]] int tg_datapath_list_flows(struct tg_datapath *datapath, const char *tenant,
                                         bool (*visit)(const struct tg_datapath_flow *flow, void *context),
                                         void *context, struct tg_error *err);

struct tg_binding {
    const char *tenant;
    const struct tg_endpoint *client, *server; /* as on the wire; `server` may be NULL */
    int64_t connection_id;                     /* distinguishes connections that reuse a port; 0 if unknown */
    uint32_t flags;                            /* TG_BIND_* */
};

struct tg_binding_refusal {
    int dimension; /* TG_CONNECTION_RATE or TG_MAX_CONNECTIONS */
    tg_time retry_after;
};

/*
 * Charge a connection to its tenant, unless tenants may share it. Returns false, with `refusal`, if a limit
 * of the tenant refuses the connection. Successes are cached, so this can be called for every reserve.
 */
bool tg_datapath_bind_flow(struct tg_datapath *datapath, const struct tg_binding *binding,
                           struct tg_binding_refusal *refusal);

/* Have the event loop call `handler` for each sample: at most about 100 a second. */
void tg_datapath_set_sample_handler(struct tg_datapath *datapath,
                                    void (*handler)(const struct tg_drop_sample *sample, void *context),
                                    void *context);

struct tg_datapath_info {
    const struct tg_interface_status *interfaces; /* valid until the next event loop iteration */
    size_t interface_count;
    uint32_t tenant_count, max_tenants;
    uint32_t flow_count, max_flows;
    struct {
        const char *name; /* a valid metric label */
        uint64_t value;
    } counters[sizeof(struct tg_global_counters) / sizeof(uint64_t)];
    size_t counter_count;
};

void tg_datapath_get_status(struct tg_datapath *datapath, struct tg_datapath_info *status);

/* Detach from `interface`, or from all if it is NULL, until the agent restarts. Returns the count or -errno.
 */
[[nodiscard]] int tg_datapath_detach(struct tg_datapath *datapath, const char *interface,
                                     struct tg_error *err);
