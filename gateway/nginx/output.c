#include "gateway/nginx/output.h"

#include "gateway/session/backlog.h"

#define BUFFER_BYTES 2048
#define BACKLOG_SLICE_BYTES 16384
#define TAG ((ngx_buf_tag_t) & ngx_http_tollgate_module)

ngx_http_output_body_filter_pt tg_next_body_filter;

static ngx_int_t send_chain(struct tg_http_context *ctx, ngx_chain_t *out)
{
    ngx_int_t rc = tg_next_body_filter(ctx->request, out);

    ngx_chain_update_chains(ctx->request->pool, &ctx->free, &ctx->busy, &out, TAG);
    ctx->client_is_behind = rc == NGX_AGAIN;
    return rc;
}

/* Copy `data` into the request's own buffers. Returns at least one, or NULL if out of memory. */
static ngx_chain_t *copy_to_chain(struct tg_http_context *ctx, const char *data, size_t length, bool last)
{
    ngx_pool_t *pool = ctx->request->pool;
    ngx_chain_t *out = NULL, **tail = &out;
    size_t offset = 0;

    do {
        ngx_chain_t *link = ngx_chain_get_free_buf(pool, &ctx->free);
        ngx_buf_t *b = link ? link->buf : NULL;
        size_t size = MIN(length - offset, BUFFER_BYTES);
        if (b && !b->start)
            b->start = ngx_pnalloc(pool, BUFFER_BYTES);
        if (!b || !b->start)
            return NULL;
        u_char *end = ngx_cpymem(b->start, data + offset, size);
        offset += size;
        *b = (ngx_buf_t){
            .start = b->start, .pos = b->start, .last = end, .end = b->start + BUFFER_BYTES, .tag = TAG};
        b->temporary = size > 0;
        b->flush = offset == length;
        b->last_buf = b->flush && last;
        *tail = link;
        tail = &link->next;
    } while (offset < length);
    return out;
}

/* A backlog remains only after NGX_AGAIN, when nginx has buffered output and so calls the filter again. */
ngx_int_t tg_output_flush(struct tg_http_context *ctx)
{
    struct tg_session *session = &ctx->session;
    ngx_int_t rc = send_chain(ctx, NULL);

    while (rc == NGX_OK && tg_backlog_get_length(session) > 0) {
        size_t length = MIN(tg_backlog_get_length(session), BACKLOG_SLICE_BYTES);
        bool last = ctx->backlog_is_last && length == tg_backlog_get_length(session);
        ngx_chain_t *out = copy_to_chain(ctx, tg_backlog_get_data(session), length, last);
        tg_backlog_consume(session, length);
        rc = out ? send_chain(ctx, out) : NGX_ERROR;
    }
    return rc;
}

ngx_int_t tg_output_send(struct tg_http_context *ctx, bool last)
{
    GString *output = ctx->session.worker->output;
    bool is_bare_end = last && output->len == 0 && tg_backlog_get_length(&ctx->session) == 0;

    if (!ctx->client_is_behind || is_bare_end) {
        ngx_chain_t *out = copy_to_chain(ctx, output->str, output->len, last);
        g_string_truncate(output, 0);
        return out ? send_chain(ctx, out) : NGX_ERROR;
    }
    ctx->backlog_is_last = last;
    if (tg_backlog_append_output(&ctx->session))
        return tg_output_flush(ctx);
    ngx_log_error(NGX_LOG_WARN, ctx->request->connection->log, 0,
                  "tollgate: closing call %s: its %uz bytes of unread output exceed the tenant's share of "
                  "tollgate_body_memory",
                  ctx->session.id, tg_backlog_get_length(&ctx->session));
    ctx->request->connection->error = 1;
    return NGX_ERROR;
}

void tg_output_close_upstream(struct tg_http_context *ctx)
{
    ngx_http_upstream_t *u = ctx->request->upstream;

    if (!u || !u->peer.connection)
        return;
    u->length = 0;
    ngx_post_event(u->peer.connection->read, &ngx_posted_events);
}
