// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The benchmarks' baselines: empty programs and a textbook limiter. */
#include "bpf/map_type.h"

#include "tests/bench/peers.h"

char program_license[] SEC("license") = "Dual BSD/GPL";

struct prefix4 {
    __u32 length;
    __be32 address;
};

struct bucket {
    struct bpf_spin_lock lock;
    __u64 credit_ns, filled_at;
};

TG_MAP(LPM_TRIE, struct prefix4, __u32, PEER_MAX_TENANTS, BPF_F_NO_PREALLOC) trie4 SEC(".maps");
TG_MAP(LPM_TRIE, struct peer_prefix, __u32, PEER_MAX_TENANTS, BPF_F_NO_PREALLOC) trie6 SEC(".maps");
TG_MAP(ARRAY, __u32, struct bucket, PEER_MAX_TENANTS, 0) buckets SEC(".maps");
TG_MAP(PERCPU_ARRAY, __u32, __u64, 2 * PEER_MAX_TENANTS, 0) counters SEC(".maps");
TG_MAP(PERCPU_ARRAY, __u32, __u64, 1, 0) rng_state SEC(".maps");
TG_MAP(ARRAY, __u32, __u64, 1, 0) accepted SEC(".maps");
TG_MAP(ARRAY, __u32, struct grid_settings, 1, 0) grid SEC(".maps");
TG_MAP(PROG_ARRAY, __u32, __u32, 1, 0) subject SEC(".maps");

volatile struct peer_settings settings;

SEC("xdp.frags")
int xdp_pass(void)
{
    return XDP_PASS;
}

SEC("xdp.frags")
int xdp_drop(void)
{
    return XDP_DROP;
}

SEC("tc")
int tc_pass(void)
{
    return TC_ACT_UNSPEC;
}

/* Ends the TC chain. It counts only large packets, to exclude the stack's own traffic. */
SEC("tc")
int tc_count_and_accept(struct __sk_buff *skb)
{
    __u64 *count = bpf_map_lookup_elem(&accepted, &(__u32){});

    if (count && skb->len > 1000)
        __sync_fetch_and_add(count, 1);
    return TC_ACT_OK;
}

/* The minimal program that drops one source's packets. */
SEC("xdp.frags")
int xdp_drop_flooder(struct xdp_md *ctx)
{
    const struct iphdr *ip = (void *)(long)ctx->data + ETH_HLEN;

    return (void *)(ip + 1) <= (void *)(long)ctx->data_end && ip->saddr == bpf_htonl(FLOODER) ? XDP_DROP
                                                                                              : XDP_PASS;
}

static __always_inline __u32 *find_tenant(struct xdp_md *ctx)
{
    const struct ethhdr *link = (void *)(long)ctx->data;
    const void *end = (void *)(long)ctx->data_end;
    const struct iphdr *ip = (void *)(link + 1);
    const struct ipv6hdr *ip6 = (void *)(link + 1);
    const struct udp_header *ports = (void *)(ip + 1);

    if ((void *)(ports + 1) > end)
        return NULL;
    if (link->h_proto == bpf_htons(ETH_P_IP))
        return ports->dest == bpf_htons(8000) ? bpf_map_lookup_elem(&trie4, &(struct prefix4){32, ip->saddr})
                                              : NULL;
    ports = (void *)(ip6 + 1);
    if ((void *)(ports + 1) <= end && ip6->nexthdr == IPPROTO_FRAGMENT)
        ports = (void *)ports + sizeof(struct ipv6_extension);
    if (link->h_proto != bpf_htons(ETH_P_IPV6) || (void *)(ports + 1) > end || ports->dest != bpf_htons(8000))
        return NULL;

    struct peer_prefix key = {.length = 128};

    __builtin_memcpy(key.address, &ip6->saddr, sizeof(key.address));
    return bpf_map_lookup_elem(&trie6, &key);
}

/* One bucket for each tenant: an LPM trie, the clock, a spin lock and a per-CPU counter. */
SEC("xdp.frags")
int textbook(struct xdp_md *ctx)
{
    __u32 *tenant = find_tenant(ctx);
    struct bucket *bucket = tenant ? bpf_map_lookup_elem(&buckets, tenant) : NULL;

    if (!bucket)
        return XDP_PASS;

    __u64 now = bpf_ktime_get_ns(), cost = settings.ns_per_token;

    bpf_spin_lock(&bucket->lock);

    __u64 credit = bucket->credit_ns + (now > bucket->filled_at ? now - bucket->filled_at : 0);
    bool pass = credit >= cost;

    credit = credit < 1000000000 + cost ? credit : 1000000000 + cost;
    bucket->credit_ns = pass ? credit - cost : credit;
    bucket->filled_at = now;
    bpf_spin_unlock(&bucket->lock);

    __u64 *count = bpf_map_lookup_elem(&counters, &(__u32){2 * *tenant + pass});

    if (count)
        ++*count;
    return pass ? XDP_PASS : XDP_DROP;
}

/* BPF_PROG_TEST_RUN repeats one frame. This randomises its source and tail-calls the program under test. */
SEC("xdp.frags")
int randomize_source(struct xdp_md *ctx)
{
    struct ethhdr *link = (void *)(long)ctx->data;
    __u64 *state = bpf_map_lookup_elem(&rng_state, &(__u32){});

    if (!state ||
        (void *)link + ETH_HLEN + sizeof(struct ipv6hdr) + sizeof(__be16) > (void *)(long)ctx->data_end)
        return XDP_ABORTED;
    *state = *state * 6364136223846793005 + 1442695040888963407;

    __u32 source = get_tenant_source((*state >> 32) * settings.sources >> 32);

    struct iphdr *ip = (void *)(link + 1);
    struct ipv6hdr *ip6 = (void *)(link + 1);

    if (link->h_proto == bpf_htons(ETH_P_IP)) {
        ip->saddr = bpf_htonl(source);
        *(volatile __u16 *)(ip + 1) = *state >> 24;
    } else {
        /* In one store, as it is read in one load. */
        *(volatile __u64 *)&ip6->saddr = bpf_cpu_to_be64(0x20010db8ULL << 32 | source);
        *(volatile __u16 *)(ip6 + 1) = *state >> 24;
    }
    bpf_tail_call(ctx, &subject, 0);
    return XDP_ABORTED;
}

/* The same for the flood grid. It first restores the frame, which a reply overwrites. */
SEC("xdp.frags")
int generate_packet(struct xdp_md *ctx)
{
    volatile __u64 *words = (void *)(long)ctx->data;
    const void *end = (void *)(long)ctx->data_end;
    __u64 *state = bpf_map_lookup_elem(&rng_state, &(__u32){});
    const struct grid_settings *config = bpf_map_lookup_elem(&grid, &(__u32){});

    if (!state || !config || (void *)(words + 8) > end)
        return XDP_ABORTED;
    for (int i = 0; i < 8; i++)
        words[i] = config->frame[i];
    if ((void *)(words + 9) <= end)
        words[8] = config->frame[8];
    if ((void *)(words + 11) <= end) {
        words[9] = config->frame[9];
        words[10] = config->frame[10];
    }
    *state = *state * 6364136223846793005 + 1442695040888963407;

    __u64 random = (*state ^ *state >> 29) * 0xbf58476d1ce4e5b9,
          index = (*state >> 32) * config->network_count >> 32;

    barrier_var(index);
    if (index >= GRID_NETWORK_COUNT)
        return XDP_ABORTED;

    __u32 source = config->networks[index].address | (random >> 32 & config->networks[index].host_mask);
    struct ethhdr *link = (void *)words;
    struct iphdr *ip = (void *)(link + 1);
    struct ipv6hdr *ip6 = (void *)(link + 1);

    if (link->h_proto == bpf_htons(ETH_P_IP)) {
        ip->saddr = bpf_htonl(source);
        ip->id = random >> 8;
        *(volatile __u16 *)(ip + 1) = random >> 16;
    } else {
        *(volatile __u64 *)&ip6->saddr = bpf_cpu_to_be64(0x20010db8ULL << 32 | source);
        if (ip6->nexthdr == IPPROTO_FRAGMENT)
            ((struct ipv6_extension *)(ip6 + 1))->id = random >> 16;
        else
            *(volatile __u16 *)(ip6 + 1) = random >> 16;
    }
    bpf_tail_call(ctx, &subject, 0);
    return XDP_ABORTED;
}
