/* The module's state for one HTTP request. It lives in the request's pool. */
#pragma once

#include "gateway/nginx/conf.h"
#include "gateway/session/session.h"

struct tg_http_context {
    ngx_http_request_t *request;
    ngx_http_tollgate_loc_conf_t *conf; /* of the location that the request first reached */
    struct tg_hidden_header *hidden_keys;
    ngx_event_t timer, eviction_event;
    unsigned agent_generation; /* at the last request to the agent */

    bool owns_body; /* the request body filter passes the body to the session */
    off_t yielded_at_length;
    ngx_buf_t *blocked_request_buffer;
    ngx_event_t body_event;

    ngx_chain_t *free, *busy;
    bool client_is_behind, backlog_is_last;
    ngx_buf_t *error_body; /* replaces nginx's error page, or the body of the server's 5xx */
    bool error_body_sent;

    struct tg_session session;
};

/* The state that this worker's sessions share. */
extern struct tg_gateway_worker tg_gateway_worker;
