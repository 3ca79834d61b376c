// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Per-address limiters for unmatched sources, in a fixed-size hash table. */
#pragma once

#include "bpf/parse/packet.h"

#define TG_SOURCE_PROBES 8
#define TG_ASSIGNMENT_GRACE_NS 1000000 /* a new assignment is kept this long without a debit */

#define TG_SOURCE_LOOKUPS_PER_JIFFY 64 /* on one CPU, for unverified sources that no limit has refused */

static __always_inline __u64 tg_hash_source(__u64 source)
{
    return tg_hash_mix(source ^ load_config.seeds[0], source ^ load_config.seeds[1]);
}

/* The entry of `source_refusals` for a source's hash. If the source was refused, it has the low half of the
 * hash, and above it the jiffies until which packet_rate refuses, plus the epoch. */
static __always_inline __u64 *tg_get_source_refusal(__u64 hash)
{
    return tg_array_lookup(&source_refusals, (hash >> 32) % TG_SOURCE_REFUSAL_TABLE_SIZE);
}

/* The offset that makes the deadlines of earlier epochs expire. */
static __always_inline __u32 tg_get_epoch_offset(__u32 epoch)
{
    return epoch / TG_EPOCH_STEP << 17;
}

static __always_inline void tg_record_source_refusal(__u64 source, __u32 epoch, __u32 expires_at)
{
    __u64 hash = tg_hash_source(source), *entry = tg_get_source_refusal(hash);

    if (entry)
        WRITE_ONCE(*entry, (__u64)(expires_at + tg_get_epoch_offset(epoch)) << 32 | (__u32)hash);
}

/* Whether this CPU may look up one more unverified source in the current jiffy. */
static __always_inline bool tg_spend_lookup_budget(__u32 jiffies)
{
    struct tg_lookup_budget *budget = tg_array_lookup(&lookup_budget, 0);

    if (budget && budget->jiffies != jiffies)
        *budget = (struct tg_lookup_budget){.jiffies = jiffies};
    return !budget || budget->lookup_count++ < TG_SOURCE_LOOKUPS_PER_JIFFY;
}

/* The verdict of per-address limits on an unverified packet whose source is not in the CPU cache. A source
 * that was never refused is looked up at a bounded rate, so random sources cost no lookup and create no
 * state. A source that sends many packets is soon sampled. */
static __always_inline enum tg_verdict tg_check_uncached_source(__u64 hash, __u32 epoch, __u32 jiffies)
{
    const __u64 *entry = tg_get_source_refusal(hash);
    __u64 refusal = entry ? READ_ONCE(*entry) : 0;

    if ((__u32)refusal == (__u32)hash)
        return tg_is_future((refusal >> 32) - tg_get_epoch_offset(epoch), jiffies) ? TG_DROP : TG_SLOW_PATH;

    if (tg_spend_lookup_budget(jiffies))
        return TG_SLOW_PATH;
    TG_INCREMENT_COUNTER(address_table_full);
    return TG_PASS;
}

static __always_inline bool tg_is_shared_source(__u64 source)
{
    return bpf_map_lookup_elem(&shared_sources, &source);
}

/* Find or assign the limiter of `source`. Only one with full buckets and no connection is reassigned. For
 * a shared source or a full table, returns the limiter of `default`, which is unlimited. */
TG_GLOBAL_FUNC int tg_get_source_limiter(__u64 source, __u32 traffic_class)
{
    __u32 size = traffic_class == TG_VERIFIED ? TG_SOURCE_LIMITER_COUNT : TG_UNVERIFIED_SOURCE_LIMITER_COUNT;
    __u32 first =
        traffic_class * TG_SOURCE_LIMITER_COUNT + (tg_hash_source(source) >> 32 & (size - TG_SOURCE_PROBES));
    struct tg_limiter_state *limiter;

    if (tg_is_shared_source(source))
        return TG_SLOT_LIMITER(TG_SLOT_DEFAULT) + traffic_class;
    for (__u32 probe = 0; probe < TG_SOURCE_PROBES; probe++) {
        limiter = tg_array_lookup(&accounts, first + probe);
        if (limiter && READ_ONCE(limiter->source) == source)
            return first + probe;
    }

    __u64 now_ns = bpf_ktime_get_ns();

    for (__u32 probe = 0; probe < TG_SOURCE_PROBES; probe++) {
        limiter = tg_array_lookup(&accounts, first + probe);
        if (!limiter)
            break;

        __u64 assigned = READ_ONCE(limiter->source);

        if (assigned != source && (limiter->connection_count || limiter->busy_until_ns > now_ns))
            continue;
        limiter->busy_until_ns = MAX(limiter->busy_until_ns, now_ns + TG_ASSIGNMENT_GRACE_NS);

        __u64 found = __sync_val_compare_and_swap(&limiter->source, assigned, source);

        if (found == assigned || found == source)
            return first + probe;
    }
    TG_INCREMENT_COUNTER(address_table_full);
    return TG_SLOT_LIMITER(TG_SLOT_DEFAULT) + traffic_class;
}
