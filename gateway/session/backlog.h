/*
 * The output that a slow client has not accepted yet. Keeping it lets the server finish at its own speed, so
 * a client that stops reading holds memory, which is its tenant's, and not a slot of the model.
 */
#pragma once

#include "gateway/session/session.h"

static inline size_t tg_backlog_get_length(const struct tg_session *session)
{
    return session->backlog.length - session->backlog_offset;
}

static inline const char *tg_backlog_get_data(const struct tg_session *session)
{
    return session->backlog.data + session->backlog_offset;
}

/* Move worker->output to the backlog. Returns false if it does not fit: close the client's connection. */
[[nodiscard]] bool tg_backlog_append_output(struct tg_session *session);

/* Drop the first `length` bytes, which have been sent. */
void tg_backlog_consume(struct tg_session *session, size_t length);
