// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The ingress slow path for every packet but a SYN, shared by XDP and TC. A refused packet is charged to no
 * bucket. */
#pragma once

#include "bpf/conntrack/conntrack.h"
#include "bpf/conntrack/handshake.h"
#include "bpf/parse/classify.h"
#include "bpf/path/charge.h"
#include "bpf/path/fast_path.h"

/* Apply every limit to `packet`, and return an enum tg_verdict. `flow` is NULL if it is not tracked. */
TG_GLOBAL_FUNC int tg_check_limits(struct tg_packet *packet, struct tg_flow *flow)
{
    struct tg_charge_targets targets;

    if (!packet || !tg_find_targets(&targets, packet))
        return TG_PASS;

    bool low_tokens = (targets.tenant->flags | targets.host->flags) & TG_CACHE_LOW_TOKENS;
    enum tg_charge tenant = TG_EXEMPT, host = TG_EXEMPT;
    enum tg_verdict verdict = TG_PASS;

    if (!(flow && tg_reset_is_exact(flow, packet)) &&
        !(low_tokens && tg_use_ack_credit(flow, packet, targets.tenant)))
        tenant = tg_charge_packet(packet, flow, targets.tenant, targets.counted);
    if (tenant == TG_DENIED)
        return TG_DROP;
    if (tenant != TG_EXEMPT)
        host = tg_charge_packet(packet, flow, targets.host, targets.host);

    bool completes_handshake = packet->connection_count;

    if (host == TG_DENIED)
        verdict = TG_DROP;
    else if (completes_handshake)
        verdict = tg_admit_connection(packet, flow, targets.counted, targets.tenant, targets.host);
    if (verdict != TG_PASS && host != TG_DENIED && packet->connection_count)
        tg_revert_connection(packet);
    tg_commit_charge(targets.tenant, packet, tenant, verdict == TG_PASS && host != TG_EXEMPT);
    tg_commit_charge(targets.host, packet, host, verdict == TG_PASS);
    if (unlikely(completes_handshake && !packet->connection_count)) {
        tg_return_tokens(targets.tenant);
        tg_return_tokens(targets.host);
    }
    if (verdict != TG_PASS)
        return verdict;
    tg_count_passed(targets.counted, packet);
    tg_count_passed(targets.host, packet);
    return packet->valid_cookie ? TG_PASS_COOKIE : TG_PASS;
}

/* Set the class and slot of a packet of an open or reset `flow`. */
TG_GLOBAL_FUNC int tg_verify_packet(struct tg_packet *packet, const struct tg_flow *flow)
{
    if (!packet || !flow || !tg_is_in_window(flow, packet))
        return 0;

    union tg_flow_state flow_state = {READ_ONCE(flow->state.word)};

    packet->traffic_class = TG_VERIFIED;
    if (flow_state.flags & TG_FLOW_BOUND && packet->slot < TG_SLOT_FIRST_TENANT)
        packet->slot = tg_limiter_get_slot(flow_state.limiter);
    /* Another CPU may still be creating the socket of a cookie. Without one, the stack would send a reset. */
    if (unlikely(flow->cookie_cpu) && bpf_jiffies64() - flow->opened_at <= TG_STALE_JIFFIES)
        packet->valid_cookie = flow->cookie_cpu != bpf_get_smp_processor_id() + 1 && tg_is_ack(packet) &&
                               tg_has_valid_cookie(packet);
    else
        tg_flow_cache_slot(flow, flow_state, packet);
    return 0;
}

TG_GLOBAL_FUNC int tg_check_caches(const struct tg_packet *packet)
{
    return packet ? tg_check_cached_limits(packet) : TG_SLOW_PATH;
}

static __always_inline bool tg_is_host_enforcing(void)
{
    const struct tg_kernel_limits *host = tg_get_limits(TG_SLOT_HOST);

    return host && host->mode != TG_OBSERVE;
}

/* The verdict on a classified `packet`, whose tuple has `hash`. `flow` is NULL if it is not tracked.
 * `caches_checked`: the fast path has already tried the CPU caches. */
static __always_inline enum tg_verdict tg_check_segment(struct tg_packet *packet, struct tg_flow *flow,
                                                        __u64 hash, const struct tg_kernel_settings *config,
                                                        bool caches_checked)
{
    bool awaits_ack = flow && tg_awaits_final_ack(flow);

    packet->traffic_class = TG_UNVERIFIED;
    if (awaits_ack && packet->ack == flow->server_next && tg_is_ack(packet)) {
        packet->connection_count = 1;
    } else if (packet->flags && !(flow && flow->state.phase == TG_FLOW_OPEN) &&
               tg_may_be_stateless_reply(packet, config, hash)) {
        if (packet->flags & TCP_RST && !(flow && tg_reset_is_exact(flow, packet))) {
            tg_add_proven_syn(hash, packet->seq);
            tg_exchange_source_proof(packet, packet->seq, true);
            TG_INCREMENT_COUNTER(syn_challenges_passed);
            return TG_DROP;
        }
        packet->connection_count = packet->valid_cookie = tg_is_ack(packet) && tg_has_valid_cookie(packet);
    }
    if (packet->connection_count)
        packet->traffic_class = TG_VERIFIED;
    else if (awaits_ack && tg_is_ack(packet) && tg_is_host_enforcing())
        return TG_DROP; /* the stack might accept it for an earlier SYN-ACK, and the connection go uncounted
                         */
    else if (flow && tg_is_in_phase(flow->state, TG_PHASE(OPEN) | TG_PHASE(RESET)))
        tg_verify_packet(packet, flow);

    enum tg_verdict verdict =
        flow || packet->connection_count || caches_checked ? TG_SLOW_PATH : tg_check_caches(packet);

    if (verdict != TG_SLOW_PATH)
        return verdict;
    verdict = tg_check_limits(packet, flow);

    if (verdict == TG_PASS && flow &&
        (packet->flags & (TCP_FIN | TCP_RST) || flow->state.flags & TG_FLOW_SERVER_FIN))
        tg_track_inbound(flow, packet);
    return verdict;
}

/* A packet with an unreadable port or flags cannot be charged to a tenant, so it is dropped. */
static __always_inline enum tg_verdict tg_check_malformed(void)
{
    TG_INCREMENT_COUNTER(malformed_packets);
    return tg_is_host_enforcing() ? TG_DROP : TG_PASS;
}
