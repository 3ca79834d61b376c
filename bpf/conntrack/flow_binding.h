// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Binding a flow to the tenant whose calls it carries, unless it carries several tenants' calls. */
#pragma once

#include "bpf/conntrack/flows.h"
#include "bpf/limit/key_limits.h"
#include "bpf/parse/classify.h"

struct tg_client_search {
    struct tg_tuple tuple, match;
    __u64 match_count;
};

static long tg_try_server([[maybe_unused]] void *map, const struct tg_tuple *server,
                          [[maybe_unused]] void *value, struct tg_client_search *search)
{
    search->tuple.server = server->server;
    search->tuple.server_port = server->server_port;

    const struct tg_flow *flow = bpf_map_lookup_elem(&flows, &search->tuple);

    if (flow && flow->state.phase == TG_FLOW_OPEN) {
        search->match = search->tuple;
        search->match_count++;
    }
    return 0;
}

/* Unbind `flow`, and count it under `slot`, its classification result. */
TG_GLOBAL_FUNC int tg_flow_reassign(struct tg_flow *flow, const struct tg_tuple *tuple, __u32 slot)
{
    if (!flow || !tuple)
        return 0;

    struct tg_flow_transition transition = {.from_phases = TG_ALL_PHASES,
                                            .keep_phase = true,
                                            .clear_flags = TG_FLOW_BOUND | TG_FLOW_DEDICATED,
                                            .reassign = true,
                                            .limiter = tg_get_flow_limiter(slot, &tuple->client)};

    if (flow->state.limiter != transition.limiter || flow->state.flags & TG_FLOW_BOUND)
        tg_flow_apply_transition(flow, tuple, &transition);
    return 0;
}

/* A tenant that may send nothing is never bound: it would block other tenants on a proxy's connection. */
static __always_inline bool tg_is_bindable(const struct tg_kernel_limits *slot_limits)
{
    const struct tg_kernel_rate *packets = &slot_limits->rates[TG_PACKET_RATE],
                                *bytes = &slot_limits->rates[TG_BYTE_RATE];

    return slot_limits->mode != TG_SUSPENDED && packets->per_hour && packets->burst && bytes->per_hour &&
           bytes->burst;
}

/* Whether a flow classified as `slot` can be bound. `dedicated`: it has only one client. */
static __always_inline bool tg_is_bindable_slot(__u32 slot, bool dedicated)
{
    return slot == TG_SLOT_DEFAULT || (dedicated && slot == TG_SLOT_SHARED);
}

/* Bind the flow of `tuple` to `slot`, if its source is unmatched and not known to be shared. With
 * `check_limits`, returns the result of tg_check_key_limits for a new binding, and binds only if that is 0.
 */
TG_GLOBAL_FUNC long tg_flow_bind(const struct tg_tuple *tuple, __u32 slot, __u32 bind_flags,
                                 bool check_limits)
{
    const struct tg_kernel_limits *slot_limits = tg_get_limits(slot);
    struct tg_flow *flow = tuple ? tg_flow_find(tuple) : NULL;
    bool dedicated = bind_flags & TG_BIND_DEDICATED;

    if (!flow || !slot_limits || slot < TG_SLOT_FIRST_TENANT || flow->state.phase != TG_FLOW_OPEN ||
        !tg_is_bindable_slot(tg_classify_tuple(tuple), dedicated))
        return 0;

    __u64 source = tg_get_source_key(&tuple->client), now = bpf_jiffies64();
    bool bound = flow->state.flags & TG_FLOW_BOUND;

    if (flow->state.flags & TG_FLOW_POOLED || (!dedicated && tg_is_shared_source(source)) ||
        (bound && flow->state.limiter != TG_SLOT_LIMITER(slot))) {
        tg_flow_set_flags(flow, tuple, TG_FLOW_POOLED);
        if (!dedicated && bpf_map_update_elem(&shared_sources, &source, &now, BPF_ANY))
            TG_INCREMENT_COUNTER(shared_table_full);
        return tg_flow_reassign(flow, tuple, TG_SLOT_SHARED);
    }
    if (bind_flags & TG_BIND_RETRY_STORM && !dedicated)
        tg_record_retry_storm(source, slot, slot_limits->generation);
    if (bound || !tg_is_bindable(slot_limits))
        return 0;

    long refusal = check_limits ? tg_check_key_limits(slot, false) : 0;

    if (refusal)
        return refusal;
    flow->generation = slot_limits->generation;
    tg_flow_apply_transition(
        flow, tuple,
        &(struct tg_flow_transition){.from_phases = TG_PHASE(OPEN),
                                     .keep_phase = true,
                                     .set_flags = TG_FLOW_BOUND | (dedicated ? TG_FLOW_DEDICATED : 0),
                                     .reassign = true,
                                     .limiter = TG_SLOT_LIMITER(slot)});
    return 0;
}

/* Behind DNAT the server's address differs from that on the wire, so search by client. Sets `tuple` to
 * that of the client's flow, and returns true if there is exactly one. */
TG_GLOBAL_FUNC int tg_find_tuple_by_client(struct tg_tuple *tuple)
{
    if (!tuple)
        return false;

    /* `padding` is a zero unknown to the verifier, which would otherwise explore the loop for each count. */
    struct tg_client_search search = {.tuple = *tuple, .match_count = tuple->padding};

    if (bpf_map_lookup_elem(&flows, &search.tuple))
        return true;
    bpf_for_each_map_elem(&servers, tg_try_server, &search, 0);
    *tuple = search.match;
    return search.match_count == 1;
}
