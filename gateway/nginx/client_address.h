/* Who is at the other end of a request's connection: the client itself, a layer-4 balancer, or a proxy. */
#pragma once

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

struct tg_request_head;

/* Set the addresses in `head`, whose headers must be set already. The strings are in the request's pool. */
void tg_client_address_read(ngx_http_request_t *r, struct tg_request_head *head);
