// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Parser for frames with VLAN tags, IP options, extension headers, fragmentation or non-linear headers. It
 * copies one header at a time. */
#pragma once

#include "bpf/parse/fragments.h"
#include "bpf/parse/parse_fast.h"

#define TG_MAX_VLAN_TAGS 8
#define TG_MAX_EXTENSIONS 16

/* The parser's position in the frame. */
struct tg_cursor {
    __u32 offset, end;
    __u32 next_header; /* the type of the header at `offset` */
    __u32 id;
    bool ipv6, fragment, non_first_fragment;
};

static __always_inline bool tg_is_extension_header(const struct tg_cursor *cursor)
{
    return !cursor->non_first_fragment &&
           (cursor->next_header == IPPROTO_AH ||
            (cursor->ipv6 &&
             (cursor->next_header == IPPROTO_HOPOPTS || cursor->next_header == IPPROTO_ROUTING ||
              cursor->next_header == IPPROTO_FRAGMENT || cursor->next_header == IPPROTO_DSTOPTS)));
}

static __always_inline enum tg_parse_result tg_parse_link_header(struct tg_cursor *cursor, void *ctx,
                                                                 enum tg_hook hook, __u32 parse_flags)
{
    __be16 type;

    if (hook == TG_TC && parse_flags & TG_BARE_IP) {
        cursor->next_header = bpf_ntohs(((struct __sk_buff *)ctx)->protocol);
        return TG_PARSED;
    }
    for (__u32 tags = 0; tags <= TG_MAX_VLAN_TAGS; tags++) {
        cursor->offset = ETH_HLEN + tags * sizeof(struct vlan_hdr);
        if (tg_load_bytes(ctx, hook, cursor->offset - sizeof(type), &type, sizeof(type)))
            return TG_UNPROTECTED;
        cursor->next_header = bpf_ntohs(type);
        if (cursor->next_header != ETH_P_8021Q && cursor->next_header != ETH_P_8021AD)
            return TG_PARSED;
    }
    return TG_MALFORMED;
}

static __always_inline enum tg_parse_result tg_parse_ip_header(struct tg_packet *packet,
                                                               struct tg_cursor *cursor, void *ctx,
                                                               enum tg_hook hook, __u32 parse_flags)
{
    union tg_ip_header ip;
    __u32 ip_length;

    packet->l3 = cursor->offset;
    if (cursor->next_header == ETH_P_IP) {
        if (tg_load_bytes(ctx, hook, cursor->offset, &ip.v4, sizeof(ip.v4)) || ip.v4.ihl < 5)
            return TG_UNPROTECTED;
        tg_read_ipv4(packet, &ip.v4, parse_flags);
        ip_length = bpf_ntohs(ip.v4.tot_len);
        cursor->offset += ip.v4.ihl * 4;
        cursor->next_header = ip.v4.protocol;
        cursor->id = ip.v4.id << 8 | ip.v4.protocol;
        cursor->fragment = ip.v4.frag_off & bpf_htons(IP_MF | IP_OFFSET);
        cursor->non_first_fragment = ip.v4.frag_off & bpf_htons(IP_OFFSET);
    } else {
        if (cursor->next_header != ETH_P_IPV6 ||
            tg_load_bytes(ctx, hook, cursor->offset, &ip.v6, sizeof(ip.v6)))
            return TG_UNPROTECTED;
        tg_read_ipv6(packet, &ip.v6, parse_flags);
        ip_length = ip.v6.payload_len ? bpf_ntohs(ip.v6.payload_len) + sizeof(ip.v6) : 0;
        cursor->offset += sizeof(ip.v6);
        cursor->next_header = ip.v6.nexthdr;
        cursor->ipv6 = true;
    }
    /* A BIG TCP aggregate has an IP length of 0. */
    cursor->end = ip_length ? MIN(packet->l3 + ip_length, packet->byte_count) : packet->byte_count;
    return TG_PARSED;
}

/* The stack discards a truncated header, unless another fragment completes it. */
static __always_inline enum tg_parse_result tg_classify_truncation(const struct tg_cursor *cursor)
{
    return cursor->fragment ? TG_MALFORMED : TG_UNPROTECTED;
}

/* Skip one extension header. Returns TG_NEEDS_SLOW_PARSE if another follows. */
static __always_inline enum tg_parse_result tg_skip_extension(struct tg_cursor *cursor, void *ctx,
                                                              enum tg_hook hook)
{
    struct ipv6_extension header;

    if (cursor->offset + sizeof(header) > cursor->end ||
        tg_load_bytes(ctx, hook, cursor->offset, &header, sizeof(header)))
        return tg_classify_truncation(cursor);
    if (cursor->next_header == IPPROTO_FRAGMENT) {
        cursor->id = header.id;
        cursor->fragment |= !!(header.fragment & bpf_htons(IP6_MF | IP6_OFFSET));
        cursor->non_first_fragment = header.fragment & bpf_htons(IP6_OFFSET);
        cursor->offset += sizeof(header);
    } else {
        cursor->offset +=
            cursor->next_header == IPPROTO_AH ? (header.length + 2) * 4 : (header.length + 1) * 8;
    }
    cursor->next_header = header.next;
    return tg_is_extension_header(cursor) ? TG_NEEDS_SLOW_PARSE : TG_PARSED;
}

TG_GLOBAL_FUNC int tg_xdp_skip_extension(struct xdp_md *ctx, struct tg_cursor *cursor)
{
    return cursor ? tg_skip_extension(cursor, ctx, TG_XDP) : TG_UNPROTECTED;
}

TG_GLOBAL_FUNC int tg_tc_skip_extension(struct __sk_buff *ctx, struct tg_cursor *cursor)
{
    return cursor ? tg_skip_extension(cursor, ctx, TG_TC) : TG_UNPROTECTED;
}

static __always_inline enum tg_parse_result tg_parse_transport_header(struct tg_packet *packet,
                                                                      struct tg_cursor *cursor, void *ctx,
                                                                      enum tg_hook hook, __u32 parse_flags)
{
    __u32 length = cursor->end > cursor->offset ? cursor->end - cursor->offset : 0;
    __u64 id = (__u64)(parse_flags & TG_OUTBOUND) << 32 | cursor->id;
    struct tcp_header header;
    bool complete = true;

    packet->l4 = cursor->offset;
    packet->payload_size = length;
    if (cursor->non_first_fragment) {
        if (!tg_track_fragment(packet, id, false))
            return TG_UNPROTECTED;
    } else {
        if (cursor->next_header != IPPROTO_TCP && cursor->next_header != IPPROTO_UDP)
            return TG_UNPROTECTED;
        if (length < sizeof(struct udp_header) ||
            tg_load_bytes(ctx, hook, packet->l4, &header, sizeof(struct udp_header)))
            return tg_classify_truncation(cursor);
        packet->protocol = cursor->next_header;
        tg_read_ports(packet, (struct udp_header *)&header, parse_flags);
        if (cursor->next_header == IPPROTO_UDP)
            packet->payload_size -= sizeof(struct udp_header);
        else if (length >= sizeof(header) && !tg_load_bytes(ctx, hook, packet->l4, &header, sizeof(header)))
            tg_read_tcp(packet, &header, length);
        else
            complete = false;
        if (cursor->fragment)
            tg_track_fragment(packet, id, true);
    }
    packet->slot = tg_get_port_slot(packet->tuple.server_port, packet->epoch);
    return !packet->slot ? TG_UNPROTECTED : complete ? TG_PARSED : TG_MALFORMED;
}

static __always_inline enum tg_parse_result tg_parse_headers(struct tg_packet *packet, void *ctx,
                                                             enum tg_hook hook, __u32 parse_flags)
{
    struct tg_cursor cursor = {};
    enum tg_parse_result result;

    *packet = (struct tg_packet){
        .epoch = packet->epoch, .packet_count = 1, .byte_count = tg_get_frame_length(ctx, hook)};
    result = tg_parse_link_header(&cursor, ctx, hook, parse_flags);
    if (result == TG_PARSED)
        result = tg_parse_ip_header(packet, &cursor, ctx, hook, parse_flags);
    if (result != TG_PARSED)
        return result;
    if (tg_is_extension_header(&cursor))
        result = TG_NEEDS_SLOW_PARSE;
#pragma unroll /* the Linux 6.1 verifier rejects the loop form */
    for (int count = 0; count < TG_MAX_EXTENSIONS; count++)
        if (result == TG_NEEDS_SLOW_PARSE)
            result =
                hook == TG_XDP ? tg_xdp_skip_extension(ctx, &cursor) : tg_tc_skip_extension(ctx, &cursor);
    if (result != TG_PARSED)
        return result == TG_NEEDS_SLOW_PARSE ? TG_MALFORMED : result;
    return tg_parse_transport_header(packet, &cursor, ctx, hook, parse_flags);
}

TG_GLOBAL_FUNC int tg_xdp_parse_headers(struct xdp_md *ctx, struct tg_packet *packet)
{
    return packet ? tg_parse_headers(packet, ctx, TG_XDP, 0) : TG_UNPROTECTED;
}

TG_GLOBAL_FUNC int tg_tc_parse_headers(struct __sk_buff *ctx, struct tg_packet *packet, __u32 parse_flags)
{
    return packet ? tg_parse_headers(packet, ctx, TG_TC, parse_flags) : TG_UNPROTECTED;
}

/* `packet` must be zero except for its epoch. Never returns TG_NEEDS_SLOW_PARSE. */
static __always_inline enum tg_parse_result tg_parse_frame(struct tg_packet *packet, void *ctx,
                                                           enum tg_hook hook, __u32 parse_flags)
{
    enum tg_parse_result result = tg_parse_simple_frame(packet, ctx, hook, parse_flags);

    if (unlikely(result == TG_NEEDS_SLOW_PARSE))
        result = hook == TG_XDP ? tg_xdp_parse_headers(ctx, packet)
                                : tg_tc_parse_headers(ctx, packet, parse_flags);
    if (result == TG_PARSED)
        tg_count_segments(packet, ctx, hook);
    return result;
}
