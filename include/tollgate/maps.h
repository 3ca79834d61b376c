/* The ABI between the BPF programs and the agent: map keys and values, and requests to the control
 * program. Pinned maps outlive the agent, so any layout change increments TG_LAYOUT_VERSION. */
#pragma once

#include "mode.h"

#include <linux/bpf.h>

#define TG_LAYOUT_VERSION 2

#define TG_INLINE static inline __attribute__((always_inline))

#define TG_NS_PER_SECOND 1000000000ULL
#define TG_NO_LIMIT (-1)
#define TG_NAME_SIZE 64
#define TG_SECONDS_PER_HOUR 3600

/* The only value of `layout`. `version` is the first field in every version. */
struct tg_layout {
    __u32 version;
    __u32 slot_count, max_flows, prefix_entry_count, cpu_count;
    __u32 jiffy_ns;
    __u64 seeds[2]; /* keys of the hashes over client-controlled fields */
};

/* A slot is a tenant's index in `limits`, `counters` and `tenants`. */
enum {
    TG_SLOT_NONE,
    TG_SLOT_HOST,
    TG_SLOT_DEFAULT,
    TG_SLOT_SHARED, /* a classification result only: `default` without its per-address limits */
    TG_SLOT_FIRST_TENANT,
};

/* Each class has its own buckets with the same rates, so that forged packets cannot starve connections. */
enum tg_traffic_class {
    TG_VERIFIED,   /* belongs to a connection that completed its handshake */
    TG_UNVERIFIED, /* SYNs, stray segments and UDP */
};

/* A limiter is a set of token buckets and a connection count for one class. The first ones are assigned to
 * unmatched source addresses, verified then unverified. Each slot has TG_SLOT_LIMITER(slot) + class. */
#define TG_SOURCE_LIMITER_COUNT 65536
#define TG_UNVERIFIED_SOURCE_LIMITER_COUNT 16384
#define TG_FIRST_SLOT_LIMITER (TG_SOURCE_LIMITER_COUNT + TG_UNVERIFIED_SOURCE_LIMITER_COUNT)
#define TG_SLOT_LIMITER(slot) (TG_FIRST_SLOT_LIMITER + 2 * (slot))

TG_INLINE __u32 tg_limiter_get_slot(__u32 limiter)
{
    return limiter < TG_FIRST_SLOT_LIMITER ? TG_SLOT_DEFAULT : (limiter - TG_FIRST_SLOT_LIMITER) / 2;
}

TG_INLINE __u32 tg_limiter_get_class(__u32 limiter)
{
    return limiter < TG_FIRST_SLOT_LIMITER ? limiter / TG_SOURCE_LIMITER_COUNT : limiter % 2;
}

enum tg_kernel_dimension {
    TG_PACKET_RATE,
    TG_BYTE_RATE,
    TG_CONNECTION_RATE,
    TG_EGRESS_RATE,
    TG_MAX_CONNECTIONS,
    TG_SUSPENSION,
    TG_MAX_FLOWS,
    TG_KERNEL_DIMENSION_COUNT,
};
#define TG_INGRESS_RATE_COUNT 3
#define TG_RATE_COUNT 4

/* ---- Configuration: written by the agent. One store to `epoch` swaps its two buffers. ---- */

#define TG_EPOCH_LIMITS 1U /* buffer index of `limits` */
#define TG_EPOCH_MATCH 2U  /* buffer index of `ports`, `prefixes`, `longest_mask` and `length_tables` */
#define TG_EPOCH_STEP 4U   /* the other bits count changes; each change invalidates all CPU caches */

struct tg_kernel_rate {
    __s64 per_hour; /* or TG_NO_LIMIT */
    __s64 burst;
};

/* `ports`, by port number: the slot if no prefix matches, or TG_SLOT_NONE for an unprotected port. */
struct tg_port {
    __u32 slot[2];
};

/* `limits`, at slot * 2 + buffer index. */
struct tg_kernel_limits {
    __u64 scaled_until_ns; /* CLOCK_MONOTONIC */
    __s32 max_connections;
    __u16 generation; /* changes with the slot's tenant; 0 while it is free */
    enum tg_mode mode;
    __u8 rate_scale_percent;
    struct tg_kernel_rate rates[TG_RATE_COUNT];
    struct tg_kernel_rate scaled_rates[TG_INGRESS_RATE_COUNT];
};

/* An IPv6 or IPv4-mapped address in network byte order. */
struct tg_address {
    __u64 half[2];
};

/* Longest prefix match (LPM) searches one open-addressed hash table in `prefixes` for each prefix length in
 * use. The shortest length comes first, so that most unmatched sources need one probe. The others form a
 * binary search tree, and each entry names the subtree that contains its longer prefixes. */
#define TG_LENGTH_TABLE_COUNT 256
#define TG_LENGTH_TABLE_IPV4_ROOT 1 /* the IPv6 root is the next table; table 0 ends a search */
#define TG_LPM_MAX_DEPTH 9
#define TG_LPM_MAX_PROBES 16

struct tg_length_table {
    struct tg_address mask;
    __u32 first_entry, bucket_count; /* TG_LPM_MAX_PROBES overflow entries follow the last bucket */
    __u32 salt;
    __u16 shorter, longer; /* subtrees; a miss continues at `shorter` */
};

/* An LPM entry is one word, to minimise cache misses: 36 bits of the network's keyed hash, the next table to
 * search, and the slot of the longest match so far. 0 is an empty entry. */
#define TG_SLOT_BITS 20
#define TG_SLOT_MASK ((1U << TG_SLOT_BITS) - 1)
#define TG_LPM_VALUE_BITS (TG_SLOT_BITS + 8)

TG_INLINE __u64 tg_hash_mix(__u64 a, __u64 b)
{
    __u64 first = a * 0x9e3779b97f4a7c15, both = ((first ^ first >> 32) + (b ^ b >> 32)) * 0xc2b2ae3d27d4eb4f;

    return (both ^ both >> 32) * 0xd6e8feb86659fd93;
}

TG_INLINE __u64 tg_lpm_hash_address(const struct tg_length_table *table, const struct tg_address *address)
{
    return tg_hash_mix((address->half[0] & table->mask.half[0]) + table->salt,
                       address->half[1] & table->mask.half[1]);
}

TG_INLINE __u32 tg_lpm_get_bucket(const struct tg_length_table *table, __u64 hash)
{
    return (hash >> 32) * table->bucket_count >> 32;
}

/* The only value of `settings`. */
struct tg_kernel_settings {
    __u32 epoch;
    __u32 used_slot_count;
    __u64 idle_timeout_ns;
    __u64
        syn_secrets[3]; /* the SipHash key of SYN cookies, and the key of their prefilter and of challenges */
    __u8 syn_cookies_allowed; /* the sysctls permit SYN cookies; without it, SYNs are challenged instead */
    __u8 any_reply_by_tc;     /* some interface has had reset_by_tc */
    struct tg_address longest_mask[2][2]; /* by family and buffer: the mask of the longest prefix */
    struct tg_length_table length_tables[TG_LENGTH_TABLE_COUNT][2];
};

/* `interfaces`, by ifindex. */
struct tg_interface_traits {
    __u8 paced;       /* the qdisc is fq, which honours departure times */
    __u8 reset_by_tc; /* XDP_TX may lose frames, so a TC program sends resets and SYN-ACKs */
};

/* ---- State: written by the kernel. ---- */

/* `buckets`, at limiter * TG_RATE_COUNT + dimension. */
struct tg_kernel_bucket {
    struct bpf_spin_lock lock;
    __u32 remainder;      /* of the last refill, in billionths of a level unit */
    __s64 level;          /* in 1/3600 tokens, so that an hourly rate is an integer per second */
    __u64 refilled_at_ns; /* 0 for a full bucket */
};

/* `accounts`, by limiter. */
struct tg_limiter_state {
    __u64 source;        /* the address that this limiter is assigned to */
    __u64 busy_until_ns; /* when all its buckets will be full */
    union {              /* rate limits of a slot */
        struct {
            __u64 next_reset_ns, next_event_ns;
        }; /* in its verified limiter */
        struct {
            __u64 next_known_syn_ns, next_proven_syn_ns;
        }; /* in its unverified limiter */
    };
    __s64 connection_count;
};

struct tg_limit_hit_counters {
    __u64 packet_rate, byte_rate, connection_rate, egress_rate, max_connections, suspended, max_flows;
};

struct tg_kernel_counters {
    __u64 passed_packets, passed_bytes, egress_bytes;
    struct tg_limit_hit_counters enforced, observed;
    struct tg_limit_hit_counters unverified; /* the part of `enforced` that was unverified traffic */
    __u64 answered_syns;                     /* with a SYN cookie or a challenge, instead of being passed */
};

/* Indexes of struct tg_kernel_counters, read as an array. */
enum {
    TG_PASSED_PACKETS,
    TG_PASSED_BYTES,
    TG_EGRESS_BYTES,
    TG_FIRST_LIMIT_HIT,
    TG_FIRST_OBSERVED_HIT = TG_FIRST_LIMIT_HIT + TG_KERNEL_DIMENSION_COUNT,
    TG_FIRST_UNVERIFIED_HIT = TG_FIRST_OBSERVED_HIT + TG_KERNEL_DIMENSION_COUNT,
    TG_ANSWERED_SYNS = TG_FIRST_UNVERIFIED_HIT + TG_KERNEL_DIMENSION_COUNT,
    TG_KERNEL_COUNTER_COUNT,

    /* A CPU cache entry has only the first counters. An unverified one has no egress, and reuses that index.
     */
    TG_CACHED_COUNTER_COUNT = TG_FIRST_OBSERVED_HIT,
    TG_CACHED_ANSWERED_SYNS = TG_EGRESS_BYTES,
};
_Static_assert(sizeof(struct tg_kernel_counters) == TG_KERNEL_COUNTER_COUNT * sizeof(__u64),
               "a counter for each index");

/* `counters`, by slot: the counts flushed from the CPU caches. */
struct tg_slot_counters {
    __u64 generation;
    __u64 values[TG_KERNEL_COUNTER_COUNT];
};

/* `cpu_caches`, at cpu * TG_CPU_CACHE_SIZE + index: one CPU's tokens, refusals and counts for one limiter. */
#define TG_TENANT_CACHE_SIZE 4096
#define TG_SOURCE_CACHE_SIZE 512
/* For each class, the host has an entry for tenants' traffic and one for unmatched sources. */
#define TG_HOST_CACHE_INDEX (TG_TENANT_CACHE_SIZE + TG_SOURCE_CACHE_SIZE)
#define TG_CPU_CACHE_SIZE (TG_HOST_CACHE_INDEX + 4)

struct tg_cpu_cache {
    __u64 owner; /* a slot's limiter, or a source address */
    __u32 epoch;
    __u32 expires_at; /* in jiffies */
    __u32 tokens[TG_RATE_COUNT];
    __u16 min_refused_bytes; /* the smallest packet that byte_rate refused */
    __u8 exhausted_mask;     /* a bit for each dimension that refuses until expires_at */
    __u8 flags;
    __u32 retry_at_ns; /* low 32 bits: dimension retry_dimension - 1 refuses until then */
    __u32 limiter;
    __u16 generation;
    __u16 retry_dimension : 2, acquire_count : 2;
    __u16 drop_index : 12; /* its entry in `source_drops`, if that entry's `owner` agrees */
    __u64 counts[TG_CACHED_COUNTER_COUNT];
};
_Static_assert(sizeof(struct tg_cpu_cache) == 128, "two cache lines");

/* `source_drops`, at cpu * TG_SOURCE_DROP_CACHE_SIZE + hash: a source that is dropped before any lookup. */
#define TG_SOURCE_DROP_CACHE_SIZE 4096

struct tg_source_drop_entry {
    struct tg_address source;
    __u32 key;   /* the port, the packet type and the low bits of the epoch */
    __u16 owner; /* 1 + the index of the CPU cache entry that refused; 0 if unused */
    __u16 dimension;
    __u32 expires_at; /* in jiffies */
    __u32 drop_count; /* not yet added to the owner's counts */
};

/* The key of `flows`. Ports are in host order. */
struct tg_tuple {
    struct tg_address client, server;
    __u16 client_port, server_port;
    __u32 padding;
};

enum __attribute__((packed)) tg_flow_phase {
    TG_FLOW_DELETED,
    TG_FLOW_OPENING,           /* half-open; not counted */
    TG_FLOW_HANDSHAKE_EXPIRED, /* half-open, and kept only while the table has capacity */
    TG_FLOW_OPEN,              /* counts as a connection of its tenant and of the host */
    TG_FLOW_RESET,             /* not counted; reopens if the server sends a segment */
};

enum {
    TG_FLOW_BOUND = 1,
    TG_FLOW_SERVER_FIN = 2,
    TG_FLOW_SERVER_FIN_ACKED = 4,
    TG_FLOW_CLIENT_FIN_ACKED = 8,
    TG_FLOW_POOLED = 16,     /* has carried calls of two tenants */
    TG_FLOW_DEDICATED = 32,  /* bound with TG_BIND_DEDICATED */
    TG_FLOW_TRANSLATED = 64, /* another BPF program rewrites its server address or port */
};

/* Everything that determines a flow's part in the counts. It changes only by compare-and-swap. */
union tg_flow_state {
    __u64 word;
    struct {
        __u32 limiter;
        __u16 filter_index; /* its entry in `flow_filter` */
        enum tg_flow_phase phase;
        __u8 flags;
    };
};

struct tg_flow {
    union tg_flow_state state;
    __u64 opened_at, seen_at;  /* in jiffies; only outbound packets update seen_at */
    __u32 confirmed_at;        /* when the agent last found the flow's socket */
    __u32 unverified_reset_at; /* when the client sent an RST with an inexact seq; 0 if none */
    __u32 server_next;         /* the ack number of the server's SYN, and later of its FIN */
    __u32 server_ack;
    __u32 client_end; /* the seq of that RST, else the seq after the client's FIN, else 0 */
    __u16 ack_credit, ack_debit, byte_credit, byte_debit;
    __u16 generation; /* of the tenant that the flow is bound to */
    __u8 has_server_ack;
    __u8 distrust_resets;    /* the server kept sending after an unverified RST */
    __u32 translated_server; /* with TG_FLOW_TRANSLATED, the hash of the server's own address and port */
    __u8 has_syn_ack;        /* server_next is known */
    __u8 syn_budget;         /* the enum tg_syn_budget that completing the handshake refunds */
    __u16 cookie_cpu;        /* 1 + the CPU that accepted its SYN cookie; 0 if it had none */
    char client[40];         /* the client's address as text, written by the garbage collector */
};

#define TG_FLOW_FILTER_SIZE 65536

/* Capacity of `flows` for handshakes and reset connections, in addition to max_flows. */
#define TG_MAX_TRANSIENT_FLOWS(max_flows) ((max_flows) / 4 + 16)

/* `totals`, per CPU: counters that belong to no tenant. */
struct tg_global_counters {
    __u64 resets_sent, malformed_packets, handshake_table_full, untracked_connections, adopted_connections,
        expired_connections, address_table_full, shared_table_full, events_lost, syn_cookies_sent,
        syn_cookies_accepted, syn_challenges_sent, syn_challenges_passed;
};

/* `events`. */
struct tg_kernel_event {
    __u64 time_ns;
    struct tg_tuple tuple;
    __u32 slot;
    __u8 dimension, host_limit, observed, protocol;
};

/* ---- `tenants`, by slot: a readable summary that the kernel keeps up to date (docs/maps.md). ---- */

struct tg_effective_rate {
    __s64 per_second, per_hour, burst;
};

struct tg_tenant_view {
    char name[TG_NAME_SIZE];
    enum tg_mode mode;
    __u8 share_percent;
    __s32 max_connections;
    __s64 connections;
    struct {
        struct tg_effective_rate packet_rate, byte_rate, connection_rate, egress_rate;
    } budgets;
    struct tg_kernel_counters counters;
    char match[128]; /* its prefixes as text, truncated; written by the agent */
};

/* ---- Requests to the control program. The message is its packet, and the reply overwrites it. ---- */

enum tg_kernel_op {
    TG_KERNEL_START_TIMER,     /* run the periodic timer on this program */
    TG_KERNEL_COLLECT_FLOWS,   /* expire flows now, and classify the rest again */
    TG_KERNEL_GET_JIFFIES,     /* reply with the current jiffies in flow.seen_at */
    TG_KERNEL_PUBLISH,         /* slot: update its view, and reply with it */
    TG_KERNEL_REFILL,          /* slot: refill its buckets at the current rates, before they change */
    TG_KERNEL_RESET_SLOT,      /* slot, flow.generation: fill its buckets and zero its counters */
    TG_KERNEL_IMPORT_COUNTERS, /* slot, view: add the view's counters to its own */
    TG_KERNEL_BIND_FLOW,       /* tuple, slot, bind_flags: bind the client's flow to the tenant */
    TG_KERNEL_ADOPT_FLOW,      /* tuple, flow, slot if bound: add an untracked connection */
    TG_KERNEL_CONFIRM_FLOW,    /* tuple, flow: its socket exists */
    TG_KERNEL_DELETE_FLOW,     /* tuple, flow: its socket is closed; delete it if seen_at is unchanged */
};

/* TG_KERNEL_BIND_FLOW returns 1 + TG_CONNECTION_RATE or 1 + TG_MAX_CONNECTIONS, and sets retry_after_ns, if
 * that limit of the tenant refuses the connection. It returns 0 if the flow is bound or cannot be bound. */
enum {
    TG_BIND_DEDICATED = 1,   /* the connection has one client, even if its source address is shared */
    TG_BIND_RETRY_STORM = 2, /* apply the tenant's connection limits to SYNs from this address for 10 s */
};

struct tg_kernel_request {
    enum tg_kernel_op op;
    __u32 slot;
    struct tg_tuple tuple;
    struct tg_flow flow;
    __u64 bind_flags;
    __u64 retry_after_ns;
};

/* The helper number that stands for bpf_sk_assign_tcp_reqsk in the programs. The loader replaces it, because
 * libbpf 1.1 needs CAP_SYS_ADMIN to load an object with a weak kfunc that the kernel lacks. */
#define TG_ASSIGN_REQSK_PLACEHOLDER 0x74670001

/* Optional parts of the kernel, found by the loader. */
struct tg_kernel_features {
    __u8 has_assign_reqsk, has_mptcp;
};

struct tg_kernel_message {
    struct tg_kernel_request request;
    struct tg_tenant_view view;
};
