/* Network interfaces, qdiscs and routes, read over rtnetlink in the calling thread's network namespace. */
#pragma once

#include "lib/base/error.h"

#include <net/if.h>
#include <netinet/in.h>
#include <stdint.h>

struct tg_device {
    char name[IF_NAMESIZE];
    char kind[32]; /* "veth", "bond" and so on; "" for hardware */
    uint32_t ifindex, mtu;
    uint32_t master, parent; /* ifindex of its bond or bridge, and of a VLAN's lower device; or 0 */
    uint32_t xdp_program_id; /* 0 if there is none */
    bool ethernet, up;
};

/* Fails with -ENODEV if there is no such interface. */
[[nodiscard]] int tg_device_find_by_name(const char *name, struct tg_device *device, struct tg_error *err);

/* Whether every transmit queue is fq, which delays a packet until its departure time. */
bool tg_device_is_paced(const struct tg_device *device);

/* Whether ifindex `upper` is `lower`, or a VLAN, bond or bridge stacked on it. */
bool tg_device_is_lower(uint32_t lower, uint32_t upper);

/* The outgoing interface of the route to `address`, or 0. */
uint32_t tg_route_get_ifindex(const struct in6_addr *address);

struct tg_qdiscs {
    uint32_t ifindex;
    int fq_count, other_count; /* egress qdiscs */
    bool has_ingress_qdisc;    /* it excludes clsact, and would attach an egress filter to ingress */
};

struct tg_qdiscs tg_device_get_qdiscs(uint32_t ifindex);
