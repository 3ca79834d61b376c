#include "lib/net/netlink.h"

#include "lib/base/fd.h"

#include <errno.h>
#include <glib.h>

#define MAX_REPLY_SIZE 32768 /* of one datagram of a dump */

void *tg_netlink_init_request(struct tg_netlink_request *request, uint16_t type, uint16_t flags,
                              size_t header_size)
{
    *request = (struct tg_netlink_request){};

    struct nlmsghdr *message = mnl_nlmsg_put_header(request->bytes);

    message->nlmsg_type = type;
    message->nlmsg_flags = NLM_F_REQUEST | (flags ?: NLM_F_ACK);
    return mnl_nlmsg_put_extra_header(message, header_size);
}

int tg_netlink_send_request(int protocol, struct tg_netlink_request *request, mnl_cb_t on_reply,
                            void *context)
{
    TG_AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, protocol);
    g_autofree char *reply = g_malloc(MAX_REPLY_SIZE);
    int status = MNL_CB_OK;

    if (fd < 0 || send(fd, request->bytes, tg_netlink_get_header(request)->nlmsg_len, 0) < 0)
        return -errno;
    while (status == MNL_CB_OK) {
        ssize_t size = TEMP_FAILURE_RETRY(recv(fd, reply, MAX_REPLY_SIZE, 0));

        if (size < 0)
            return -errno;

        /* A failed dump has its errno in the NLMSG_DONE message, which libmnl ignores. */
        const struct nlmsghdr *first = (const struct nlmsghdr *)reply;

        if (first->nlmsg_type == NLMSG_DONE && mnl_nlmsg_get_payload_len(first) >= sizeof(int))
            return *(const int *)mnl_nlmsg_get_payload(first);
        status = mnl_cb_run(reply, size, 0, 0, on_reply, context);
    }
    return status == MNL_CB_ERROR ? -errno : 0;
}

int tg_netlink_send_command(int protocol, struct tg_netlink_request *request, char **message)
{
    TG_AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, protocol);
    g_autofree struct nlmsghdr *reply = g_malloc0(MAX_REPLY_SIZE);

    /* NETLINK_CAP_ACK omits the request's payload, so the attributes follow struct nlmsgerr directly. */
    if (fd < 0 || setsockopt(fd, SOL_NETLINK, NETLINK_EXT_ACK, &(int){1}, sizeof(int)) ||
        setsockopt(fd, SOL_NETLINK, NETLINK_CAP_ACK, &(int){1}, sizeof(int)) ||
        send(fd, request->bytes, tg_netlink_get_header(request)->nlmsg_len, 0) < 0 ||
        TEMP_FAILURE_RETRY(recv(fd, reply, MAX_REPLY_SIZE, 0)) < 0)
        return -errno;

    const struct nlmsgerr *ack = mnl_nlmsg_get_payload(reply);
    const struct nlattr *text = tg_netlink_find_attribute(reply, sizeof(*ack), NLMSGERR_ATTR_MSG);

    if (ack->error && text)
        *message = g_strdup(mnl_attr_get_str(text));
    return ack->error;
}

const struct nlattr *tg_netlink_find_attribute(const struct nlmsghdr *message, size_t header_size,
                                               uint16_t type)
{
    const struct nlattr *attribute;

    mnl_attr_for_each (attribute, message, header_size)
        if (mnl_attr_get_type(attribute) == type)
            return attribute;
    return NULL;
}

const struct nlattr *tg_netlink_find_nested(const struct nlattr *nest, uint16_t type)
{
    const struct nlattr *attribute;

    if (!nest)
        return NULL;
    mnl_attr_for_each_nested (attribute, nest)
        if (mnl_attr_get_type(attribute) == type)
            return attribute;
    return NULL;
}
