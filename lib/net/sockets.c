#include "lib/net/sockets.h"

#include "lib/net/netlink.h"

#include <errno.h>
#include <glib.h>
#include <linux/inet_diag.h>
#include <linux/netfilter/nf_conntrack_common.h>
#include <linux/netfilter/nfnetlink.h>
#include <linux/netfilter/nfnetlink_conntrack.h>
#include <linux/sock_diag.h>
#include <string.h>

struct visitor {
    void (*on_socket)(const struct tg_socket *socket, void *context);
    void (*on_nat_entry)(const struct tg_nat_entry *entry, void *context);
    void *context;
};

static int parse_socket(const struct nlmsghdr *message, void *context)
{
    const struct inet_diag_msg *entry = mnl_nlmsg_get_payload(message);
    const struct visitor *visitor = context;
    struct tg_socket socket = {
        .local = {tg_address_from_bytes(entry->idiag_family, entry->id.idiag_src),
                  ntohs(entry->id.idiag_sport)},
        .peer = {tg_address_from_bytes(entry->idiag_family, entry->id.idiag_dst),
                 ntohs(entry->id.idiag_dport)},
        .cookie = (uint64_t)entry->id.idiag_cookie[1] << 32 | entry->id.idiag_cookie[0],
        .state = entry->idiag_state,
    };

    visitor->on_socket(&socket, visitor->context);
    return MNL_CB_OK;
}

static int dump_family(int family, uint32_t state_mask, struct visitor *visitor)
{
    struct tg_netlink_request request;
    struct inet_diag_req_v2 *query =
        tg_netlink_init_request(&request, SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, sizeof(*query));

    *query = (struct inet_diag_req_v2){
        .sdiag_family = family, .sdiag_protocol = IPPROTO_TCP, .idiag_states = state_mask};
    return tg_netlink_send_request(NETLINK_SOCK_DIAG, &request, parse_socket, visitor);
}

int tg_sockets_for_each(uint32_t state_mask, void (*visit)(const struct tg_socket *socket, void *context),
                        void *context)
{
    struct visitor visitor = {.on_socket = visit, .context = context};
    int status = dump_family(AF_INET, state_mask, &visitor);

    return status ? status : dump_family(AF_INET6, state_mask, &visitor);
}

static bool is_sysctl_nonzero(const char *name)
{
    g_autofree char *path = g_strdelimit(g_strconcat("/proc/sys/", name, NULL), ".", '/');
    g_autofree char *value = NULL;

    return g_file_get_contents(path, &value, NULL, NULL) && value[0] != '0';
}

static bool has_conntrack_entries(void)
{
    return is_sysctl_nonzero("net.netfilter.nf_conntrack_count");
}

/*
 * The stack rejects a cookie with an option that is disabled. Conntrack never sees a cookie's SYN, so a
 * stateful firewall may drop its ACK, and with any NAT chain the stack resets the connection.
 */
const char *tg_find_syn_cookie_blocker(void)
{
    static const char *const sysctls[] = {"net.ipv4.tcp_syncookies", "net.ipv4.tcp_timestamps",
                                          "net.ipv4.tcp_sack", "net.ipv4.tcp_window_scaling"};
    static _Atomic bool uses_conntrack; /* stays set, since an idle host has no entries */

    if (uses_conntrack || has_conntrack_entries()) {
        uses_conntrack = true;
        return TG_BLOCKER_CONNTRACK;
    }
    for (size_t i = 0; i < G_N_ELEMENTS(sysctls); i++)
        if (!is_sysctl_nonzero(sysctls[i]))
            return sysctls[i];
    return NULL;
}

/* Parse the tuple attribute `direction` of a conntrack entry. Returns false unless it is TCP. */
static bool parse_direction(const struct nlmsghdr *message, uint16_t direction, struct tg_endpoint *from,
                            struct tg_endpoint *to)
{
    int family = ((const struct nfgenmsg *)mnl_nlmsg_get_payload(message))->nfgen_family;
    const struct nlattr *tuple = tg_netlink_find_attribute(message, sizeof(struct nfgenmsg), direction);
    const struct nlattr *ip = tg_netlink_find_nested(tuple, CTA_TUPLE_IP),
                        *l4 = tg_netlink_find_nested(tuple, CTA_TUPLE_PROTO);
    const struct nlattr *source =
        tg_netlink_find_nested(ip, family == AF_INET ? CTA_IP_V4_SRC : CTA_IP_V6_SRC);
    const struct nlattr *dest = tg_netlink_find_nested(ip, family == AF_INET ? CTA_IP_V4_DST : CTA_IP_V6_DST);
    const struct nlattr *protocol = tg_netlink_find_nested(l4, CTA_PROTO_NUM);
    const struct nlattr *source_port = tg_netlink_find_nested(l4, CTA_PROTO_SRC_PORT);
    const struct nlattr *dest_port = tg_netlink_find_nested(l4, CTA_PROTO_DST_PORT);

    if (!source || !dest || !source_port || !dest_port || !protocol ||
        mnl_attr_get_u8(protocol) != IPPROTO_TCP)
        return false;
    *from = (struct tg_endpoint){tg_address_from_bytes(family, mnl_attr_get_payload(source)),
                                 ntohs(mnl_attr_get_u16(source_port))};
    *to = (struct tg_endpoint){tg_address_from_bytes(family, mnl_attr_get_payload(dest)),
                               ntohs(mnl_attr_get_u16(dest_port))};
    return true;
}

static int parse_nat_entry(const struct nlmsghdr *message, void *context)
{
    const struct visitor *visitor = context;
    struct tg_nat_entry entry;

    if (parse_direction(message, CTA_TUPLE_ORIG, &entry.wire_client, &entry.wire_server) &&
        parse_direction(message, CTA_TUPLE_REPLY, &entry.server, &entry.client))
        visitor->on_nat_entry(&entry, visitor->context);
    return MNL_CB_OK;
}

int tg_nat_entries_for_each(void (*visit)(const struct tg_nat_entry *entry, void *context), void *context)
{
    struct visitor visitor = {.on_nat_entry = visit, .context = context};
    struct tg_netlink_request request;

    /* A dump would load the conntrack module on a host that does not use it. */
    if (!has_conntrack_entries())
        return 0;
    tg_netlink_init_request(&request, NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_GET, NLM_F_DUMP,
                            sizeof(struct nfgenmsg));
    mnl_attr_put_u32(tg_netlink_get_header(&request), CTA_STATUS, htonl(IPS_DST_NAT));
    return tg_netlink_send_request(NETLINK_NETFILTER, &request, parse_nat_entry, &visitor);
}
