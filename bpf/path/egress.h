// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The egress path: it enforces egress_rate and feeds connection tracking. */
#pragma once

#include "bpf/cache/limit_hits.h"
#include "bpf/cache/token_acquire.h"
#include "bpf/conntrack/conntrack.h"
#include "bpf/conntrack/translation.h"
#include "bpf/parse/parse_fast.h"
#include "bpf/path/listener.h"

#define TG_PACING_HORIZON_S 2 /* the longest pacing delay; packets beyond it are dropped */

/* Returns TG_REFUSED or the delay in ns. In observe mode it returns 0 even if no tokens were acquired. */
static __always_inline long tg_charge_outbound(const struct tg_packet *packet, struct tg_cpu_cache *cache,
                                               struct tg_cpu_cache *counted, __u32 horizon_s)
{
    if (cache->tokens[TG_EGRESS_RATE] >= packet->byte_count)
        return 0;

    long delay = tg_acquire_tokens(cache, TG_EGRESS_RATE, packet->byte_count, horizon_s,
                                   packet->slot == TG_SLOT_DEFAULT ? TG_ACQUIRE_UNMATCHED : 0);

    return delay && tg_record_limit_hit(counted, packet, TG_EGRESS_RATE) ? delay : 0;
}

/* Acquire egress tokens for `packet`, and set its departure time. Returns false to drop it. */
TG_GLOBAL_FUNC int tg_pace_packet(struct __sk_buff *skb, const struct tg_packet *packet,
                                  struct tg_cpu_cache *counted, struct tg_cpu_cache *tenant,
                                  struct tg_cpu_cache *host)
{
    if (!packet || !counted || !tenant || !host)
        return true;

    const struct tg_interface_traits *traits = tg_array_lookup(&interfaces, skb->ifindex);
    __u32 horizon_s = traits && traits->paced ? TG_PACING_HORIZON_S : 0;
    long tenant_delay = tg_charge_outbound(packet, tenant, counted, horizon_s);

    if (tenant_delay == TG_REFUSED)
        return false;

    long host_delay = tg_charge_outbound(packet, host, host, horizon_s);

    if (host_delay == TG_REFUSED) {
        tg_return_tokens(tenant);
        return false;
    }
    if (tenant_delay || host_delay) {
        __u64 departure = bpf_ktime_get_ns() + MAX(tenant_delay, host_delay);

        if (departure > skb->tstamp)
            bpf_skb_set_tstamp(skb, departure, BPF_SKB_TSTAMP_DELIVERY_MONO);
    }
    return true;
}

static __always_inline void tg_spend_outbound(struct tg_cpu_cache *cache, const struct tg_packet *packet)
{
    if (cache->tokens[TG_EGRESS_RATE] >= packet->byte_count)
        cache->tokens[TG_EGRESS_RATE] -= packet->byte_count;
}

static __always_inline bool tg_is_syn_ack(const struct tg_packet *packet)
{
    return (packet->flags & (TCP_SYN | TCP_ACK | TCP_RST)) == (TCP_SYN | TCP_ACK);
}

/* The flow of an outbound TCP `packet`, or NULL. If another program will translate the packet, its tuple and
 * slot are replaced with those on the wire. */
static __always_inline struct tg_flow *tg_find_outbound_flow(struct __sk_buff *skb, struct tg_packet *packet)
{
    struct tg_flow *flow = packet->slot ? bpf_map_lookup_elem(&flows, &packet->tuple) : NULL;

    if (likely(flow)) {
        if (unlikely(flow->cookie_cpu) && !flow->ack_credit)
            tg_learn_cookie_result(packet);
        if (unlikely(tg_is_syn_ack(packet))) {
            tg_learn_listener(skb, packet);
            if (flow->state.flags & TG_FLOW_TRANSLATED) /* the earlier SYN-ACK was another server's */
                tg_flow_apply_transition(flow, &packet->tuple,
                                         &(struct tg_flow_transition){.from_phases = TG_ALL_PHASES,
                                                                      .keep_phase = true,
                                                                      .clear_flags = TG_FLOW_TRANSLATED});
        }
        return flow;
    }
    if (unlikely(tg_is_syn_ack(packet)))
        tg_learn_translation(packet);
    if (likely(!tg_test_bit(&nat_ports, packet->tuple.server_port)) || !tg_translate_tuple(&packet->tuple))
        return NULL;
    if (!packet->slot) {
        packet->byte_count = skb->len;
        tg_count_segments(packet, skb, TG_TC);
    }
    packet->slot = tg_get_port_slot(packet->tuple.server_port, packet->epoch);
    return bpf_map_lookup_elem(&flows, &packet->tuple);
}

/* Returns false to drop `packet`, whose slot is TG_SLOT_NONE if its port is not protected. A packet without
 * payload always passes, and is not charged. */
static __always_inline bool tg_check_egress(struct __sk_buff *skb, struct tg_packet *packet,
                                            const struct tg_kernel_settings *config)
{
    struct tg_flow *flow = packet->protocol == IPPROTO_TCP ? tg_find_outbound_flow(skb, packet) : NULL;
    struct tg_charge_targets targets;

    if (!packet->slot)
        return true;

    __u32 counted = flow ? tg_limiter_get_slot(READ_ONCE(flow->state.limiter)) : TG_SLOT_NONE;

    /* Classify `default`'s flows again, to distinguish shared sources. */
    packet->slot =
        counted >= TG_SLOT_FIRST_TENANT
            ? counted
            : tg_classify_source(config, packet->epoch, &packet->tuple.client, packet->ipv6, packet->slot);
    if (packet->payload_size && tg_find_targets(&targets, packet)) {
        if (unlikely(MIN(targets.tenant->tokens[TG_EGRESS_RATE], targets.host->tokens[TG_EGRESS_RATE]) <
                     packet->byte_count) &&
            !tg_pace_packet(skb, packet, targets.counted, targets.tenant, targets.host))
            return false;
        tg_spend_outbound(targets.tenant, packet);
        tg_spend_outbound(targets.host, packet);
        targets.counted->counts[TG_EGRESS_BYTES] += packet->byte_count;
        targets.host->counts[TG_EGRESS_BYTES] += packet->byte_count;
    }
    if (packet->flags)
        tg_track_outbound(flow, packet);
    return true;
}
