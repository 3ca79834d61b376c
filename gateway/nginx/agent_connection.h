/*
 * A worker's pipelined connection to an agent. A request is kept until its reply arrives, and is
 * retransmitted on each new connection, so an agent restart loses nothing. An exiting worker waits for all
 * replies.
 */
#pragma once

#include <ngx_config.h>
#include <ngx_core.h>

#include "gateway/session/request_phase.h"

struct tg_agent_connection;

/* Exactly one of these runs, unless the request is replaced or withdrawn. By then it is no longer pending. */
struct tg_agent_handler {
    void (*on_reply)(void *context, const struct tg_protocol_reply *reply);
    void (*on_timeout)(void *context, struct tg_agent_timeout timeout);
    void *context;
    ngx_msec_t timeout_ms; /* or NGX_TIMER_INFINITE; it runs only while the agent is unreachable */
};

/* The connection to the socket `path` in `connections`, which is added if it is new. NULL if out of memory.
 */
struct tg_agent_connection *tg_agent_connection_find_or_add(ngx_array_t *connections, const char *path);

/* At a worker's start and exit. */
void tg_agent_connection_start(struct tg_agent_connection *agent, ngx_log_t *log);
void tg_agent_connection_stop(struct tg_agent_connection *agent);

/*
 * Send a request, replacing any pending one with the same call id. `handler` is copied, and never runs before
 * this returns. With NULL, the request is repeated until the agent accepts it.
 */
void tg_agent_connection_send(struct tg_agent_connection *agent, enum tg_op op,
                              const struct tg_protocol_request *call, const struct tg_agent_handler *handler);

/* Drop the pending request of `call_id` if it has a handler. True if an agent may have received it. */
bool tg_agent_connection_withdraw(struct tg_agent_connection *agent, const char *call_id);

/* Changes whenever the connection is lost. The next one may reach an agent that has none of the holds. */
unsigned tg_agent_connection_get_generation(const struct tg_agent_connection *agent);
