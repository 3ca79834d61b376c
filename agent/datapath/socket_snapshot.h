/* A snapshot of the machine's TCP sockets, in all network namespaces, indexed by their tuples before DNAT. */
#pragma once

#include "agent/datapath/loader.h"

#include <glib.h>

typedef struct tg_socket_snapshot tg_socket_snapshot_t;

/* List the current namespace; NULL on failure. `protected_ports` must outlive the snapshot. */
struct tg_socket_snapshot *tg_socket_snapshot_new(const GArray *protected_ports);
void tg_socket_snapshot_free(struct tg_socket_snapshot *snapshot);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_socket_snapshot_t, tg_socket_snapshot_free)

enum tg_socket_status {
    TG_SOCKET_FOUND,
    TG_SOCKET_GONE,
    TG_SOCKET_NOT_VISIBLE, /* not found, and no listed namespace has the server's address */
    TG_SOCKET_UNKNOWN,     /* not found, and a listing failed */
};

/* Look up the socket of the flow `wire`. The first miss also lists the other namespaces. */
enum tg_socket_status tg_socket_snapshot_find(struct tg_socket_snapshot *snapshot,
                                              const struct tg_tuple *wire);

struct tg_established_socket {
    struct tg_tuple wire;
    uint64_t cookie;
    bool client_closed;
};

/* The struct tg_established_socket of each connection to a protected port, local or through DNAT. */
const GArray *tg_socket_snapshot_get_established(const struct tg_socket_snapshot *snapshot);
