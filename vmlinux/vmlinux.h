/*
 * The kernel types that bpf/ uses. All are fixed by the user-space ABI or by the wire, so a build needs no
 * BTF from the machine it runs on, and a program needs no relocation on the one it is loaded into.
 */
#pragma once

#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <stddef.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define CLOCK_MONOTONIC 1

#define IP_DF 0x4000
#define IP_MF 0x2000
#define IP_OFFSET 0x1fff
#define IP6_MF 0x0001
#define IP6_OFFSET 0xfff8

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

#define TCPOPT_EOL 0
#define TCPOPT_NOP 1
#define TCPOPT_MSS 2
#define TCPOPT_WINDOW 3
#define TCPOPT_SACK_PERM 4
#define TCPOPT_TIMESTAMP 8
#define TCP_MAX_WSCALE 14

/* The argument of bpf_sk_assign_tcp_reqsk. The kernel checks its size. */
struct bpf_tcp_req_attrs {
    __u32 rcv_tsval, rcv_tsecr;
    __u16 mss;
    __u8 rcv_wscale, snd_wscale, ecn_ok, wscale_ok, sack_ok, tstamp_ok, usec_ts_ok, reserved[3];
};

struct vlan_hdr {
    __be16 tci;
    __be16 protocol;
};

/* The first eight bytes of any IPv6 extension header. The last two fields are a fragment header's. */
struct ipv6_extension {
    __u8 next;
    __u8 length;
    __be16 fragment;
    __be32 id;
};

struct udp_header {
    __be16 source, dest, length, check;
};

/* The flags are one byte here, where the kernel's struct has bit fields. */
struct tcp_header {
    __be16 source, dest;
    __be32 seq, ack;
    __u8 offset; /* the header's length in words, in the high four bits */
    __u8 flags;
    __be16 window, check, urgent;
};
