// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Validation of a client's RST: it ends a tracked connection only if the server will accept it. */
#pragma once

#include "bpf/parse/checksum.h"

#define TG_TIMESTAMP_OPTION 0x0101080a /* two NOPs, then the kind and length of the timestamp option */

/* Whether the IP header is valid, has no options, and has enough TTL to reach a container. */
static __always_inline bool tg_ip_is_valid(void *ctx, enum tg_hook hook, const struct tg_packet *packet,
                                           __u32 length)
{
    union tg_ip_header ip;

    if (packet->ipv6)
        return !tg_load_bytes(ctx, hook, packet->l3, &ip.v6, sizeof(ip.v6)) && ip.v6.version == 6 &&
               ip.v6.hop_limit > 1 && ip.v6.nexthdr == IPPROTO_TCP && bpf_ntohs(ip.v6.payload_len) == length;
    return !tg_load_bytes(ctx, hook, packet->l3, &ip.v4, sizeof(ip.v4)) && ip.v4.version == 4 &&
           ip.v4.ttl > 1 && packet->l4 == packet->l3 + sizeof(ip.v4) &&
           bpf_ntohs(ip.v4.tot_len) == sizeof(ip.v4) + length && !(ip.v4.frag_off & bpf_htons(IP_MF)) &&
           tg_csum_fold(tg_csum_add(0, &ip.v4, sizeof(ip.v4))) == 0xffff;
}

/* Whether the server will accept the headers and checksum of an RST. A local sender leaves a partial
 * checksum, which a remote one could imitate, so such a checksum is completed here. */
static __always_inline bool tg_reset_is_valid(void *ctx, enum tg_hook hook, const struct tg_packet *packet)
{
    struct {
        struct tcp_header tcp;
        __be32 options[3];
    } reset = {};
    __u32 check = packet->l4 + offsetof(struct tcp_header, check);

    if (packet->payload_size || tg_load_bytes(ctx, hook, packet->l4, &reset.tcp, sizeof(reset.tcp)))
        return false;

    __u32 length = (reset.tcp.offset >> 4) * 4;

    if (length != sizeof(reset.tcp) &&
        (length != sizeof(reset) || tg_load_bytes(ctx, hook, packet->l4, &reset, sizeof(reset)) ||
         reset.options[0] != bpf_htonl(TG_TIMESTAMP_OPTION)))
        return false;
    if (!tg_ip_is_valid(ctx, hook, packet, length))
        return false;

    __u16 pseudo = tg_csum_pseudo_header(packet, length),
          segment_sum = tg_csum_fold(tg_csum_add(0, &reset, sizeof(reset)));
    __u16 error = tg_csum_fold(pseudo + segment_sum), completed = ~segment_sum;

    if (error == 0xffff)
        return true;
    if (reset.tcp.check != pseudo)
        return false;
    if (hook == TG_XDP)
        return !tg_store_bytes(ctx, hook, check, &completed, sizeof(completed));
    /* These helpers do not change an skb that really is CHECKSUM_PARTIAL. */
    bpf_csum_update(ctx, (__u16)~error);
    return !bpf_l4_csum_replace(ctx, check, 0, error, 0);
}

TG_GLOBAL_FUNC int tg_xdp_reset_is_valid(struct xdp_md *ctx, const struct tg_packet *packet)
{
    return packet && tg_reset_is_valid(ctx, TG_XDP, packet);
}

TG_GLOBAL_FUNC int tg_tc_reset_is_valid(struct __sk_buff *ctx, const struct tg_packet *packet)
{
    return packet && tg_reset_is_valid(ctx, TG_TC, packet);
}
