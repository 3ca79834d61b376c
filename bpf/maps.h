// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Map definitions and load-time constants. The agent sets the sizes that are 0 here. */
#pragma once

#include "bpf/map_type.h"

#include "tollgate/maps.h"

#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define READ_ONCE(x) (*(const volatile typeof(x) *)&(x))
#define WRITE_ONCE(x, value) (*(volatile typeof(x) *)&(x) = (value))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* The verifier checks a global function once, independently of its callers, which keeps loading fast. The
 * function must check its pointer arguments for NULL and return a scalar. Linux 6.1 also rejects the BTF of
 * any function with an unnamed parameter. */
#define TG_GLOBAL_FUNC __noinline

const volatile struct tg_layout load_config = {.cpu_count = 1, .jiffy_ns = 1};
const volatile struct tg_kernel_features features = {};

struct tg_datagram {
    __u64 key;
    __u32 seen_at;
    __u32 early_packet_count, early_byte_count; /* of fragments received before the first one */
    __u16 client_port, server_port;
    __u8 protocol; /* 0 until the first fragment is received */
};

#define TG_FILTER_WAYS 7

/* The flows with one hash, in one cache line; see flow_filter.h. */
struct tg_filter_bucket {
    __u64 entries[TG_FILTER_WAYS];
    __u64 overflow_count; /* flows without an entry */
};

/* One bit for each 16-bit index. */
struct tg_bitmap {
    __u64 words[65536 / 64];
};

struct tg_shared_state {
    __s64 transient_flow_count;
    __u64 next_syn_ns; /* the rate limit of uncompleted handshakes */
    __u64 next_event_ns;
    __u32 has_seen_syn_ack; /* never set if replies leave by another interface */
    __u32 stateless_until;  /* in jiffies: replies to SYN cookies and challenges are expected until then */
};

/* Sets of 16-bit fingerprints, direct-mapped. A false positive only lets one more SYN pass. */
struct tg_syn_filters {
    __u16 proven_syns[131072];
    __u16 proven_sources[32768]; /* the challenges of proven_syns again, by address */
    __u16 known_sources[16384];  /* have completed a handshake */
};

/* What egress has learned about a server address and port. */
struct tg_listener {
    __u32 fingerprint;
    __u32 next_check_at; /* in jiffies */
    __u32 mss;           /* of its SYN-ACKs; 0 if it cannot accept SYN cookies */
    __u32 trusted_until; /* in jiffies: it has recently accepted one */
};

struct tg_server {
    struct tg_address address;
    __u32 port;
    __u32 fingerprint; /* in `recent_syns`: of the client and its sequence number */
};

#define TG_TRANSLATION_WAYS 4

/* The addresses on the wire that another BPF program translates to one server. */
struct tg_translation {
    struct tg_server wire[TG_TRANSLATION_WAYS];
    __u64 insert_count;
};

struct tg_retry_storm {
    __u64 source;
    __u32 slot, generation;
    __u32 expires_at; /* in jiffies */
};

/* Counts a CPU's lookups of unverified sources in one jiffy. */
struct tg_lookup_budget {
    __u32 jiffies, lookup_count;
};

struct tg_gc_timer {
    struct bpf_timer timer;
    __u64 next_collection_ns;
    __u32 next_slot;
};

#define TG_DATAGRAM_TABLE_SIZE 8192
#define TG_SOURCE_REFUSAL_TABLE_SIZE 16384
#define TG_LISTENER_TABLE_SIZE 1024
#define TG_RECENT_SYN_TABLE_SIZE 4096
#define TG_RETRY_STORM_TABLE_SIZE 4096

TG_MAP(ARRAY, __u32, struct tg_layout, 1, 0) layout SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_kernel_settings, 1, BPF_F_MMAPABLE) settings SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_kernel_limits, 0, BPF_F_MMAPABLE) limits SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_port, 65536, BPF_F_MMAPABLE) ports SEC(".maps");
TG_MAP(ARRAY, __u32, __u64, 0, BPF_F_MMAPABLE) prefixes SEC(".maps");
TG_MAP(HASH, __u32, struct tg_interface_traits, 256, 0) interfaces SEC(".maps");

TG_MAP(ARRAY, __u32, struct tg_kernel_bucket, 0, 0) buckets SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_limiter_state, 0, 0) accounts SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_slot_counters, 0, 0) counters SEC(".maps");
TG_MAP(ARRAY, __u32, __u64, 0, 0) tenant_drops SEC(".maps");
/* BPF_F_MMAPABLE is set on these three only to align their values to a cache line. */
TG_MAP(ARRAY, __u32, struct tg_cpu_cache, 0, BPF_F_MMAPABLE) cpu_caches SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_source_drop_entry, 0, BPF_F_MMAPABLE) source_drops SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_filter_bucket, TG_FLOW_FILTER_SIZE, BPF_F_MMAPABLE) flow_filter SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_bitmap, 1, 0) used_buckets SEC(".maps");
TG_MAP(ARRAY, __u32, __u64, TG_SOURCE_REFUSAL_TABLE_SIZE, 0) source_refusals SEC(".maps");
TG_MAP(PERCPU_ARRAY, __u32, struct tg_lookup_budget, 1, 0) lookup_budget SEC(".maps");
TG_MAP(HASH, __u32, struct tg_tenant_view, 0, 0) tenants SEC(".maps");
TG_MAP(PERCPU_ARRAY, __u32, struct tg_global_counters, 1, 0) totals SEC(".maps");

TG_MAP(HASH, struct tg_tuple, struct tg_flow, 0, 0) flows SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_syn_filters, 1, 0) syn_filters SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_listener, TG_LISTENER_TABLE_SIZE, 0) listeners SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_retry_storm, TG_RETRY_STORM_TABLE_SIZE, 0) retry_storms SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_server, TG_RECENT_SYN_TABLE_SIZE, 0) recent_syns SEC(".maps");
TG_MAP(LRU_HASH, struct tg_tuple, struct tg_translation, 4096, 0) translations SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_bitmap, 1, 0) nat_ports SEC(".maps");
TG_MAP(LRU_HASH, struct tg_tuple, __u8, 1024, 0) servers SEC(".maps");
TG_MAP(HASH, __u64, __u64, 16384, 0) shared_sources SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_datagram, TG_DATAGRAM_TABLE_SIZE, 0) datagrams SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_shared_state, 1, 0) state SEC(".maps");
TG_MAP(ARRAY, __u32, struct tg_gc_timer, 1, 0) gc_timers SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 65536);
} events SEC(".maps");

static __always_inline void *tg_array_lookup(void *map, __u32 index)
{
    return bpf_map_lookup_elem(map, &index);
}

static __always_inline bool tg_test_bit(void *bitmap_map, __u16 index)
{
    const struct tg_bitmap *bitmap = tg_array_lookup(bitmap_map, 0);

    return bitmap && READ_ONCE(bitmap->words[index / 64]) >> index % 64 & 1;
}

static __always_inline void tg_assign_bit(void *bitmap_map, __u16 index, bool value)
{
    struct tg_bitmap *bitmap = tg_array_lookup(bitmap_map, 0);
    __u64 bit = 1ULL << index % 64;

    if (bitmap && !value)
        __sync_fetch_and_and(&bitmap->words[index / 64], ~bit);
    else if (bitmap && !(READ_ONCE(bitmap->words[index / 64]) & bit))
        __sync_fetch_and_or(&bitmap->words[index / 64], bit);
}

#define TG_INCREMENT_COUNTER(field)                                                                          \
    do {                                                                                                     \
        struct tg_global_counters *cpu_counters = tg_array_lookup(&totals, 0);                               \
        if (cpu_counters)                                                                                    \
            cpu_counters->field++;                                                                           \
    } while (0)

static __always_inline __u64 tg_ns_to_jiffies(__u64 ns)
{
    return ns / load_config.jiffy_ns;
}

static __always_inline __u64 tg_get_coarse_time(void)
{
    return bpf_jiffies64() * load_config.jiffy_ns;
}

/* Whether `deadline` is 1 to 2^17 jiffies after `jiffies`. Safe across wraparound. */
static __always_inline bool tg_is_future(__u32 deadline, __u32 jiffies)
{
    return deadline - jiffies - 1 < 1U << 17;
}

static __always_inline struct tg_kernel_limits *tg_get_limits_at_epoch(__u32 slot, __u32 epoch)
{
    return tg_array_lookup(&limits, slot * 2 + (epoch & TG_EPOCH_LIMITS));
}

static __always_inline struct tg_kernel_limits *tg_get_limits(__u32 slot)
{
    struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    return config ? tg_get_limits_at_epoch(slot, READ_ONCE(config->epoch)) : NULL;
}

/* The rate of `dimension` at `now_ns`, with any rate scaling applied. */
static __always_inline const struct tg_kernel_rate *
tg_get_effective_rate(const struct tg_kernel_limits *slot_limits, __u64 dimension, __u64 now_ns)
{
    bool scaled = now_ns < slot_limits->scaled_until_ns;

    barrier_var(dimension); /* keeps the bounds check and the index in one register */
    if (dimension >= TG_INGRESS_RATE_COUNT)
        return &slot_limits->rates[TG_EGRESS_RATE];
    return scaled ? &slot_limits->scaled_rates[dimension] : &slot_limits->rates[dimension];
}

/* The host's mode overrides the tenant's, unless it is `enforce`. */
static __always_inline enum tg_mode tg_get_effective_mode(const struct tg_kernel_limits *slot_limits)
{
    const struct tg_kernel_limits *host = tg_get_limits(TG_SLOT_HOST);

    return host && host->mode != TG_ENFORCE ? host->mode : slot_limits->mode;
}

/* The slot whose counters the classification result `slot` uses. */
static __always_inline __u32 tg_get_counted_slot(__u32 slot)
{
    return slot == TG_SLOT_SHARED ? TG_SLOT_DEFAULT : slot;
}
