/* A session's events from its grant on. They renew the hold, and settle the call once however it ends. */
#pragma once

#include "gateway/session/session.h"

struct tg_response_head {
    int status;
    bool from_server;         /* false for an error page of the HTTP server */
    bool is_encoded;          /* it has a Content-Encoding */
    const char *content_type; /* not NUL-terminated, and borrowed only for the event */
    size_t content_type_length;
    int64_t content_length; /* or TG_UNSET */
};

/* The HTTP request is over. Any pending agent request of the session has been withdrawn. */
struct tg_request_close {
    bool client_aborted;
    bool agent_request_sent; /* an agent may have received the withdrawn request */
};

/* Called by tg_session_on_agent_reply(). The grant is session->reply. */
[[nodiscard]] struct tg_actions tg_session_on_grant(struct tg_session *session, int64_t now_ms);
[[nodiscard]] struct tg_actions tg_session_on_progress_reply(struct tg_session *session,
                                                             const struct tg_protocol_reply *reply);

/* In TG_SESSION_ADMITTED, call tg_session_on_timer() at this interval. */
int64_t tg_session_get_timer_ms(const struct tg_session *session);

/* `agent_reconnected`: the connection was lost since the last request, so the hold may be gone. */
[[nodiscard]] struct tg_actions tg_session_on_timer(struct tg_session *session, bool agent_reconnected,
                                                    int64_t now_ms);

/* The request has been sent to the server at `address`, at least in part. Report it before any event below.
 */
void tg_session_on_request_sent(struct tg_session *session, const void *address, size_t length);

/*
 * In TG_SESSION_ADMITTED. If it sets session->has_response, the three events below follow. If it sets
 * session->json, send that error instead of the response's body.
 */
[[nodiscard]] struct tg_actions
tg_session_on_response_head(struct tg_session *session, const struct tg_response_head *head, int64_t now_ms);

/* If session->limits_error_body is set. Returns false if the client's connection must be closed. */
[[nodiscard]] bool tg_session_on_error_data(struct tg_session *session, size_t length);

/* Appends the client's bytes to worker->output. Returns false if the upstream connection must be closed. */
[[nodiscard]] bool tg_session_on_response_data(struct tg_session *session, const char *data, size_t length,
                                               int64_t now_ms);

/*
 * The server will send no more; `broken` if its connection failed. Appends the final bytes to worker->output.
 * Returns false if the client's response must be left unterminated, as nothing else tells it of the failure.
 */
[[nodiscard]] bool tg_session_on_response_end(struct tg_session *session, bool broken);

/* After worker->output has been sent or moved to the backlog. */
[[nodiscard]] struct tg_actions tg_session_on_output_sent(struct tg_session *session, int64_t now_ms);

/* The last event, in any state. */
[[nodiscard]] struct tg_actions tg_session_on_close(struct tg_session *session,
                                                    const struct tg_request_close *close, int64_t now_ms);
