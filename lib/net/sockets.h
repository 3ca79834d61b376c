/* TCP sockets (sock_diag) and DNAT entries (conntrack) of the calling thread's network namespace. */
#pragma once

#include "lib/base/address.h"

struct tg_socket {
    struct tg_endpoint local, peer;
    uint64_t cookie; /* unique until reboot */
    uint8_t state;   /* TCP_ESTABLISHED and so on */
};

/* Call `visit` for each socket with the bit 1 << state in `state_mask`. Returns 0 or -errno. */
[[nodiscard]] int tg_sockets_for_each(uint32_t state_mask,
                                      void (*visit)(const struct tg_socket *socket, void *context),
                                      void *context);

/* What prevents SYN cookies from BPF: TG_BLOCKER_CONNTRACK, a sysctl that is 0 ("net.ipv4.tcp_sack"), or
 * NULL. */
#define TG_BLOCKER_CONNTRACK "conntrack"
const char *tg_find_syn_cookie_blocker(void);

/* The endpoints of a TCP connection before DNAT (`wire_`) and after it. */
struct tg_nat_entry {
    struct tg_endpoint wire_client, wire_server, client, server;
};

[[nodiscard]] int tg_nat_entries_for_each(void (*visit)(const struct tg_nat_entry *entry, void *context),
                                          void *context);
