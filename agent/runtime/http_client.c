#include "agent/runtime/http_client.h"

#include "lib/base/version.h"

#include <curl/curl.h>
#include <errno.h>
#include <event2/event.h>
#include <glib.h>

#define RESPONSE_MAX_MIB 8
#define UPLOAD_BUFFER_BYTES (256L << 10) /* holds a batch of spans, so that it takes one write */
#define DNS_CACHE_S 30L
#define IDLE_CONNECTIONS_MAX 1024L

struct tg_http_pool {
    struct event_base *loop;
    CURLM *multi;
    struct event *timer;
    struct curl_slist *json_headers;
};

struct tg_http_client {
    struct tg_http_pool *pool;
    CURL *easy;
    char *name;
    tg_http_handler *handler;
    void *context;
    GString *body;         /* NULL unless a request is pending */
    size_t received_bytes; /* headers and body */
    char error[CURL_ERROR_SIZE];
};

int tg_http_check_url(const char *url, struct tg_error *err)
{
    g_autoptr(GUri) uri = g_uri_parse(url, G_URI_FLAGS_ENCODED, NULL);

    if (!uri || !g_strv_contains((const char *[]){"http", "https", NULL}, g_uri_get_scheme(uri)) ||
        !*(g_uri_get_host(uri) ?: ""))
        return tg_fail(err, -EINVAL, "not an http:// or https:// URL, such as http://127.0.0.1:4318");
    return 0;
}

static void finish_request(struct tg_http_client *client, CURLcode result)
{
    g_autoptr(GString) body = g_steal_pointer(&client->body);
    struct tg_http_response response = {.error = client->error, .body = body->str};
    long status = 0;

    curl_easy_getinfo(client->easy, CURLINFO_RESPONSE_CODE, &status);
    curl_multi_remove_handle(client->pool->multi, client->easy);
    if (result == CURLE_OK) {
        g_snprintf(client->error, sizeof(client->error), "HTTP status %ld", status);
        response.status = (int)status;
        response.error = status / 100 == 2 ? NULL : client->error;
    } else if (result == CURLE_WRITE_ERROR) {
        response.error = "the response is larger than " G_STRINGIFY(RESPONSE_MAX_MIB) " MiB";
    } else if (!*client->error) {
        response.error = curl_easy_strerror(result);
    }
    client->handler(client->context, &response);
}

/* The callback of every socket and of the timer, whose `fd` of -1 is CURL_SOCKET_TIMEOUT. */
static void on_ready(evutil_socket_t fd, short events, void *context)
{
    struct tg_http_pool *pool = context;
    int mask = (events & EV_READ ? CURL_CSELECT_IN : 0) | (events & EV_WRITE ? CURL_CSELECT_OUT : 0), count;

    curl_multi_socket_action(pool->multi, fd, mask, &count);
    for (CURLMsg *message; (message = curl_multi_info_read(pool->multi, &count));) {
        void *client;

        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &client);
        finish_request(client, message->data.result);
    }
}

static int watch_socket(CURL *, curl_socket_t fd, int action, void *context, void *event)
{
    struct tg_http_pool *pool = context;
    short events = (action & CURL_POLL_IN ? EV_READ : 0) | (action & CURL_POLL_OUT ? EV_WRITE : 0);

    g_clear_pointer(&event, event_free);
    if (action != CURL_POLL_REMOVE) {
        event = event_new(pool->loop, fd, events | EV_PERSIST, on_ready, pool);
        event_add(event, NULL);
    }
    curl_multi_assign(pool->multi, fd, event);
    return 0;
}

static int set_timer(CURLM *, long delay_ms, void *timer)
{
    if (delay_ms < 0)
        return event_del(timer);
    return event_add(timer, &(struct timeval){delay_ms / 1000, delay_ms % 1000 * 1000});
}

struct tg_http_pool *tg_http_pool_new(struct event_base *loop)
{
    struct tg_http_pool *pool = g_new(struct tg_http_pool, 1);

    curl_global_init(CURL_GLOBAL_DEFAULT);
    *pool = (struct tg_http_pool){loop, curl_multi_init(), evtimer_new(loop, on_ready, pool),
                                  curl_slist_append(NULL, "Content-Type: application/json")};
    curl_multi_setopt(pool->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(pool->multi, CURLMOPT_SOCKETDATA, pool);
    curl_multi_setopt(pool->multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(pool->multi, CURLMOPT_TIMERDATA, pool->timer);
    curl_multi_setopt(pool->multi, CURLMOPT_MAXCONNECTS, IDLE_CONNECTIONS_MAX);
    return pool;
}

void tg_http_pool_free(struct tg_http_pool *pool)
{
    curl_multi_cleanup(pool->multi);
    curl_slist_free_all(pool->json_headers);
    curl_global_cleanup();
    event_free(pool->timer);
    g_free(pool);
}

/* Returning less than `length` fails the request with CURLE_WRITE_ERROR. */
static size_t count_bytes(char *, size_t, size_t length, void *context)
{
    struct tg_http_client *client = context;

    client->received_bytes += length;
    return client->received_bytes <= RESPONSE_MAX_MIB << 20 ? length : 0;
}

static size_t append_body(char *data, size_t, size_t length, void *context)
{
    struct tg_http_client *client = context;

    length = count_bytes(data, 1, length, client);
    g_string_append_len(client->body, data, length);
    return length;
}

/* With both a CA bundle and a CA directory, libcurl parses the whole bundle for each connection, which would
 * block the event loop for tens of milliseconds. A bundle alone is cached, and a directory is read on demand.
 */
static void set_trusted_certificates(CURL *easy)
{
    const char *bundle = g_getenv("SSL_CERT_FILE");

    if (bundle && *bundle) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, bundle);
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    } else if (curl_version_info(CURLVERSION_NOW)->capath) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, NULL);
    }
}

struct tg_http_client *tg_http_client_new(struct tg_http_pool *pool, const char *url,
                                          const char *default_path, tg_http_handler *handler, void *context)
{
    struct tg_http_client *client = g_new(struct tg_http_client, 1);
    g_autofree char *scheme = NULL, *userinfo = NULL, *host = NULL, *path = NULL, *query = NULL;
    CURL *easy = curl_easy_init();
    int port;

    g_uri_split(url, G_URI_FLAGS_ENCODED, &scheme, &userinfo, &host, &port, &path, &query, NULL, NULL);

    const char *target = strlen(path) > 1 ? path : default_path;
    g_autofree char *full_url =
        g_uri_join(G_URI_FLAGS_ENCODED, scheme, userinfo, host, port, target, query, NULL);

    *client = (struct tg_http_client){pool, easy, .handler = handler, .context = context};
    client->name = g_uri_join(G_URI_FLAGS_ENCODED, scheme, NULL, host, port, target, query, NULL);
    curl_easy_setopt(easy, CURLOPT_URL, full_url);
    curl_easy_setopt(easy, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(easy, CURLOPT_PROXY, "");
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "tollgated/" TG_VERSION);
    /* An idle connection occupies one of llama.cpp's few threads, so keep it only to save a TLS handshake. */
    curl_easy_setopt(easy, CURLOPT_FORBID_REUSE, (long)(strcmp(scheme, "https") != 0));
    /* Without QUICK_EXIT, a timeout or a cancellation blocks until a pending getaddrinfo() returns. */
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_DNS_CACHE_TIMEOUT, DNS_CACHE_S);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, UPLOAD_BUFFER_BYTES);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, count_bytes);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, client);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, append_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, client);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, client->error);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, client);
    set_trusted_certificates(easy);
    return client;
}

void tg_http_client_free(struct tg_http_client *client)
{
    curl_multi_remove_handle(client->pool->multi, client->easy);
    curl_easy_cleanup(client->easy);
    if (client->body)
        g_string_free(client->body, true);
    g_free(client->name);
    g_free(client);
}

const char *tg_http_client_get_name(const struct tg_http_client *client)
{
    return client->name;
}

void tg_http_client_send_request(struct tg_http_client *client, const char *json, tg_time timeout)
{
    client->body = g_string_new(NULL);
    client->received_bytes = 0;
    curl_easy_setopt(client->easy, CURLOPT_POSTFIELDS, json);
    curl_easy_setopt(client->easy, CURLOPT_HTTPGET, (long)!json);
    curl_easy_setopt(client->easy, CURLOPT_HTTPHEADER, json ? client->pool->json_headers : NULL);
    curl_easy_setopt(client->easy, CURLOPT_TIMEOUT_MS, (long)(timeout / TG_MILLISECOND));
    curl_multi_add_handle(client->pool->multi, client->easy);
}
