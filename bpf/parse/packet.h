// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The parsed packet, and access to frame bytes on either hook. */
#pragma once

#include "bpf/maps.h"

/* Always passed as a constant, so that each program contains only its own hook's code. */
enum tg_hook {
    TG_XDP,
    TG_TC,
};

enum tg_verdict {
    TG_PASS,
    TG_DROP,
    TG_RESET,
    TG_SYN_COOKIE,    /* reply with a SYN-ACK that carries a cookie */
    TG_SYN_CHALLENGE, /* reply with a SYN-ACK that the client resets */
    TG_PASS_COOKIE,   /* pass, and create the request socket of its SYN cookie */
    TG_SLOW_PATH,     /* the fast path cannot decide */
};

union tg_ip_header {
    struct iphdr v4;
    struct ipv6hdr v6;
    __u64 aligned;
};

struct tg_packet {
    struct tg_tuple tuple;          /* the client is the source on ingress, and the destination on egress */
    __u32 packet_count, byte_count; /* on the wire: an aggregate counts as its segments */
    __u32 payload_size;
    __u32 seq, ack;
    __u16 l3, l4; /* header offsets in the frame */
    __u8 protocol;
    __u8 flags; /* TCP flags; 0 in a non-first fragment */
    __u8 ipv6;
    __u8 valid_reset; /* an RST with valid headers and checksums */

    __u32 epoch; /* of the configuration that applies to this packet */
    __u32 slot;
    __u32 connection_count; /* 1 if it starts or completes a handshake */
    __u8 traffic_class;     /* enum tg_traffic_class */
    __u8 tcp_header_size;
    __u8 valid_cookie; /* an ACK of one of our SYN cookies */
    __u8 syn_budget;   /* the enum tg_syn_budget that passes a SYN */
};

static __always_inline bool tg_is_syn(const struct tg_packet *packet)
{
    return (packet->flags & (TCP_SYN | TCP_ACK | TCP_RST)) == TCP_SYN;
}

static __always_inline bool tg_is_ack(const struct tg_packet *packet)
{
    return (packet->flags & (TCP_SYN | TCP_ACK | TCP_RST)) == TCP_ACK;
}

static __always_inline __u32 tg_get_cost(const struct tg_packet *packet, __u32 dimension)
{
    return dimension == TG_PACKET_RATE       ? packet->packet_count
           : dimension == TG_CONNECTION_RATE ? packet->connection_count
                                             : packet->byte_count;
}

static __always_inline __u32 tg_get_frame_length(void *ctx, enum tg_hook hook)
{
    return hook == TG_XDP ? bpf_xdp_get_buff_len(ctx) : ((struct __sk_buff *)ctx)->len;
}

static __always_inline long tg_load_bytes(void *ctx, enum tg_hook hook, __u32 offset, void *to, __u32 size)
{
    return hook == TG_XDP ? bpf_xdp_load_bytes(ctx, offset, to, size)
                          : bpf_skb_load_bytes(ctx, offset, to, size);
}

static __always_inline long tg_store_bytes(void *ctx, enum tg_hook hook, __u32 offset, void *from, __u32 size)
{
    return hook == TG_XDP ? bpf_xdp_store_bytes(ctx, offset, from, size)
                          : bpf_skb_store_bytes(ctx, offset, from, size, 0);
}

static __always_inline struct tg_address tg_map_ipv4(__be32 address)
{
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    return (struct tg_address){{0, (__u64)address << 32 | 0xffff0000}};
#else
    return (struct tg_address){{0, 0xffffULL << 32 | address}};
#endif
}

static __always_inline bool tg_is_ipv4(const struct tg_address *address)
{
    return !address->half[0] && bpf_be64_to_cpu(address->half[1]) >> 32 == 0xffff;
}

/* The key of `default`'s per-address limits: an IPv4 address or an IPv6 /64. Never 0. */
static __always_inline __u64 tg_get_source_key(const struct tg_address *address)
{
    return address->half[0] ?: address->half[1] | 1;
}

static __always_inline __u32 tg_get_ports(const struct tg_tuple *tuple)
{
    return (__u32)tuple->client_port << 16 | tuple->server_port;
}

static __always_inline __u64 tg_hash_tuple(const struct tg_tuple *tuple)
{
    return tg_hash_mix((tuple->client.half[0] ^ load_config.seeds[0]) +
                           (tuple->server.half[0] ^ tuple->server.half[1]),
                       (tuple->client.half[1] ^ load_config.seeds[1]) + tg_get_ports(tuple));
}

static __always_inline __u64 tg_hash_server(const struct tg_tuple *tuple)
{
    return tg_hash_mix((tuple->server.half[0] ^ load_config.seeds[0]) + tuple->server_port,
                       tuple->server.half[1]);
}
