// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The shared drop cache by tenant. A flood from more tenants than fit in a CPU cache would miss on each
 * one's limits, bucket and counters. `tenant_drops` has one word for each tenant and
 * class, with a refusal and its count. */
#pragma once

#include "bpf/cache/cpu_cache.h"

/* From the high bits down: the expiry in jiffies, 16 bits of the epoch, the dimension, and the drop count. */
#define TG_TENANT_DROP_COUNT 0x7fffU
#define TG_TENANT_DROP_SYNS 0x8000U /* the dimension is connection_rate, not packet_rate */
#define TG_TENANT_DROP_TTL_NS (60 * TG_NS_PER_SECOND)
#define TG_TENANT_DROP_LIMIT 64 /* then the slow path runs, and creates a CPU cache entry */

static __always_inline __u64 *tg_get_tenant_drop(__u32 limiter)
{
    return tg_array_lookup(&tenant_drops, limiter - TG_FIRST_SLOT_LIMITER);
}

/* Add the drop count of `word` to the counters `values` of its slot. */
static __always_inline void tg_add_tenant_drop_count(__u64 *values, __u64 word, bool unverified)
{
    __u64 count = word & TG_TENANT_DROP_COUNT;

    if (count && word & TG_TENANT_DROP_SYNS)
        tg_add_cached_count(values, TG_FIRST_LIMIT_HIT + TG_CONNECTION_RATE, count, false, unverified);
    else if (count)
        tg_add_cached_count(values, TG_FIRST_LIMIT_HIT + TG_PACKET_RATE, count, false, unverified);
}

/* Returns true, and counts the drop, if the tenant's cached refusal applies to `packet`. */
static __always_inline bool tg_check_tenant_drop(const struct tg_packet *packet)
{
    __u64 *shared = tg_get_tenant_drop(tg_get_packet_limiter(packet));

    if (!shared)
        return false;

    __u64 word = READ_ONCE(*shared);

    if (!tg_is_future(word >> 32, bpf_jiffies64()) ||
        (__u16)(word >> 16) != (__u16)(packet->epoch / TG_EPOCH_STEP) ||
        (word & TG_TENANT_DROP_SYNS && !packet->connection_count) ||
        (word & TG_TENANT_DROP_COUNT) + packet->packet_count > TG_TENANT_DROP_LIMIT)
        return false;
    return __sync_val_compare_and_swap(shared, word, word + packet->packet_count) == word;
}

/* Make all CPUs refuse `limiter` in `dimension` for `jiffies`, and flush the previous refusal's count. */
static __always_inline void tg_add_tenant_drop(__u32 limiter, __u32 epoch, __u32 dimension, __u32 jiffies)
{
    struct tg_slot_counters *slot_counters = tg_array_lookup(&counters, tg_limiter_get_slot(limiter));
    __u64 *shared = tg_get_tenant_drop(limiter);

    if (!slot_counters || !shared)
        return;

    __u64 deadline = bpf_jiffies64() + jiffies, short_epoch = (__u16)(epoch / TG_EPOCH_STEP);
    __u64 old = __sync_lock_test_and_set(shared, deadline << 32 | short_epoch << 16 |
                                                     (dimension ? TG_TENANT_DROP_SYNS : 0));

    tg_add_tenant_drop_count(slot_counters->values, old, tg_limiter_get_class(limiter));
}
