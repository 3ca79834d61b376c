#include "agent/telemetry/metrics_server.h"

#include "agent/runtime/accept_backoff.h"
#include "agent/telemetry/render.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <netinet/tcp.h>

#define HEADERS_MAX 16384
#define TIMEOUT_S 15
#define RENDERERS_MAX 4   /* each holds a snapshot of all tenants */
#define SCRAPES_MAX 256   /* including those waiting for a renderer */
#define CHUNK_BYTES 12000 /* rendered text is sent once it reaches this size */
#define WRITE_MAX (1 << 20)

struct tg_metrics_server {
    struct tg_telemetry *telemetry;
    struct tg_time_slicer *time_slicer;
    struct evhttp *http;
    GQueue scrapes; /* the first RENDERERS_MAX have a renderer */
};

struct scrape {
    struct tg_metrics_server *server;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    struct tg_sliced_job job;
    struct tg_renderer *renderer; /* NULL while it is queued */
};

static void start_rendering(struct scrape *scrape);

static void free_scrape(struct scrape *scrape)
{
    GQueue *scrapes = &scrape->server->scrapes;

    evhttp_connection_set_closecb(scrape->connection, NULL, NULL);
    g_queue_remove(scrapes, scrape);
    if (scrape->renderer && scrapes->length >= RENDERERS_MAX && scrape->server->telemetry)
        start_rendering(g_queue_peek_nth(scrapes, RENDERERS_MAX - 1));
    g_clear_pointer(&scrape->renderer, tg_renderer_free);
    tg_time_slicer_cancel(scrape->server->time_slicer, &scrape->job);
    g_free(scrape);
}

/* We own a request that libevent has detached from its connection; ending the reply frees it. */
static void on_close(struct evhttp_connection *, void *context)
{
    struct scrape *scrape = context;

    if (!evhttp_request_get_connection(scrape->request))
        evhttp_send_reply_end(scrape->request);
    free_scrape(scrape);
}

static void on_sent(struct evhttp_connection *, void *context)
{
    struct scrape *scrape = context;

    tg_time_slicer_schedule(scrape->server->time_slicer, &scrape->job);
}

static void send_text(struct scrape *scrape)
{
    GString *text = scrape->renderer->out.text;
    struct evbuffer *chunk = evbuffer_new();

    evbuffer_add(chunk, text->str, text->len);
    evhttp_send_reply_chunk_with_cb(scrape->request, chunk, on_sent, scrape);
    evbuffer_free(chunk);
    g_string_truncate(text, 0);
}

static void render_slice(void *context, tg_time until)
{
    struct scrape *scrape = context;
    struct evhttp_request *request = scrape->request;
    bool more;

    do
        more = tg_renderer_advance(scrape->renderer);
    while (more && tg_read_clock(CLOCK_MONOTONIC) < until);
    if (more && scrape->renderer->out.text->len < CHUNK_BYTES) {
        tg_time_slicer_schedule(scrape->server->time_slicer, &scrape->job);
        return;
    }
    send_text(scrape);
    if (!more) {
        free_scrape(scrape);
        evhttp_send_reply_end(request);
    }
}

static void start_rendering(struct scrape *scrape)
{
    struct tg_telemetry *telemetry = scrape->server->telemetry;

    scrape->renderer = tg_renderer_new(telemetry);
    scrape->job = (struct tg_sliced_job){render_slice, .context = scrape};
    bufferevent_set_max_single_write(evhttp_connection_get_bufferevent(scrape->connection), WRITE_MAX);
    evhttp_add_header(evhttp_request_get_output_headers(scrape->request), "Content-Type",
                      "text/plain; version=0.0.4; charset=utf-8");
    evhttp_send_reply_start(scrape->request, HTTP_OK, "OK");
    tg_time_slicer_schedule(scrape->server->time_slicer, &scrape->job);
}

static void on_scrape(struct evhttp_request *request, void *context)
{
    struct tg_metrics_server *server = context;

    if (server->scrapes.length >= SCRAPES_MAX) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, "Too many concurrent scrapes");
        return;
    }

    struct scrape *scrape = g_new(struct scrape, 1);

    *scrape = (struct scrape){server, request, .connection = evhttp_request_get_connection(request)};
    evhttp_connection_set_closecb(scrape->connection, on_close, scrape);
    g_queue_push_tail(&server->scrapes, scrape);
    if (server->scrapes.length <= RENDERERS_MAX)
        start_rendering(scrape);
}

static struct evconnlistener *listen_on(struct event_base *loop, const struct tg_endpoint *endpoint)
{
    struct sockaddr_in v4 = {AF_INET, htons(endpoint->port), .sin_addr = {endpoint->address.s6_addr32[3]}};
    struct sockaddr_in6 v6 = {AF_INET6, htons(endpoint->port), .sin6_addr = endpoint->address};
    bool is_v4 = IN6_IS_ADDR_V4MAPPED(&endpoint->address);

    return evconnlistener_new_bind(loop, NULL, NULL,
                                   LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE, -1,
                                   is_v4 ? (void *)&v4 : (void *)&v6, is_v4 ? sizeof(v4) : sizeof(v6));
}

int tg_metrics_server_open(struct event_base *loop, const struct tg_endpoint *address,
                           struct tg_metrics_server **server, struct tg_error *err)
{
    char text[TG_ADDRESS_TEXT_SIZE];

    tg_endpoint_format(address, text);

    struct evconnlistener *listener = listen_on(loop, address);

    if (!listener)
        return tg_fail_errno(err, -errno, "cannot serve metrics on %s (see --metrics)", text);

    struct tg_metrics_server *opened = g_new0(struct tg_metrics_server, 1);

    /* Accepted sockets inherit TCP_NODELAY, without which the last chunk waits 40 ms for a delayed ACK. */
    setsockopt(evconnlistener_get_fd(listener), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    opened->http = evhttp_new(loop);
    evhttp_set_allowed_methods(opened->http, EVHTTP_REQ_GET);
    evhttp_set_max_headers_size(opened->http, HEADERS_MAX);
    evhttp_set_max_body_size(opened->http, 0);
    evhttp_set_timeout(opened->http, TIMEOUT_S);
    evhttp_set_cb(opened->http, "/metrics", on_scrape, opened);
    evhttp_bind_listener(opened->http, listener);
    tg_listener_enable_backoff(listener);
    *server = opened;
    return 0;
}

void tg_metrics_server_start(struct tg_metrics_server *server, struct tg_telemetry *telemetry,
                             struct tg_time_slicer *time_slicer)
{
    server->time_slicer = time_slicer;
    server->telemetry = telemetry;
}

void tg_metrics_server_close(struct tg_metrics_server *server)
{
    server->telemetry = NULL; /* so that closing one scrape does not start rendering another */
    evhttp_free(server->http);
    g_free(server);
}
