// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Parser for simple frames (TCP or UDP directly after IP), with direct packet access. */
#pragma once

#include "bpf/parse/classify.h"

enum tg_parse_result {
    TG_UNPROTECTED, /* not TCP or UDP on a protected port */
    TG_PARSED,      /* the packet is filled in, and its slot is that of its port */
    TG_MALFORMED,   /* its port or TCP flags cannot be read */
    TG_NEEDS_SLOW_PARSE,
};

/* Bits of `parse_flags`: the direction, and whether the Ethernet header is absent. */
enum {
    TG_OUTBOUND = 1,
    TG_BARE_IP = 2,
};

static __always_inline void tg_read_addresses(struct tg_packet *packet, struct tg_address from,
                                              struct tg_address to, __u32 parse_flags)
{
    packet->tuple.client = parse_flags & TG_OUTBOUND ? to : from;
    packet->tuple.server = parse_flags & TG_OUTBOUND ? from : to;
}

static __always_inline void tg_read_ipv4(struct tg_packet *packet, const struct iphdr *ip, __u32 parse_flags)
{
    tg_read_addresses(packet, tg_map_ipv4(ip->saddr), tg_map_ipv4(ip->daddr), parse_flags);
    packet->ipv6 = false;
}

static __always_inline void tg_read_ipv6(struct tg_packet *packet, const struct ipv6hdr *ip,
                                         __u32 parse_flags)
{
    /* A struct copy would compile to byte loads. */
    const __u64 *source = (const void *)&ip->saddr, *destination = (const void *)&ip->daddr;

    tg_read_addresses(packet, (struct tg_address){{source[0], source[1]}},
                      (struct tg_address){{destination[0], destination[1]}}, parse_flags);
    packet->ipv6 = true;
}

static __always_inline __u16 tg_get_server_port(const struct udp_header *header, __u32 parse_flags)
{
    return bpf_ntohs(parse_flags & TG_OUTBOUND ? header->source : header->dest);
}

static __always_inline void tg_read_ports(struct tg_packet *packet, const struct udp_header *header,
                                          __u32 parse_flags)
{
    packet->tuple.server_port = tg_get_server_port(header, parse_flags);
    packet->tuple.client_port = tg_get_server_port(header, parse_flags ^ TG_OUTBOUND);
}

/* `length` is the size of the TCP header and payload. */
static __always_inline void tg_read_tcp(struct tg_packet *packet, const struct tcp_header *tcp, __u32 length)
{
    __u32 header = (tcp->offset >> 4) * 4;

    packet->flags = tcp->flags;
    packet->tcp_header_size = header;
    packet->seq = bpf_ntohl(tcp->seq);
    packet->ack = bpf_ntohl(tcp->ack);
    packet->payload_size = length > header ? length - header : 0;
}

/* Count a GSO or GRO aggregate as its wire packets, each with its headers and any offloaded VLAN tag. */
static __always_inline void tg_count_segments(struct tg_packet *packet, void *ctx, enum tg_hook hook)
{
    struct __sk_buff *skb = ctx;

    if (hook != TG_TC)
        return;
    if (unlikely(skb->gso_size) && packet->payload_size > skb->gso_size) {
        __u32 extra = (packet->payload_size - 1) / skb->gso_size;

        packet->packet_count += extra;
        packet->byte_count += extra * (skb->len - packet->payload_size);
    }
    if (unlikely(skb->vlan_present))
        packet->byte_count += packet->packet_count * sizeof(struct vlan_hdr);
}

/* The linear part of a frame. */
struct tg_frame {
    const void *data, *end;
    const void *ip;
    __be16 type; /* EtherType; 0 if the frame is too short to be simple */
};

static __always_inline struct tg_frame tg_get_frame(void *ctx, enum tg_hook hook, __u32 parse_flags)
{
    struct xdp_md *xdp = ctx;
    struct __sk_buff *skb = ctx;
    struct tg_frame frame = {.data = (void *)(long)(hook == TG_XDP ? xdp->data : skb->data),
                             .end = (void *)(long)(hook == TG_XDP ? xdp->data_end : skb->data_end)};

    frame.ip = frame.data + (parse_flags & TG_BARE_IP ? 0 : ETH_HLEN);
    if (likely(frame.ip + sizeof(struct iphdr) + sizeof(struct udp_header) <= frame.end))
        frame.type = parse_flags & TG_BARE_IP ? skb->protocol : ((const __be16 *)frame.ip)[-1];
    return frame;
}

/* Read the addresses, ports and TCP header into `packet`, which must be zero except for its epoch. Sets
 * byte_count from the IP header's length. Returns false unless the frame is simple. */
static __always_inline bool tg_read_simple_frame(struct tg_packet *packet, const struct tg_frame *frame,
                                                 bool ipv6, __u32 parse_flags)
{
    const struct iphdr *ip = frame->ip;
    const struct ipv6hdr *ip6 = frame->ip;
    const void *header = ipv6 ? (void *)(ip6 + 1) : ip + 1;

    if (unlikely(ipv6
                     ? frame->type != bpf_htons(ETH_P_IPV6) || header + sizeof(struct udp_header) > frame->end
                     : *(const __u8 *)ip != 0x45 || ip->frag_off & bpf_htons(IP_MF | IP_OFFSET)))
        return false;
    if (ipv6)
        tg_read_ipv6(packet, ip6, parse_flags);
    else
        tg_read_ipv4(packet, ip, parse_flags);
    tg_read_ports(packet, header, parse_flags);
    packet->protocol = ipv6 ? ip6->nexthdr : ip->protocol;
    packet->l3 = parse_flags & TG_BARE_IP ? 0 : ETH_HLEN;
    packet->l4 = packet->l3 + (ipv6 ? sizeof(*ip6) : sizeof(*ip));
    packet->byte_count =
        ipv6 ? packet->l4 + bpf_ntohs(ip6->payload_len) : packet->l3 + bpf_ntohs(ip->tot_len);
    packet->packet_count = 1;
    if (packet->protocol == IPPROTO_UDP) {
        packet->payload_size = packet->byte_count - packet->l4 - sizeof(struct udp_header);
        return true;
    }
    if (unlikely(packet->protocol != IPPROTO_TCP || header + sizeof(struct tcp_header) > frame->end))
        return false;
    tg_read_tcp(packet, header, packet->byte_count - packet->l4);
    return true;
}

/* Complete tg_read_simple_frame: look up the port, and check the IP length against the frame length. */
static __always_inline enum tg_parse_result
tg_check_simple_frame(struct tg_packet *packet, const struct tg_frame *frame, void *ctx, enum tg_hook hook)
{
    __u32 ip_length = packet->byte_count;

    packet->slot = tg_get_port_slot(packet->tuple.server_port, packet->epoch);
    if (!packet->slot)
        return TG_UNPROTECTED;
    packet->byte_count = hook == TG_XDP ? frame->end - frame->data : tg_get_frame_length(ctx, hook);
    /* Only a jumbo frame, or one shorter than its IP length, can have more than one buffer. */
    if (hook == TG_XDP && unlikely(packet->byte_count < ip_length || packet->byte_count > ETH_FRAME_LEN))
        packet->byte_count = tg_get_frame_length(ctx, hook);
    if (unlikely(ip_length > packet->byte_count ||
                 ip_length < packet->l4 + (packet->protocol == IPPROTO_TCP ? sizeof(struct tcp_header)
                                                                           : sizeof(struct udp_header))))
        return TG_NEEDS_SLOW_PARSE;
    return TG_PARSED;
}

static __always_inline enum tg_parse_result tg_parse_simple_frame(struct tg_packet *packet, void *ctx,
                                                                  enum tg_hook hook, __u32 parse_flags)
{
    struct tg_frame frame = tg_get_frame(ctx, hook, parse_flags);
    bool simple = frame.type == bpf_htons(ETH_P_IP) ? tg_read_simple_frame(packet, &frame, false, parse_flags)
                                                    : tg_read_simple_frame(packet, &frame, true, parse_flags);

    return likely(simple) ? tg_check_simple_frame(packet, &frame, ctx, hook) : TG_NEEDS_SLOW_PARSE;
}
