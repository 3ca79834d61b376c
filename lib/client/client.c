#include "include/tollgate/client.h"

#include "lib/protocol/reply.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct tg_client {
    struct sockaddr_un address;
    struct timeval timeout;
    FILE *stream; /* NULL while not connected */
    char *line;
    size_t line_size;
    struct tg_protocol_reply reply;
    json_object *reply_json; /* of the last refusal */
};

/* Any error closes the connection, so that a late reply cannot be matched to the next request. */
static int disconnect(struct tg_client *client, int error_number)
{
    if (client->stream)
        fclose(client->stream);
    client->stream = NULL;
    return error_number == EAGAIN ? -ETIMEDOUT : -error_number;
}

static int connect_socket(struct tg_client *client)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &client->timeout, sizeof(client->timeout)) == 0 &&
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &client->timeout, sizeof(client->timeout)) == 0 &&
        connect(fd, (struct sockaddr *)&client->address, sizeof(client->address)) == 0)
        client->stream = fdopen(fd, "r");
    if (client->stream)
        return 0;

    int error_number = errno ?: ENOTCONN;

    if (fd >= 0)
        close(fd);
    return error_number == EAGAIN ? -ETIMEDOUT : -error_number;
}

int tg_client_open(const char *path, int timeout_ms, struct tg_client **client)
{
    if (strlen(path) >= sizeof((*client)->address.sun_path))
        return -ENAMETOOLONG;

    struct tg_client *opened = calloc(1, sizeof(*opened));

    if (!opened)
        return -ENOMEM;
    opened->address.sun_family = AF_UNIX;
    memcpy(opened->address.sun_path, path, strlen(path) + 1);
    opened->timeout = (struct timeval){timeout_ms / 1000, timeout_ms % 1000 * 1000};

    int status = connect_socket(opened);

    if (status)
        free(opened);
    else
        *client = opened;
    return status;
}

void tg_client_close(struct tg_client *client)
{
    disconnect(client, 0);
    json_object_put(client->reply_json);
    free(client->line);
    free(client);
}

int tg_client_send(struct tg_client *client, const char *lines, size_t length)
{
    int status = client->stream ? 0 : connect_socket(client);

    while (status == 0 && length) {
        ssize_t sent = send(fileno(client->stream), lines, length, MSG_NOSIGNAL);

        if (sent < 0 && errno == EINTR)
            continue;
        if (sent < 0)
            return disconnect(client, errno);
        lines += sent;
        length -= sent;
    }
    return status;
}

int tg_client_receive(struct tg_client *client, const char **line)
{
    if (!client->stream)
        return -ENOTCONN;

    ssize_t length = getline(&client->line, &client->line_size, client->stream);

    if (length <= 0 || client->line[length - 1] != '\n') {
        int status = disconnect(client, feof(client->stream) ? ECONNRESET : errno);

        return status < 0 ? status : -EPROTO;
    }
    client->line[length - 1] = '\0';
    *line = client->line;
    return 0;
}

static struct tg_protocol_request build_request(const struct tg_client_call *call, bool use_grant)
{
    struct tg_protocol_request request = {
        .call = call->id,
        .tenant = call->tenant,
        .api_key = call->api_key,
        .client = call->client,
        .server = call->server,
        .peer = call->peer,
        .connection_id = call->connection,
        .forwarded = call->forwarded,
        .model = call->model,
        .type = call->type,
        .session = call->session,
        .task = call->task,
        .parent = call->parent,
        .trace = call->trace,
        .traceparent = call->traceparent,
        .idempotency_key = call->idempotency_key,
        .digest = call->digest,
        .input_tokens = call->input_tokens,
        .cached_tokens = call->cached_tokens,
        .output_tokens = call->output_tokens,
        .max_tokens = call->max_tokens ?: TG_UNSET,
        .retry = call->retry ?: TG_UNSET,
        .n = call->n,
        .ttl_ms = call->ttl_ms,
        .first_token_ms = call->first_token_ms,
        .refused_at = call->refused_at,
        .budget = {call->budget.calls ?: TG_UNSET, call->budget.tokens ?: TG_UNSET,
                   call->budget.depth ?: TG_UNSET},
        .estimated = call->estimated,
        .proxied = call->proxied,
        .requires_max_tokens = call->finite,
        .defer_commit = call->patient,
    };

    if (use_grant && call->granted.admitted_at) {
        request.tenant = call->granted.tenant;
        request.key_id = call->granted.key_id;
        request.model = call->granted.model;
        request.type = call->granted.type;
        request.max_tokens = call->granted.max_tokens ?: TG_UNSET;
        request.admitted_at = call->granted.admitted_at;
    }
    return request;
}

static int receive_reply(struct tg_client *client, struct tg_client_reply *reply)
{
    struct tg_protocol_reply *parsed = &client->reply;
    const char *line = "";
    int status = tg_client_receive(client, &line);

    if (status)
        return status;
    if (tg_protocol_parse_reply(parsed, line, strlen(line)) || (!parsed->ok && !parsed->code))
        return disconnect(client, EPROTO);
    json_object_put(client->reply_json);
    client->reply_json = parsed->ok ? NULL : tg_protocol_reply_to_json(parsed);

    json_object *error = json_object_object_get(client->reply_json, "error");

    *reply = (struct tg_client_reply){
        .code = parsed->ok ? TG_OK : parsed->code,
        .scope = tg_json_get_string(error, "scope"),
        .dimension = tg_json_get_string(error, "dimension"),
        .suggestion = tg_json_get_string(error, "suggestion"),
        .message = tg_json_get_string(error, "message"),
        .retry_after_ms = tg_json_get_int(error, "retry_after_ms"),
        .tenant = *parsed->tenant ? parsed->tenant : NULL,
        .result = tg_json_get_string(client->reply_json, "result"),
        .held = MAX(parsed->held, 0),
        .charged = parsed->charged == TG_UNSET ? 0 : parsed->charged,
        .stop = parsed->stop,
        .json = line,
    };
    return 0;
}

static int send_request(struct tg_client *client, enum tg_op op, struct tg_protocol_request request,
                        struct tg_client_reply *reply)
{
    g_autoptr(GString) line = g_string_sized_new(512);

    tg_protocol_encode(op, &request, line);

    int status = tg_client_send(client, line->str, line->len);

    return status ? status : receive_reply(client, reply);
}

int tg_client_identify(struct tg_client *client, const struct tg_client_call *call,
                       struct tg_client_reply *reply)
{
    return send_request(client, TG_OP_IDENTIFY, build_request(call, false), reply);
}

int tg_client_reserve(struct tg_client *client, struct tg_client_call *call, struct tg_client_reply *reply)
{
    const struct tg_protocol_reply *grant = &client->reply;
    int status = send_request(client, TG_OP_RESERVE, build_request(call, false), reply);

    if (status || reply->code != TG_OK)
        return status;
    memcpy(call->granted.tenant, grant->tenant, sizeof(grant->tenant));
    memcpy(call->granted.model, grant->model, sizeof(grant->model));
    memcpy(call->granted.key_id, grant->key_id, sizeof(grant->key_id));
    memcpy(call->granted.type, grant->type, sizeof(grant->type));
    call->granted.max_tokens = MAX(grant->max_tokens, 0);
    call->granted.admitted_at = MAX(grant->admitted_at, 0);
    return 0;
}

int tg_client_progress(struct tg_client *client, const struct tg_client_call *call,
                       struct tg_client_reply *reply)
{
    return send_request(client, TG_OP_PROGRESS, build_request(call, true), reply);
}

int tg_client_settle(struct tg_client *client, const struct tg_client_call *call, enum tg_outcome outcome,
                     const char *result, struct tg_client_reply *reply)
{
    struct tg_protocol_request request = build_request(call, true);

    if ((unsigned)outcome >= TG_OUTCOMES)
        return -EINVAL;
    request.outcome = outcome;
    request.result = result && strlen(result) <= TG_RESULT_MAX / 2 ? result : NULL;
    return send_request(client, TG_OP_SETTLE, request, reply);
}

int tg_client_cancel(struct tg_client *client, const struct tg_client_call *call,
                     struct tg_client_reply *reply)
{
    return send_request(client, TG_OP_CANCEL, build_request(call, true), reply);
}
