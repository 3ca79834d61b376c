// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The flow table and the counts derived from it. Every flow state transition is made here. */
#pragma once

#include "bpf/conntrack/flow_filter.h"
#include "bpf/conntrack/syn_cookie.h"
#include "bpf/limit/source_limits.h"

#define TG_FLOW_CLOSED (TG_FLOW_SERVER_FIN | TG_FLOW_SERVER_FIN_ACKED | TG_FLOW_CLIENT_FIN_ACKED)
#define TG_PHASE(phase) (1 << TG_FLOW_##phase)
#define TG_HANDSHAKE_PHASES (TG_PHASE(OPENING) | TG_PHASE(HANDSHAKE_EXPIRED))
#define TG_TRANSIENT_PHASES (TG_HANDSHAKE_PHASES | TG_PHASE(RESET))
#define TG_ALL_PHASES (TG_TRANSIENT_PHASES | TG_PHASE(OPEN))

/* Linux 6.1 accepts a map key on the stack, but not in memory passed to a global function. */
static __always_inline struct tg_flow *tg_flow_find(const struct tg_tuple *tuple)
{
    struct tg_tuple key = *tuple;

    return bpf_map_lookup_elem(&flows, &key);
}

/* The same for a `tuple` in a map value, with its `hash`. Cheaper if there is no such flow. */
static __always_inline struct tg_flow *tg_flow_find_filtered(const struct tg_tuple *tuple, __u64 hash)
{
    return tg_filter_lookup(hash) == TG_FILTER_ABSENT ? NULL : bpf_map_lookup_elem(&flows, tuple);
}

/* Cache the slot of `packet` in the flow filter, unless the packets of `flow` need tracking. A transition
 * clears the cached slot; the second read of the state catches a concurrent one. */
static __always_inline void tg_flow_cache_slot(const struct tg_flow *flow, union tg_flow_state state,
                                               const struct tg_packet *packet)
{
    __u64 hash = tg_hash_tuple(&packet->tuple);

    if (state.phase != TG_FLOW_OPEN ||
        (state.flags & (TG_FLOW_SERVER_FIN | TG_FLOW_SERVER_FIN_ACKED)) == TG_FLOW_SERVER_FIN)
        return;
    tg_filter_update(hash, tg_make_filter_value(packet->slot, packet->epoch));
    if (READ_ONCE(flow->state.word) != state.word)
        tg_filter_update(hash, TG_FILTER_NEEDS_LOOKUP);
}

/* Returns 1 if the flow's phase is in the mask `phases`, else 0. */
static __always_inline int tg_is_in_phase(union tg_flow_state flow, __u32 phases)
{
    return phases >> flow.phase & 1;
}

static __always_inline __s64 tg_get_connection_count(__u32 index)
{
    const struct tg_limiter_state *limiter = tg_array_lookup(&accounts, index);

    return limiter ? READ_ONCE(limiter->connection_count) : 0;
}

static __always_inline __u32 tg_add_connections(__u32 index, __s64 change)
{
    struct tg_limiter_state *limiter = tg_array_lookup(&accounts, index);

    return limiter ? __sync_fetch_and_add(&limiter->connection_count, change) + change : 0;
}

static __always_inline __u32 tg_add_tenant_connections(__u32 limiter, __s64 change)
{
    if (limiter < TG_SOURCE_LIMITER_COUNT)
        tg_add_connections(TG_SLOT_LIMITER(TG_SLOT_DEFAULT), change);
    return tg_add_connections(limiter, change);
}

/* The connection counts after a transition; 0 for a count that it did not increment. */
union tg_connection_counts {
    long word;
    struct {
        __s32 tenant, host;
    };
};

/* Update every count for a transition between two tg_flow_state words. Returns a union
 * tg_connection_counts. */
TG_GLOBAL_FUNC long tg_flow_recount(__u64 from_word, __u64 to_word)
{
    union tg_flow_state from = {from_word}, to = {to_word};
    __s64 host = tg_is_in_phase(to, TG_PHASE(OPEN)) - tg_is_in_phase(from, TG_PHASE(OPEN));
    __s64 transient = tg_is_in_phase(to, TG_TRANSIENT_PHASES) - tg_is_in_phase(from, TG_TRANSIENT_PHASES);
    struct tg_shared_state *shared = tg_array_lookup(&state, 0);
    union tg_connection_counts counts = {};

    if (from.limiter != to.limiter || host) {
        if (to.phase == TG_FLOW_OPEN)
            counts.tenant = tg_add_tenant_connections(to.limiter, 1);
        if (from.phase == TG_FLOW_OPEN)
            tg_add_tenant_connections(from.limiter, -1);
    }
    if (host)
        counts.host = tg_add_connections(TG_SLOT_LIMITER(TG_SLOT_HOST), host) * (host > 0);
    if (transient && shared)
        __sync_fetch_and_add(&shared->transient_flow_count, transient);
    return counts.word;
}

/* A flow state transition. Fields that it does not name are unchanged. */
struct tg_flow_transition {
    __u32 from_phases; /* mask of the phases that it applies to */
    __u32 limiter;     /* the new limiter, if `reassign` */
    enum tg_flow_phase to_phase;
    bool keep_phase, reassign;
    __u8 set_flags, clear_flags;
    __u8 padding[3]; /* the verifier requires every byte to be initialised */
};

#define TG_STALE (-1)
#define TG_UNLIMITED_COUNT 0x7fffffff

/* Apply `transition`, and delete the flow if that ends it. Returns a union tg_connection_counts, or
 * TG_STALE if the flow is in another phase. */
TG_GLOBAL_FUNC long tg_flow_apply_transition(struct tg_flow *flow, const struct tg_tuple *tuple,
                                             const struct tg_flow_transition *transition)
{
    if (!flow || !tuple || !transition)
        return TG_STALE;

    __u64 hash = tg_hash_tuple(tuple);

#pragma unroll
    for (int attempt = 0; attempt < 4; attempt++) {
        union tg_flow_state from = {READ_ONCE(flow->state.word)}, to = from;

        /* The hash map reuses elements immediately, so `flow` may now belong to another tuple. */
        if (!tg_is_in_phase(from, transition->from_phases) || from.filter_index != tg_get_filter_index(hash))
            break;
        to.flags = (from.flags & ~transition->clear_flags) | transition->set_flags;
        to.limiter = transition->reassign ? transition->limiter : from.limiter;
        to.phase = (to.flags & TG_FLOW_CLOSED) == TG_FLOW_CLOSED ? TG_FLOW_DELETED
                   : transition->keep_phase                      ? from.phase
                                                                 : transition->to_phase;
        if (__sync_val_compare_and_swap(&flow->state.word, from.word, to.word) != from.word)
            continue;
        if (to.phase == TG_FLOW_DELETED) {
            struct tg_tuple key = *tuple;

            bpf_map_delete_elem(&flows, &key);
            tg_filter_remove(hash);
            /* The server may keep the tuple in TIME-WAIT, which only a real SYN can replace. */
            if (to.flags & TG_FLOW_SERVER_FIN)
                tg_add_proven_syn(hash, TG_ANY_SEQ);
        } else if (from.phase == TG_FLOW_OPEN) {
            tg_filter_update(hash, TG_FILTER_NEEDS_LOOKUP);
        }
        return tg_flow_recount(from.word, to.word);
    }
    return TG_STALE;
}

static __always_inline long tg_flow_set_phase(struct tg_flow *flow, const struct tg_tuple *tuple, __u32 from,
                                              enum tg_flow_phase to)
{
    return tg_flow_apply_transition(flow, tuple,
                                    &(struct tg_flow_transition){.from_phases = from, .to_phase = to});
}

static __always_inline void tg_flow_set_flags(struct tg_flow *flow, const struct tg_tuple *tuple, __u8 flags)
{
    tg_flow_apply_transition(
        flow, tuple,
        &(struct tg_flow_transition){.from_phases = TG_PHASE(OPEN), .keep_phase = true, .set_flags = flags});
}

/* The server is still sending, so ignore all further unverified resets from the client. */
static __always_inline void tg_flow_distrust_resets(struct tg_flow *flow)
{
    flow->unverified_reset_at = flow->client_end = 0;
    flow->distrust_resets = true;
}

/* Count a flow with `flow_state` and `hash` before it is inserted. Returns a union tg_connection_counts. */
static __always_inline long tg_flow_begin_insert(union tg_flow_state flow_state, __u64 hash)
{
    tg_filter_insert(hash);
    return tg_flow_recount((union tg_flow_state){.limiter = flow_state.limiter}.word, flow_state.word);
}

/* Undo that, because the table is full or already has the tuple. */
static __always_inline void tg_flow_abort_insert(union tg_flow_state flow_state, __u64 hash)
{
    tg_filter_remove(hash);
    tg_flow_recount(flow_state.word, (union tg_flow_state){.limiter = flow_state.limiter}.word);
}

/* The eighths of the capacity for transient flows that each kind may fill. */
enum tg_transient_limit {
    TG_KEEP_ENDED = 5, /* reset connections and expired handshakes */
    TG_ANY_SYN = 6,
    TG_PROVEN_UNMATCHED_SYN = 7,
    TG_PROVEN_TENANT_SYN = 8,
};

static __always_inline bool tg_has_transient_capacity(enum tg_transient_limit limit)
{
    const struct tg_shared_state *shared = tg_array_lookup(&state, 0);

    return shared && READ_ONCE(shared->transient_flow_count) * 8 <
                         (__s64)TG_MAX_TRANSIENT_FLOWS(load_config.max_flows) * limit;
}

/* The limiter that counts a flow from `client`, classified as `slot`. */
static __always_inline __u32 tg_get_flow_limiter(__u32 slot, const struct tg_address *client)
{
    const struct tg_kernel_limits *unmatched = tg_get_limits(TG_SLOT_DEFAULT);

    if (slot == TG_SLOT_DEFAULT && unmatched && unmatched->max_connections != TG_NO_LIMIT)
        return tg_get_source_limiter(tg_get_source_key(client), TG_VERIFIED);
    return TG_SLOT_LIMITER(tg_get_counted_slot(slot));
}

/* Record the server's address and port, so that a flow can be found by its client alone. */
TG_GLOBAL_FUNC int tg_record_server(const struct tg_tuple *tuple)
{
    if (!tuple)
        return 0;

    struct tg_tuple key = {.server = tuple->server, .server_port = tuple->server_port};

    if (!bpf_map_lookup_elem(&servers, &key))
        bpf_map_update_elem(&servers, &key, &(__u8){}, BPF_NOEXIST);
    return 0;
}

/* Add a connection whose handshake was not seen. It is never refused, even over max_connections. */
static __always_inline bool tg_flow_adopt(const struct tg_tuple *tuple, struct tg_flow *flow)
{
    if (flow->state.phase == TG_FLOW_OPEN &&
        tg_get_connection_count(TG_SLOT_LIMITER(TG_SLOT_HOST)) >= load_config.max_flows) {
        TG_INCREMENT_COUNTER(untracked_connections);
        return false;
    }
    if (!flow->opened_at) {
        flow->opened_at = flow->seen_at = bpf_jiffies64();
        TG_INCREMENT_COUNTER(adopted_connections);
    }
    tg_record_server(tuple);

    struct tg_tuple key = *tuple;
    __u64 hash = tg_hash_tuple(tuple);

    flow->state.filter_index = tg_get_filter_index(hash);
    tg_flow_begin_insert(flow->state, hash);
    if (!bpf_map_update_elem(&flows, &key, flow, BPF_NOEXIST))
        return true;
    tg_flow_abort_insert(flow->state, hash);
    return false;
}
