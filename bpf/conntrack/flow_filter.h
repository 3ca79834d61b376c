// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* An exact summary of the flow table that is much cheaper to read. `used_buckets` fits in the L1 cache and
 * rejects most stray packets. A bucket of `flow_filter` has one word for each flow: a fingerprint, and for an
 * established flow its slot, so that its packets need neither the flow table nor a prefix lookup. */
#pragma once

#include "bpf/parse/packet.h"

/* The value of an entry is a slot, and above it the TG_EPOCH_MATCH buffer that produced it. */
#define TG_FILTER_VALUE_MASK ((2ULL << TG_SLOT_BITS) - 1)
#define TG_FILTER_NEEDS_LOOKUP 0
#define TG_FILTER_ABSENT (-1)

static __always_inline __u16 tg_get_filter_index(__u64 hash)
{
    return hash >> 48;
}

static __always_inline __u64 tg_get_fingerprint(__u64 hash)
{
    return (hash << 16 | 1ULL << 63) & ~TG_FILTER_VALUE_MASK;
}

static __always_inline __u32 tg_make_filter_value(__u32 slot, __u32 epoch)
{
    return (epoch & TG_EPOCH_MATCH) / TG_EPOCH_MATCH << TG_SLOT_BITS | slot;
}

/* Returns the value for the tuple with `hash`, TG_FILTER_NEEDS_LOOKUP or TG_FILTER_ABSENT. */
static __always_inline int tg_filter_lookup(__u64 hash)
{
    if (!tg_test_bit(&used_buckets, tg_get_filter_index(hash)))
        return TG_FILTER_ABSENT;

    const struct tg_filter_bucket *bucket = tg_array_lookup(&flow_filter, tg_get_filter_index(hash));
    __u64 fingerprint = tg_get_fingerprint(hash);

    if (!bucket)
        return TG_FILTER_ABSENT;
#pragma unroll
    for (int way = 0; way < TG_FILTER_WAYS; way++) {
        __u64 value = READ_ONCE(bucket->entries[way]) ^ fingerprint;

        if (value <= TG_FILTER_VALUE_MASK)
            return value;
    }
    return READ_ONCE(bucket->overflow_count) ? TG_FILTER_NEEDS_LOOKUP : TG_FILTER_ABSENT;
}

TG_GLOBAL_FUNC int tg_filter_insert(__u64 hash)
{
    struct tg_filter_bucket *bucket = tg_array_lookup(&flow_filter, tg_get_filter_index(hash));
    bool inserted = false;

    if (!bucket)
        return 0;
#pragma unroll
    for (int way = 0; way < TG_FILTER_WAYS; way++)
        if (!inserted && !READ_ONCE(bucket->entries[way]))
            inserted = !__sync_val_compare_and_swap(&bucket->entries[way], 0, tg_get_fingerprint(hash));
    if (!inserted)
        __sync_fetch_and_add(&bucket->overflow_count, 1);
    tg_assign_bit(&used_buckets, tg_get_filter_index(hash), true);
    return 0;
}

/* Set the value of the entries for `hash`. A tuple can have two while it is deleted and inserted again. */
TG_GLOBAL_FUNC int tg_filter_update(__u64 hash, __u32 value)
{
    struct tg_filter_bucket *bucket = tg_array_lookup(&flow_filter, tg_get_filter_index(hash));
    __u64 fingerprint = tg_get_fingerprint(hash);

    if (!bucket)
        return 0;
#pragma unroll
    for (int way = 0; way < TG_FILTER_WAYS; way++) {
        __u64 entry = READ_ONCE(bucket->entries[way]);

        if ((entry ^ fingerprint) <= TG_FILTER_VALUE_MASK && entry != (fingerprint | value))
            __sync_val_compare_and_swap(&bucket->entries[way], entry, fingerprint | value);
    }
    return 0;
}

static __always_inline bool tg_filter_is_empty(const struct tg_filter_bucket *bucket)
{
    __u64 any = READ_ONCE(bucket->overflow_count);

#pragma unroll
    for (int way = 0; way < TG_FILTER_WAYS; way++)
        any |= READ_ONCE(bucket->entries[way]);
    return !any;
}

TG_GLOBAL_FUNC int tg_filter_remove(__u64 hash)
{
    struct tg_filter_bucket *bucket = tg_array_lookup(&flow_filter, tg_get_filter_index(hash));
    bool removed = false;

    if (!bucket)
        return 0;
    /* Each way is tried twice, because a concurrent tg_filter_update can make a swap fail. */
#pragma unroll
    for (int attempt = 0; attempt < 2 * TG_FILTER_WAYS; attempt++) {
        __u64 *way = &bucket->entries[attempt % TG_FILTER_WAYS], entry = READ_ONCE(*way);

        if (!removed && (entry ^ tg_get_fingerprint(hash)) <= TG_FILTER_VALUE_MASK)
            removed = __sync_val_compare_and_swap(way, entry, 0) == entry;
    }
    if (!removed && READ_ONCE(bucket->overflow_count))
        __sync_fetch_and_add(&bucket->overflow_count, -1);
    if (!tg_filter_is_empty(bucket))
        return 0;
    tg_assign_bit(&used_buckets, tg_get_filter_index(hash), false);
    if (!tg_filter_is_empty(bucket)) /* another CPU inserted, and saw the bit still set */
        tg_assign_bit(&used_buckets, tg_get_filter_index(hash), true);
    return 0;
}
