/* A session's events from the request headers until the request is forwarded or refused. */
#pragma once

#include "gateway/meter/request_rewriter.h"
#include "gateway/session/request_headers.h"

/* The agent was unreachable for the whole timeout, and the pending request has been withdrawn. */
struct tg_agent_timeout {
    bool request_sent;    /* an agent may have received it */
    size_t pending_count; /* the requests that are waiting for the agent */
    int64_t wall_ms;      /* since 1970 */
};

[[nodiscard]] struct tg_actions tg_session_on_head(struct tg_session *session,
                                                   const struct tg_request_head *head);

/* After TG_STEP_READ_BODY. `data` is copied. */
void tg_session_on_body_data(struct tg_session *session, const void *data, size_t length);
[[nodiscard]] struct tg_actions tg_session_on_body_end(struct tg_session *session);

/* The reply to the session's pending request, in any state. */
[[nodiscard]] struct tg_actions
tg_session_on_agent_reply(struct tg_session *session, const struct tg_protocol_reply *reply, int64_t now_ms);
[[nodiscard]] struct tg_actions tg_session_on_agent_timeout(struct tg_session *session,
                                                            struct tg_agent_timeout timeout);

/* Soon after memory.on_evicted() was called for the session, in any state. */
[[nodiscard]] struct tg_actions tg_session_on_evicted(struct tg_session *session);

/* For TG_STEP_FORWARD: the edits to apply to session->body, as in tg_request_rewrite(). */
void tg_session_get_body_edits(const struct tg_session *session, struct tg_body_edits *edits, GString *text);
