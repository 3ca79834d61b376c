/*
 * Streams chat events at a fixed interval to any number of clients, which no real model on a CPU can. The
 * benchmark and the demonstration put it behind nginx.
 *
 *     stub-server ADDRESS PORT INTERVAL_MS EVENT_COUNT
 *
 * A request whose body has no "stream":true gets an immediate response.
 */
#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <glib.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define CHUNK                                                                                                \
    "data: {\"id\":\"chatcmpl-JtJ9DmFzzjI0Dfo95ddVHe0BFsHlPAue\",\"object\":\"chat.completion.chunk\","      \
    "\"created\":1700000000,\"model\":\"stub\",\"choices\":["
#define USAGE "\"usage\":{\"prompt_tokens\":100,\"completion_tokens\":%d,\"total_tokens\":%d}"

struct stream {
    struct evhttp_request *request;
    struct event *timer;
    int sent;
};

static struct event_base *loop;
static struct timeval interval;
static int event_count;

static void send_event(evutil_socket_t, short, void *context)
{
    struct stream *stream = context;
    struct evbuffer *out = evbuffer_new();
    bool last = ++stream->sent == event_count || !evhttp_request_get_connection(stream->request);

    evbuffer_add_printf(
        out,
        CHUNK "{\"index\":0,\"delta\":{\"content\":\" w%d\"},\"logprobs\":null,\"finish_reason\":%s}]}\n\n",
        stream->sent, last ? "\"length\"" : "null");
    if (last)
        evbuffer_add_printf(out, CHUNK "]," USAGE "}\n\ndata: [DONE]\n\n", event_count, event_count + 100);
    evhttp_send_reply_chunk(stream->request, out);
    evbuffer_free(out);
    if (last) {
        evhttp_send_reply_end(stream->request);
        event_free(stream->timer);
        g_free(stream);
    }
}

static void handle_request(struct evhttp_request *request, void *)
{
    static const char flag[] = "\"stream\":true";
    bool streamed =
        evbuffer_search(evhttp_request_get_input_buffer(request), flag, strlen(flag), NULL).pos >= 0;

    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                      streamed ? "text/event-stream" : "application/json");
    if (!streamed) {
        evbuffer_add_printf(
            evhttp_request_get_output_buffer(request),
            "{\"choices\":[{\"index\":0,\"message\":{\"role\":\"assistant\",\"content\":\"w\"},"
            "\"finish_reason\":\"length\"}]," USAGE "}",
            1, 101);
        evhttp_send_reply(request, HTTP_OK, "OK", NULL);
        return;
    }
    struct stream *stream = g_new0(struct stream, 1);
    stream->request = request;
    stream->timer = event_new(loop, -1, EV_PERSIST, send_event, stream);
    evhttp_send_reply_start(request, HTTP_OK, "OK");
    event_add(stream->timer, &interval);
}

int main(int argc, char **argv)
{
    if (argc != 5) {
        fprintf(stderr, "usage: stub-server ADDRESS PORT INTERVAL_MS EVENT_COUNT\n");
        return 2;
    }
    signal(SIGPIPE, SIG_IGN);
    long interval_ms = strtol(argv[3], NULL, 10);
    interval = (struct timeval){interval_ms / 1000, interval_ms % 1000 * 1000};
    event_count = strtol(argv[4], NULL, 10);
    loop = event_base_new();
    struct evhttp *http = evhttp_new(loop);
    struct evhttp_bound_socket *bound =
        evhttp_bind_socket_with_handle(http, argv[1], strtol(argv[2], NULL, 10));
    if (!bound || listen(evhttp_bound_socket_get_fd(bound), SOMAXCONN) < 0) {
        perror("stub-server");
        return 1;
    }
    evhttp_set_gencb(http, handle_request, NULL);
    return event_base_dispatch(loop);
}
