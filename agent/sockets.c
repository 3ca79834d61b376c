#include "agent/sockets.h"

#include "agent/metering/reply_writer.h"

#define CONTROL_SOCKET_GROUP "tollgate"

struct endpoint {
    struct tg_sockets *sockets;
    struct tg_line_server *server;
};

struct tg_sockets {
    struct endpoint control_socket, admin_socket;
    struct tg_metering *metering;
    struct tg_admin *admin;
    GString *busy_line;
};

struct session {
    struct tg_metering_client metering;
    struct tg_admin_session *admin; /* from the first admin operation on */
};

/* An admin reply is any number of lines {"row":{...}}, then one with `ok` and either `result` or `error`. */
static enum tg_stream_state write_admin_reply(void *context, GString *out)
{
    struct tg_admin_request *request = context;
    size_t line_start = out->len;

    g_string_append(out, "{\"row\":{");

    size_t row_start = out->len;
    enum tg_stream_state state = tg_admin_request_read_row(request, out);

    if (out->len == row_start)
        g_string_truncate(out, line_start);
    else
        g_string_append(out, "}}\n");
    if (state != TG_STREAM_DONE)
        return state;
    tg_reply_open(out, tg_json_get_string(request->params, "op") ?: "", NULL, request->status == 0);
    if (request->status == 0) {
        tg_json_raw(out, "result", request->result->str);
    } else {
        tg_json_open(out, "error", '{');
        tg_json_string(out, "code", tg_admin_get_error_code(request->status));
        tg_json_message(out, "message", request->err.text);
        tg_json_close(out, '}');
    }
    tg_json_end_line(out);
    return TG_STREAM_DONE;
}

static void start_admin_request(struct tg_admin *admin, struct tg_connection *connection, const char *line,
                                size_t length)
{
    struct session *session = connection->session;
    g_autofree char *text = g_strndup(line, length);
    g_autoptr(json_object) params = json_tokener_parse(text);

    if (!session->admin)
        session->admin =
            tg_admin_session_open(connection->peer->uid, (void (*)(void *))tg_connection_wake, connection);

    struct tg_admin_request *request =
        tg_admin_start_request(admin, tg_json_get_string(params, "op") ?: "", params, session->admin);

    if (request)
        tg_connection_start_stream(
            connection,
            &(struct tg_stream){write_admin_reply, (GDestroyNotify)tg_admin_request_release, request});
}

static bool is_blank(const char *line, size_t length)
{
    while (length && g_ascii_isspace(line[length - 1]))
        length--;
    return length == 0;
}

static void on_line(struct tg_connection *connection, const char *line, size_t length)
{
    struct endpoint *endpoint = connection->context;
    struct tg_sockets *sockets = endpoint->sockets;
    struct tg_metering_client *client = &((struct session *)connection->session)->metering;

    client->connection = connection;
    client->has_admin_ops = endpoint == &sockets->admin_socket;
    if ((!line || !is_blank(line, length)) &&
        !tg_metering_handle_line(sockets->metering, client, line, length))
        start_admin_request(sockets->admin, connection, line, length);
}

static void on_close(struct tg_connection *connection)
{
    struct session *session = connection->session;

    g_clear_pointer(&session->admin, tg_admin_session_close);
    tg_metering_remove_client(((struct endpoint *)connection->context)->sockets->metering,
                              &session->metering);
}

static bool has_queued_calls(const struct tg_connection *connection)
{
    return ((struct session *)connection->session)->metering.waiter.calls.head;
}

static int open_endpoint(struct tg_sockets *sockets, struct endpoint *endpoint, struct event_base *loop,
                         const char *run_dir, const char *name, struct tg_error *err)
{
    struct tg_line_handlers handlers = {
        on_line, on_close, has_queued_calls, sockets->busy_line->str, endpoint, sizeof(struct session)};

    endpoint->sockets = sockets;
    return tg_line_server_open(loop, run_dir, name, &handlers, &endpoint->server, err);
}

int tg_sockets_open(struct event_base *loop, const char *run_dir, struct tg_sockets **sockets,
                    struct tg_error *err)
{
    struct tg_sockets *opened = *sockets = g_new0(struct tg_sockets, 1);
    struct tg_refusal busy;

    tg_refuse(&busy, TG_UNAVAILABLE, TG_SCOPE_GLOBAL, "connections", "the socket already has %d connections",
              TG_CONNECTIONS_MAX);
    tg_reply_write_refusal(opened->busy_line = g_string_new(NULL), NULL, NULL, &busy);

    int status = open_endpoint(opened, &opened->control_socket, loop, run_dir, TG_CONTROL_SOCKET, err);

    return status ? status
                  : open_endpoint(opened, &opened->admin_socket, loop, run_dir, TG_ADMIN_SOCKET, err);
}

int tg_sockets_publish(struct tg_sockets *sockets, struct tg_metering *metering, struct tg_admin *admin,
                       struct tg_error *err)
{
    int status = tg_line_server_publish(sockets->control_socket.server, CONTROL_SOCKET_GROUP, err);

    sockets->metering = metering;
    sockets->admin = admin;
    return status ? status : tg_line_server_publish(sockets->admin_socket.server, NULL, err);
}

void tg_sockets_close(struct tg_sockets *sockets)
{
    g_clear_pointer(&sockets->control_socket.server, tg_line_server_close);
    g_clear_pointer(&sockets->admin_socket.server, tg_line_server_close);
    g_string_free(sockets->busy_line, true);
    g_free(sockets);
}
