/* Connects a session to nginx: reports the request's, the agent's and the timer's events, and runs actions.
 */
#pragma once

#include "gateway/nginx/context.h"

/* Create the request's context. Its session is closed with the request's pool. NULL if out of memory. */
struct tg_http_context *tg_driver_create_context(ngx_http_request_t *r);

/* The request's context, also after an internal redirect; or NULL. */
struct tg_http_context *tg_driver_find_context(ngx_http_request_t *r);

/* Execute `actions`. Any step but TG_STEP_NONE may finalize the request, and so free `ctx`. */
void tg_driver_run(struct tg_http_context *ctx, struct tg_actions actions);

/* The handler of the precontent phase. */
ngx_int_t tg_driver_handle_request(ngx_http_request_t *r);

/* Tell the session which server has its request, if one has. */
void tg_driver_report_server(struct tg_http_context *ctx);

/* The handler for tg_gateway_worker.memory.on_evicted. */
void tg_driver_schedule_eviction(void *session);
