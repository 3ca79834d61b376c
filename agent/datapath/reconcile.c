#include "agent/datapath/reconcile.h"

#include "agent/datapath/flow_snapshot.h"
#include "agent/datapath/socket_snapshot.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/thread.h"
#include "lib/net/capabilities.h"
#include "lib/net/device.h"
#include "lib/net/netns_helper.h"

#include <signal.h>

#define INTERVAL TG_SECOND
#define FIRST_INTERVAL (50 * TG_MILLISECOND) /* to adopt existing connections soon after startup */
#define SLEEP_TO_WORK_RATIO 50               /* limits the thread to 2% of a CPU */
#define MIN_IDLE_TIME TG_SECOND              /* a younger or more active flow is tracked by packets alone */
#define CONFIRM_INTERVAL (15 * TG_SECOND)

struct tg_reconciler {
    const struct tg_bpf_object *bpf;
    int flows_fd, interfaces_fd;
    GArray *protected_ports;
    GHashTable *untracked_cookies; /* sockets that had no open flow in the previous pass */
    GThread *thread;
    GAsyncQueue *stop_queue;
};

static void send_flow_request(const struct tg_reconciler *reconciler, enum tg_kernel_op op,
                              const struct tg_flow_entry *entry)
{
    tg_bpf_send_request(reconciler->bpf->control_fd,
                        (struct tg_kernel_request){.op = op, .tuple = entry->tuple, .flow = entry->flow});
}

/* The longest time between confirmations that keeps an idle flow from expiring. */
static tg_time get_max_interval(const struct tg_reconciler *reconciler)
{
    return reconciler->bpf->settings->idle_timeout_ns / 4;
}

/* Confirm the flow if its socket exists, or delete it if the socket is gone. `now` is in jiffies. */
static void check_flow(const struct tg_reconciler *reconciler, struct tg_socket_snapshot *sockets,
                       const struct tg_flow_entry *entry, uint64_t now)
{
    const struct tg_flow *flow = &entry->flow;
    tg_time jiffy = reconciler->bpf->layout.jiffy_ns, idle_time = (int64_t)(now - flow->seen_at) * jiffy;

    if (flow->state.phase != TG_FLOW_OPEN ||
        (!flow->unverified_reset_at && (int64_t)(now - flow->opened_at) * jiffy < MIN_IDLE_TIME))
        return;

    enum tg_socket_status status = tg_socket_snapshot_find(sockets, &entry->tuple);
    tg_time unconfirmed_time = MIN(idle_time, (int32_t)(now - flow->confirmed_at) * jiffy);
    /* After NAT by another BPF program, a local server address does not imply a local socket. */
    bool expects_socket = status == TG_SOCKET_GONE && !(flow->state.flags & TG_FLOW_TRANSLATED);
    /* A socket that was visible before and is not now has been destroyed, perhaps with its namespace. */
    bool gone = expects_socket ||
                ((status == TG_SOCKET_GONE || status == TG_SOCKET_NOT_VISIBLE) && flow->confirmed_at);

    if (status == TG_SOCKET_FOUND &&
        (flow->unverified_reset_at || !flow->confirmed_at ||
         unconfirmed_time >= MIN(CONFIRM_INTERVAL, get_max_interval(reconciler))))
        send_flow_request(reconciler, TG_KERNEL_CONFIRM_FLOW, entry);
    else if (gone && (idle_time >= MIN_IDLE_TIME || flow->unverified_reset_at))
        send_flow_request(reconciler, TG_KERNEL_DELETE_FLOW, entry);
}

struct route {
    uint32_t ifindex;
    bool attached;
};

static bool match_interface(const void *ifindex, const void *, void *context)
{
    struct route *route = context;

    route->attached = tg_device_is_lower(*(const uint32_t *)ifindex, route->ifindex);
    return !route->attached;
}

/* Whether the route to the client of `wire` crosses an attached interface. `cache` is keyed by address. */
static bool is_behind_interface(const struct tg_reconciler *reconciler, const struct tg_tuple *wire,
                                GHashTable *cache)
{
    struct tg_tuple key = {.client = wire->client};
    void *cached;

    if (g_hash_table_lookup_extended(cache, &key, NULL, &cached))
        return cached;

    struct route route = {tg_route_get_ifindex((const struct in6_addr *)&wire->client), false};

    tg_map_for_each(reconciler->interfaces_fd, match_interface, &route);
    g_hash_table_insert(cache, g_memdup2(&key, sizeof(key)), GINT_TO_POINTER(route.attached));
    return route.attached;
}

/* The client endpoints of the flows that another BPF program translates, whose sockets have other tuples. */
static GHashTable *list_translated_clients(GHashTable *flows)
{
    GHashTable *clients = tg_tuple_table_new();
    const struct tg_flow_entry *entry;
    GHashTableIter iter;

    for (g_hash_table_iter_init(&iter, flows); g_hash_table_iter_next(&iter, (void **)&entry, NULL);) {
        struct tg_tuple client = {.client = entry->tuple.client, .client_port = entry->tuple.client_port};

        if (entry->flow.state.flags & TG_FLOW_TRANSLATED)
            g_hash_table_add(clients, g_memdup2(&client, sizeof(client)));
    }
    return clients;
}

/* Adopt the sockets that have no flow in two consecutive passes. In one, a socket may be newer than `flows`.
 */
static void adopt_untracked(struct tg_reconciler *reconciler, const GArray *sockets, GHashTable *flows)
{
    g_autoptr(GHashTable) route_cache = tg_tuple_table_new();
    g_autoptr(GHashTable) translated_clients = list_translated_clients(flows);
    g_autoptr(GHashTable) previous_cookies = reconciler->untracked_cookies;

    reconciler->untracked_cookies = g_hash_table_new(NULL, NULL);
    for (guint i = 0; i < sockets->len; i++) {
        const struct tg_established_socket *socket = &g_array_index(sockets, struct tg_established_socket, i);
        const struct tg_flow_entry *tracked = g_hash_table_lookup(flows, &socket->wire);
        struct tg_flow_entry entry = {socket->wire, {.state.phase = TG_FLOW_OPEN}};

        if ((tracked && tracked->flow.state.phase == TG_FLOW_OPEN) ||
            g_hash_table_contains(
                translated_clients,
                &(struct tg_tuple){.client = socket->wire.client, .client_port = socket->wire.client_port}))
            continue;
        g_hash_table_add(reconciler->untracked_cookies, GSIZE_TO_POINTER(socket->cookie));
        entry.flow.state.flags = socket->client_closed ? TG_FLOW_CLIENT_FIN_ACKED : 0;
        if (g_hash_table_contains(previous_cookies, GSIZE_TO_POINTER(socket->cookie)) &&
            is_behind_interface(reconciler, &socket->wire, route_cache))
            send_flow_request(reconciler, TG_KERNEL_ADOPT_FLOW, &entry);
    }
}

/* Read the flows before the sockets, so that a flow without a socket is closed, not still opening. */
static bool run_pass(struct tg_reconciler *reconciler)
{
    uint64_t now = tg_bpf_get_jiffies(reconciler->bpf->control_fd);
    g_autoptr(GHashTable) flows = tg_flow_snapshot_new(reconciler->flows_fd);
    g_autoptr(tg_socket_snapshot_t) sockets =
        flows ? tg_socket_snapshot_new(reconciler->protected_ports) : NULL;
    GHashTableIter iter;
    void *entry;

    if (!sockets)
        return false;
    for (g_hash_table_iter_init(&iter, flows); g_hash_table_iter_next(&iter, &entry, NULL);)
        check_flow(reconciler, sockets, entry, now);
    adopt_untracked(reconciler, tg_socket_snapshot_get_established(sockets), flows);
    return true;
}

static tg_time get_cpu_time(void)
{
    return tg_read_clock(CLOCK_THREAD_CPUTIME_ID) + tg_netns_helper_get_cpu_time();
}

static void *run_thread(void *context)
{
    struct tg_reconciler *reconciler = context;
    bool failure_logged = false;
    tg_time delay = 0;
    sigset_t signals;

    tg_drop_capabilities();
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    do {
        tg_time start = get_cpu_time();

        reconciler->bpf->settings->syn_cookies_allowed = !tg_find_syn_cookie_blocker();

        if (!run_pass(reconciler) && !failure_logged) {
            tg_log(LOG_WARNING,
                   "cannot list sockets: a connection that ends without a packet counts until idle_timeout");
            failure_logged = true;
        }

        tg_time backoff = MIN((get_cpu_time() - start) * SLEEP_TO_WORK_RATIO, get_max_interval(reconciler));

        delay = delay ? MAX(INTERVAL, backoff) : FIRST_INTERVAL;
    } while (!g_async_queue_timeout_pop(reconciler->stop_queue, delay / 1000));
    return NULL;
}

struct tg_reconciler *tg_reconciler_start(const struct tg_bpf_object *bpf,
                                          const struct tg_port_range *protected_ports, size_t port_count)
{
    struct tg_reconciler *reconciler = g_new(struct tg_reconciler, 1);

    *reconciler = (struct tg_reconciler){
        .bpf = bpf,
        .flows_fd = tg_bpf_get_map_fd(bpf, "flows"),
        .interfaces_fd = tg_bpf_get_map_fd(bpf, "interfaces"),
        .protected_ports = g_array_new(false, false, sizeof(*protected_ports)),
        .untracked_cookies = g_hash_table_new(NULL, NULL),
        .stop_queue = g_async_queue_new(),
    };
    g_array_append_vals(reconciler->protected_ports, protected_ports, port_count);
    reconciler->thread = tg_thread_start("reconcile", run_thread, reconciler);
    return reconciler;
}

void tg_reconciler_stop(struct tg_reconciler *reconciler)
{
    g_async_queue_push(reconciler->stop_queue, reconciler);
    g_thread_join(reconciler->thread);
    g_async_queue_unref(reconciler->stop_queue);
    g_hash_table_unref(reconciler->untracked_cookies);
    g_array_unref(reconciler->protected_ports);
    g_free(reconciler);
}
