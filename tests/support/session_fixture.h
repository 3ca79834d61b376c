/* Drives a gateway session in place of nginx, with a fake clock. JSON arguments use ' for ". */
#pragma once

#include "gateway/session/backlog.h"
#include "gateway/session/request_phase.h"
#include "gateway/session/response_phase.h"

#define SESSION_GRANT "{'op':'reserve','ok':true,'tenant':'t','key_id':'k','admitted_at':1}"
#define SESSION_TOKEN_EVENT "data: {'choices':[{'delta':{'content':' word'},'finish_reason':null}]}\n\n"
#define SESSION_FINAL_EVENTS                                                                                 \
    "data: {'choices':[{'delta':{},'finish_reason':'stop'}]}\n\n"                                            \
    "data: {'choices':[],'usage':{'prompt_tokens':9,'completion_tokens':2}}\n\ndata: [DONE]\n\n"

struct session_fixture {
    struct tg_session session;
    struct tg_request_head head;
    int64_t now_ms;
    struct tg_actions actions;   /* of the last event */
    int sent_count[TG_OP_COUNT]; /* requests to the agent */
    bool upstream_closed;        /* at the session's request */
    struct tg_gateway_worker *worker;
};

/* A worker with a memory limit of 1 MiB. */
struct tg_gateway_worker *session_worker_new(void);
void session_worker_free(struct tg_gateway_worker *worker);

/* A chat request with an API key. Change `head` or the session's options before session_send_head(). */
void session_init(struct session_fixture *fixture, struct tg_gateway_worker *worker);

/* Record the actions of an event, and return their step. The functions below do so too. */
enum tg_http_step session_record(struct session_fixture *fixture, struct tg_actions actions);
enum tg_http_step session_send_head(struct session_fixture *fixture, int64_t content_length);
enum tg_http_step session_send_body(struct session_fixture *fixture, const char *json);
enum tg_http_step session_send_reply(struct session_fixture *fixture, const char *json);
enum tg_http_step session_send_timeout(struct session_fixture *fixture, bool request_sent);
enum tg_http_step session_send_response_head(struct session_fixture *fixture, int status, const char *type);
enum tg_http_step session_send_data(struct session_fixture *fixture, const char *text);
enum tg_http_step session_send_close(struct session_fixture *fixture, bool client_aborted);

/* Returns as tg_session_on_response_end() does. */
bool session_send_end(struct session_fixture *fixture, bool broken);
