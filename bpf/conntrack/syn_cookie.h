// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The two stateless replies to a SYN.
 *
 * A SYN cookie encodes the handshake in the SYN-ACK's sequence number. The client's ACK returns it, and the
 * socket is created from it. That needs Linux 6.9 and a listener in this network namespace.
 *
 * A challenge works for any server. It is a SYN-ACK with an unacceptable ack number, which the client must
 * answer with an RST (RFC 9293, 3.10.7.3). That proves the SYN, and its retransmission is passed. */
#pragma once

#include "bpf/parse/packet.h"

/* A cookie, from the low bits up: the window scale (15 for none), SACK, the MSS index, the low bit of the
 * period, 20 bits of SipHash, and 4 bits of a cheaper hash that rejects most stray ACKs first. */
#define TG_COOKIE_WSCALE 0xfU
#define TG_COOKIE_SACK 0x10U
#define TG_COOKIE_MSS_SHIFT 5
#define TG_COOKIE_OPTIONS 0x7fU
#define TG_COOKIE_PERIOD_SHIFT 7
#define TG_COOKIE_MAC 0x0fffff00U
#define TG_COOKIE_PREFILTER 0xf0000000U

#define TG_PERIOD_BITS 33 /* of the clock in ns: a cookie is valid for 8.6 to 17.2 s */
#define TG_STATELESS_NS (20 * TG_NS_PER_SECOND)
#define TG_ANY_SEQ (1ULL << 32) /* proves a SYN whatever its sequence number */

static __always_inline __u64 tg_rotate_left(__u64 value, int bits)
{
    return value << bits | value >> (64 - bits);
}

static __always_inline void tg_siphash_round(__u64 v[4])
{
    v[0] += v[1];
    v[2] += v[3];
    v[1] = tg_rotate_left(v[1], 13) ^ v[0];
    v[3] = tg_rotate_left(v[3], 16) ^ v[2];
    v[0] = tg_rotate_left(v[0], 32) + v[3];
    v[2] += v[1];
    v[1] = tg_rotate_left(v[1], 17) ^ v[2];
    v[3] = tg_rotate_left(v[3], 21) ^ v[0];
    v[2] = tg_rotate_left(v[2], 32);
}

static __always_inline void tg_siphash_add(__u64 v[4], __u64 word)
{
    v[3] ^= word;
    tg_siphash_round(v);
    v[0] ^= word;
}

/* SipHash-1-3 of the tuple, the client's initial sequence number, and the cookie's period and options. */
TG_GLOBAL_FUNC long tg_compute_cookie_mac(const struct tg_packet *packet, __u32 client_seq, __u32 period,
                                          __u32 options)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    if (!packet || !config)
        return 0;

    const struct tg_tuple *tuple = &packet->tuple;
    __u64 v[4] = {config->syn_secrets[0] ^ 0x736f6d6570736575, config->syn_secrets[1] ^ 0x646f72616e646f6d,
                  config->syn_secrets[0] ^ 0x6c7967656e657261, config->syn_secrets[1] ^ 0x7465646279746573};

    if (packet->ipv6) {
        tg_siphash_add(v, tuple->client.half[0]);
        tg_siphash_add(v, tuple->client.half[1] + (tuple->server.half[0] ^ tuple->server.half[1]));
    } else {
        tg_siphash_add(v, tuple->client.half[1] ^ tg_rotate_left(tuple->server.half[1], 32));
    }
    tg_siphash_add(v, (__u64)tg_get_ports(tuple) << 32 | client_seq);
    tg_siphash_add(v, (packet->ipv6 ? 31ULL : 23ULL) << 56 | (__u64)period << 8 | options);
    v[2] ^= 0xff;
#pragma unroll
    for (int round = 0; round < 3; round++)
        tg_siphash_round(v);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

/* A cheap keyed function of a tuple's hash. Its top 4 bits go in cookies, and the next 16 in challenges. */
static __always_inline __u32 tg_get_tuple_tag(const struct tg_kernel_settings *config, __u64 tuple_hash)
{
    return tg_hash_mix(tuple_hash, config->syn_secrets[2]) >> 32;
}

/* The cookie for a SYN, from its `mac` for `period` and `options`. */
static __always_inline __u32 tg_make_cookie(__u32 tag, __u32 mac, __u32 period, __u32 options)
{
    return (tag & TG_COOKIE_PREFILTER) | (mac & TG_COOKIE_MAC) | (period & 1) << TG_COOKIE_PERIOD_SHIFT |
           options;
}

/* The ack number of the challenge for a SYN. It is at most 65,535 below `client_seq`, so that a
 * connection-tracking firewall in front of the client passes it. */
static __always_inline __u32 tg_make_challenge(__u32 tag, __u32 client_seq)
{
    return client_seq - (__u16)(client_seq - (tag >> 12));
}

/* Accept replies to cookies and challenges for the next TG_STATELESS_NS. Writes about once a second. */
static __always_inline void tg_expect_stateless_replies(struct tg_shared_state *shared)
{
    __u32 deadline = bpf_jiffies64() + tg_ns_to_jiffies(TG_STATELESS_NS);

    if (deadline - READ_ONCE(shared->stateless_until) > 256)
        WRITE_ONCE(shared->stateless_until, deadline);
}

/* Whether `packet` is an RST that answers a challenge, or an ACK that passes the cookie prefilter. */
static __always_inline bool tg_may_be_stateless_reply(const struct tg_packet *packet,
                                                      const struct tg_kernel_settings *config,
                                                      __u64 tuple_hash)
{
    const struct tg_shared_state *shared = tg_array_lookup(&state, 0);

    if (!shared || !tg_is_future(READ_ONCE(shared->stateless_until), bpf_jiffies64()))
        return false;

    __u32 tag = tg_get_tuple_tag(config, tuple_hash);

    if (packet->flags & TCP_RST)
        return packet->seq == tg_make_challenge(tag, packet->seq);
    return features.has_assign_reqsk && !(((packet->ack - 1) ^ tag) & TG_COOKIE_PREFILTER) &&
           tg_is_ack(packet);
}

/* Whether the ACK `packet`, which has passed the prefilter, returns a cookie of this or the last period. */
static __always_inline bool tg_has_valid_cookie(const struct tg_packet *packet)
{
    __u32 cookie = packet->ack - 1, period = tg_get_coarse_time() >> TG_PERIOD_BITS;

    period -= (period ^ cookie >> TG_COOKIE_PERIOD_SHIFT) & 1;
    return !((tg_compute_cookie_mac(packet, packet->seq - 1, period, cookie & TG_COOKIE_OPTIONS) ^ cookie) &
             TG_COOKIE_MAC);
}

static __always_inline __u32 tg_get_cookie_mss(__u32 index, bool ipv6)
{
    return index == 0   ? (ipv6 ? 1220 : 536)
           : index == 1 ? 1300
           : index == 2 ? (ipv6 ? 1420 : 1400)
                        : (ipv6 ? 1440 : 1460);
}

static __always_inline __u16 tg_get_short_fingerprint(__u64 hash)
{
    return hash >> 48 | 1;
}

/* The entry of proven_syns for a tuple and `proof`. Sets `fingerprint` to its value if it is proven. */
static __always_inline __u16 *tg_get_proven_syn(__u64 tuple_hash, __u64 proof, __u16 *fingerprint)
{
    struct tg_syn_filters *filters = tg_array_lookup(&syn_filters, 0);
    __u64 hash = (tuple_hash + proof) * 0x9e3779b97f4a7c15;

    *fingerprint = tg_get_short_fingerprint(hash);
    return filters ? &filters->proven_syns[(hash >> 31) % (sizeof(filters->proven_syns) / 2)] : NULL;
}

static __always_inline void tg_add_proven_syn(__u64 tuple_hash, __u64 proof)
{
    __u16 fingerprint, *entry = tg_get_proven_syn(tuple_hash, proof, &fingerprint);

    if (entry)
        WRITE_ONCE(*entry, fingerprint);
}

/* Returns true once after each tg_add_proven_syn with the same arguments. */
static __always_inline bool tg_consume_proven_syn(__u64 tuple_hash, __u64 proof)
{
    __u16 fingerprint, *entry = tg_get_proven_syn(tuple_hash, proof, &fingerprint);

    if (!entry || READ_ONCE(*entry) != fingerprint)
        return false;
    WRITE_ONCE(*entry, 0);
    return true;
}

/* The entry of `listeners` for the server with `server_hash`. It may belong to another server. */
static __always_inline struct tg_listener *tg_get_listener(__u64 server_hash)
{
    return tg_array_lookup(&listeners, (server_hash >> 32) % TG_LISTENER_TABLE_SIZE);
}

/* The MSS to advertise in a SYN cookie for the server of `tuple`, or 0 if its SYNs need a challenge. */
static __always_inline __u32 tg_get_listener_mss(const struct tg_tuple *tuple,
                                                 const struct tg_kernel_settings *config)
{
    if (!features.has_assign_reqsk || !config->syn_cookies_allowed)
        return 0;

    __u64 hash = tg_hash_server(tuple);
    const struct tg_listener *listener = tg_get_listener(hash);

    return listener && listener->fingerprint == (__u32)hash ? listener->mss : 0;
}
