#include "gateway/session/backlog.h"

bool tg_backlog_append_output(struct tg_session *session)
{
    GString *output = session->worker->output;
    bool appended = tg_byte_buffer_append(&session->backlog, output->str, output->len);
    g_autoptr(json_object) error = tg_session_update_memory(session);

    g_string_truncate(output, 0);
    return appended && !error;
}

void tg_backlog_consume(struct tg_session *session, size_t length)
{
    struct tg_byte_buffer rest = {};

    session->backlog_offset += length;
    /* Copying the rest once three quarters are sent returns their memory in amortized constant time. */
    if (tg_backlog_get_length(session) > session->backlog.length / 4 ||
        !tg_byte_buffer_append(&rest, tg_backlog_get_data(session), tg_backlog_get_length(session)))
        return;
    tg_byte_buffer_clear(&session->backlog);
    session->backlog = rest;
    session->backlog_offset = 0;
    json_object_put(tg_session_update_memory(session));
}
