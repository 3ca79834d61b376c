/* One netlink request and its replies, over libmnl. */
#pragma once

#include <libmnl/libmnl.h>

struct tg_netlink_request {
    alignas(struct nlmsghdr) char bytes[256];
};

/* Initialise `request`, and return its zeroed family header of `header_size` bytes. */
void *tg_netlink_init_request(struct tg_netlink_request *request, uint16_t type, uint16_t flags,
                              size_t header_size);

static inline struct nlmsghdr *tg_netlink_get_header(struct tg_netlink_request *request)
{
    return (struct nlmsghdr *)request->bytes;
}

/* Send `request` on a new socket in the thread's network namespace. Returns 0 or -errno. */
int tg_netlink_send_request(int protocol, struct tg_netlink_request *request, mnl_cb_t on_reply,
                            void *context);

/* Send a `request` that has no reply. On failure, `*message` gets the extended ACK's text, if there is one.
 */
int tg_netlink_send_command(int protocol, struct tg_netlink_request *request, char **message);

/* Find the attribute `type` after the family header of `message`, or in `nest` (may be NULL). NULL if absent.
 */
const struct nlattr *tg_netlink_find_attribute(const struct nlmsghdr *message, size_t header_size,
                                               uint16_t type);
const struct nlattr *tg_netlink_find_nested(const struct nlattr *nest, uint16_t type);

static inline uint32_t tg_netlink_get_u32(const struct nlattr *attribute)
{
    return attribute ? mnl_attr_get_u32(attribute) : 0;
}
