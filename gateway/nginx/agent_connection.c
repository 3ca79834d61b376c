#include "gateway/nginx/agent_connection.h"

#include <ngx_event.h>

#include "lib/base/fd.h"

#define TICK_MS 50
#define RETRY_MS 1000                  /* before a request that got `unavailable` is sent again */
#define EXIT_TIMEOUT_MS (24 * 3600000) /* how long an exiting worker waits for an agent */
#define READ_BYTES 65536
#define PING "{\"op\":\"ping\"}\n"

struct pending_request {
    ngx_queue_t node;
    char call_id[TG_CALL_ID_SIZE];
    enum tg_op op;
    bool sent, ever_sent; /* on this connection; on any */
    struct tg_agent_handler handler;
    ngx_msec_t created_at, send_at;
    size_t length;
    char line[];
};

struct tg_agent_connection {
    struct sockaddr_un address;
    ngx_log_t *log;
    ngx_connection_t *connection;
    char owner[TG_CALL_ID_SIZE]; /* random; the agent ends its holds when no connection names it */
    unsigned generation;
    bool failure_logged;
    bool ping_pending;   /* a ping was sent, and nothing has been received since */
    ngx_msec_t alive_at; /* when the agent was last known to be reachable */
    ngx_queue_t pending;
    GHashTable *pending_by_call;
    GString *input, *output, *scratch;
    size_t written_bytes; /* of `output` */
    ngx_event_t tick_event, flush_event;
};

static ngx_msec_int_t get_elapsed_ms(ngx_msec_t start)
{
    return (ngx_msec_int_t)(ngx_current_msec - start);
}

struct tg_agent_connection *tg_agent_connection_find_or_add(ngx_array_t *connections, const char *path)
{
    struct tg_agent_connection **all = connections->elts, **added;

    for (ngx_uint_t i = 0; i < connections->nelts; i++)
        if (strcmp(all[i]->address.sun_path, path) == 0)
            return all[i];
    added = ngx_array_push(connections);
    if (!added)
        return NULL;
    *added = ngx_pcalloc(connections->pool, sizeof(**added));
    if (!*added)
        return NULL;
    (*added)->address.sun_family = AF_UNIX;
    g_strlcpy((*added)->address.sun_path, path, sizeof((*added)->address.sun_path));
    return *added;
}

unsigned tg_agent_connection_get_generation(const struct tg_agent_connection *agent)
{
    return agent->generation;
}

static void close_socket(struct tg_agent_connection *agent)
{
    ngx_close_connection(g_steal_pointer(&agent->connection));
    agent->alive_at = ngx_current_msec;
    agent->generation++;
    agent->ping_pending = false;
    agent->written_bytes = 0;
    g_string_truncate(agent->input, 0);
    g_string_truncate(agent->output, 0);
    for (ngx_queue_t *node = ngx_queue_head(&agent->pending); node != &agent->pending; node = node->next)
        ((struct pending_request *)node)->sent = false;
}

static void on_connection_lost(struct tg_agent_connection *agent, int error)
{
    ngx_log_error(NGX_LOG_WARN, agent->log, error, "tollgate: lost the connection to the agent at %s",
                  agent->address.sun_path);
    close_socket(agent);
    /* Reconnect even with no request pending, or the agent would end the holds of running calls. */
    if (!agent->tick_event.timer_set) {
        agent->tick_event.cancelable = 1;
        ngx_add_timer(&agent->tick_event, TICK_MS);
    }
}

static void on_writable(ngx_event_t *event)
{
    struct tg_agent_connection *agent = ((ngx_connection_t *)event->data)->data;

    ngx_post_event(&agent->flush_event, &ngx_posted_events);
}

/* A posted event, so that the requests of one event loop iteration share a system call. */
static void flush_output(ngx_event_t *event)
{
    struct tg_agent_connection *agent = event->data;
    ngx_connection_t *c = agent->connection;
    GString *output = agent->output;

    if (!c || output->len == 0)
        return;
    ssize_t n =
        send(c->fd, output->str + agent->written_bytes, output->len - agent->written_bytes, MSG_NOSIGNAL);
    if (n < 0 && errno != EAGAIN && errno != EINTR) {
        on_connection_lost(agent, errno);
        return;
    }
    agent->written_bytes += MAX(n, 0);
    if (agent->written_bytes >= output->len / 2) {
        g_string_erase(output, 0, agent->written_bytes);
        agent->written_bytes = 0;
    }
    /* If the write event stayed active, every read by the agent would wake the worker. */
    if (output->len && !c->write->active)
        ngx_add_event(c->write, NGX_WRITE_EVENT, NGX_CLEAR_EVENT);
    else if (!output->len && c->write->active)
        ngx_del_event(c->write, NGX_WRITE_EVENT, 0);
}

static void write_line(struct tg_agent_connection *agent, const char *line, size_t length)
{
    g_string_append_len(agent->output, line, length);
    ngx_post_event(&agent->flush_event, &ngx_posted_events);
}

/* Nothing is buffered for an agent that has stopped reading. */
static void send_if_due(struct tg_agent_connection *agent, struct pending_request *request)
{
    bool is_hung = agent->ping_pending && get_elapsed_ms(agent->alive_at) > 2 * TICK_MS;

    if (!agent->connection || is_hung || request->sent || get_elapsed_ms(request->send_at) < 0)
        return;
    write_line(agent, request->line, request->length);
    request->sent = request->ever_sent = true;
}

/* The caller frees the result. */
static struct pending_request *remove_request(struct tg_agent_connection *agent,
                                              struct pending_request *request)
{
    ngx_queue_remove(&request->node);
    g_hash_table_remove(agent->pending_by_call, request->call_id);
    return request;
}

static void dispatch_reply(struct tg_agent_connection *agent, const struct tg_protocol_reply *reply)
{
    struct pending_request *request = g_hash_table_lookup(agent->pending_by_call, reply->call);

    if (!request || request->op != reply->op)
        return;
    if (!request->handler.on_reply && reply->code == TG_UNAVAILABLE) {
        request->sent = false;
        request->send_at = ngx_current_msec + RETRY_MS;
        return;
    }
    g_autofree struct pending_request *removed = remove_request(agent, request);
    if (removed->handler.on_reply)
        removed->handler.on_reply(removed->handler.context, reply);
    else if (!reply->ok && removed->op == TG_OP_SETTLE)
        ngx_log_error(NGX_LOG_ERR, agent->log, 0, "tollgate: call %s was not charged: %*s", removed->call_id,
                      reply->length, reply->line);
}

/* The first `scanned_bytes` of the input hold no newline. Returns false on a protocol error. */
static bool dispatch_lines(struct tg_agent_connection *agent, size_t scanned_bytes)
{
    const char *line = agent->input->str, *end = line + agent->input->len, *next = line + scanned_bytes;
    struct tg_protocol_reply reply;

    for (; (next = memchr(next, '\n', end - next)); line = ++next) {
        if (tg_protocol_parse_reply(&reply, line, next - line) != 0)
            return false;
        dispatch_reply(agent, &reply);
    }
    g_string_erase(agent->input, 0, line - agent->input->str);
    return agent->input->len <= TG_LINE_MAX;
}

static void on_readable(ngx_event_t *event)
{
    struct tg_agent_connection *agent = ((ngx_connection_t *)event->data)->data;
    size_t offset = agent->input->len;

    g_string_set_size(agent->input, offset + READ_BYTES);
    ssize_t n = recv(agent->connection->fd, agent->input->str + offset, READ_BYTES, 0);
    g_string_set_size(agent->input, offset + MAX(n, 0));
    if (n < 0 && errno == EAGAIN)
        return;
    if (n <= 0) {
        on_connection_lost(agent, n ? errno : 0);
        return;
    }
    agent->alive_at = ngx_current_msec;
    agent->ping_pending = false;
    if (!dispatch_lines(agent, offset)) {
        on_connection_lost(agent, EPROTO);
    } else if (n == READ_BYTES || event->pending_eof) {
        ngx_post_event(event, &ngx_posted_next_events);
    }
}

static int open_socket(struct tg_agent_connection *agent)
{
    TG_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0 || connect(fd, (struct sockaddr *)&agent->address, sizeof(agent->address)) < 0)
        return -errno;
    ngx_connection_t *c = ngx_get_connection(fd, agent->log);
    if (!c)
        return -EMFILE;
    tg_take_fd(&fd);
    c->data = agent;
    c->read->log = c->write->log = agent->log;
    c->read->handler = on_readable;
    c->write->handler = on_writable;
    if (ngx_handle_read_event(c->read, 0) != NGX_OK) {
        ngx_close_connection(c);
        return -ENOSPC; /* epoll's limit on watches; nginx has logged the cause */
    }
    agent->connection = c;
    struct tg_protocol_request ping = TG_PROTOCOL_REQUEST_INIT;
    ping.owner = agent->owner;
    tg_protocol_encode(TG_OP_PING, &ping, agent->output);
    ngx_post_event(&agent->flush_event, &ngx_posted_events);
    return 0;
}

static void ensure_connected(struct tg_agent_connection *agent)
{
    int error = agent->connection ? 0 : -open_socket(agent);

    if (error && !agent->failure_logged)
        ngx_log_error(NGX_LOG_ERR, agent->log, error, "tollgate: cannot reach the agent at %s%s",
                      agent->address.sun_path,
                      error == EACCES ? "; nginx's user must be in the socket's group" : "");
    agent->failure_logged = error != 0;
}

/* A reserve may wait long in a model's queue, so only an unanswered ping shows that the agent is hung. */
static void ping_if_idle(struct tg_agent_connection *agent)
{
    if (!agent->connection || agent->ping_pending || get_elapsed_ms(agent->alive_at) < 4 * TICK_MS)
        return;
    write_line(agent, PING, strlen(PING));
    agent->ping_pending = true;
    agent->alive_at = ngx_current_msec;
}

static bool has_timed_out(const struct tg_agent_connection *agent, const struct pending_request *request)
{
    ngx_msec_t unreachable_ms = MIN(get_elapsed_ms(agent->alive_at), get_elapsed_ms(request->created_at));

    return request->handler.on_timeout && (!agent->connection || agent->ping_pending) && unreachable_ms > 0 &&
           unreachable_ms >= request->handler.timeout_ms;
}

static void on_tick(ngx_event_t *event)
{
    struct tg_agent_connection *agent = event->data;
    ngx_queue_t timed_out;

    ngx_queue_init(&timed_out);
    ensure_connected(agent);
    ping_if_idle(agent);
    for (ngx_queue_t *node = ngx_queue_head(&agent->pending), *next; node != &agent->pending; node = next) {
        next = node->next;
        if (has_timed_out(agent, (struct pending_request *)node)) {
            ngx_queue_remove(node);
            ngx_queue_insert_tail(&timed_out, node);
        } else {
            send_if_due(agent, (struct pending_request *)node);
        }
    }
    /* A handler may end other HTTP requests, which removes their entries from `timed_out`. */
    while (!ngx_queue_empty(&timed_out)) {
        g_autofree struct pending_request *request =
            remove_request(agent, (struct pending_request *)ngx_queue_head(&timed_out));
        struct tg_agent_timeout timeout = {.request_sent = request->ever_sent,
                                           .pending_count = g_hash_table_size(agent->pending_by_call),
                                           .wall_ms = g_get_real_time() / 1000};
        request->handler.on_timeout(request->handler.context, timeout);
    }
    event->cancelable = ngx_queue_empty(&agent->pending) || get_elapsed_ms(agent->alive_at) > EXIT_TIMEOUT_MS;
    if ((!ngx_queue_empty(&agent->pending) || !agent->connection) && !event->timer_set)
        ngx_add_timer(event, TICK_MS);
}

bool tg_agent_connection_withdraw(struct tg_agent_connection *agent, const char *call_id)
{
    struct pending_request *request = g_hash_table_lookup(agent->pending_by_call, call_id);

    if (!request || !request->handler.on_reply)
        return false;
    g_autofree struct pending_request *removed = remove_request(agent, request);
    return removed->ever_sent;
}

void tg_agent_connection_send(struct tg_agent_connection *agent, enum tg_op op,
                              const struct tg_protocol_request *call, const struct tg_agent_handler *handler)
{
    struct pending_request *request = g_hash_table_lookup(agent->pending_by_call, call->call);
    GString *line = g_string_truncate(agent->scratch, 0);

    if (request)
        g_free(remove_request(agent, request));
    tg_protocol_encode(op, call, line);
    request = g_malloc(sizeof(*request) + line->len);
    *request = (struct pending_request){.op = op,
                                        .handler = handler ? *handler : (struct tg_agent_handler){},
                                        .created_at = ngx_current_msec,
                                        .send_at = ngx_current_msec,
                                        .length = line->len};
    memcpy(request->call_id, call->call, sizeof(request->call_id));
    memcpy(request->line, line->str, line->len);
    agent->tick_event.cancelable = 0;
    if (!agent->tick_event.timer_set) {
        ensure_connected(agent);
        if (!agent->ping_pending)
            agent->alive_at = ngx_current_msec;
        ngx_add_timer(&agent->tick_event, TICK_MS);
    }
    ngx_queue_insert_tail(&agent->pending, &request->node);
    g_hash_table_insert(agent->pending_by_call, request->call_id, request);
    send_if_due(agent, request);
}

/* Call ids are random, so their first eight characters are enough. */
static guint hash_call_id(gconstpointer call_id)
{
    uint64_t prefix;

    memcpy(&prefix, call_id, sizeof(prefix));
    return prefix * UINT64_C(0x9e3779b97f4a7c15) >> 32;
}

void tg_agent_connection_start(struct tg_agent_connection *agent, ngx_log_t *log)
{
    uint8_t owner[TG_CALL_ID_SIZE / 2];

    randombytes_buf(owner, sizeof(owner));
    sodium_bin2hex(agent->owner, sizeof(agent->owner), owner, sizeof(owner));
    agent->log = log;
    agent->pending_by_call = g_hash_table_new(hash_call_id, g_str_equal);
    agent->input = g_string_new(NULL);
    agent->output = g_string_new(NULL);
    agent->scratch = g_string_new(NULL);
    agent->tick_event = (ngx_event_t){.data = agent, .handler = on_tick, .log = log};
    agent->flush_event = (ngx_event_t){.data = agent, .handler = flush_output, .log = log};
    ngx_queue_init(&agent->pending);
    /* Connect before clients can use up worker_connections. */
    ensure_connected(agent);
}

void tg_agent_connection_stop(struct tg_agent_connection *agent)
{
    flush_output(&agent->flush_event);
    for (ngx_queue_t *node = ngx_queue_head(&agent->pending); node != &agent->pending; node = node->next)
        if (((struct pending_request *)node)->op == TG_OP_SETTLE)
            ngx_log_error(NGX_LOG_ERR, agent->log, 0,
                          "tollgate: exiting before the agent has confirmed call %s",
                          ((struct pending_request *)node)->call_id);
    if (agent->connection)
        close_socket(agent);
}
