// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Handlers of the agent's requests. Running them in BPF keeps one implementation of every state change. */
#pragma once

#include "bpf/conntrack/flow_gc.h"

TG_GLOBAL_FUNC int tg_rebase_slot(__u32 slot, bool fill)
{
    const struct tg_kernel_limits *slot_limits = tg_get_limits(slot);
    __u64 now_ns = bpf_ktime_get_ns();

    for (int dimension = 0; slot_limits && dimension < TG_RATE_COUNT; dimension++) {
        struct tg_kernel_rate rate = *tg_get_effective_rate(slot_limits, dimension, now_ns);

        if (fill)
            rate.per_hour = TG_NO_LIMIT;
        tg_bucket_rebase(TG_SLOT_LIMITER(slot) * TG_RATE_COUNT + dimension, &rate, now_ns);
        tg_bucket_rebase((TG_SLOT_LIMITER(slot) + TG_UNVERIFIED) * TG_RATE_COUNT + dimension, &rate, now_ns);
    }
    return 0;
}

static __always_inline long tg_reset_slot(__u32 slot, __u16 generation)
{
    struct tg_slot_counters *slot_counters = tg_array_lookup(&counters, slot);
    __u64 *verified_drop = tg_get_tenant_drop(TG_SLOT_LIMITER(slot)),
          *unverified_drop = tg_get_tenant_drop(TG_SLOT_LIMITER(slot) + TG_UNVERIFIED);

    if (!slot_counters || !verified_drop || !unverified_drop)
        return -ENOENT;
    *verified_drop = *unverified_drop = 0;
    *slot_counters = (struct tg_slot_counters){.generation = generation};
    return tg_rebase_slot(slot, true);
}

TG_GLOBAL_FUNC int tg_import_counters(struct xdp_md *ctx, __u32 slot)
{
    struct tg_slot_counters *slot_counters = tg_array_lookup(&counters, slot);
    __u64 extra[TG_KERNEL_COUNTER_COUNT];

    if (!slot_counters ||
        bpf_xdp_load_bytes(ctx, offsetof(struct tg_kernel_message, view.counters), extra, sizeof(extra)))
        return -EINVAL;
    for (int i = 0; i < TG_KERNEL_COUNTER_COUNT; i++)
        __sync_fetch_and_add(&slot_counters->values[i], extra[i]);
    return 0;
}

static __always_inline long tg_reply_with_view(struct xdp_md *ctx, __u32 slot)
{
    struct tg_tenant_view *view = tg_array_lookup(&tenants, slot);

    if (!view)
        return -ENOENT;
    tg_publish_view(slot);
    return bpf_xdp_store_bytes(ctx, offsetof(struct tg_kernel_message, view), view, sizeof(*view));
}

/* Apply TG_KERNEL_ADOPT_FLOW, except for its binding. */
TG_GLOBAL_FUNC int tg_adopt_requested_flow(struct xdp_md *ctx, const struct tg_tuple *tuple)
{
    struct tg_flow flow;

    if (!tuple || bpf_xdp_load_bytes(ctx, offsetof(struct tg_kernel_request, flow), &flow, sizeof(flow)))
        return 0;

    struct tg_flow *existing = tg_flow_find(tuple);
    __u32 slot = tg_classify_tuple(tuple);

    if (existing && flow.state.phase == TG_FLOW_OPEN)
        tg_flow_set_phase(existing, tuple, TG_TRANSIENT_PHASES, TG_FLOW_OPEN);
    if (!existing && slot) {
        flow.state.flags &= ~(TG_FLOW_BOUND | TG_FLOW_DEDICATED);
        flow.state.limiter = tg_get_flow_limiter(slot, &tuple->client);
        flow.has_syn_ack = flow.has_server_ack; /* absent from layout 1 */
        tg_flow_adopt(tuple, &flow);
    }
    return 0;
}

/* Copy the field `name` of the request in `ctx` to the variable `value`, or from it. */
#define TG_LOAD_FIELD(ctx, name, value)                                                                      \
    bpf_xdp_load_bytes(ctx, offsetof(struct tg_kernel_request, name), &(value), sizeof(value))
#define TG_STORE_FIELD(ctx, name, value)                                                                     \
    bpf_xdp_store_bytes(ctx, offsetof(struct tg_kernel_request, name), &(value), sizeof(value))

/* Apply TG_KERNEL_CONFIRM_FLOW or TG_KERNEL_DELETE_FLOW. */
static __always_inline int tg_reconcile_flow(struct xdp_md *ctx, const struct tg_tuple *tuple,
                                             enum tg_kernel_op op)
{
    struct tg_flow *flow = bpf_map_lookup_elem(&flows, tuple);
    __u64 seen_at;
    __u32 unverified_reset_at;

    if (!flow || TG_LOAD_FIELD(ctx, flow.seen_at, seen_at) ||
        TG_LOAD_FIELD(ctx, flow.unverified_reset_at, unverified_reset_at))
        return 0;
    if (op == TG_KERNEL_CONFIRM_FLOW) {
        flow->confirmed_at = bpf_jiffies64() | 1;
        if (flow->unverified_reset_at && flow->unverified_reset_at == unverified_reset_at)
            tg_flow_distrust_resets(flow);
    } else if (flow->seen_at == seen_at) {
        tg_flow_set_phase(flow, tuple, TG_ALL_PHASES, TG_FLOW_DELETED);
    }
    return 0;
}

TG_GLOBAL_FUNC int tg_handle_flow_request(struct xdp_md *ctx, __u32 op, __u32 slot)
{
    struct tg_tuple tuple;
    union tg_flow_state flow_state;
    __u64 bind_flags;

    if (TG_LOAD_FIELD(ctx, tuple, tuple) || TG_LOAD_FIELD(ctx, flow.state, flow_state) ||
        TG_LOAD_FIELD(ctx, bind_flags, bind_flags))
        return -EINVAL;
    if (op == TG_KERNEL_ADOPT_FLOW) {
        tg_adopt_requested_flow(ctx, &tuple);
        return tg_flow_bind(&tuple, slot, flow_state.flags & TG_FLOW_DEDICATED ? TG_BIND_DEDICATED : 0,
                            false);
    }
    if (op != TG_KERNEL_BIND_FLOW)
        return tg_reconcile_flow(ctx, &tuple, op);

    __u64 refusal = tg_find_tuple_by_client(&tuple) ? tg_flow_bind(&tuple, slot, bind_flags, true) : 0;
    __u64 retry_after_ns = refusal >> 8;

    TG_STORE_FIELD(ctx, retry_after_ns, retry_after_ns);
    return refusal & 0xff;
}

/* Returns -errno, or the result of the request. Fields are loaded singly, to keep the stack small. */
static __always_inline long tg_handle_request(struct xdp_md *ctx)
{
    enum tg_kernel_op op;
    __u64 jiffies = bpf_jiffies64();
    __u32 slot;
    __u16 generation;

    if (TG_LOAD_FIELD(ctx, op, op) || TG_LOAD_FIELD(ctx, slot, slot) ||
        TG_LOAD_FIELD(ctx, flow.generation, generation))
        return -EINVAL;
    switch (op) {
    case TG_KERNEL_START_TIMER:
        return tg_start_timer();
    case TG_KERNEL_COLLECT_FLOWS:
        return tg_collect_garbage(true);
    case TG_KERNEL_GET_JIFFIES:
        return TG_STORE_FIELD(ctx, flow.seen_at, jiffies);
    case TG_KERNEL_PUBLISH:
        return tg_reply_with_view(ctx, slot);
    case TG_KERNEL_REFILL:
        return tg_rebase_slot(slot, false);
    case TG_KERNEL_RESET_SLOT:
        return tg_reset_slot(slot, generation);
    case TG_KERNEL_IMPORT_COUNTERS:
        return tg_import_counters(ctx, slot);
    case TG_KERNEL_BIND_FLOW:
    case TG_KERNEL_ADOPT_FLOW:
    case TG_KERNEL_CONFIRM_FLOW:
    case TG_KERNEL_DELETE_FLOW:
        return tg_handle_flow_request(ctx, op, slot);
    }
    return -EINVAL;
}
