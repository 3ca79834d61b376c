/* Definitions shared by the baseline programs and the tools that load them. */
#pragma once

#include <linux/types.h>

#define PEER_MAX_TENANTS 131072

/* Tenant i has the address 10.0.0.1 + i * 64, or the same 32 bits after 2001:db8::/32. */
static inline __u32 get_tenant_source(__u32 tenant)
{
    return 0x0a000001 + tenant * 64;
}

#define FLOODER 0x0a630002 /* 10.99.0.2 */

struct peer_settings {
    __u32 sources;      /* the number of addresses that randomize_source selects from */
    __u32 ns_per_token; /* of the textbook limiter */
};

struct peer_prefix {
    __u32 length;
    __u8 address[16];
};

#define GRID_NETWORK_COUNT 1000
#define GRID_HEADER_WORDS 11

/* What generate_packet writes: the first bytes of `frame`, with a source from one of the networks. The 32
 * bits of a network are an IPv4 address, or those after 2001:db8::/32. */
struct grid_settings {
    __u64 frame[GRID_HEADER_WORDS];
    __u32 network_count;
    struct {
        __u32 address, host_mask;
    } networks[GRID_NETWORK_COUNT];
};
