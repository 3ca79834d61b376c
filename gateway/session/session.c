#include "gateway/session/session.h"

#define ID_BYTES (TG_CALL_ID_SIZE / 2)

void tg_session_generate_id(struct tg_session *session)
{
    struct tg_gateway_worker *worker = session->worker;

    /* One system call serves many ids. The pool is first filled after the fork, so workers share none. */
    if (worker->entropy_left == 0) {
        worker->entropy_left = sizeof(worker->entropy);
        randombytes_buf(worker->entropy, worker->entropy_left);
    }
    worker->entropy_left -= ID_BYTES;
    sodium_bin2hex(session->id, sizeof(session->id), worker->entropy + worker->entropy_left, ID_BYTES);
}

void tg_session_init(struct tg_session *session, struct tg_gateway_worker *worker, enum tg_api api,
                     struct tg_session_options options)
{
    memset(session, 0, offsetof(struct tg_session, hasher_storage));
    session->worker = worker;
    session->options = options;
    session->api = api;
    session->memory.link.data = session;
    session->call = TG_PROTOCOL_REQUEST_INIT;
    session->call.call = session->id;
    session->call.idempotency_key = session->idempotency_key;
    session->call.digest = session->digest;
    session->reply.requests = session->reply.tokens =
        (struct tg_reply_rate_limit){TG_UNSET, TG_UNSET, TG_UNSET};
    tg_session_generate_id(session);
}

/* A small replay or backlog needs no quota, so a tenant's large calls never break its small ones. */
static size_t get_quota_bytes(size_t length)
{
    return length > TG_SMALL_BUFFER_BYTES ? length : 0;
}

json_object *tg_session_update_memory(struct tg_session *session)
{
    size_t bytes = (session->body_needs_quota ? session->body.length : 0) +
                   get_quota_bytes(session->replay.bytes ? session->replay.bytes->len : 0) +
                   get_quota_bytes(session->backlog.length);

    return tg_memory_quota_resize(&session->worker->memory, &session->memory, session->reply.tenant, bytes);
}

void tg_session_release_body(struct tg_session *session)
{
    tg_byte_buffer_clear(&session->body);
    json_object_put(tg_session_update_memory(session));
}

void tg_session_clear(struct tg_session *session)
{
    if (session->has_response)
        tg_response_filter_clear(&session->response);
    if (session->replay.bytes)
        g_string_free(session->replay.bytes, TRUE);
    tg_byte_buffer_clear(&session->backlog);
    tg_byte_buffer_clear(&session->body);
    tg_memory_quota_release(&session->worker->memory, &session->memory);
    session->worker->anonymous_bytes -= session->anonymous_bytes;
    json_object_put(session->invalid_error);
    json_object_put(session->json);
    g_free(session->budget);
    g_free(session->result);
}
