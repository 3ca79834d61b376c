#include "gateway/nginx/client_address.h"

#include "gateway/session/request_headers.h"

static const char *format_endpoint(ngx_pool_t *pool, struct sockaddr *address, socklen_t length)
{
    u_char *text = address->sa_family == AF_UNIX ? NULL : ngx_pnalloc(pool, NGX_SOCKADDR_STRLEN + 1);

    if (text)
        text[ngx_sock_ntop(address, length, text, NGX_SOCKADDR_STRLEN, 1)] = '\0';
    return (char *)text;
}

/* Whether the client's address is the one in the connection's PROXY protocol header. */
static bool has_relayed_address(ngx_http_request_t *r)
{
    ngx_connection_t *c = r->connection;
    ngx_addr_t relayed;

    return c->proxy_protocol &&
           ngx_parse_addr(r->pool, &relayed, c->proxy_protocol->src_addr.data,
                          c->proxy_protocol->src_addr.len) == NGX_OK &&
           ngx_cmp_sockaddr(c->sockaddr, c->socklen, relayed.sockaddr, relayed.socklen, 0) == NGX_OK;
}

void tg_client_address_read(ngx_http_request_t *r, struct tg_request_head *head)
{
    ngx_connection_t *c = r->connection;
    bool has_port = ngx_inet_get_port(c->sockaddr) != 0;
    ngx_sockaddr_t client, peer;
    socklen_t peer_length = sizeof(peer);

    /* The realip module may leave no port, and the protocol requires one even where only the address is used.
     */
    memcpy(&client, c->sockaddr, MIN(c->socklen, sizeof(client)));
    if (!has_port)
        ngx_inet_set_port(&client.sockaddr, 1);
    head->client = format_endpoint(r->pool, &client.sockaddr, c->socklen);
    if (ngx_connection_local_sockaddr(c, NULL, 0) == NGX_OK)
        head->server = format_endpoint(r->pool, c->local_sockaddr, c->local_socklen);
    head->connection_id = c->number % TG_TOKENS_MAX + 1;

    /* realip replaces c->sockaddr only for a peer in set_real_ip_from, so a header alone proves no proxy. */
    bool may_be_rewritten = !has_port || c->proxy_protocol || head->headers[TG_HEADER_FORWARDED];

    if (!may_be_rewritten || getpeername(c->fd, &peer.sockaddr, &peer_length) != 0)
        return;
    head->proxied = ngx_cmp_sockaddr(c->sockaddr, c->socklen, &peer.sockaddr, peer_length, 1) != NGX_OK &&
                    !has_relayed_address(r);
    if (head->proxied || c->proxy_protocol)
        head->peer = format_endpoint(r->pool, &peer.sockaddr, peer_length);
}
