#include "gateway/nginx/request_body.h"

#include "gateway/session/request_phase.h"

#define READ_SLICE_BYTES (64 * 1024) /* read before yielding to the event loop */
#define WRITE_SLICE_BYTES (256 * 1024)

static void unpost_event(ngx_event_t *event)
{
    if (event->posted) {
        ngx_delete_posted_event(event);
    }
}

static void post_body_event(struct tg_http_context *ctx, ngx_event_handler_pt handler, ngx_queue_t *queue)
{
    unpost_event(&ctx->body_event);
    ctx->body_event = (ngx_event_t){.data = ctx, .handler = handler, .log = ctx->request->connection->log};
    ngx_post_event(&ctx->body_event, queue);
}

static void resume_reading(ngx_event_t *event)
{
    struct tg_http_context *ctx = event->data;
    ngx_buf_t *buffer = g_steal_pointer(&ctx->blocked_request_buffer);

    buffer->pos = buffer->last;
    ngx_post_event(ctx->request->connection->read, &ngx_posted_events);
}

/*
 * nginx reads while the socket has data. Over HTTP/1 it stops at a buffer that a filter has not consumed;
 * over HTTP/2, when the connection is no longer marked ready.
 */
static void pause_reading(struct tg_http_context *ctx, ngx_buf_t *last, size_t size)
{
    ngx_http_request_t *r = ctx->request;

    ctx->yielded_at_length = r->request_length;
#if (NGX_HTTP_V2)
    if (r->stream) {
        ngx_event_t *read = r->stream->connection->connection->read;
        if (read->ready) {
            /* Only ngx_posted_next_events marks it ready again. */
            unpost_event(read);
            read->ready = 0;
            ngx_post_event(read, &ngx_posted_next_events);
        }
        return;
    }
#endif
    r->request_body->filter_need_buffering = 1;
    last->pos -= size;
    ctx->blocked_request_buffer = last;
    post_body_event(ctx, resume_reading, &ngx_posted_next_events);
}

bool tg_request_body_consume(struct tg_http_context *ctx, ngx_chain_t *in)
{
    for (; in; in = in->next) {
        size_t size = in->buf->last - in->buf->pos;
        tg_session_on_body_data(&ctx->session, in->buf->pos, size);
        in->buf->pos = in->buf->last;
        if (in->buf->last_buf)
            return true;
        if (size && !in->next && !ctx->blocked_request_buffer &&
            ctx->request->request_length - ctx->yielded_at_length >= READ_SLICE_BYTES)
            pause_reading(ctx, in->buf, size);
    }
    return false;
}

ngx_int_t tg_request_body_import(struct tg_http_context *ctx)
{
    u_char chunk[16384];

    for (ngx_chain_t *link = ctx->request->request_body->bufs; link; link = link->next) {
        ngx_buf_t *b = link->buf;
        if (ngx_buf_in_memory(b)) {
            tg_session_on_body_data(&ctx->session, b->pos, b->last - b->pos);
            continue;
        }
        for (off_t offset = b->file_pos; b->in_file && offset < b->file_last;) {
            ssize_t n =
                ngx_read_file(b->file, chunk, MIN((off_t)sizeof(chunk), b->file_last - offset), offset);
            if (n <= 0)
                return NGX_ERROR;
            tg_session_on_body_data(&ctx->session, chunk, n);
            offset += n;
        }
    }
    return NGX_OK;
}

/* Returns the new tail of the chain, or NULL if `tail` is NULL or allocation fails. */
static ngx_chain_t **append_buffer(ngx_http_request_t *r, ngx_chain_t **tail, char *data, size_t length)
{
    if (!tail || length == 0)
        return tail;
    ngx_chain_t *link = ngx_alloc_chain_link(r->pool);
    ngx_buf_t *buffer = ngx_calloc_buf(r->pool);
    if (!link || !buffer)
        return NULL;
    buffer->start = buffer->pos = (u_char *)data;
    buffer->end = buffer->last = (u_char *)data + length;
    buffer->memory = 1;
    *link = (ngx_chain_t){buffer, NULL};
    *tail = link;
    r->headers_in.content_length_n += length;
    return &link->next;
}

/* A posted event, because nginx resets the limit when it starts to connect. */
static void limit_upstream_writes(ngx_event_t *event)
{
    ngx_http_upstream_t *u = ((struct tg_http_context *)event->data)->request->upstream;

    if (u)
        u->writer.limit = WRITE_SLICE_BYTES;
}

ngx_int_t tg_request_body_forward(struct tg_http_context *ctx)
{
    static GString *text;
    ngx_http_request_t *r = ctx->request;
    const struct tg_byte_buffer *body = &ctx->session.body;
    ngx_chain_t **tail = &r->request_body->bufs;
    struct tg_body_edits edits;
    size_t offset = 0;

    text = text ? g_string_truncate(text, 0) : g_string_new(NULL);
    tg_session_get_body_edits(&ctx->session, &edits, text);
    char *replacements = ngx_pnalloc(r->pool, text->len);
    if (!replacements)
        return NGX_ERROR;
    memcpy(replacements, text->str, text->len);
    if (body->length > WRITE_SLICE_BYTES)
        post_body_event(ctx, limit_upstream_writes, &ngx_posted_events);
    *tail = NULL;
    r->headers_in.content_length_n = 0;
    for (const struct tg_body_edit *edit = edits.items; edit < edits.items + edits.count; edit++) {
        tail = append_buffer(r, tail, body->data + offset, edit->start - offset);
        tail = append_buffer(r, tail, replacements + edit->text_offset, edit->text_length);
        offset = edit->end;
    }
    return append_buffer(r, tail, body->data + offset, body->length - offset) ? NGX_OK : NGX_ERROR;
}

void tg_request_body_release(struct tg_http_context *ctx)
{
    unpost_event(&ctx->body_event);
    if (ctx->owns_body && ctx->request->request_body)
        ctx->request->request_body->bufs = NULL;
    tg_session_release_body(&ctx->session);
}
