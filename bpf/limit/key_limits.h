// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The connection limits of a tenant that is identified by its API key, and so has no packets of its own until
 * a connection is bound to it. These functions use no CPU cache, because the control program calls them. */
#pragma once

#include "bpf/conntrack/flows.h"
#include "bpf/limit/token_bucket.h"

#define TG_RETRY_STORM_NS (10 * TG_NS_PER_SECOND)

/* Check one more connection of `slot`, and unless `peek`, spend its connection_rate. Counts a limit hit.
 * Returns 0, or (nanoseconds until a retry << 8 | 1 + the dimension) if an enforced limit refuses. */
TG_GLOBAL_FUNC long tg_check_key_limits(__u32 slot, bool peek)
{
    const struct tg_kernel_limits *slot_limits = tg_get_limits(slot);
    struct tg_slot_counters *slot_counters = tg_array_lookup(&counters, slot);
    struct tg_token_request request = {.now_ns = bpf_ktime_get_ns(), .required_tokens = 1, .peek = peek};
    __u64 dimension = TG_MAX_CONNECTIONS, wait_ns = TG_NS_PER_SECOND;

    if (!slot_limits || !slot_counters)
        return 0;
    if (slot_limits->max_connections == TG_NO_LIMIT ||
        tg_get_connection_count(TG_SLOT_LIMITER(slot)) < slot_limits->max_connections) {
        dimension = TG_CONNECTION_RATE;
        request.rate = *tg_get_effective_rate(slot_limits, dimension, request.now_ns);
        if ((request.rate.per_hour | request.rate.burst) < 0)
            return 0;
        if (request.rate.per_hour && request.rate.burst) {
            tg_bucket_take_tokens(TG_SLOT_LIMITER(slot) * TG_RATE_COUNT + dimension, &request);
            if (request.deficit <= 0)
                return 0;
            wait_ns = MIN(tg_get_refill_time(request.deficit, request.rate.per_hour), TG_INFINITE_NS >> 8);
        }
    }

    bool observing = tg_get_effective_mode(slot_limits) == TG_OBSERVE;

    __sync_fetch_and_add(
        &slot_counters->values[(observing ? TG_FIRST_OBSERVED_HIT : TG_FIRST_LIMIT_HIT) + dimension], 1);
    return observing ? 0 : wait_ns << 8 | (1 + dimension);
}

static __always_inline struct tg_retry_storm *tg_get_retry_storm(__u64 source)
{
    return tg_array_lookup(&retry_storms, (tg_hash_source(source) >> 32) % TG_RETRY_STORM_TABLE_SIZE);
}

static __always_inline void tg_record_retry_storm(__u64 source, __u32 slot, __u32 generation)
{
    struct tg_retry_storm *storm = tg_get_retry_storm(source);

    if (storm)
        *storm = (struct tg_retry_storm){source, slot, generation,
                                         bpf_jiffies64() + tg_ns_to_jiffies(TG_RETRY_STORM_NS)};
}

/* Whether to drop `syn` because a tenant at its address is in a retry storm and over a connection limit. The
 * SYN may be another tenant's, so its retransmission is never dropped. */
TG_GLOBAL_FUNC int tg_is_retry_storm_syn(const struct tg_packet *syn)
{
    if (!syn)
        return false;

    __u64 source = tg_get_source_key(&syn->tuple.client);
    const struct tg_retry_storm *storm = tg_get_retry_storm(source);

    if (!storm || storm->source != source || !tg_is_future(storm->expires_at, bpf_jiffies64()))
        return false;

    const struct tg_kernel_limits *slot_limits = tg_get_limits(storm->slot);
    /* The offset keeps these proofs apart from those of challenges and of TG_ANY_SEQ. */
    __u64 hash = tg_hash_tuple(&syn->tuple), proof = 2 * TG_ANY_SEQ + syn->seq;

    if (!slot_limits || slot_limits->generation != storm->generation || tg_consume_proven_syn(hash, proof) ||
        !tg_check_key_limits(storm->slot, true))
        return false;
    tg_add_proven_syn(hash, proof);
    return true;
}
