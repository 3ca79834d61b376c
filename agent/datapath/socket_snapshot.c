#include "agent/datapath/socket_snapshot.h"

#include "lib/net/netns_helper.h"

#include <netinet/tcp.h>

#define LIVE_STATES (~(1U << TCP_LISTEN | 1U << TCP_TIME_WAIT | 1U << TCP_CLOSE | 1U << TCP_SYN_SENT))

struct tg_socket_snapshot {
    const GArray *protected_ports;
    GHashTable *to_inner, *to_wire; /* DNAT: each key is an array of a tuple and its translation */
    GHashTable *clients;            /* the peer of every socket, as a tuple with no server */
    GHashTable *addresses;          /* local addresses, as tuples with only a client address */
    GArray *established;
    struct tg_netns_visitor visitor;
    bool has_other_namespaces, incomplete;
};

static void add_tuples(GHashTable *set, const struct tg_tuple *tuples, size_t count)
{
    g_hash_table_add(set, g_memdup2(tuples, count * sizeof(*tuples)));
}

static bool is_protected(const struct tg_socket_snapshot *snapshot, uint16_t port)
{
    return tg_ports_overlap((struct tg_port_range *)snapshot->protected_ports->data,
                            snapshot->protected_ports->len, (struct tg_port_range){port, port});
}

static void add_nat_entry(const struct tg_nat_entry *entry, void *context)
{
    struct tg_socket_snapshot *snapshot = context;
    struct tg_tuple wire = tg_tuple_from_endpoints(&entry->wire_client, &entry->wire_server);
    struct tg_tuple inner = tg_tuple_from_endpoints(&entry->client, &entry->server);

    if (!is_protected(snapshot, wire.server_port))
        return;
    add_tuples(snapshot->to_inner, (struct tg_tuple[]){wire, inner}, 2);
    add_tuples(snapshot->to_wire, (struct tg_tuple[]){inner, wire}, 2);
}

static void add_socket(const struct tg_socket *socket, void *context)
{
    struct tg_socket_snapshot *snapshot = context;
    struct tg_tuple inner = tg_tuple_from_endpoints(&socket->peer, &socket->local);
    struct tg_tuple client = tg_tuple_from_endpoints(&socket->peer, NULL);
    const struct tg_tuple *nat = g_hash_table_lookup(snapshot->to_wire, &inner);
    struct tg_established_socket entry = {nat ? nat[1] : inner, socket->cookie,
                                          socket->state == TCP_CLOSE_WAIT};

    add_tuples(snapshot->clients, &client, 1);
    if ((socket->state == TCP_ESTABLISHED || entry.client_closed) &&
        (nat || (!snapshot->has_other_namespaces && is_protected(snapshot, inner.server_port))))
        g_array_append_val(snapshot->established, entry);
}

static void add_address(const struct in6_addr *address, void *snapshot)
{
    struct tg_tuple key = tg_tuple_from_endpoints(&(struct tg_endpoint){*address, 0}, NULL);

    add_tuples(((struct tg_socket_snapshot *)snapshot)->addresses, &key, 1);
}

static void add_other_namespaces(struct tg_socket_snapshot *snapshot)
{
    snapshot->has_other_namespaces = true;
    snapshot->incomplete = tg_netns_visit_others(&snapshot->visitor) != 0;
}

struct tg_socket_snapshot *tg_socket_snapshot_new(const GArray *protected_ports)
{
    g_autoptr(tg_socket_snapshot_t) snapshot = g_new(struct tg_socket_snapshot, 1);

    *snapshot = (struct tg_socket_snapshot){
        .protected_ports = protected_ports,
        .visitor = {LIVE_STATES, add_socket, add_address, snapshot},
        .to_inner = tg_tuple_table_new(),
        .to_wire = tg_tuple_table_new(),
        .clients = tg_tuple_table_new(),
        .addresses = tg_tuple_table_new(),
        .established = g_array_new(false, false, sizeof(struct tg_established_socket)),
    };
    if (tg_nat_entries_for_each(add_nat_entry, snapshot) || tg_netns_visit_current(&snapshot->visitor))
        return NULL;
    if (g_hash_table_size(snapshot->to_wire))
        add_other_namespaces(snapshot);
    return g_steal_pointer(&snapshot);
}

void tg_socket_snapshot_free(struct tg_socket_snapshot *snapshot)
{
    g_hash_table_unref(snapshot->to_inner);
    g_hash_table_unref(snapshot->to_wire);
    g_hash_table_unref(snapshot->clients);
    g_hash_table_unref(snapshot->addresses);
    g_array_unref(snapshot->established);
    g_free(snapshot);
}

/* Match on the client endpoint alone: DNAT by a BPF program changes the server and is not in conntrack. */
enum tg_socket_status tg_socket_snapshot_find(struct tg_socket_snapshot *snapshot,
                                              const struct tg_tuple *wire)
{
    const struct tg_tuple *nat = g_hash_table_lookup(snapshot->to_inner, wire), *inner = nat ? &nat[1] : wire;
    struct tg_tuple client = {.client = inner->client, .client_port = inner->client_port};

    if (!snapshot->has_other_namespaces && !g_hash_table_contains(snapshot->clients, &client))
        add_other_namespaces(snapshot);
    if (g_hash_table_contains(snapshot->clients, &client))
        return TG_SOCKET_FOUND;
    if (snapshot->incomplete)
        return TG_SOCKET_UNKNOWN;
    return g_hash_table_contains(snapshot->addresses, &(struct tg_tuple){.client = inner->server})
               ? TG_SOCKET_GONE
               : TG_SOCKET_NOT_VISIBLE;
}

const GArray *tg_socket_snapshot_get_established(const struct tg_socket_snapshot *snapshot)
{
    return snapshot->established;
}
