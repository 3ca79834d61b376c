#include "lib/net/device.h"

#include "lib/net/netlink.h"

#include <errno.h>
#include <glib.h>
#include <linux/if_link.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <net/if_arp.h>
#include <string.h>

#define MAX_STACK_DEPTH 4

static int parse_link(const struct nlmsghdr *message, void *context)
{
    const struct ifinfomsg *link = mnl_nlmsg_get_payload(message);
    const struct nlattr *name = tg_netlink_find_attribute(message, sizeof(*link), IFLA_IFNAME);
    const struct nlattr *kind = tg_netlink_find_nested(
        tg_netlink_find_attribute(message, sizeof(*link), IFLA_LINKINFO), IFLA_INFO_KIND);
    const struct nlattr *xdp = tg_netlink_find_attribute(message, sizeof(*link), IFLA_XDP);
    struct tg_device *device = context;

    *device = (struct tg_device){
        .ifindex = link->ifi_index,
        .mtu = tg_netlink_get_u32(tg_netlink_find_attribute(message, sizeof(*link), IFLA_MTU)),
        .master = tg_netlink_get_u32(tg_netlink_find_attribute(message, sizeof(*link), IFLA_MASTER)),
        .xdp_program_id = tg_netlink_get_u32(tg_netlink_find_nested(xdp, IFLA_XDP_PROG_ID)),
        .ethernet = link->ifi_type == ARPHRD_ETHER || link->ifi_type == ARPHRD_LOOPBACK,
        .up = link->ifi_flags & IFF_UP,
    };
    g_strlcpy(device->name, name ? mnl_attr_get_str(name) : "", sizeof(device->name));
    g_strlcpy(device->kind, kind ? mnl_attr_get_str(kind) : "", sizeof(device->kind));
    /* IFLA_LINK of a veth is its peer, not a lower device. */
    if (strcmp(device->kind, "veth") != 0 &&
        !tg_netlink_find_attribute(message, sizeof(*link), IFLA_LINK_NETNSID))
        device->parent = tg_netlink_get_u32(tg_netlink_find_attribute(message, sizeof(*link), IFLA_LINK));
    return MNL_CB_OK;
}

static int read_device(uint32_t ifindex, struct tg_device *device)
{
    struct tg_netlink_request request;
    struct ifinfomsg *link = tg_netlink_init_request(&request, RTM_GETLINK, 0, sizeof(*link));

    *device = (struct tg_device){};
    link->ifi_index = ifindex;
    return ifindex ? tg_netlink_send_request(NETLINK_ROUTE, &request, parse_link, device) : -ENODEV;
}

int tg_device_find_by_name(const char *name, struct tg_device *device, struct tg_error *err)
{
    int status = read_device(strlen(name) < IF_NAMESIZE ? if_nametoindex(name) : 0, device);

    if (status == -ENODEV)
        return tg_fail(err, status, "%s: no such interface (`ip link` lists them)", name);
    return status ? tg_fail_errno(err, status, "%s: cannot read the interface", name) : 0;
}

static int parse_qdisc(const struct nlmsghdr *message, void *context)
{
    const struct tcmsg *qdisc = mnl_nlmsg_get_payload(message);
    const struct nlattr *kind = tg_netlink_find_attribute(message, sizeof(*qdisc), TCA_KIND);
    struct tg_qdiscs *qdiscs = context;

    if (!kind || (uint32_t)qdisc->tcm_ifindex != qdiscs->ifindex)
        return MNL_CB_OK;
    if (qdisc->tcm_parent == TC_H_CLSACT)
        qdiscs->has_ingress_qdisc = !strcmp(mnl_attr_get_str(kind), "ingress");
    else if (!strcmp(mnl_attr_get_str(kind), "fq"))
        qdiscs->fq_count++;
    else if (strcmp(mnl_attr_get_str(kind), "mq") != 0)
        qdiscs->other_count++;
    return MNL_CB_OK;
}

struct tg_qdiscs tg_device_get_qdiscs(uint32_t ifindex)
{
    struct tg_netlink_request request;
    struct tg_qdiscs qdiscs = {.ifindex = ifindex};

    tg_netlink_init_request(&request, RTM_GETQDISC, NLM_F_DUMP, sizeof(struct tcmsg));
    return tg_netlink_send_request(NETLINK_ROUTE, &request, parse_qdisc, &qdiscs) ? (struct tg_qdiscs){}
                                                                                  : qdiscs;
}

bool tg_device_is_paced(const struct tg_device *device)
{
    struct tg_qdiscs qdiscs = tg_device_get_qdiscs(device->ifindex);

    return qdiscs.fq_count && !qdiscs.other_count;
}

bool tg_device_is_lower(uint32_t lower, uint32_t upper)
{
    struct tg_device upper_device, lower_device;

    for (int parent_depth = 0; parent_depth < MAX_STACK_DEPTH && !read_device(upper, &upper_device);
         parent_depth++, upper = upper_device.parent) {
        uint32_t ifindex = lower;

        for (int master_depth = 0; master_depth < MAX_STACK_DEPTH && !read_device(ifindex, &lower_device);
             master_depth++, ifindex = lower_device.master)
            if (ifindex == upper)
                return true;
    }
    return false;
}

static int parse_route(const struct nlmsghdr *message, void *ifindex)
{
    *(uint32_t *)ifindex =
        tg_netlink_get_u32(tg_netlink_find_attribute(message, sizeof(struct rtmsg), RTA_OIF));
    return MNL_CB_OK;
}

uint32_t tg_route_get_ifindex(const struct in6_addr *address)
{
    struct tg_netlink_request request;
    struct rtmsg *route = tg_netlink_init_request(&request, RTM_GETROUTE, 0, sizeof(*route));
    size_t size = IN6_IS_ADDR_V4MAPPED(address) ? sizeof(struct in_addr) : sizeof(*address);
    uint32_t ifindex = 0;

    route->rtm_family = size == sizeof(*address) ? AF_INET6 : AF_INET;
    route->rtm_dst_len = size * 8;
    mnl_attr_put(tg_netlink_get_header(&request), RTA_DST, size, address->s6_addr + sizeof(*address) - size);
    tg_netlink_send_request(NETLINK_ROUTE, &request, parse_route, &ifindex);
    return ifindex;
}
