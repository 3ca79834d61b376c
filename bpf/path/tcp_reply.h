// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Rewriting a received TCP frame as its reply: an RST, or a SYN-ACK with a cookie or a challenge. */
#pragma once

#include "bpf/conntrack/syn_cookie.h"
#include "bpf/parse/checksum.h"
#include "bpf/parse/tcp_options.h"

#define TG_REPLY_TTL 64
#define TG_REPLY_WINDOW 0xffff
#define TG_REPLY_WSCALE 7
#define TG_MAX_L3_OFFSET 63

/* Headers are built as whole words, which the checksum can read back without a store-forwarding stall. */
struct tg_tcp_reply {
    __be32 words[10];
    __u32 word_count; /* 5, 6 or 10 */
};

static __always_inline void tg_init_reply(struct tg_tcp_reply *reply, const struct tg_packet *packet,
                                          __u32 seq, __u32 ack, __u32 flags)
{
    reply->words[0] = bpf_htonl((__u32)packet->tuple.server_port << 16 | packet->tuple.client_port);
    reply->words[1] = bpf_htonl(seq);
    reply->words[2] = bpf_htonl(ack);
    reply->words[3] =
        bpf_htonl(reply->word_count << 28 | flags << 16 | (flags & TCP_SYN ? TG_REPLY_WINDOW : 0));
}

static __always_inline __be32 tg_make_option(__u32 kind, __u32 length, __u32 value)
{
    return bpf_htonl(kind << 24 | length << 16 | value);
}

/* The SYN-ACK offers the options that the SYN did. It acknowledges no data, which the client sends again. */
static __always_inline bool tg_make_cookie_reply(struct tg_tcp_reply *reply, void *ctx, enum tg_hook hook,
                                                 const struct tg_packet *syn)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);
    const __u32 two_nops = TCPOPT_NOP << 8 | TCPOPT_NOP;
    struct tg_tcp_options offered;

    if (!config)
        return false;
    tg_load_tcp_options(&offered, ctx, hook, syn);

    __u32 mss_index = (offered.mss >= tg_get_cookie_mss(1, syn->ipv6)) +
                      (offered.mss >= tg_get_cookie_mss(2, syn->ipv6)) +
                      (offered.mss >= tg_get_cookie_mss(3, syn->ipv6));
    __u32 options =
        mss_index << TG_COOKIE_MSS_SHIFT | (offered.has_sack ? TG_COOKIE_SACK : 0) | offered.wscale;
    __u32 period = tg_get_coarse_time() >> TG_PERIOD_BITS;
    __u64 mac = tg_compute_cookie_mac(syn, syn->seq, period, options);

    reply->word_count = offered.has_sack || offered.has_timestamps || offered.wscale != TG_NO_WSCALE ? 10 : 6;
    reply->words[5] = tg_make_option(
        TCPOPT_MSS, 4, tg_get_listener_mss(&syn->tuple, config) ?: tg_get_cookie_mss(0, syn->ipv6));
    if (reply->word_count == 10) {
        reply->words[6] = offered.wscale == TG_NO_WSCALE
                              ? bpf_htonl(two_nops << 16 | two_nops)
                              : bpf_htonl(TCPOPT_NOP << 24 | TCPOPT_WINDOW << 16 | 3 << 8 | TG_REPLY_WSCALE);
        reply->words[7] = bpf_htonl((offered.has_sack ? TCPOPT_SACK_PERM << 8 | 2 : two_nops) << 16 |
                                    (offered.has_timestamps ? TCPOPT_TIMESTAMP << 8 | 10 : TCPOPT_EOL));
    }
    if (offered.has_timestamps) {
        reply->words[8] = bpf_htonl(mac >> 32 | 1); /* the socket's clock continues from any value */
        reply->words[9] = bpf_htonl(offered.tsval);
    }
    tg_init_reply(reply, syn,
                  tg_make_cookie(tg_get_tuple_tag(config, tg_hash_tuple(&syn->tuple)), mac, period, options),
                  syn->seq + 1, TCP_SYN | TCP_ACK);
    return true;
}

/* Write the reply's IP header to `words`, which has capacity for that of the packet's family. */
static __always_inline void tg_write_reply_ip(__be32 *words, const struct tg_packet *packet, bool ipv6,
                                              __u32 tcp_size)
{
    const __be32 *server = (const __be32 *)&packet->tuple.server,
                 *client = (const __be32 *)&packet->tuple.client;

    if (ipv6) {
        words[0] = bpf_htonl(6 << 28);
        words[1] = bpf_htonl(tcp_size << 16 | IPPROTO_TCP << 8 | TG_REPLY_TTL);
        for (int i = 0; i < 4; i++) {
            words[2 + i] = server[i];
            words[6 + i] = client[i];
        }
        return;
    }

    __be32 header[5] = {bpf_htonl(0x4500 << 16 | (sizeof(struct iphdr) + tcp_size)), bpf_htonl(IP_DF),
                        bpf_htonl(TG_REPLY_TTL << 24 | IPPROTO_TCP << 16), server[3], client[3]};
    __be16 check = ~tg_csum_fold(tg_csum_add(0, header, sizeof(header)));

    header[2] |= bpf_htonl(bpf_ntohs(check));
    for (int i = 0; i < 5; i++)
        words[i] = header[i];
}

static __always_inline bool tg_xdp_write_reply(struct xdp_md *ctx, const struct tg_packet *packet,
                                               struct tg_tcp_reply *reply, bool ipv6)
{
    __u32 ip_size = ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr), tcp_size = reply->word_count * 4;
    __u32 size = packet->l3 + ip_size + tcp_size, old_size = READ_ONCE(ctx->data_end) - READ_ONCE(ctx->data);

    /* Any bytes after the reply are link padding. Those of a SYN's options are cheaper to send than to trim.
     */
    if (old_size < size ||
        old_size > MAX(size + (reply->words[3] & bpf_htonl(TCP_SYN << 16) ? 20 : 0), ETH_ZLEN))
        bpf_xdp_adjust_tail(ctx, size - bpf_xdp_get_buff_len(ctx));

    __u16 *macs = (void *)(long)READ_ONCE(ctx->data);
    const void *end = (void *)(long)READ_ONCE(ctx->data_end);
    __be32 *ip = (void *)macs + (packet->l3 & TG_MAX_L3_OFFSET);

    barrier_var(ip); /* or the compiler derives new pointers, which the bounds checks do not cover */

    __be32 *tcp = ip + ip_size / 4;
    __be16 check = ~tg_csum_fold(
        tg_csum_add(tg_csum_pseudo_header(packet, tcp_size), reply->words, sizeof(reply->words)));

    if ((void *)macs + ETH_HLEN > end || (void *)(tcp + 5) > end || (*(__u8 *)macs | *(__u8 *)(macs + 3)) & 1)
        return false;
    for (int i = 0; i < 3; i++) {
        __u16 destination = macs[i];

        macs[i] = macs[i + 3];
        macs[i + 3] = destination;
    }
    tg_write_reply_ip(ip, packet, ipv6, tcp_size);
    for (int i = 0; i < 4; i++)
        tcp[i] = reply->words[i];
    tcp[4] = bpf_htonl((__u32)bpf_ntohs(check) << 16);
    if (reply->word_count == 5)
        return true;
    if ((void *)(tcp + 6) > end)
        return false;
    tcp[5] = reply->words[5];
    if (reply->word_count == 6)
        return true;
    if ((void *)(tcp + 10) > end)
        return false;
    for (int i = 6; i < 10; i++)
        tcp[i] = reply->words[i];
    return true;
}

/* Uses helpers, because a TC program with direct writes unclones every packet that it sees. */
static __always_inline bool tg_tc_write_reply(struct __sk_buff *skb, const struct tg_packet *packet,
                                              struct tg_tcp_reply *reply, bool ipv6)
{
    __u32 ip_size = ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr), l4 = packet->l3 + ip_size;
    __u32 check = l4 + offsetof(struct tcp_header, check);
    __u64 tcp_size = reply->word_count == 5   ? 20
                     : reply->word_count == 6 ? 24
                                              : 40; /* bounded for the verifier */
    __u16 segment_sum = tg_csum_fold(tg_csum_add(0, reply->words, sizeof(reply->words)));
    union {
        __u8 macs[3 * ETH_ALEN];
        __be32 ip[10];
    } buffer;

    if (packet->l3) {
        if (tg_load_bytes(skb, TG_TC, 0, buffer.macs, 2 * ETH_ALEN) ||
            (buffer.macs[0] | buffer.macs[ETH_ALEN]) & 1)
            return false;
        __builtin_memcpy(buffer.macs + 2 * ETH_ALEN, buffer.macs, ETH_ALEN);
        if (tg_store_bytes(skb, TG_TC, 0, buffer.macs + ETH_ALEN, 2 * ETH_ALEN))
            return false;
    }
    if (skb->len != l4 + tcp_size)
        bpf_skb_change_tail(skb, l4 + tcp_size, 0); /* if trimming fails, the excess is link padding */
    tg_write_reply_ip(buffer.ip, packet, ipv6, tcp_size);
    /* Built up from 0xffff by the helper, the checksum is correct with and without CHECKSUM_PARTIAL. */
    reply->words[4] = bpf_htonl(0xffff0000);
    return !tg_store_bytes(skb, TG_TC, packet->l3, buffer.ip, ip_size) &&
           !tg_store_bytes(skb, TG_TC, l4, reply->words, tcp_size) &&
           !bpf_l4_csum_replace(skb, check, 0, tg_csum_pseudo_header(packet, tcp_size), BPF_F_PSEUDO_HDR) &&
           !bpf_l4_csum_replace(skb, check, 0, segment_sum, 0);
}

TG_GLOBAL_FUNC int tg_xdp_store_reply(struct xdp_md *ctx, const struct tg_packet *packet,
                                      struct tg_tcp_reply *reply)
{
    return packet && reply &&
           (packet->ipv6 ? tg_xdp_write_reply(ctx, packet, reply, true)
                         : tg_xdp_write_reply(ctx, packet, reply, false));
}

TG_GLOBAL_FUNC int tg_tc_store_reply(struct __sk_buff *ctx, const struct tg_packet *packet,
                                     struct tg_tcp_reply *reply)
{
    return packet && reply &&
           (packet->ipv6 ? tg_tc_write_reply(ctx, packet, reply, true)
                         : tg_tc_write_reply(ctx, packet, reply, false));
}

/* Rewrite the frame as the reply that `verdict` names, keeping its VLAN tags. Returns false to drop it, as
 * for a multicast MAC address. */
static __always_inline bool tg_make_reply(void *ctx, enum tg_hook hook, const struct tg_packet *packet,
                                          enum tg_verdict verdict)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);
    struct tg_global_counters *cpu_counters = tg_array_lookup(&totals, 0);
    struct tg_tcp_reply reply = {.word_count = 5};

    if (!packet || !config || !cpu_counters)
        return false;
    if (verdict == TG_SYN_COOKIE) {
        tg_make_cookie_reply(&reply, ctx, hook, packet);
        cpu_counters->syn_cookies_sent++;
    } else if (verdict == TG_SYN_CHALLENGE) {
        __u32 tag = tg_get_tuple_tag(config, tg_hash_tuple(&packet->tuple));

        tg_init_reply(&reply, packet, packet->seq, tg_make_challenge(tag, packet->seq), TCP_SYN | TCP_ACK);
        cpu_counters->syn_challenges_sent++;
    } else {
        if (tg_is_syn(packet))
            tg_init_reply(&reply, packet, 0, packet->seq + 1 + packet->payload_size, TCP_RST | TCP_ACK);
        else
            tg_init_reply(&reply, packet, packet->ack, 0, TCP_RST);
        cpu_counters->resets_sent++;
    }
    return hook == TG_XDP ? tg_xdp_store_reply(ctx, packet, &reply) : tg_tc_store_reply(ctx, packet, &reply);
}

TG_GLOBAL_FUNC int tg_tc_make_reply(struct __sk_buff *ctx, const struct tg_packet *packet, __u32 verdict)
{
    return tg_make_reply(ctx, TG_TC, packet, verdict);
}
