#include "gateway/nginx/filter.h"

#include "gateway/nginx/driver.h"
#include "gateway/nginx/local_response.h"
#include "gateway/nginx/output.h"
#include "gateway/nginx/request_body.h"
#include "gateway/session/error_response.h"
#include "gateway/session/response_phase.h"

static ngx_http_request_body_filter_pt next_request_body_filter;
static ngx_http_output_header_filter_pt next_header_filter;

static ngx_int_t filter_request_body(ngx_http_request_t *r, ngx_chain_t *in)
{
    struct tg_http_context *ctx = ngx_http_get_module_ctx(r, ngx_http_tollgate_module);

    if (!ctx || !ctx->owns_body)
        return next_request_body_filter(r, in);
    r->request_body->last_saved |= tg_request_body_consume(ctx, in);
    return NGX_OK;
}

/* The error that replaces nginx's HTML page, which SDKs cannot parse. NULL keeps the page. */
static json_object *create_page_error(ngx_http_request_t *r)
{
    ngx_http_core_loc_conf_t *core = ngx_http_get_module_loc_conf(r, ngx_http_core_module);

    if (r != r->main || !tg_conf_get(r)->agent || core->error_pages)
        return NULL;
    if (r->err_status == NGX_HTTP_REQUEST_ENTITY_TOO_LARGE)
        return tg_api_error_new_too_large(core->client_max_body_size);
    if (r->err_status == NGX_HTTP_BAD_GATEWAY)
        return tg_api_error_new("upstream_failed", "retry_later", TG_UNSET,
                                "the inference server failed; nothing was charged");
    if (r->err_status == NGX_HTTP_GATEWAY_TIME_OUT)
        return tg_api_error_new("upstream_timeout", "retry_later", TG_UNSET,
                                "the inference server timed out; nothing was charged");
    return NULL;
}

/* Keep the server's status, which decides whether an SDK retries. */
static ngx_int_t replace_error_body(struct tg_http_context *ctx)
{
    ngx_http_request_t *r = ctx->request;
    ngx_uint_t status = r->headers_out.status;

    if (r->headers_out.content_encoding)
        r->headers_out.content_encoding->hash = 0;
    r->headers_out.content_encoding = NULL;
    ngx_http_clear_content_length(r);
    ngx_http_clear_etag(r);
    ctx->error_body = tg_response_prepare_error(ctx, ctx->session.json);
    r->headers_out.status = status;
    return ctx->error_body ? NGX_OK : NGX_ERROR;
}

static ngx_int_t report_response_head(struct tg_http_context *ctx)
{
    ngx_http_request_t *r = ctx->request;
    ngx_http_upstream_t *u = r->upstream;
    struct tg_response_head head = {
        .status = r->headers_out.status,
        .from_server = (!u || u->peer.connection) && !r->err_status,
        .content_length = r->headers_out.content_length_n,
        .is_encoded = r->headers_out.content_encoding,
        .content_type = (char *)r->headers_out.content_type.data,
        .content_type_length = r->headers_out.content_type.len,
    };

    /* Override proxy_buffering and X-Accel-Buffering, because buffering may write a response to disk. */
    if (u)
        u->buffering = 0;
    /* A higher count means a subrequest, which may still be sending the body to a mirror. */
    if (r->count == 1 && !(u && u->conf && u->conf->preserve_output))
        tg_request_body_release(ctx);
    if (tg_response_add_grant_headers(ctx) != NGX_OK)
        return NGX_ERROR;
    tg_driver_report_server(ctx);
    tg_driver_run(ctx, tg_session_on_response_head(&ctx->session, &head, ngx_current_msec));
    if (!ctx->session.has_response)
        return ctx->session.json ? replace_error_body(ctx) : NGX_OK;
    if (ctx->session.response.parser.streamed) {
        ngx_http_clear_content_length(r);
    }
    r->filter_need_in_memory = 1;
    return NGX_OK;
}

static ngx_int_t filter_header(ngx_http_request_t *r)
{
    struct tg_http_context *ctx = tg_driver_find_context(r);
    g_autoptr(json_object) error = r->err_status ? create_page_error(r) : NULL;

    if (error && !ctx)
        ctx = tg_driver_create_context(r);
    if (error && ctx)
        ctx->error_body = tg_response_prepare_error(ctx, error);
    if (error && !(ctx && ctx->error_body))
        return NGX_ERROR;
    if (ctx && ctx->session.state == TG_SESSION_ADMITTED && !ctx->session.has_response &&
        report_response_head(ctx) != NGX_OK)
        return NGX_ERROR;
    return next_header_filter(r);
}

/* Discard `in`, and send ctx->error_body once in its place. */
static ngx_int_t send_error_body(struct tg_http_context *ctx, ngx_chain_t *in)
{
    bool is_first = in && !ctx->error_body_sent;

    for (; in; in = in->next) {
        in->buf->pos = in->buf->last;
        in->buf->file_pos = in->buf->file_last;
    }
    ctx->error_body_sent |= is_first;
    return tg_next_body_filter(ctx->request, is_first ? &(ngx_chain_t){ctx->error_body, NULL} : NULL);
}

/* Pass `in` to the session. Returns true if the client's response ends with the resulting output. */
static bool consume_response(struct tg_http_context *ctx, ngx_chain_t *in)
{
    const ngx_http_upstream_t *u = ctx->request->upstream;
    bool last = false;

    for (; in; in = in->next) {
        ngx_buf_t *b = in->buf;
        last |= b->last_buf;
        if (b->pos < b->last &&
            !tg_session_on_response_data(&ctx->session, (char *)b->pos, b->last - b->pos, ngx_current_msec))
            tg_output_close_upstream(ctx);
        b->pos = b->last;
    }
    /* When the upstream fails, nginx closes its connection, and then sends a flush instead of a last buffer.
     */
    bool broken = !last && u && !u->peer.connection;
    return (last || broken) && tg_session_on_response_end(&ctx->session, broken);
}

static ngx_int_t filter_body(ngx_http_request_t *r, ngx_chain_t *in)
{
    struct tg_http_context *ctx = ngx_http_get_module_ctx(r, ngx_http_tollgate_module);

    if (ctx && ctx->error_body)
        return send_error_body(ctx, in);
    for (ngx_chain_t *link = in; link && ctx && ctx->session.limits_error_body; link = link->next)
        if (!tg_session_on_error_data(&ctx->session, ngx_buf_size(link->buf)))
            return NGX_ERROR;
    if (!ctx || !ctx->session.has_response)
        return tg_next_body_filter(r, in);
    if (!in || ctx->session.response_ended)
        return tg_output_flush(ctx);
    ngx_int_t rc = tg_output_send(ctx, consume_response(ctx, in));
    if (rc != NGX_ERROR)
        tg_driver_run(ctx, tg_session_on_output_sent(&ctx->session, ngx_current_msec));
    return rc;
}

void tg_filter_install(void)
{
    next_request_body_filter = ngx_http_top_request_body_filter;
    ngx_http_top_request_body_filter = filter_request_body;
    next_header_filter = ngx_http_top_header_filter;
    ngx_http_top_header_filter = filter_header;
    tg_next_body_filter = ngx_http_top_body_filter;
    ngx_http_top_body_filter = filter_body;
}
