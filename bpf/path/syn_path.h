// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The verdict on a SYN. It is refused only if the verified limits would refuse its connection. It reaches the
 * stack only within the unverified rates and the host's budget of uncompleted handshakes. Any other SYN is
 * answered statelessly, so that forged SYNs can neither lock a client out nor create state. */
#pragma once

#include "bpf/conntrack/handshake.h"
#include "bpf/limit/key_limits.h"
#include "bpf/path/charge.h"

static __always_inline __u32 tg_get_enforced_refusals(const struct tg_cpu_cache *cache,
                                                      const struct tg_packet *packet)
{
    return cache->flags & TG_CACHE_OBSERVE ? 0 : tg_cache_get_refusals(cache, packet);
}

static __always_inline bool tg_has_syn_budget(const struct tg_shared_state *shared)
{
    return tg_gcra_would_allow(READ_ONCE(shared->next_syn_ns), tg_get_coarse_time(), TG_HOST_SYN_NS,
                               TG_HOST_SYN_BURST) &&
           tg_has_transient_capacity(TG_ANY_SYN);
}

/* Choose the stateless reply to an excess SYN, or else TG_PASS with packet->syn_budget set, if it is proven
 * or known. A proven SYN that exceeds its own limits gets TG_DROP, since another challenge would not help. */
static __always_inline enum tg_verdict tg_choose_syn_reply(struct tg_packet *syn,
                                                           const struct tg_kernel_settings *config)
{
    __u64 hash = tg_hash_tuple(&syn->tuple), now_ns = tg_get_coarse_time();
    bool cookie = tg_get_listener_mss(&syn->tuple, config);
    struct tg_limiter_state *limiter = tg_get_syn_limiter(syn->slot);

    if (!limiter)
        return TG_DROP;

    bool proven = tg_consume_proven_syn(
        hash, cookie ? TG_ANY_SEQ : tg_make_challenge(tg_get_tuple_tag(config, hash), syn->seq));

    /* The challenge was at most 65,535 below the SYN's sequence number. */
    if (!cookie && (tg_exchange_source_proof(syn, syn->seq, false) ||
                    tg_exchange_source_proof(syn, syn->seq - 0xffff, false)))
        proven = true;
    if (proven) {
        syn->syn_budget = TG_PROVEN_SYN_BUDGET;
        if (tg_has_transient_capacity(syn->slot < TG_SLOT_FIRST_TENANT ? TG_PROVEN_UNMATCHED_SYN
                                                                       : TG_PROVEN_TENANT_SYN) &&
            tg_gcra_allow(&limiter->next_proven_syn_ns, now_ns, TG_PROVEN_SYN_NS, TG_PROVEN_SYN_BURST))
            return TG_PASS;
        TG_INCREMENT_COUNTER(handshake_table_full);
        return cookie ? TG_SYN_COOKIE : TG_DROP;
    }
    if (cookie)
        return TG_SYN_COOKIE;
    /* Some firewalls drop a challenge, so clients that have connected before may skip it. */
    if (!tg_gcra_would_allow(READ_ONCE(limiter->next_known_syn_ns), now_ns, TG_KNOWN_SYN_NS,
                             TG_KNOWN_SYN_BURST) ||
        !tg_has_transient_capacity(TG_PROVEN_UNMATCHED_SYN) || !tg_exchange_known_source(syn, false))
        return TG_SYN_CHALLENGE;
    tg_gcra_spend(&limiter->next_known_syn_ns, now_ns, TG_KNOWN_SYN_NS);
    syn->syn_budget = TG_KNOWN_SYN_BUDGET;
    return TG_PASS;
}

/* An excess is 0 for a SYN that may reach the stack. Otherwise it has TG_EXCESS, and below it the dimension
 * of the rate that refuses the SYN, or TG_KERNEL_DIMENSION_COUNT. */
#define TG_EXCESS_DIMENSION 0xff
#define TG_EXCESS 0x100
#define TG_EXCESS_HOST_LIMIT 0x200

/* Handle a SYN with `excess`, and count it unless the result is TG_PASS. Its slot's and the host's unverified
 * cache entries are valid. */
static __always_inline enum tg_verdict tg_answer_excess_syn(struct tg_packet *syn, __u32 excess,
                                                            const struct tg_kernel_settings *config)
{
    __u32 cpu = bpf_get_smp_processor_id();
    struct tg_shared_state *shared = tg_array_lookup(&state, 0);
    struct tg_cpu_cache *counted =
        tg_array_lookup(&cpu_caches, tg_get_tenant_cache_index(cpu, tg_get_packet_limiter(syn)));
    struct tg_cpu_cache *host = tg_array_lookup(
        &cpu_caches, tg_get_host_cache_index(cpu, syn->slot == TG_SLOT_DEFAULT, TG_UNVERIFIED));

    if (!shared || !counted || !host)
        return TG_DROP;

    enum tg_verdict verdict = tg_choose_syn_reply(syn, config);

    if (verdict == TG_PASS)
        return verdict;
    tg_count_limit_hit(excess & TG_EXCESS_HOST_LIMIT ? host : counted, excess & TG_EXCESS_DIMENSION, 1);
    if (verdict != TG_DROP) {
        tg_expect_stateless_replies(shared);
        counted->counts[TG_CACHED_ANSWERED_SYNS]++;
        host->counts[TG_CACHED_ANSWERED_SYNS]++;
    }
    return verdict;
}

/* Whether the per-address limits make `syn` an excess SYN: a cached unverified one refuses it, and no
 * verified one; or this CPU has looked up too many sources. Sets `refusals` to the refusing dimensions. */
static __always_inline bool tg_exceeds_source_limits(struct tg_packet *syn, __u32 cpu, __u32 *refusals)
{
    __u64 source = tg_get_source_key(&syn->tuple.client), hash = tg_hash_source(source);

    syn->traffic_class = TG_VERIFIED;

    const struct tg_cpu_cache *verified = tg_find_source_cache(syn, cpu, source, hash);

    syn->traffic_class = TG_UNVERIFIED;
    if (!verified)
        return !tg_spend_lookup_budget(bpf_jiffies64());

    const struct tg_cpu_cache *unverified = tg_find_source_cache(syn, cpu, source, hash);

    *refusals = unverified && !tg_get_enforced_refusals(verified, syn)
                    ? tg_get_enforced_refusals(unverified, syn)
                    : 0;
    return *refusals;
}

/* The excess of `syn` if the CPU caches alone show one, or else 0. */
static __always_inline __u32 tg_get_cached_excess(struct tg_packet *syn)
{
    const struct tg_shared_state *shared = tg_array_lookup(&state, 0);
    __u32 cpu = bpf_get_smp_processor_id();

    syn->traffic_class = TG_VERIFIED;

    struct tg_cpu_cache *counted = tg_find_slot_cache(syn, cpu, false),
                        *host = tg_find_host_cache(syn, cpu, false);

    if (!shared || !counted || !host || tg_get_enforced_refusals(counted, syn) ||
        host->flags & TG_CACHE_OBSERVE || tg_cache_get_refusals(host, syn))
        return 0;
    syn->traffic_class = TG_UNVERIFIED;
    counted = tg_find_slot_cache(syn, cpu, true);
    host = tg_find_host_cache(syn, cpu, true);
    if (!counted || !host)
        return 0;

    __u32 refusals = tg_get_enforced_refusals(counted, syn), host_refusals = tg_cache_get_refusals(host, syn);

    if (!refusals && !host_refusals && tg_has_syn_budget(shared) &&
        !(tg_has_source_limits(syn, counted) && tg_exceeds_source_limits(syn, cpu, &refusals)))
        return 0;
    if (refusals)
        return TG_EXCESS | tg_get_first_dimension(refusals);
    return TG_EXCESS | TG_EXCESS_HOST_LIMIT |
           (host_refusals ? tg_get_first_dimension(host_refusals) : TG_KERNEL_DIMENSION_COUNT);
}

/* Test the rates of `cache` for `syn` without spending them. Returns true, and counts it, if they refuse it.
 */
static __always_inline bool tg_rates_refuse_syn(const struct tg_packet *syn, struct tg_cpu_cache *cache,
                                                struct tg_cpu_cache *counted)
{
    __u32 dimension = cache->flags & TG_CACHE_OBSERVE ? TG_KERNEL_DIMENSION_COUNT
                                                      : tg_acquire_packet_tokens(cache, syn, true);

    if (dimension == TG_KERNEL_DIMENSION_COUNT)
        return false;
    tg_refuse_packet(syn, cache, counted, dimension);
    return true;
}

/* The verdict of the verified limits on the connection that `syn` requests. Nothing is spent. */
TG_GLOBAL_FUNC int tg_check_requested_connection(struct tg_packet *syn, const struct tg_flow *flow)
{
    struct tg_charge_targets targets;

    if (!syn)
        return TG_PASS;
    syn->traffic_class = TG_VERIFIED;
    syn->connection_count = !flow || flow->state.phase != TG_FLOW_OPEN; /* that one is already counted */
    if (!tg_find_targets(&targets, syn))
        return TG_PASS;
    if (tg_rates_refuse_syn(syn, targets.host, targets.host) ||
        tg_rates_refuse_syn(syn, targets.tenant, targets.counted))
        return TG_DROP;
    if (!syn->connection_count)
        return TG_PASS;
    if (syn->slot == TG_SLOT_DEFAULT && tg_is_retry_storm_syn(syn))
        return TG_DROP;

    union tg_connection_counts counts = {.tenant = tg_get_connection_count(targets.tenant->limiter) + 1,
                                         .host = tg_get_connection_count(TG_SLOT_LIMITER(TG_SLOT_HOST)) + 1};

    return tg_check_connection_counts(syn, targets.counted, targets.tenant, targets.host, counts.word);
}

/* Acquire the tokens for `syn` in `cache`. Returns the excess of an enforced refusal, which it samples but
 * does not count, or 0. */
static __always_inline __u32 tg_acquire_syn_tokens(const struct tg_packet *syn, struct tg_cpu_cache *cache,
                                                   struct tg_cpu_cache *counted, bool host_limit)
{
    __u32 dimension = tg_acquire_packet_tokens(cache, syn, false);

    if (dimension == TG_KERNEL_DIMENSION_COUNT)
        return 0;
    if (cache->flags & TG_CACHE_OBSERVE) {
        tg_record_limit_hit(counted, syn, dimension);
        return 0;
    }
    tg_emit_event(syn, dimension, host_limit, false);
    return TG_EXCESS | (host_limit ? TG_EXCESS_HOST_LIMIT : 0) | dimension;
}

/* Charge `syn` to the unverified rates and the host's SYN budget. Returns its excess if they refuse it. */
TG_GLOBAL_FUNC int tg_charge_syn(struct tg_packet *syn, const struct tg_flow *flow)
{
    struct tg_shared_state *shared = tg_array_lookup(&state, 0);
    struct tg_charge_targets targets;

    if (!syn || !shared)
        return 0;
    syn->traffic_class = TG_UNVERIFIED;
    syn->connection_count = !flow || flow->state.phase != TG_FLOW_OPENING; /* a retransmission is free */
    if (!tg_find_targets(&targets, syn))
        return 0;
    if (!tg_has_syn_budget(shared) && !(targets.host->flags & TG_CACHE_OBSERVE))
        return TG_EXCESS | TG_KERNEL_DIMENSION_COUNT;

    __u32 excess = tg_acquire_syn_tokens(syn, targets.tenant, targets.counted, false);

    if (!excess)
        excess = tg_acquire_syn_tokens(syn, targets.host, targets.host, true);
    if (excess) {
        tg_return_tokens(targets.tenant);
        return excess;
    }
    if (tg_cache_has_tokens(targets.tenant, syn))
        tg_cache_spend_tokens(targets.tenant, syn);
    if (tg_cache_has_tokens(targets.host, syn))
        tg_cache_spend_tokens(targets.host, syn);
    /* Without SYN-ACKs no handshake would be refunded, and only the capacity of the flow table applies. */
    if (shared->has_seen_syn_ack && tg_has_syn_budget(shared)) {
        tg_gcra_spend(&shared->next_syn_ns, tg_get_coarse_time(), TG_HOST_SYN_NS);
        syn->syn_budget = TG_HOST_SYN_BUDGET;
    }
    return 0;
}

/* Count and track a SYN that reaches the stack. */
TG_GLOBAL_FUNC int tg_pass_syn(struct tg_packet *syn, struct tg_flow *flow)
{
    __u32 cpu = bpf_get_smp_processor_id();

    if (!syn)
        return TG_PASS;
    syn->traffic_class = TG_UNVERIFIED;

    struct tg_cpu_cache *counted = tg_find_slot_cache(syn, cpu, true),
                        *host = tg_find_host_cache(syn, cpu, true);

    if (counted && host) {
        tg_count_passed(counted, syn);
        tg_count_passed(host, syn);
    }
    if (tg_has_transient_capacity(TG_PROVEN_TENANT_SYN))
        tg_track_syn(syn, flow);
    else /* only if the host is in observe mode */
        TG_INCREMENT_COUNTER(handshake_table_full);
    return TG_PASS;
}

/* A flood takes no call before its reply: with return thunks, a call costs as much as all the checks. */
static __always_inline enum tg_verdict tg_check_syn(struct tg_packet *syn,
                                                    const struct tg_kernel_settings *config)
{
    syn->connection_count = 1;

    __u32 excess = tg_get_cached_excess(syn);
    enum tg_verdict verdict = excess ? tg_answer_excess_syn(syn, excess, config) : TG_PASS;

    if (verdict != TG_PASS)
        return verdict;

    struct tg_flow *flow = tg_flow_find_filtered(&syn->tuple, tg_hash_tuple(&syn->tuple));

    verdict = tg_check_requested_connection(syn, flow);
    if (verdict == TG_PASS && !excess) {
        excess = tg_charge_syn(syn, flow);
        if (excess)
            verdict = tg_answer_excess_syn(syn, excess, config);
    }
    return verdict == TG_PASS ? (enum tg_verdict)tg_pass_syn(syn, flow) : verdict;
}
