#include "agent/runtime/line_server.h"

#include "agent/runtime/accept_backoff.h"
#include "include/tollgate/protocol.h"
#include "lib/base/fd.h"
#include "lib/base/log.h"

#include <errno.h>
#include <grp.h>
#include <poll.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/un.h>

#define CHUNK_BYTES 16384    /* read or streamed for one connection per loop iteration */
#define FULL_CHUNKS_MAX 32   /* the connections of one peer together read at most this many chunks ... */
#define CHUNK_BYTES_MIN 128  /* ... but each at least this much */
#define UNSENT_MAX (4 << 20) /* with this much output unsent, no further request is handled */
#define IDLE_BUFFER_MAX 16384
#define HANGUP_POLL_US 20000

struct tg_line_server {
    struct tg_line_handlers handlers;
    struct event_base *loop;
    struct evconnlistener *listener;
    char *temporary_path, *path;
    GQueue clients; /* least recently active first */
    GHashTable *peers;
    size_t buffered_bytes;
};

/* It lives until its last connection is freed, which may be after the server is closed. */
struct peer {
    struct tg_peer base;
    int64_t key;
    GHashTable *table;
    int ref_count;
};

struct client {
    struct tg_connection connection;
    struct tg_line_server *server;
    GList link;
    int fd; /* -1 once closed */
    struct event *read_event, *write_event, *wake_event;
    bool reading, writing;
    GString *in, *out;
    size_t scanned_bytes;  /* the prefix of `in` that has no newline */
    size_t buffered_bytes; /* its part of server->buffered_bytes */
    bool discarding_line, at_eof, serving;
    bool write_failed; /* requests that were already received are still handled */
    struct tg_stream stream;
    max_align_t session[];
};

static struct tg_peer *acquire_peer(struct tg_line_server *server, int fd)
{
    struct ucred credentials = {.uid = -1};

    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &(socklen_t){sizeof(credentials)});

    int64_t key = (int64_t)credentials.pid << 32 | credentials.uid;
    struct peer *peer = g_hash_table_lookup(server->peers, &key);

    if (!peer) {
        peer = g_new(struct peer, 1);
        *peer = (struct peer){
            {credentials.uid, .pid = credentials.pid}, key, .table = g_hash_table_ref(server->peers)};
        g_hash_table_insert(server->peers, &peer->key, peer);
    }
    peer->ref_count++;
    return &peer->base;
}

static guint hash_peer_key(gconstpointer key)
{
    return *(const int64_t *)key >> 32 ^ *(const int64_t *)key;
}

static void release_peer(struct tg_peer *base)
{
    struct peer *peer = (struct peer *)base;

    if (--peer->ref_count)
        return;
    g_hash_table_remove(peer->table, &peer->key);
    g_hash_table_unref(peer->table);
    g_free(peer);
}

static void free_if_unused(struct client *client)
{
    if (client->fd >= 0 || client->connection.pending_replies)
        return;
    release_peer(client->connection.peer);
    g_string_free(client->in, true);
    g_string_free(client->out, true);
    g_free(client);
}

static void end_stream(struct client *client)
{
    if (client->stream.context)
        client->stream.free(g_steal_pointer(&client->stream.context));
}

static void close_client(struct client *client)
{
    struct tg_line_server *server = client->server;

    client->serving = true;
    server->handlers.on_close(&client->connection);
    end_stream(client);
    event_free(client->read_event);
    event_free(client->write_event);
    event_free(client->wake_event);
    g_queue_unlink(&server->clients, &client->link);
    client->connection.peer->connection_count--;
    server->buffered_bytes -= client->buffered_bytes;
    tg_close(&client->fd);
    free_if_unused(client);
}

/* Returns whether every complete line has been handled. */
static bool handle_lines(struct client *client)
{
    const struct tg_line_handlers *handlers = &client->server->handlers;
    GString *in = client->in;
    const char *start = in->str, *from = start + client->scanned_bytes, *limit = in->str + in->len,
               *end = from;

    while (!client->stream.context && client->out->len < UNSENT_MAX &&
           (end = memchr(from, '\n', limit - from))) {
        if (!client->discarding_line)
            handlers->on_line(&client->connection, end - start <= TG_LINE_MAX ? start : NULL, end - start);
        client->discarding_line = false;
        from = start = end + 1;
    }
    if (!end && (client->discarding_line || limit - start > TG_LINE_MAX)) {
        if (!client->discarding_line)
            handlers->on_line(&client->connection, NULL, 0);
        client->discarding_line = true;
        start = limit;
    }
    g_string_erase(in, 0, start - in->str);
    client->scanned_bytes = end ? 0 : in->len;
    return !end;
}

/* Returns whether the stream can write more at once, or has just ended and so unblocked later requests. */
static bool advance_stream(struct client *client)
{
    enum tg_stream_state state = TG_STREAM_MORE;

    if (!client->stream.context)
        return false;
    while (state == TG_STREAM_MORE && client->out->len < CHUNK_BYTES && !client->write_failed)
        state = client->stream.write_next(client->stream.context, client->out);
    if (state == TG_STREAM_DONE || client->write_failed)
        end_stream(client);
    return state != TG_STREAM_WAIT;
}

static void send_output(struct client *client)
{
    GString *out = client->out;
    ssize_t sent = out->len && !client->write_failed ? send(client->fd, out->str, out->len, MSG_NOSIGNAL) : 0;

    client->write_failed |= sent < 0 && errno != EAGAIN && errno != EINTR;
    g_string_erase(out, 0, client->write_failed ? -1 : MAX(sent, 0));
}

static void shrink_buffer(GString **buffer)
{
    if ((*buffer)->allocated_len <= IDLE_BUFFER_MAX * 4 || (*buffer)->len > IDLE_BUFFER_MAX)
        return;

    GString *smaller = g_string_new_len((*buffer)->str, (*buffer)->len);

    g_string_free(*buffer, true);
    *buffer = smaller;
}

/* Above TG_BUFFERS_MAX, disconnect the client with the largest buffers, which may be `client`. */
static void enforce_buffer_limit(struct client *client)
{
    struct tg_line_server *server = client->server;
    struct client *largest = client;

    shrink_buffer(&client->in);
    shrink_buffer(&client->out);
    server->buffered_bytes += client->in->len + client->out->len - client->buffered_bytes;
    client->buffered_bytes = client->in->len + client->out->len;
    if (server->buffered_bytes <= TG_BUFFERS_MAX)
        return;
    for (GList *link = server->clients.head; link; link = link->next)
        if (((struct client *)link->data)->buffered_bytes > largest->buffered_bytes)
            largest = link->data;
    close_client(largest);
}

static void set_event_enabled(struct event *event, bool *enabled, bool enable)
{
    if (enable && !*enabled)
        event_add(event, NULL);
    else if (*enabled && !enable)
        event_del(event);
    *enabled = enable;
}

/* A client may shut down its sending side and still wait for replies, as socat does. Only POLLHUP tells. */
static bool is_waiting_for_replies(const struct client *client)
{
    bool reply_due = client->out->len || client->stream.context || client->connection.pending_replies ||
                     client->server->handlers.is_waiting(&client->connection);

    return reply_due && poll(&(struct pollfd){.fd = client->fd}, 1, 0) <= 0;
}

static void serve_client(evutil_socket_t, short, void *context)
{
    struct client *client = context;

    client->serving = true;

    bool drained = handle_lines(client);
    bool streaming = advance_stream(client);

    send_output(client);
    client->serving = false;

    bool has_work = streaming || (!drained && !client->stream.context);

    if (client->at_eof && !has_work && !is_waiting_for_replies(client)) {
        close_client(client);
        return;
    }
    if (client->at_eof)
        event_add(client->wake_event, &(struct timeval){.tv_usec = HANGUP_POLL_US});
    set_event_enabled(client->read_event, &client->reading,
                      !client->at_eof && (drained || client->in->len < CHUNK_BYTES));
    set_event_enabled(client->write_event, &client->writing, client->out->len || has_work);
    enforce_buffer_limit(client);
}

static void receive_input(evutil_socket_t fd, short events, void *context)
{
    struct client *client = context;
    char bytes[CHUNK_BYTES];
    size_t size = CHUNK_BYTES * FULL_CHUNKS_MAX / client->connection.peer->connection_count;
    ssize_t received = recv(fd, bytes, CLAMP(size, CHUNK_BYTES_MIN, sizeof(bytes)), 0);

    if (received < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    g_queue_unlink(&client->server->clients, &client->link);
    g_queue_push_tail_link(&client->server->clients, &client->link);
    client->at_eof = received <= 0;
    /* The last line needs no newline. A truncated one is not valid JSON, and is refused. */
    if (client->at_eof)
        g_string_append_c(client->in, '\n');
    else
        g_string_append_len(client->in, bytes, received);
    serve_client(fd, events, client);
}

/*
 * Make room for a connection of `peer` by closing the least recently active one of the peer that has the
 * most. Returns false if that would leave it with fewer than `peer`.
 */
static bool evict_client(struct tg_line_server *server, const struct tg_peer *peer)
{
    struct client *victim = server->clients.head->data;

    for (GList *link = server->clients.head; link; link = link->next)
        if (((struct client *)link->data)->connection.peer->connection_count >
            victim->connection.peer->connection_count)
            victim = link->data;
    if (victim->connection.peer->connection_count <= peer->connection_count + 1)
        return false;
    g_string_append(victim->out, server->handlers.busy_line);
    send_output(victim);
    close_client(victim);
    return true;
}

static void accept_client(struct evconnlistener *, evutil_socket_t fd, struct sockaddr *, int, void *context)
{
    struct tg_line_server *server = context;
    struct tg_peer *peer = acquire_peer(server, fd);

    if (server->clients.length >= TG_CONNECTIONS_MAX && !evict_client(server, peer)) {
        send(fd, server->handlers.busy_line, strlen(server->handlers.busy_line), MSG_NOSIGNAL);
        close(fd);
        release_peer(peer);
        return;
    }
    peer->connection_count++;

    struct client *client = g_malloc0(sizeof(*client) + server->handlers.session_size);

    *client = (struct client){
        .connection = {.context = server->handlers.context, .session = client->session, .peer = peer},
        .server = server,
        .link.data = client,
        .fd = fd,
        .read_event = event_new(server->loop, fd, EV_READ | EV_PERSIST, receive_input, client),
        .write_event = event_new(server->loop, fd, EV_WRITE | EV_PERSIST, serve_client, client),
        .wake_event = evtimer_new(server->loop, serve_client, client),
        .in = g_string_new(NULL),
        .out = g_string_new(NULL),
    };
    g_queue_push_tail_link(&server->clients, &client->link);
    set_event_enabled(client->read_event, &client->reading, true);
}

int tg_line_server_open(struct event_base *loop, const char *directory, const char *name,
                        const struct tg_line_handlers *handlers, struct tg_line_server **server,
                        struct tg_error *err)
{
    g_autofree char *path = g_build_filename(directory, name, NULL);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = g_strlcpy(address.sun_path, path, sizeof(address.sun_path));

    if (length >= sizeof(address.sun_path))
        return tg_fail(err, -ENAMETOOLONG,
                       "%s: too long for a socket path (limit %zu); choose a shorter --run-dir", path,
                       sizeof(address.sun_path) - 1);
    address.sun_path[length - 1] = '~';
    unlink(path);
    unlink(address.sun_path);

    g_autofree struct tg_line_server *opened = g_new0(struct tg_line_server, 1);

    opened->listener =
        evconnlistener_new_bind(loop, accept_client, opened, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC,
                                SOMAXCONN, (struct sockaddr *)&address, sizeof(address));
    if (!opened->listener)
        return tg_fail_errno(err, -errno, "cannot listen on %s", path);
    tg_listener_enable_backoff(opened->listener);
    chmod(address.sun_path, 0600);
    opened->handlers = *handlers;
    opened->loop = loop;
    opened->peers = g_hash_table_new(hash_peer_key, g_int64_equal);
    opened->temporary_path = g_strdup(address.sun_path);
    opened->path = g_steal_pointer(&path);
    *server = g_steal_pointer(&opened);
    return 0;
}

static void grant_group_access(const struct tg_line_server *server, const char *name)
{
    const struct group *group = getgrnam(name);

    if (!group)
        tg_log(LOG_WARNING, "there is no group named %s, so only this user can connect to %s", name,
               server->path);
    else if (chown(server->temporary_path, -1, group->gr_gid) || chmod(server->temporary_path, 0660))
        tg_log(LOG_WARNING, "cannot grant group %s access (%s), so only this user can connect to %s", name,
               g_strerror(errno), server->path);
}

int tg_line_server_publish(struct tg_line_server *server, const char *group, struct tg_error *err)
{
    if (group)
        grant_group_access(server, group);
    if (rename(server->temporary_path, server->path))
        return tg_fail_errno(err, -errno, "cannot create %s", server->path);
    return 0;
}

void tg_line_server_close(struct tg_line_server *server)
{
    unlink(server->temporary_path);
    unlink(server->path);
    evconnlistener_free(server->listener);
    for (GList *link = server->clients.head; link; link = link->next)
        send_output(link->data);
    while (server->clients.head)
        close_client(server->clients.head->data);
    g_hash_table_unref(server->peers);
    g_free(server->temporary_path);
    g_free(server->path);
    g_free(server);
}

void tg_connection_wake(struct tg_connection *connection)
{
    struct client *client = (struct client *)connection;

    if (client->fd >= 0 && !client->serving)
        event_active(client->wake_event, EV_TIMEOUT, 0);
}

GString *tg_connection_get_output(struct tg_connection *connection)
{
    struct client *client = (struct client *)connection;

    tg_connection_wake(connection);
    return client->fd < 0 ? g_string_truncate(client->out, 0) : client->out;
}

void tg_connection_start_stream(struct tg_connection *connection, const struct tg_stream *stream)
{
    ((struct client *)connection)->stream = *stream;
}

void tg_connection_ref(struct tg_connection *connection)
{
    connection->pending_replies++;
    connection->peer->pending_replies++;
}

void tg_connection_unref(struct tg_connection *connection)
{
    connection->pending_replies--;
    connection->peer->pending_replies--;
    free_if_unused((struct client *)connection);
}
