// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The ingress fast path: a verdict from the per-CPU caches, with no lock or clock. The packet's address
 * never escapes, so the compiler keeps the used fields in registers. */
#pragma once

#include "bpf/cache/cpu_cache_refresh.h"
#include "bpf/cache/tenant_drop_cache.h"
#include "bpf/conntrack/flow_filter.h"
#include "bpf/conntrack/syn_cookie.h"
#include "bpf/limit/ack_credit.h"
#include "bpf/parse/parse_fast.h"

/* The result is an enum tg_verdict. TG_SLOW_PATH may have the packet's classification and its epoch above it.
 */
#define TG_RESULT_SLOT_SHIFT 8
#define TG_RESULT_EPOCH_SHIFT 32

/* Whether `packet` may be exempt from the buckets by its flow's ACK credit. */
static __always_inline bool tg_may_use_ack_credit(const struct tg_packet *packet)
{
    return packet->traffic_class == TG_VERIFIED && tg_is_small_ack(packet);
}

static __always_inline enum tg_verdict tg_drop_cached(struct tg_cpu_cache *counted,
                                                      const struct tg_packet *packet, __u32 refusals)
{
    if (unlikely(tg_may_use_ack_credit(packet) || counted->flags & TG_CACHE_OBSERVE))
        return TG_SLOW_PATH;
    tg_count_limit_hit(counted, tg_get_first_dimension(refusals), packet->packet_count);
    return TG_DROP;
}

static __always_inline enum tg_verdict tg_check_cached_limits(const struct tg_packet *packet)
{
    __u32 cpu = bpf_get_smp_processor_id(), limiter = tg_get_packet_limiter(packet);
    struct tg_cpu_cache *counted = tg_array_lookup(&cpu_caches, tg_get_tenant_cache_index(cpu, limiter));

    if (unlikely(!counted))
        return TG_SLOW_PATH;
    if (unlikely(!tg_cache_is_valid(counted, limiter, packet->epoch, bpf_jiffies64())))
        return counted->owner != limiter && !tg_may_use_ack_credit(packet) && tg_check_tenant_drop(packet)
                   ? TG_DROP
                   : TG_SLOW_PATH;

    __u32 refusals = tg_cache_get_refusals(counted, packet);

    if (refusals)
        return tg_drop_cached(counted, packet, refusals);

    struct tg_cpu_cache *tenant = counted, *host = tg_find_host_cache(packet, cpu, false);

    if (unlikely(!host))
        return TG_SLOW_PATH;
    refusals = tg_cache_get_refusals(host, packet);
    if (refusals)
        return tg_drop_cached(host, packet, refusals);
    if (tg_has_source_limits(packet, counted)) {
        __u64 source = tg_get_source_key(&packet->tuple.client), hash = tg_hash_source(source);

        tenant = tg_find_source_cache(packet, cpu, source, hash);
        if (!tenant) {
            enum tg_verdict verdict = packet->traffic_class == TG_VERIFIED
                                          ? TG_SLOW_PATH
                                          : tg_check_uncached_source(hash, packet->epoch, bpf_jiffies64());

            if (verdict != TG_PASS)
                return verdict == TG_DROP ? tg_drop_cached(counted, packet, 1 << TG_PACKET_RATE) : verdict;
            tenant = counted;
        }
        refusals = tg_cache_get_refusals(tenant, packet);
        if (refusals)
            return tg_drop_cached(counted, packet, refusals);
    }
    /* With few tokens left, a verified packet must be in its flow's window, and use ACK credit if it can. */
    if (unlikely(
            packet->connection_count || !tg_cache_has_tokens(tenant, packet) ||
            !tg_cache_has_tokens(host, packet) ||
            (packet->traffic_class == TG_VERIFIED && (tenant->flags | host->flags) & TG_CACHE_LOW_TOKENS)))
        return TG_SLOW_PATH;
    tg_cache_spend_tokens(tenant, packet);
    tg_cache_spend_tokens(host, packet);
    tg_count_passed(counted, packet);
    tg_count_passed(host, packet);
    return TG_PASS;
}

static __always_inline long tg_check_simple_packet(struct tg_packet *packet,
                                                   const struct tg_kernel_settings *config)
{
    /* A SYN is only ever dropped here, and only by the verified limits. */
    packet->traffic_class = packet->connection_count ? TG_VERIFIED : TG_UNVERIFIED;
    if (!tg_is_drop_cacheable(packet)) {
        __u64 hash = tg_hash_tuple(&packet->tuple);
        int value = tg_filter_lookup(hash);

        if (value != TG_FILTER_ABSENT) {
            packet->slot = value ^ tg_make_filter_value(0, packet->epoch);
            if (unlikely(packet->slot - 1 >= TG_SLOT_MASK || packet->flags & (TCP_FIN | TCP_RST)))
                return TG_SLOW_PATH;
            packet->traffic_class = TG_VERIFIED;
            return tg_check_cached_limits(packet);
        }
        if (unlikely(tg_may_be_stateless_reply(packet, config, hash)))
            return TG_SLOW_PATH;
    }
    packet->slot =
        tg_classify_source(config, packet->epoch, &packet->tuple.client, packet->ipv6, packet->slot);

    enum tg_verdict verdict = tg_check_cached_limits(packet);

    if (likely(verdict != TG_SLOW_PATH))
        return verdict;
    return (__u64)packet->epoch << TG_RESULT_EPOCH_SHIFT | packet->slot << TG_RESULT_SLOT_SHIFT |
           TG_SLOW_PATH;
}

static __always_inline long tg_run_family_fast_path(const struct tg_frame *frame, bool ipv6, void *ctx,
                                                    enum tg_hook hook, __u32 parse_flags)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);
    struct tg_packet packet = {};

    if (unlikely(!config || !tg_read_simple_frame(&packet, frame, ipv6, parse_flags)))
        return TG_SLOW_PATH;
    packet.epoch = READ_ONCE(config->epoch);
    packet.connection_count = tg_is_syn(&packet);
    if (tg_is_drop_cacheable(&packet) && (hook == TG_XDP || !((struct __sk_buff *)ctx)->gso_size) &&
        tg_check_source_drop(&packet, config))
        return TG_DROP;

    enum tg_parse_result result = tg_check_simple_frame(&packet, frame, ctx, hook);

    if (result != TG_PARSED)
        return result == TG_UNPROTECTED ? TG_PASS : TG_SLOW_PATH;
    tg_count_segments(&packet, ctx, hook);
    return tg_check_simple_packet(&packet, config);
}

/* The path is inlined once for each IP family, so that each copy is specialised. */
static __always_inline long tg_run_fast_path(void *ctx, enum tg_hook hook, __u32 parse_flags)
{
    struct tg_frame frame = tg_get_frame(ctx, hook, parse_flags);

    if (likely(frame.type == bpf_htons(ETH_P_IP)))
        return tg_run_family_fast_path(&frame, false, ctx, hook, parse_flags);
    return tg_run_family_fast_path(&frame, true, ctx, hook, parse_flags);
}
