#include "gateway/session/outcome.h"

bool tg_outcome_has_output(const struct tg_session *session)
{
    const struct tg_response_parser *parser = &session->response.parser;

    if (!session->has_response)
        return false;
    if (parser->text_bytes > 0 || session->response.unknown_bytes > 0 || session->response.event_forwarded)
        return true;
    if (parser->failed && !session->response.error_hidden)
        return session->response_bytes > TG_FREE_ERROR_MAX_BYTES;
    /* A body is passed on before it has been parsed. */
    return !(parser->streamed && parser->has_events) && session->response_bytes > 0;
}

enum tg_outcome tg_outcome_from_response(const struct tg_session *session)
{
    const struct tg_response_parser *parser = &session->response.parser;

    if (parser->ended && !parser->failed)
        return TG_COMPLETED;
    /* An invalid prompt late in a batch is the client's fault, so it is not an interruption to refund. */
    if (parser->failed && tg_api_is_rejection(parser->error_status))
        return tg_outcome_has_output(session) ? TG_ABORTED : TG_REJECTED;
    return tg_outcome_has_output(session) ? TG_INTERRUPTED : TG_FAILED;
}

enum tg_outcome tg_outcome_from_close(const struct tg_session *session, bool client_aborted, int64_t now_ms)
{
    if (session->has_response && session->response.parser.failed)
        return tg_outcome_from_response(session);
    /* A stored response can still be delivered, to a retry. */
    if (session->has_response && session->response.parser.ended)
        return !client_aborted || session->stored_response ? TG_COMPLETED : TG_ABORTED;
    if (tg_outcome_has_output(session))
        return client_aborted ? TG_ABORTED : TG_INTERRUPTED;
    if (!client_aborted || !session->server)
        return TG_FAILED;
    return tg_server_is_hung(session->server, session->reply.tenant, session->admitted_at_ms, now_ms)
               ? TG_FAILED
               : TG_ABORTED;
}
