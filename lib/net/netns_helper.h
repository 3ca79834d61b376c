/*
 * Lists the sockets and addresses of network namespaces. Entering a container's needs CAP_SYS_ADMIN and
 * CAP_SYS_PTRACE, which are equivalent to root, so a helper process (tollgate-scout) holds them instead of
 * the agent. Its only input is a mask of TCP states.
 */
#pragma once

#include "lib/base/clock.h"
#include "lib/base/error.h"
#include "lib/net/sockets.h"

struct tg_netns_visitor {
    uint32_t state_mask; /* as for tg_sockets_for_each */
    void (*on_socket)(const struct tg_socket *socket, void *context);
    void (*on_address)(const struct in6_addr *address, void *context);
    void *context;
};

/* Visit the calling thread's namespace. Returns 0 or -errno. */
[[nodiscard]] int tg_netns_visit_current(const struct tg_netns_visitor *visitor);

/* Visit every other namespace that has a name or a process, and that the helper (if started) may enter.
 * Returns -errno if a listing is incomplete. Not thread-safe. */
[[nodiscard]] int tg_netns_visit_others(const struct tg_netns_visitor *visitor);

/* Fork the helper, which exits with this process. Call it before starting threads or opening files. */
[[nodiscard]] int tg_netns_helper_start(struct tg_error *err);
void tg_netns_helper_stop(void);
tg_time tg_netns_helper_get_cpu_time(void);
