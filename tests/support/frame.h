/* A frame builder, and a reference parser that shares no code with the BPF programs. */
#pragma once

#include "lib/base/address.h"

#include <stddef.h>

#define FRAME_MAX 16384

enum {
    FIN = 0x01,
    SYN = 0x02,
    RST = 0x04,
    ACK = 0x10
};

struct packet {
    struct tg_endpoint from, to;
    uint8_t protocol; /* 0 for TCP */
    uint8_t flags;
    uint32_t seq, ack;
    uint16_t payload_size;

    uint8_t vlan_tag_count;  /* VLAN; the outer ones are 802.1ad */
    uint8_t extension_count; /* IPv6 headers, or words of IPv4 options */
    uint16_t padding;        /* after the IP packet */
    uint8_t ttl;             /* 0 for 64 */
    uint16_t id;
    uint16_t fragment_offset, fragment_size; /* with a size, only that part of the segment is sent */
    enum {
        CHECKSUM_VALID,
        CHECKSUM_INVALID,
        CHECKSUM_PARTIAL
    } checksum;
    uint8_t options_size; /* of TCP; a multiple of four */
    uint8_t options[40];
};

struct frame {
    size_t size;
    uint8_t bytes[FRAME_MAX];
};

void build_frame(struct frame *frame, const struct packet *packet);

enum frame_kind {
    FRAME_OTHER,    /* not TCP or UDP, or truncated */
    FRAME_PORTS,    /* `packet` is filled in; `checksum` covers the IP and transport checksums */
    FRAME_LATER,    /* a fragment after the first */
    FRAME_NO_FLAGS, /* ports, but less than a TCP header */
    FRAME_HIDDEN,   /* too many headers, or a first fragment that ends before its ports */
};

enum frame_kind parse_frame(const struct frame *frame, struct packet *packet);

/* Parse text such as "192.0.2.1:80". Aborts on a syntax error. */
struct tg_endpoint parse_endpoint(const char *text);
