#include "gateway/nginx/local_response.h"

#include "gateway/session/error_response.h"

/* An empty `value` adds nothing. Returns false if out of memory, as do the functions below. */
static bool add_header(ngx_http_request_t *r, const char *name, const char *value)
{
    ngx_str_t text = {strlen(value), (u_char *)value};

    if (text.len == 0)
        return true;
    ngx_table_elt_t *h = ngx_list_push(&r->headers_out.headers);
    if (!h)
        return false;
    *h = (ngx_table_elt_t){.key = {strlen(name), (u_char *)name},
                           .value = {text.len, ngx_pstrdup(r->pool, &text)}};
    h->hash = h->value.data != NULL;
    return h->hash;
}

static bool add_number_header(ngx_http_request_t *r, const char *name, int64_t value, const char *unit)
{
    u_char text[NGX_INT64_LEN + sizeof("ms")];

    if (value < 0)
        return true;
    ngx_sprintf(text, "%L%s%Z", value, unit);
    return add_header(r, name, (char *)text);
}

static bool add_limit_headers(ngx_http_request_t *r, const struct tg_session *session)
{
    const struct tg_protocol_reply *reply = &session->reply;

    return add_number_header(r, "x-ratelimit-limit-requests", reply->requests.limit, "") &&
           add_number_header(r, "x-ratelimit-remaining-requests", reply->requests.remaining, "") &&
           add_number_header(r, "x-ratelimit-reset-requests", reply->requests.reset_ms, "ms") &&
           add_number_header(r, "x-ratelimit-limit-tokens", reply->tokens.limit, "") &&
           add_number_header(r, "x-ratelimit-remaining-tokens", reply->tokens.remaining, "") &&
           add_number_header(r, "x-ratelimit-reset-tokens", reply->tokens.reset_ms, "ms") &&
           add_header(r, "Tollgate-Budget", session->budget ?: "");
}

static bool add_grant_headers(ngx_http_request_t *r, const char *const values[TG_GRANT_HEADER_COUNT])
{
    return add_header(r, "Tollgate-Model", values[TG_GRANT_MODEL]) &&
           add_header(r, "Tollgate-Max-Tokens", values[TG_GRANT_MAX_TOKENS]) &&
           add_header(r, "Tollgate-Changed", values[TG_GRANT_CHANGED]);
}

/* The upstream's rate limit headers describe the operator's account, not the tenant's. */
static void remove_upstream_limit_headers(ngx_http_request_t *r)
{
    static const char prefix[] = "x-ratelimit-";

    for (ngx_list_part_t *part = &r->headers_out.headers.part; part; part = part->next)
        for (ngx_table_elt_t *h = part->elts; h < (ngx_table_elt_t *)part->elts + part->nelts; h++)
            if (h->hash && h->key.len > strlen(prefix) &&
                !ngx_strncasecmp(h->key.data, (u_char *)prefix, strlen(prefix)))
                h->hash = 0;
}

ngx_int_t tg_response_add_grant_headers(struct tg_http_context *ctx)
{
    ngx_http_request_t *r = ctx->request;

    remove_upstream_limit_headers(r);
    bool added = add_grant_headers(r, ctx->session.grant_headers) &&
                 add_header(r, "Tollgate-Call", ctx->session.id) && add_limit_headers(r, &ctx->session);
    return added ? NGX_OK : NGX_ERROR;
}

/* Set the status and the content headers, and return the body. `type` and `data` must outlive the request. */
static ngx_buf_t *prepare_response(ngx_http_request_t *r, int status, const char *type, const char *data,
                                   size_t length)
{
    ngx_buf_t *body = data ? ngx_calloc_buf(r->pool) : NULL;

    if (!body)
        return NULL;
    body->start = body->pos = (u_char *)data;
    body->end = body->last = (u_char *)data + length;
    body->memory = length > 0;
    body->last_buf = body->last_in_chain = 1;
    r->headers_out.status = status;
    r->headers_out.content_type = (ngx_str_t){strlen(type), (u_char *)type};
    r->headers_out.content_type_len = strlen(type);
    r->headers_out.content_type_lowcase = NULL;
    r->headers_out.content_length_n = length;
    return body;
}

static ngx_buf_t *prepare_json_response(ngx_http_request_t *r, int status, const GString *json)
{
    u_char *copy = ngx_pstrdup(r->pool, &(ngx_str_t){json->len, (u_char *)json->str});

    return prepare_response(r, status, "application/json", (char *)copy, json->len);
}

/* This avoids nginx's error pages, which close the connection after some statuses. */
static ngx_int_t send_response(struct tg_http_context *ctx, ngx_buf_t *body)
{
    ngx_http_request_t *r = ctx->request;
    ngx_chain_t out = {body, NULL};

    if (!body || !add_header(r, "Tollgate-Call", ctx->session.id) ||
        ngx_http_discard_request_body(r) != NGX_OK)
        return NGX_ERROR;
    ngx_int_t rc = ngx_http_send_header(r);
    return rc == NGX_ERROR || rc > NGX_OK || r->header_only ? rc : ngx_http_output_filter(r, &out);
}

ngx_buf_t *tg_response_prepare_error(struct tg_http_context *ctx, json_object *error)
{
    ngx_http_request_t *r = ctx->request;
    g_autoptr(GString) body = g_string_new(NULL);
    struct tg_error_response response = tg_error_response_write(ctx->session.api, error, ngx_random(), body);

    if (response.retry_after_ms != TG_UNSET &&
        !(add_number_header(r, "Retry-After", (response.retry_after_ms + 999) / 1000, "") &&
          add_number_header(r, "retry-after-ms", response.retry_after_ms, "")))
        return NULL;
    if (!add_header(r, "x-should-retry", response.should_retry ? "true" : "false") ||
        !add_header(r, "WWW-Authenticate", response.status == NGX_HTTP_UNAUTHORIZED ? "Bearer" : ""))
        return NULL;
    return prepare_json_response(r, response.status, body);
}

ngx_int_t tg_response_send_error(struct tg_http_context *ctx)
{
    const char *dimension = tg_json_get_string(ctx->session.json, "dimension") ?: "";

    if (strcmp(dimension, "max_connections") == 0 || strcmp(dimension, "connection_rate") == 0)
        ctx->request->keepalive = 0;
    if (!add_limit_headers(ctx->request, &ctx->session))
        return NGX_ERROR;
    return send_response(ctx, tg_response_prepare_error(ctx, ctx->session.json));
}

ngx_int_t tg_response_send_usage(struct tg_http_context *ctx)
{
    g_autoptr(GString) body =
        g_string_new(json_object_to_json_string_ext(ctx->session.json, JSON_C_TO_STRING_NOSLASHESCAPE));

    if (!add_header(ctx->request, "Cache-Control", "no-store"))
        return NGX_ERROR;
    return send_response(ctx,
                         prepare_json_response(ctx->request, NGX_HTTP_OK, g_string_append_c(body, '\n')));
}

ngx_int_t tg_response_send_replay(struct tg_http_context *ctx)
{
    ngx_http_request_t *r = ctx->request;
    const typeof(ctx->session.replay) *replay = &ctx->session.replay;
    size_t length = replay->bytes->str + replay->bytes->len - replay->body;

    if (!add_grant_headers(r, replay->headers) || !add_header(r, "Tollgate-Replayed", "true"))
        return NGX_ERROR;
    return send_response(ctx, prepare_response(r, NGX_HTTP_OK, replay->content_type, replay->body, length));
}
