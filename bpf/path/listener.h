// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The server's side of SYN cookies: finding out which servers can accept them, and creating the socket. */
#pragma once

#include "bpf/path/tcp_reply.h"

#define TG_LISTENER_CHECK_NS TG_NS_PER_SECOND
#define TG_LISTENER_BACKOFF_NS (60 * TG_NS_PER_SECOND) /* after any sign that cookies do not work */

#define TG_LISTENER_TRUST_NS (120 * TG_NS_PER_SECOND)

static long (*const bpf_sk_assign_tcp_reqsk)(struct __sk_buff *skb, struct bpf_sock *listener,
                                             struct bpf_tcp_req_attrs *attributes,
                                             int size) = (void *)TG_ASSIGN_REQSK_PLACEHOLDER;

/* The listening socket for `packet`, which the caller must release, or NULL. Unless `client_port` is 0, it is
 * the connected socket if there is one. `key` is scratch space. */
static __always_inline struct bpf_sock *tg_find_socket(struct __sk_buff *skb, const struct tg_packet *packet,
                                                       __u16 client_port, struct bpf_sock_tuple *key)
{
    const __be32 *client = (const __be32 *)&packet->tuple.client,
                 *server = (const __be32 *)&packet->tuple.server;

    if (!packet->ipv6) {
        key->ipv4 = (typeof(key->ipv4)){client[3], server[3], bpf_htons(client_port),
                                        bpf_htons(packet->tuple.server_port)};
        return bpf_sk_lookup_tcp(skb, key, sizeof(key->ipv4), BPF_F_CURRENT_NETNS, 0);
    }
    key->ipv6 = (typeof(key->ipv6)){{client[0], client[1], client[2], client[3]},
                                    {server[0], server[1], server[2], server[3]},
                                    bpf_htons(client_port),
                                    bpf_htons(packet->tuple.server_port)};
    return bpf_sk_lookup_tcp(skb, key, sizeof(key->ipv6), BPF_F_CURRENT_NETNS, 0);
}

/* Record the `mss` of the server of `tuple`, or with 0 that its SYNs need a challenge. */
static __always_inline void tg_set_listener_mss(const struct tg_tuple *tuple, __u32 mss)
{
    __u64 hash = tg_hash_server(tuple);
    struct tg_listener *listener = tg_get_listener(hash);

    if (listener)
        *listener = (struct tg_listener){
            hash, bpf_jiffies64() + tg_ns_to_jiffies(mss ? TG_LISTENER_CHECK_NS : TG_LISTENER_BACKOFF_NS),
            mss, listener->fingerprint == (__u32)hash ? listener->trusted_until : 0};
}

/* Learn from the server's first packet on a cookie's flow. A firewall or NAT can make the stack reset every
 * such flow. A client can provoke one reset too, so that is ignored while other cookies work. */
TG_GLOBAL_FUNC int tg_learn_cookie_result(const struct tg_packet *packet)
{
    if (!packet)
        return 0;

    __u64 hash = tg_hash_server(&packet->tuple), jiffies = bpf_jiffies64();
    struct tg_listener *listener = tg_get_listener(hash);

    if (!listener || listener->fingerprint != (__u32)hash)
        return 0;
    if (!(packet->flags & TCP_RST))
        listener->trusted_until = jiffies + tg_ns_to_jiffies(TG_LISTENER_TRUST_NS);
    else if (!tg_is_future(listener->trusted_until, jiffies))
        tg_set_listener_mss(&packet->tuple, 0);
    return 0;
}

/* Learn from an outbound SYN-ACK whether its server is a TCP listener in this namespace, without NAT. */
TG_GLOBAL_FUNC int tg_learn_listener(struct __sk_buff *skb, const struct tg_packet *packet)
{
    if (!packet || !features.has_assign_reqsk)
        return 0;

    const struct bpf_sock *sender = skb->sk;
    __u64 hash = tg_hash_server(&packet->tuple);
    const struct tg_listener *listener = tg_get_listener(hash);

    /* A forwarded packet has an ingress interface. A redirected port differs from the request socket's. */
    if (skb->ingress_ifindex ||
        (sender && sender->state == BPF_TCP_NEW_SYN_RECV && sender->src_port != packet->tuple.server_port)) {
        tg_set_listener_mss(&packet->tuple, 0);
        return 0;
    }
    if (!listener ||
        (listener->fingerprint == (__u32)hash && tg_is_future(listener->next_check_at, bpf_jiffies64())))
        return 0;

    struct tg_tcp_options options;
    struct bpf_sock_tuple key;

    tg_load_tcp_options(&options, skb, TG_TC, packet);

    struct bpf_sock *socket = tg_find_socket(skb, packet, 0, &key);
    bool supported = false;

    if (socket) {
        supported = !features.has_mptcp || !bpf_skc_to_mptcp_sock(socket);
        bpf_sk_release(socket);
    }
    tg_set_listener_mss(&packet->tuple, supported ? options.mss : 0);
    return 0;
}

/* The arguments of tg_assign_request_socket, which are too large for the stack. */
struct tg_socket_request {
    struct bpf_tcp_req_attrs attributes;
    struct bpf_sock_tuple key;
};

/* Recover the handshake's options from the ACK `packet` and its cookie. */
TG_GLOBAL_FUNC int tg_decode_cookie(struct __sk_buff *skb, const struct tg_packet *packet,
                                    struct bpf_tcp_req_attrs *attributes)
{
    if (!packet || !attributes)
        return 0;

    struct tg_tcp_options options;
    __u32 cookie = packet->ack - 1, wscale = cookie & TG_COOKIE_WSCALE;

    tg_load_tcp_options(&options, skb, TG_TC, packet);
    *attributes =
        (struct bpf_tcp_req_attrs){.rcv_tsval = options.tsval,
                                   .rcv_tsecr = options.tsecr,
                                   .mss = tg_get_cookie_mss(cookie >> TG_COOKIE_MSS_SHIFT & 3, packet->ipv6),
                                   .sack_ok = !!(cookie & TG_COOKIE_SACK),
                                   .tstamp_ok = options.has_timestamps};
    if (wscale != TG_NO_WSCALE) {
        attributes->wscale_ok = true;
        attributes->snd_wscale = wscale;
        attributes->rcv_wscale = TG_REPLY_WSCALE;
    }
    return 0;
}

/* Attach a request socket to the ACK of a valid cookie, from which the stack creates the connection. If that
 * fails, the stack resets the client. Must be inlined: the loader patches only the programs' own code. */
static __always_inline void tg_assign_request_socket(struct __sk_buff *skb, const struct tg_packet *packet,
                                                     struct tg_socket_request *request)
{
    if (!features.has_assign_reqsk)
        return;
    tg_decode_cookie(skb, packet, &request->attributes);

    struct bpf_sock *socket = tg_find_socket(skb, packet, packet->tuple.client_port, &request->key);

    if (!socket) /* the tuple is in TIME-WAIT, or the listener has closed */
        return;

    bool listening = socket->state == BPF_TCP_LISTEN;
    int status = listening
                     ? bpf_sk_assign_tcp_reqsk(skb, socket, &request->attributes, sizeof(request->attributes))
                     : 0;

    bpf_sk_release(socket);
    if (status)
        tg_set_listener_mss(&packet->tuple, 0);
    else if (listening)
        TG_INCREMENT_COUNTER(syn_cookies_accepted);
}
