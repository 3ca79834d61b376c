/*
 * Asynchronous HTTP and HTTPS requests with libcurl. Certificates are always verified, no proxy is used and
 * no redirect is followed. Use every function on the event loop's thread.
 */
#pragma once

#include "lib/base/clock.h"
#include "lib/base/error.h"

struct event_base;
struct tg_http_pool;   /* the connections and DNS cache that several clients share */
struct tg_http_client; /* sends requests to one URL, one at a time */

/* The strings are valid only during the handler. */
struct tg_http_response {
    int status;        /* 0 if no complete response arrived */
    const char *error; /* NULL for a 2xx status */
    const char *body;  /* NUL-terminated; at most 8 MiB */
};

/* Called from the event loop, never from inside tg_http_client_send_request(). It may send the next request.
 */
typedef void tg_http_handler(void *context, const struct tg_http_response *response);

/* Check that `url` is an http:// or https:// URL with a host. */
[[nodiscard]] int tg_http_check_url(const char *url, struct tg_error *err);

struct tg_http_pool *tg_http_pool_new(struct event_base *loop);

/* Free the pool's clients first. */
void tg_http_pool_free(struct tg_http_pool *pool);

/* `url` must be a valid URI. `default_path` is used if it has no path. Credentials in it are sent as Basic
 * authentication. */
struct tg_http_client *tg_http_client_new(struct tg_http_pool *pool, const char *url,
                                          const char *default_path, tg_http_handler *handler, void *context);

/* Cancels a pending request without calling the handler. */
void tg_http_client_free(struct tg_http_client *client);

/* The URL without its credentials, for logs and metric labels. */
const char *tg_http_client_get_name(const struct tg_http_client *client);

/* POST `json`, which must stay valid until the handler is called; GET if `json` is NULL. */
void tg_http_client_send_request(struct tg_http_client *client, const char *json, tg_time timeout);
