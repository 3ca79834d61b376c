// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Connection limits. Only the ACK that completes a handshake spends them, because a SYN may be forged. */
#pragma once

#include "bpf/cache/limit_hits.h"
#include "bpf/conntrack/flows.h"
#include "bpf/conntrack/translation.h"

#define TG_RESET_INTERVAL_NS (TG_NS_PER_SECOND / 1000) /* between the resets sent to one tenant */
#define TG_RESET_BURST 1000

/* The rate limits on SYNs that reach the stack. Completing the handshake refunds the last two. */
enum tg_syn_budget {
    TG_PROVEN_SYN_BUDGET, /* for each slot: SYNs that passed a challenge */
    TG_HOST_SYN_BUDGET,   /* for the host: any SYN */
    TG_KNOWN_SYN_BUDGET,  /* for each slot: SYNs that skip the challenge because their source is known */
};
#define TG_PROVEN_SYN_NS (TG_NS_PER_SECOND / 10000)
#define TG_PROVEN_SYN_BURST 1000
#define TG_HOST_SYN_NS (TG_NS_PER_SECOND / 250)
#define TG_HOST_SYN_BURST 1000
#define TG_KNOWN_SYN_NS (TG_NS_PER_SECOND / 10)
#define TG_KNOWN_SYN_BURST 50

static __always_inline struct tg_limiter_state *tg_get_syn_limiter(__u32 slot)
{
    return tg_array_lookup(&accounts, TG_SLOT_LIMITER(tg_get_counted_slot(slot)) + TG_UNVERIFIED);
}

/* Whether the source of `packet` has completed a handshake. Then records that it has if `completed`, or else
 * removes it: each handshake exempts one SYN, so that one address cannot use up the slot's budget. */
static __always_inline bool tg_exchange_known_source(const struct tg_packet *packet, bool completed)
{
    struct tg_syn_filters *filters = tg_array_lookup(&syn_filters, 0);
    __u64 hash = tg_hash_source(tg_get_source_key(&packet->tuple.client));

    if (!filters)
        return false;

    __u16 *entry = &filters->known_sources[(hash >> 32) % (sizeof(filters->known_sources) / 2)];
    bool known = READ_ONCE(*entry) == tg_get_short_fingerprint(hash);

    if (known != completed)
        WRITE_ONCE(*entry, completed ? tg_get_short_fingerprint(hash) : 0);
    return known;
}

/* A challenge is also proven by address and the high half of `seq`. That survives a NAT that gives the
 * retransmitted SYN another port, and an address can overwrite only 256 entries. With `add`, records the
 * proof; otherwise removes it. Returns whether it was there. */
static __always_inline bool tg_exchange_source_proof(const struct tg_packet *packet, __u32 seq, bool add)
{
    struct tg_syn_filters *filters = tg_array_lookup(&syn_filters, 0);
    __u64 hash = tg_hash_source(tg_get_source_key(&packet->tuple.client));

    if (!filters)
        return false;

    __u16 *entry =
        &filters->proven_sources[((hash >> 32) + (seq >> 16 & 0xff)) % (sizeof(filters->proven_sources) / 2)];
    __u16 fingerprint = tg_get_short_fingerprint(hash) + (seq >> 24) * 2;
    bool found = READ_ONCE(*entry) == fingerprint;

    if (found != add)
        WRITE_ONCE(*entry, add ? fingerprint : 0);
    return found;
}

static __always_inline __s32 tg_get_max_connections(const struct tg_cpu_cache *cache)
{
    const struct tg_kernel_limits *slot_limits =
        tg_get_limits_at_epoch(tg_limiter_get_slot(cache->limiter), cache->epoch);

    if (!slot_limits || cache->limiter == TG_SLOT_LIMITER(TG_SLOT_DEFAULT) ||
        slot_limits->max_connections == TG_NO_LIMIT)
        return TG_UNLIMITED_COUNT;
    return slot_limits->max_connections;
}

/* Returns TG_RESET within the tenant's reset rate. Above it, `refuser` drops SYNs until the next jiffy. */
static __always_inline enum tg_verdict tg_refuse_connection(struct tg_cpu_cache *tenant,
                                                            struct tg_cpu_cache *refuser, __u32 dimension)
{
    struct tg_limiter_state *limiter =
        tg_array_lookup(&accounts, TG_SLOT_LIMITER(tg_limiter_get_slot(tenant->limiter)));

    if (limiter &&
        tg_gcra_allow(&limiter->next_reset_ns, tg_get_coarse_time(), TG_RESET_INTERVAL_NS, TG_RESET_BURST))
        return TG_RESET;
    refuser->exhausted_mask |= 1 << dimension;
    tg_cache_expire_by(refuser, bpf_jiffies64() + 1);
    return TG_DROP;
}

/* The verdict on a connection that would raise the counts to `word`, a union tg_connection_counts. */
TG_GLOBAL_FUNC int tg_check_connection_counts(const struct tg_packet *packet, struct tg_cpu_cache *counted,
                                              struct tg_cpu_cache *tenant, struct tg_cpu_cache *host,
                                              long word)
{
    union tg_connection_counts counts = {word};

    if (!packet || !counted || !tenant || !host)
        return TG_PASS;
    if (counts.tenant > tg_get_max_connections(tenant) &&
        tg_record_limit_hit(counted, packet, TG_MAX_CONNECTIONS))
        return tg_refuse_connection(tenant, tenant, TG_MAX_CONNECTIONS);

    __u32 dimension = counts.host > tg_get_max_connections(host) ? TG_MAX_CONNECTIONS : TG_MAX_FLOWS;

    if ((dimension == TG_MAX_CONNECTIONS || counts.host > (__s32)load_config.max_flows) &&
        tg_record_limit_hit(host, packet, dimension))
        return tg_refuse_connection(tenant, host, dimension);
    return TG_PASS;
}

/* The insertion of tg_flow_create, which calls nothing because its stack frame is large. Returns 0 or -errno.
 */
TG_GLOBAL_FUNC int tg_flow_store(const struct tg_packet *packet, __u64 state_word)
{
    if (!packet)
        return -EINVAL;

    __u64 now = bpf_jiffies64();
    struct tg_tuple key = packet->tuple;
    struct tg_flow flow = {
        .state = {state_word}, .opened_at = now, .seen_at = now, .syn_budget = packet->syn_budget};

    if (packet->valid_cookie) {
        flow.server_ack = packet->seq;
        flow.has_server_ack = true;
        flow.cookie_cpu = bpf_get_smp_processor_id() + 1;
    }
    return bpf_map_update_elem(&flows, &key, &flow, BPF_NOEXIST);
}

/* Insert a half-open flow for a SYN, or an open one for the ACK of a cookie. Returns a union
 * tg_connection_counts, or TG_STALE if the insertion failed. */
static __always_inline long tg_flow_create(const struct tg_packet *packet, __u32 limiter)
{
    __u64 hash = tg_hash_tuple(&packet->tuple);
    union tg_flow_state flow_state = {.limiter = limiter,
                                      .filter_index = tg_get_filter_index(hash),
                                      .phase = packet->valid_cookie ? TG_FLOW_OPEN : TG_FLOW_OPENING};
    long counts = tg_flow_begin_insert(flow_state, hash);

    if (!tg_flow_store(packet, flow_state.word))
        return counts;
    tg_flow_abort_insert(flow_state, hash);
    return TG_STALE;
}

/* Track a SYN that is passed to the stack. `flow` is NULL if the table has none. */
TG_GLOBAL_FUNC int tg_track_syn(const struct tg_packet *packet, struct tg_flow *flow)
{
    if (!packet)
        return 0;
    tg_record_recent_syn(packet);
    if (flow && tg_is_in_phase(flow->state, TG_HANDSHAKE_PHASES)) {
        /* The flow is kept, so that the ACK of an earlier SYN-ACK cannot pass as a stray segment. */
        flow->seen_at = bpf_jiffies64();
        flow->syn_budget = packet->syn_budget;
        tg_flow_set_phase(flow, &packet->tuple, TG_PHASE(HANDSHAKE_EXPIRED), TG_FLOW_OPENING);
    } else if (!flow ||
               tg_flow_set_phase(flow, &packet->tuple, TG_PHASE(RESET), TG_FLOW_DELETED) != TG_STALE) {
        tg_flow_create(packet, TG_SLOT_LIMITER(tg_get_counted_slot(packet->slot)));
    }
    return 0;
}

/* Whether `flow` is half-open, and only an ACK of server_next may reach the server. */
static __always_inline bool tg_awaits_final_ack(const struct tg_flow *flow)
{
    return tg_is_in_phase(flow->state, TG_HANDSHAKE_PHASES) && flow->has_syn_ack;
}

static __always_inline void tg_refund_syn(struct tg_flow *flow, __u32 slot)
{
    struct tg_shared_state *shared = tg_array_lookup(&state, 0);
    struct tg_limiter_state *limiter = tg_get_syn_limiter(slot);

    if (shared && flow->syn_budget == TG_HOST_SYN_BUDGET)
        tg_gcra_refund(&shared->next_syn_ns, TG_HOST_SYN_NS);
    if (limiter && flow->syn_budget == TG_KNOWN_SYN_BUDGET)
        tg_gcra_refund(&limiter->next_known_syn_ns, TG_KNOWN_SYN_NS);
    flow->syn_budget = TG_PROVEN_SYN_BUDGET;
}

/* Undo the counting of the connection of `packet`. A cookie needs no state to be presented again. */
TG_GLOBAL_FUNC int tg_revert_connection(const struct tg_packet *packet)
{
    struct tg_flow *flow = packet ? tg_flow_find(&packet->tuple) : NULL;

    if (flow)
        tg_flow_set_phase(flow, &packet->tuple, TG_PHASE(OPEN),
                          packet->valid_cookie ? TG_FLOW_DELETED : TG_FLOW_HANDSHAKE_EXPIRED);
    return 0;
}

/* Count the connection whose handshake `packet` completes, and return the verdict of max_connections on it.
 * With a valid cookie, `flow` is NULL or stale. Clears connection_count if another CPU has just counted it.
 * The caller reverts a connection that is counted and refused. */
TG_GLOBAL_FUNC int tg_admit_connection(struct tg_packet *packet, struct tg_flow *flow,
                                       struct tg_cpu_cache *counted, struct tg_cpu_cache *tenant,
                                       struct tg_cpu_cache *host)
{
    if (!packet || !tenant || !host)
        return TG_PASS;

    union tg_connection_counts counts;
    struct tg_flow_transition transition = {.from_phases = TG_HANDSHAKE_PHASES,
                                            .to_phase = TG_FLOW_OPEN,
                                            .reassign = true,
                                            .limiter = tg_get_max_connections(tenant) == TG_UNLIMITED_COUNT
                                                           ? tg_get_packet_limiter(packet)
                                                           : tenant->limiter};

    if (flow && !packet->valid_cookie) {
        tg_refund_syn(flow, packet->slot);
        counts.word = tg_flow_apply_transition(flow, &packet->tuple, &transition);
        packet->connection_count = counts.word != TG_STALE;
    } else {
        if (flow)
            tg_flow_set_phase(flow, &packet->tuple, TG_TRANSIENT_PHASES, TG_FLOW_DELETED);
        counts.word = tg_flow_create(packet, transition.limiter);
        if (counts.word == TG_STALE) {
            packet->connection_count = 0;
            return TG_DROP;
        }
    }
    /* In observe mode the SYN was already counted as a limit hit. */
    if (tenant->flags & TG_CACHE_OBSERVE)
        counts.tenant = 0;
    if (host->flags & TG_CACHE_OBSERVE)
        counts.host = 0;

    enum tg_verdict verdict = tg_check_connection_counts(packet, counted, tenant, host, counts.word);

    if (verdict != TG_PASS)
        return verdict;
    tg_exchange_known_source(packet, true);
    if (packet->slot < TG_SLOT_FIRST_TENANT) /* only these flows can be bound */
        tg_record_server(&packet->tuple);
    return TG_PASS;
}
