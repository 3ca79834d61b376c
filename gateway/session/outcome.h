/* The outcome of an admitted call, by how it ended. docs/nginx.md lists the rules. */
#pragma once

#include "gateway/session/session.h"

/* Whether anything of value has been passed on to the client. */
bool tg_outcome_has_output(const struct tg_session *session);

/* The server's response is over: it is complete, truncated, or has reported an error. */
enum tg_outcome tg_outcome_from_response(const struct tg_session *session);

/* The HTTP request was closed before the server's response was over. */
enum tg_outcome tg_outcome_from_close(const struct tg_session *session, bool client_aborted, int64_t now_ms);
