/* Reads nginx's request headers for the session, and edits those that go upstream. */
#pragma once

#include "gateway/nginx/context.h"
#include "gateway/session/request_headers.h"

/* The strings of `head` are allocated from the request's pool. */
[[nodiscard]] ngx_int_t tg_headers_read(ngx_http_request_t *r, struct tg_request_head *head);

/* Hide the API key from the upstream and the logs. If `hidden` is not NULL, it can be restored from there. */
void tg_headers_hide_key(ngx_http_request_t *r, struct tg_hidden_header **hidden);
void tg_headers_restore_key(ngx_http_request_t *r, const struct tg_hidden_header *hidden);

/* Remove each header that neither the allow-list nor `pass_headers` has, and add its name to `changes`. */
void tg_headers_remove_disallowed(ngx_http_request_t *r, const char *const *pass_headers,
                                  struct tg_change_list *changes);

/* Make the upstream parse the body as JSON, as the meter did, and send an uncompressed response. */
void tg_headers_force_plain_json(ngx_http_request_t *r);
