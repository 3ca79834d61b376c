#include "gateway/nginx/driver.h"

#include "gateway/nginx/agent_connection.h"
#include "gateway/nginx/headers.h"
#include "gateway/nginx/local_response.h"
#include "gateway/nginx/output.h"
#include "gateway/nginx/request_body.h"
#include "gateway/session/response_phase.h"

#define USAGE_PATH "/tollgate/usage"

struct tg_gateway_worker tg_gateway_worker;

/* For events that do not come from the request's own connection. */
static void run_with_posted_requests(struct tg_http_context *ctx, struct tg_actions actions)
{
    ngx_connection_t *c = ctx->request->connection;

    tg_driver_run(ctx, actions);
    ngx_http_run_posted_requests(c);
}

static void on_agent_reply(void *context, const struct tg_protocol_reply *reply)
{
    struct tg_http_context *ctx = context;

    run_with_posted_requests(ctx, tg_session_on_agent_reply(&ctx->session, reply, ngx_current_msec));
}

static void on_agent_timeout(void *context, struct tg_agent_timeout timeout)
{
    struct tg_http_context *ctx = context;

    run_with_posted_requests(ctx, tg_session_on_agent_timeout(&ctx->session, timeout));
}

void tg_driver_report_server(struct tg_http_context *ctx)
{
    const ngx_http_upstream_t *u = ctx->request->upstream;

    if (u && u->request_sent && u->peer.name && !ctx->session.has_response)
        tg_session_on_request_sent(&ctx->session, u->peer.name->data, u->peer.name->len);
}

static void on_evicted(ngx_event_t *event)
{
    struct tg_http_context *ctx = event->data;

    run_with_posted_requests(ctx, tg_session_on_evicted(&ctx->session));
}

void tg_driver_schedule_eviction(void *session)
{
    struct tg_http_context *ctx = (void *)((char *)session - offsetof(struct tg_http_context, session));
    ngx_event_t *event = &ctx->eviction_event;

    event->data = ctx;
    event->handler = on_evicted;
    event->log = ctx->request->connection->log;
    ngx_post_event(event, &ngx_posted_events);
}

static void on_timer(ngx_event_t *event)
{
    struct tg_http_context *ctx = event->data;
    bool reconnected = ctx->agent_generation != tg_agent_connection_get_generation(ctx->conf->agent);

    tg_driver_report_server(ctx);
    tg_driver_run(ctx, tg_session_on_timer(&ctx->session, reconnected, ngx_current_msec));
}

static void on_body_end(ngx_http_request_t *r)
{
    struct tg_http_context *ctx = tg_driver_find_context(r);

    tg_driver_run(ctx, tg_session_on_body_end(&ctx->session));
}

static void send_to_agent(struct tg_http_context *ctx, enum tg_op op)
{
    struct tg_agent_handler handler = {on_agent_reply, on_agent_timeout, ctx,
                                       op == TG_OP_PROGRESS ? NGX_TIMER_INFINITE : ctx->conf->timeout};
    bool outlives_request = op == TG_OP_SETTLE || op == TG_OP_CANCEL;

    ctx->agent_generation = tg_agent_connection_get_generation(ctx->conf->agent);
    tg_agent_connection_send(ctx->conf->agent, op, &ctx->session.call, outlives_request ? NULL : &handler);
}

static void update_timer(struct tg_http_context *ctx)
{
    bool needed = ctx->session.state == TG_SESSION_ADMITTED;

    if (needed && !ctx->timer.timer_set)
        ngx_add_timer(&ctx->timer, tg_session_get_timer_ms(&ctx->session));
    else if (!needed && ctx->timer.timer_set)
        ngx_del_timer(&ctx->timer);
}

static void read_body(struct tg_http_context *ctx)
{
    ngx_http_request_t *r = ctx->request;
    ngx_int_t rc = NGX_HTTP_INTERNAL_SERVER_ERROR;

    ctx->owns_body = true;
    r->request_body_in_file_only = 0;
    if (!r->request_body || tg_request_body_import(ctx) == NGX_OK)
        rc = ngx_http_read_client_request_body(r, on_body_end);
    ngx_http_finalize_request(r, rc >= NGX_HTTP_SPECIAL_RESPONSE ? rc : NGX_DONE);
}

/* Forward the path that was checked, not a spelling that the server might resolve differently. */
static void use_normalized_uri(ngx_http_request_t *r)
{
    r->valid_unparsed_uri = 0;
}

static void forward_request(struct tg_http_context *ctx)
{
    ngx_http_request_t *r = ctx->request;

    if (ctx->owns_body && tg_request_body_forward(ctx) != NGX_OK) {
        ngx_http_finalize_request(r, NGX_HTTP_INTERNAL_SERVER_ERROR);
        return;
    }
    if (ctx->session.failed_open)
        ngx_log_error(NGX_LOG_WARN, r->connection->log, 0,
                      "tollgate: the agent is unavailable; forwarding call %s unmetered", ctx->session.id);
    use_normalized_uri(r);
    if (ctx->session.forwards_api_key)
        tg_headers_restore_key(r, ctx->hidden_keys);
    if (ctx->session.state == TG_SESSION_ADMITTED)
        tg_headers_force_plain_json(r);
    if (ctx->session.state == TG_SESSION_ADMITTED && !ctx->session.reply.observe)
        tg_headers_remove_disallowed(r, ctx->conf->pass_headers, &ctx->session.changes);
    r->read_event_handler = ngx_http_block_reading;
    r->write_event_handler = ngx_http_core_run_phases;
    r->phase_handler++;
    ngx_http_core_run_phases(r);
}

void tg_driver_run(struct tg_http_context *ctx, struct tg_actions actions)
{
    ngx_http_request_t *r = ctx->request;

    if (actions.send_to_agent)
        send_to_agent(ctx, actions.op);
    update_timer(ctx);
    switch (actions.step) {
    case TG_STEP_NONE:
        break;
    case TG_STEP_WAIT_FOR_AGENT:
        r->read_event_handler = ngx_http_test_reading;
        r->write_event_handler = ngx_http_request_empty_handler;
        break;
    case TG_STEP_READ_BODY:
        read_body(ctx);
        break;
    case TG_STEP_FORWARD:
        forward_request(ctx);
        break;
    case TG_STEP_SEND_ERROR:
        ngx_http_finalize_request(r, tg_response_send_error(ctx));
        break;
    case TG_STEP_SEND_USAGE:
        ngx_http_finalize_request(r, tg_response_send_usage(ctx));
        break;
    case TG_STEP_SEND_REPLAY:
        ngx_http_finalize_request(r, tg_response_send_replay(ctx));
        break;
    case TG_STEP_END_STREAM:
        if (tg_output_send(ctx, false) == NGX_ERROR)
            r->connection->error = 1;
        tg_output_close_upstream(ctx);
        break;
    case TG_STEP_ABORT:
        ngx_log_error(NGX_LOG_WARN, r->connection->log, 0,
                      "tollgate: closing call %s: tollgate_body_memory is full, and its tenant uses the most",
                      ctx->session.id);
        r->connection->error = 1;
        ngx_http_finalize_request(r, NGX_ERROR);
        break;
    }
}

/* worker_shutdown_timeout marks a connection as failed too, and also sets `close`. */
static bool has_client_aborted(const ngx_http_request_t *r)
{
    const ngx_connection_t *c = r->connection;

#if (NGX_HTTP_V2)
    if (r->stream && r->stream->connection)
        c = r->stream->connection->connection;
#endif
    return (r->connection->error || r->connection->timedout) && !(ngx_exiting && c->close);
}

static void on_request_freed(void *data)
{
    struct tg_http_context *ctx = data;
    ngx_http_request_t *r = ctx->request;

    if (ctx->session.state != TG_SESSION_CLOSED) {
        struct tg_request_close close = {
            .client_aborted = has_client_aborted(r),
            .agent_request_sent = tg_agent_connection_withdraw(ctx->conf->agent, ctx->session.id),
        };
        tg_driver_report_server(ctx);
        tg_driver_run(ctx, tg_session_on_close(&ctx->session, &close, ngx_current_msec));
    }
    if (ctx->eviction_event.posted) {
        ngx_delete_posted_event(&ctx->eviction_event);
    }
    tg_request_body_release(ctx);
    tg_session_clear(&ctx->session);
}

struct tg_http_context *tg_driver_create_context(ngx_http_request_t *r)
{
    ngx_pool_cleanup_t *cleanup = ngx_pool_cleanup_add(r->pool, sizeof(struct tg_http_context));

    if (!cleanup)
        return NULL;
    struct tg_http_context *ctx = memset(cleanup->data, 0, offsetof(struct tg_http_context, session));
    ctx->request = r;
    ctx->conf = tg_conf_get(r);
    ctx->timer = (ngx_event_t){.data = ctx, .handler = on_timer, .log = r->connection->log};
    tg_session_init(&ctx->session, &tg_gateway_worker,
                    r->method == NGX_HTTP_POST ? tg_api_from_path((char *)r->uri.data, r->uri.len)
                                               : TG_API_NONE,
                    (struct tg_session_options){ctx->conf->hold_ttl, ctx->conf->fail_open,
                                                ctx->conf->pass_fields, (uintptr_t)ctx->conf});
    cleanup->handler = on_request_freed;
    ngx_http_set_ctx(r, ctx, ngx_http_tollgate_module);
    return ctx;
}

struct tg_http_context *tg_driver_find_context(ngx_http_request_t *r)
{
    struct tg_http_context *ctx = ngx_http_get_module_ctx(r, ngx_http_tollgate_module);

    if (ctx || r != r->main || !r->internal)
        return ctx;
    /* An internal redirect clears every module's context. */
    for (ngx_pool_cleanup_t *cleanup = r->pool->cleanup; cleanup && !ctx; cleanup = cleanup->next)
        ctx = cleanup->handler == on_request_freed ? cleanup->data : NULL;
    ngx_http_set_ctx(r, ctx, ngx_http_tollgate_module);
    return ctx;
}

static bool is_free_request(ngx_http_request_t *r)
{
    const char *path = (char *)r->uri.data;

    if (r->method == NGX_HTTP_OPTIONS && tg_api_from_path(path, r->uri.len))
        return true;
    if (r->method & (NGX_HTTP_GET | NGX_HTTP_HEAD) && tg_api_is_free_path(path, r->uri.len))
        return true;
    return tg_conf_is_unmetered(tg_conf_get(r), &r->uri);
}

static bool is_usage_request(const ngx_http_request_t *r)
{
    return r->method & (NGX_HTTP_GET | NGX_HTTP_HEAD) && r->uri.len == strlen(USAGE_PATH) &&
           memcmp(r->uri.data, USAGE_PATH, r->uri.len) == 0;
}

ngx_int_t tg_driver_handle_request(ngx_http_request_t *r)
{
    if (!tg_conf_get(r)->agent || r != r->main)
        return NGX_DECLINED;
    struct tg_http_context *ctx = tg_driver_find_context(r);
    /* After an error_page redirect, a forwarded call continues, and any other gets no second admission. */
    if (ctx)
        return ctx->session.state == TG_SESSION_ADMITTED || ctx->session.state == TG_SESSION_UNMETERED
                   ? NGX_DECLINED
                   : NGX_HTTP_BAD_REQUEST;
    struct tg_request_head head = {.is_usage_request = is_usage_request(r)};
    if (!head.is_usage_request && is_free_request(r)) {
        use_normalized_uri(r);
        tg_headers_hide_key(r, NULL);
        return NGX_DECLINED;
    }
    ctx = tg_driver_create_context(r);
    if (!ctx || tg_headers_read(r, &head) != NGX_OK)
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    /* From here on no log format can see the key, however the request ends. */
    tg_headers_hide_key(r, &ctx->hidden_keys);
    tg_driver_run(ctx, tg_session_on_head(&ctx->session, &head));
    return NGX_DONE;
}
