#include "gateway/nginx/compatibility.h"

#define HOST_PREFIX "\r\nHost: "
#define LOCAL_HOST "localhost"

/* Of an `upstream` block whose servers are all on loopback. */
struct upstream_conf {
    ngx_http_upstream_init_peer_pt next_init_peer;
};

void *tg_compatibility_create_srv_conf(ngx_conf_t *cf)
{
    return ngx_pcalloc(cf->pool, sizeof(struct upstream_conf));
}

/*
 * An auth_request subrequest has no body, but it inherits the Content-Length, which would be checked against
 * the client_max_body_size of its own location.
 */
static ngx_int_t clear_subrequest_length(ngx_http_request_t *r)
{
    if (r != r->main && r->request_body && r->request_body != r->main->request_body &&
        !r->request_body->bufs && tg_conf_get(r->main)->agent)
        r->headers_in.content_length_n = -1;
    return NGX_DECLINED;
}

/*
 * proxy_pass sends an upstream block's name as the Host. Ollama on loopback refuses any name but its own with
 * a 403, to prevent DNS rebinding.
 */
static ngx_int_t replace_host(ngx_http_request_t *r, const ngx_str_t *name)
{
    const ngx_buf_t *head = r->upstream->request_bufs->buf;
    u_char *value = memmem(head->pos, head->last - head->pos, HOST_PREFIX, strlen(HOST_PREFIX));

    if (!value)
        return NGX_OK;
    value += strlen(HOST_PREFIX);
    if ((size_t)(head->last - value) <= name->len || value[name->len] != '\r' ||
        ngx_strncasecmp(value, name->data, name->len) != 0)
        return NGX_OK;
    ngx_buf_t *copy = ngx_create_temp_buf(r->pool, head->last - head->pos + strlen(LOCAL_HOST));
    if (!copy)
        return NGX_ERROR;
    copy->last = ngx_cpymem(copy->last, head->pos, value - head->pos);
    copy->last = ngx_cpymem(copy->last, LOCAL_HOST, strlen(LOCAL_HOST));
    copy->last = ngx_cpymem(copy->last, value + name->len, head->last - value - name->len);
    copy->flush = head->flush;
    r->upstream->request_bufs->buf = copy;
    return NGX_OK;
}

/* Runs after the upstream request has been created, and before it is sent. */
static ngx_int_t init_peer(ngx_http_request_t *r, ngx_http_upstream_srv_conf_t *upstream)
{
    const struct upstream_conf *conf =
        ngx_http_conf_upstream_srv_conf(upstream, ngx_http_tollgate_filter_module);

    if (tg_conf_get(r)->agent && r->upstream->request_bufs && replace_host(r, &upstream->host) != NGX_OK)
        return NGX_ERROR;
    return conf->next_init_peer(r, upstream);
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return address->sa_family == AF_INET &&
           ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT ==
               IN_LOOPBACKNET;
}

/* A name with a dot may be a real host name that the server routes by. */
static bool is_local_upstream(const ngx_http_upstream_srv_conf_t *upstream)
{
    if (!upstream->srv_conf || !upstream->servers || memchr(upstream->host.data, '.', upstream->host.len))
        return false;
    const ngx_http_upstream_server_t *servers = upstream->servers->elts;
    for (ngx_uint_t i = 0; i < upstream->servers->nelts; i++)
        if (servers[i].naddrs == 0 || !is_loopback(servers[i].addrs[0].sockaddr))
            return false;
    return true;
}

ngx_int_t tg_compatibility_install(ngx_conf_t *cf)
{
    ngx_http_core_main_conf_t *core = ngx_http_conf_get_module_main_conf(cf, ngx_http_core_module);
    ngx_http_upstream_main_conf_t *all = ngx_http_conf_get_module_main_conf(cf, ngx_http_upstream_module);
    ngx_http_upstream_srv_conf_t **upstreams = all->upstreams.elts;
    ngx_http_handler_pt *handler = ngx_array_push(&core->phases[NGX_HTTP_SERVER_REWRITE_PHASE].handlers);

    if (!handler)
        return NGX_ERROR;
    *handler = clear_subrequest_length;
    for (ngx_uint_t i = 0; i < all->upstreams.nelts; i++) {
        if (!is_local_upstream(upstreams[i]))
            continue;
        struct upstream_conf *conf =
            ngx_http_conf_upstream_srv_conf(upstreams[i], ngx_http_tollgate_filter_module);
        conf->next_init_peer = upstreams[i]->peer.init;
        upstreams[i]->peer.init = init_peer;
    }
    return NGX_OK;
}
