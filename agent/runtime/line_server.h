/*
 * A server of newline-delimited requests on a Unix socket, run by the event loop. Work per iteration and
 * buffers are bounded for each client process, so a slow, dead or flooding client delays only itself.
 */
#pragma once

#include "agent/runtime/async.h"
#include "lib/base/error.h"

#include <glib.h>
#include <stdint.h>
#include <sys/types.h>

#define TG_CONNECTIONS_MAX 4096   /* per server */
#define TG_BUFFERS_MAX (64 << 20) /* bytes, over all connections of a server */

struct event_base;
struct tg_line_server;

/* The connections of one client process, which share its part of the server's capacity. */
struct tg_peer {
    uid_t uid;
    pid_t pid; /* 0 if the process is outside the agent's PID namespace */
    uint32_t connection_count, pending_replies;
    size_t pending_bytes; /* of deferred requests; the handlers maintain it */
};

struct tg_connection {
    void *context; /* tg_line_handlers.context */
    void *session; /* tg_line_handlers.session_size bytes, zeroed, with the lifetime of the connection */
    struct tg_peer *peer;
    uint32_t pending_replies;
};

struct tg_line_handlers {
    /* `line` is not NUL-terminated. It is NULL if the line exceeded TG_LINE_MAX and is being discarded. */
    void (*on_line)(struct tg_connection *connection, const char *line, size_t length);
    /* The client has disconnected. Never called from inside another handler. */
    void (*on_close)(struct tg_connection *connection);
    /* Whether a reply is still due that holds no reference, so that a half-closed connection stays open. */
    bool (*is_waiting)(const struct tg_connection *connection);
    const char *busy_line; /* sent to a connection that is closed because of TG_CONNECTIONS_MAX */
    void *context;
    size_t session_size;
};

/* Appends the next part of a long reply to `out`. */
struct tg_stream {
    enum tg_stream_state (*write_next)(void *context, GString *out);
    GDestroyNotify free;
    void *context;
};

/* Listen in `directory` under a temporary name, with mode 0600. */
[[nodiscard]] int tg_line_server_open(struct event_base *loop, const char *directory, const char *name,
                                      const struct tg_line_handlers *handlers, struct tg_line_server **server,
                                      struct tg_error *err);

/* Rename the socket to its real name, and grant `group` access if it is not NULL and exists. */
[[nodiscard]] int tg_line_server_publish(struct tg_line_server *server, const char *group,
                                         struct tg_error *err);

/* Send what can be sent without blocking, close every connection and unlink the socket. */
void tg_line_server_close(struct tg_line_server *server);

/* Schedule a send in this loop iteration, and another call of a stream that returned TG_STREAM_WAIT. */
void tg_connection_wake(struct tg_connection *connection);

/* Wake the connection, and return the buffer to append complete lines to. */
GString *tg_connection_get_output(struct tg_connection *connection);

/* Reply with a copy of `stream`. Later requests are not read until it ends. */
void tg_connection_start_stream(struct tg_connection *connection, const struct tg_stream *stream);

/* Count a pending reply, which keeps `connection` allocated even after its client disconnects. */
void tg_connection_ref(struct tg_connection *connection);
void tg_connection_unref(struct tg_connection *connection);
