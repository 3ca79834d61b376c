// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* TC programs that translate TCP port 8002 to 9000 and back without conntrack, as a NodePort service does. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/tcp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define PUBLIC_PORT 8002
#define BACKEND_PORT 9000

char program_license[] SEC("license") = "Dual BSD/GPL";

static __always_inline int translate_port(struct __sk_buff *skb, __u32 port_offset, __u16 from, __u16 to)
{
    int is_ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
    __u32 protocol_offset = is_ipv6 ? offsetof(struct ipv6hdr, nexthdr) : offsetof(struct iphdr, protocol);
    __u32 tcp_offset = ETH_HLEN + (is_ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr));
    __be16 old_port, new_port = bpf_htons(to);
    __u8 protocol;

    if ((is_ipv6 || skb->protocol == bpf_htons(ETH_P_IP)) &&
        !bpf_skb_load_bytes(skb, ETH_HLEN + protocol_offset, &protocol, sizeof(protocol)) &&
        protocol == IPPROTO_TCP &&
        !bpf_skb_load_bytes(skb, tcp_offset + port_offset, &old_port, sizeof(old_port)) &&
        old_port == bpf_htons(from)) {
        bpf_l4_csum_replace(skb, tcp_offset + offsetof(struct tcphdr, check), old_port, new_port,
                            sizeof(new_port));
        bpf_skb_store_bytes(skb, tcp_offset + port_offset, &new_port, sizeof(new_port), 0);
    }
    return TC_ACT_OK;
}

SEC("tc")
int nat_ingress(struct __sk_buff *skb)
{
    return translate_port(skb, offsetof(struct tcphdr, dest), PUBLIC_PORT, BACKEND_PORT);
}

SEC("tc")
int nat_egress(struct __sk_buff *skb)
{
    return translate_port(skb, offsetof(struct tcphdr, source), BACKEND_PORT, PUBLIC_PORT);
}
