#include "gateway/session/request_phase.h"

#include "gateway/session/error_response.h"
#include "gateway/session/response_phase.h"

#define AGENT_RETRY_MS 1000
#define MAX_ANONYMOUS_BYTES (4 << 20) /* beyond it, even a small body waits until its key is checked */
#define MAX_PENDING_REQUESTS 20000    /* beyond this backlog, refusals are not reported to the agent */

/* Takes ownership of `error`. */
static struct tg_actions refuse_request(struct tg_session *session, json_object *error)
{
    session->state = TG_SESSION_CLOSED;
    session->json = error;
    tg_session_release_body(session);
    return (struct tg_actions){.step = TG_STEP_SEND_ERROR};
}

static struct tg_actions refuse_invalid_request(struct tg_session *session)
{
    return refuse_request(session, g_steal_pointer(&session->invalid_error));
}

static struct tg_actions refuse_unknown_path(struct tg_session *session)
{
    return refuse_request(
        session, tg_api_error_new("unknown_path", "fix_request", TG_UNSET,
                                  "this server accepts POST /v1/chat/completions, /v1/completions, "
                                  "/v1/embeddings, /v1/responses and /v1/messages, and GET /v1/models and "
                                  "/tollgate/usage"));
}

static struct tg_actions refuse_unavailable(struct tg_session *session)
{
    return refuse_request(session, tg_api_error_new("unavailable", "retry_later", AGENT_RETRY_MS,
                                                    "the rate limiter is unavailable; retry after %d ms",
                                                    AGENT_RETRY_MS));
}

static struct tg_actions query_agent(struct tg_session *session, enum tg_op op, enum tg_session_state state)
{
    session->state = state;
    return tg_actions_send(op, TG_STEP_WAIT_FOR_AGENT);
}

static struct tg_actions forward_unmetered(struct tg_session *session)
{
    session->state = TG_SESSION_UNMETERED;
    return (struct tg_actions){.step = TG_STEP_FORWARD};
}

/* The `kind` keeps client keys and session cache keys from colliding. */
static void set_idempotency_key(struct tg_session *session, const char *kind, const char *name,
                                const char *qualifier)
{
    const char *parts[] = {kind, name, qualifier};
    struct tg_digest digest;

    tg_digest_init(&digest, NULL, "", 0);
    for (size_t i = 0; i < G_N_ELEMENTS(parts); i++)
        tg_digest_update(&digest, parts[i], strlen(parts[i]) + 1);
    tg_digest_finish(&digest, session->idempotency_key);
}

/* Reading a small body before its key is checked saves a round trip to the agent. */
static bool can_read_anonymously(const struct tg_session *session)
{
    return session->content_length != TG_UNSET && session->content_length <= TG_SMALL_BUFFER_BYTES &&
           session->worker->anonymous_bytes + session->content_length <= MAX_ANONYMOUS_BYTES;
}

static struct tg_digest *get_hasher_storage(struct tg_session *session)
{
    size_t padding = -(uintptr_t)session->hasher_storage % alignof(struct tg_digest);

    return (void *)(session->hasher_storage + padding);
}

/* The digest of an idempotent request is compared across restarts and hosts, so its key is the agent's. */
static void start_digest(struct tg_session *session, const struct tg_protocol_reply *identity)
{
    if (!session->client_idempotency_key && !session->uses_session_cache)
        return;
    g_autoptr(json_object) json = identity ? tg_protocol_reply_to_json(identity) : NULL;
    session->hasher = get_hasher_storage(session);
    tg_digest_init(session->hasher, tg_json_get_string(json, "digest_key"), session->path,
                   session->path_length);
}

/*
 * Any other digest only joins a retry to an aborted attempt on this host. A small body is hashed in one step
 * at its end, which is fastest, and a large one as it arrives, which does not block the worker.
 */
static void update_digest(struct tg_session *session, const void *data, size_t length)
{
    if (session->hasher) {
        tg_digest_update(session->hasher, data, length);
    } else if (session->body.length > TG_SMALL_BUFFER_BYTES) {
        session->hasher = get_hasher_storage(session);
        tg_digest_init_fast(session->hasher, &session->worker->digest_secret, session->path,
                            session->path_length);
        tg_digest_update(session->hasher, session->body.data, session->body.length);
    }
}

/* `identity` is the reply to identify, or NULL. */
static struct tg_actions read_body(struct tg_session *session, const struct tg_protocol_reply *identity)
{
    size_t limit_bytes = session->worker->memory.limit_bytes;

    session->body_needs_quota = session->state == TG_SESSION_IDENTIFYING;
    if (session->body_needs_quota && session->invalid_error && !(identity && identity->observe))
        return refuse_invalid_request(session);
    if (session->body_needs_quota && session->content_length > (int64_t)limit_bytes)
        return refuse_request(session, tg_api_error_new_too_large(limit_bytes));
    if (identity)
        memcpy(session->reply.tenant, identity->tenant, sizeof(identity->tenant));
    session->anonymous_bytes = session->body_needs_quota ? 0 : session->content_length;
    session->worker->anonymous_bytes += session->anonymous_bytes;
    session->state = TG_SESSION_READING_BODY;
    tg_request_parser_init(&session->request, session->api, session->options.pass_fields);
    start_digest(session, identity);
    return (struct tg_actions){.step = TG_STEP_READ_BODY};
}

struct tg_actions tg_session_on_head(struct tg_session *session, const struct tg_request_head *head)
{
    session->invalid_error = tg_session_parse_head(session, head);
    if (head->is_usage_request && session->invalid_error)
        return refuse_invalid_request(session);
    if (head->is_usage_request)
        return query_agent(session, TG_OP_STATEMENT, TG_SESSION_FETCHING_USAGE);
    if (session->client_idempotency_key)
        set_idempotency_key(session, "key", session->client_idempotency_key, "");
    if (session->api && can_read_anonymously(session))
        return read_body(session, NULL);
    /* Only a tenant that could be admitted gets memory, and only one in observe mode may use an unknown path.
     */
    session->call.precheck = session->api != TG_API_NONE;
    return query_agent(session, TG_OP_IDENTIFY, TG_SESSION_IDENTIFYING);
}

/* Returns NULL, or the error to refuse the request with. */
static json_object *append_body(struct tg_session *session, const void *data, size_t length)
{
    const struct tg_memory_quota *quota = &session->worker->memory;
    size_t limit_bytes = session->body_needs_quota ? quota->limit_bytes : TG_SMALL_BUFFER_BYTES;

    if (length > limit_bytes - session->body.length)
        return tg_api_error_new_too_large(limit_bytes);
    if (!tg_byte_buffer_append(&session->body, data, length))
        return tg_memory_quota_new_full_error(quota);
    return tg_session_update_memory(session);
}

void tg_session_on_body_data(struct tg_session *session, const void *data, size_t length)
{
    const struct tg_byte_buffer *body = &session->body;
    struct tg_error err;

    if (session->json || length == 0)
        return;
    session->json = append_body(session, data, length);
    if (session->json) {
        tg_session_release_body(session);
        return;
    }
    update_digest(session, data, length);
    if (!session->invalid_error && tg_request_parser_feed(&session->request, body->data, body->length, &err))
        session->invalid_error = tg_api_error_new_invalid("%s", err.text);
}

static struct tg_actions reserve_call(struct tg_session *session)
{
    const struct tg_request_parser *request = &session->request;
    struct tg_protocol_request *call = &session->call;
    const char *caller = call->api_key ?: "";

    if (session->hasher)
        tg_digest_finish(session->hasher, session->digest);
    else
        tg_digest_compute(&session->worker->digest_secret, session->path, session->path_length,
                          session->body.data, session->body.length, session->digest);
    if (session->uses_session_cache)
        set_idempotency_key(session, "session", call->session, session->digest);
    if (session->idempotency_key[0])
        call->retry = TG_UNSET;
    session->estimator_key = tg_estimator_make_key(session->options.route, request->model, caller);
    session->server_kind = tg_estimator_get_server_kind(&session->worker->estimator, session->estimator_key);
    session->input_estimate =
        tg_estimate_input(&session->worker->estimator, session->estimator_key, &request->input);
    call->input_tokens = session->input_estimate;
    call->estimated = true;
    call->max_tokens = request->max_tokens;
    call->requires_max_tokens = !request->stream && request->max_tokens == TG_UNSET;
    call->n = request->choice_count;
    call->ttl_ms = session->options.hold_ttl_ms;
    return query_agent(session, TG_OP_RESERVE, TG_SESSION_RESERVING);
}

struct tg_actions tg_session_on_body_end(struct tg_session *session)
{
    struct tg_error err;

    session->worker->anonymous_bytes -= session->anonymous_bytes;
    session->anonymous_bytes = 0;
    session->call.precheck = false;
    if (session->json)
        return refuse_request(session, session->json);
    if (!session->invalid_error && tg_request_parser_finish(&session->request, &err))
        session->invalid_error = tg_api_error_new_invalid("%s", err.text);
    if (session->invalid_error && session->failed_open)
        return refuse_invalid_request(session);
    if (session->invalid_error)
        return query_agent(session, TG_OP_IDENTIFY, TG_SESSION_CHECKING_MODE);
    session->call.model = session->request.model;
    return session->failed_open ? forward_unmetered(session) : reserve_call(session);
}

static struct tg_actions fail_open(struct tg_session *session)
{
    session->failed_open = true;
    return session->state == TG_SESSION_IDENTIFYING ? read_body(session, NULL) : forward_unmetered(session);
}

static void save_reply(struct tg_session *session, const struct tg_protocol_reply *reply)
{
    session->reply = *reply;
    session->reply.line = NULL;
    session->budget = tg_protocol_reply_dup_budget(reply);
}

/* Split a stored response into session->replay. It starts with NUL-terminated header values. */
static bool load_replay(struct tg_session *session, const char *result)
{
    g_autoptr(GString) bytes = result ? tg_stored_response_decode(result) : NULL;

    if (!bytes)
        return false;
    const char *next = bytes->str + strlen(bytes->str) + 1, *end = bytes->str + bytes->len;
    for (int i = 0; i < TG_GRANT_HEADER_COUNT; i++) {
        session->replay.headers[i] = next;
        next += next <= end ? strlen(next) + 1 : 0;
    }
    if (next > end)
        return false;
    session->replay.content_type = bytes->str;
    session->replay.body = next;
    session->replay.bytes = g_steal_pointer(&bytes);
    return true;
}

/* A replay is free, so only the memory quota limits a client that requests many and reads none. */
static struct tg_actions send_replay(struct tg_session *session)
{
    tg_byte_buffer_clear(&session->body);
    json_object *error = tg_session_update_memory(session);
    if (error) {
        g_string_free(g_steal_pointer(&session->replay.bytes), TRUE);
        return refuse_request(session, error);
    }
    session->state = TG_SESSION_CLOSED;
    return (struct tg_actions){.step = TG_STEP_SEND_REPLAY};
}

static struct tg_actions on_refusal(struct tg_session *session, const struct tg_protocol_reply *reply)
{
    g_autoptr(json_object) json = tg_protocol_reply_to_json(reply);
    json_object *error = json_object_object_get(json, "error");
    bool is_replay = load_replay(session, tg_json_get_string(json, "result"));
    bool is_duplicate = reply->code == TG_DUPLICATE_COMPLETED || reply->code == TG_DUPLICATE_IN_FLIGHT;

    if (!is_replay && is_duplicate && session->uses_session_cache) {
        /* A cache miss: run the call without its cache key. */
        session->uses_session_cache = false;
        session->idempotency_key[0] = '\0';
        tg_session_generate_id(session);
        return query_agent(session, TG_OP_RESERVE, TG_SESSION_RESERVING);
    }
    if (session->options.fail_open && reply->code == TG_UNAVAILABLE && reply->op != TG_OP_STATEMENT)
        return fail_open(session);
    save_reply(session, reply);
    if (is_replay)
        return send_replay(session);
    if (!json_object_is_type(error, json_type_object))
        return refuse_unavailable(session);
    return refuse_request(session, json_object_get(error));
}

static struct tg_actions send_usage(struct tg_session *session, const struct tg_protocol_reply *reply)
{
    session->state = TG_SESSION_CLOSED;
    session->json = tg_protocol_reply_to_json(reply);
    if (!session->json)
        return refuse_unavailable(session);
    json_object_object_del(session->json, "op");
    json_object_object_del(session->json, "call");
    json_object_object_del(session->json, "ok");
    return (struct tg_actions){.step = TG_STEP_SEND_USAGE};
}

struct tg_actions tg_session_on_agent_reply(struct tg_session *session, const struct tg_protocol_reply *reply,
                                            int64_t now_ms)
{
    bool observed = reply->ok && reply->observe;

    if (session->state == TG_SESSION_ADMITTED)
        return tg_session_on_progress_reply(session, reply);
    session->forwards_api_key = observed && !reply->key_id[0];
    switch (session->state) {
    case TG_SESSION_IDENTIFYING:
        if (!session->api)
            return observed ? forward_unmetered(session) : refuse_unknown_path(session);
        return reply->ok ? read_body(session, reply) : on_refusal(session, reply);
    case TG_SESSION_CHECKING_MODE:
        return observed ? forward_unmetered(session) : refuse_invalid_request(session);
    case TG_SESSION_FETCHING_USAGE:
        return reply->ok ? send_usage(session, reply) : on_refusal(session, reply);
    case TG_SESSION_RESERVING:
        if (!reply->ok)
            return on_refusal(session, reply);
        save_reply(session, reply);
        return tg_session_on_grant(session, now_ms);
    default:
        return (struct tg_actions){};
    }
}

struct tg_actions tg_session_on_agent_timeout(struct tg_session *session, struct tg_agent_timeout timeout)
{
    /* A hung agent may still grant the reserve. */
    bool must_cancel = session->state == TG_SESSION_RESERVING && timeout.request_sent;

    session->forwards_api_key = false;
    if (session->state == TG_SESSION_FETCHING_USAGE)
        return refuse_unavailable(session);
    if (session->state == TG_SESSION_CHECKING_MODE)
        return refuse_invalid_request(session);
    if (!session->api)
        return refuse_unknown_path(session);
    struct tg_actions actions = session->options.fail_open ? fail_open(session) : refuse_unavailable(session);
    /* With `refused_at`, the cancel also records the refusal once the agent is back. */
    if (!session->options.fail_open && timeout.pending_count < MAX_PENDING_REQUESTS)
        session->call.refused_at = timeout.wall_ms;
    return must_cancel || session->call.refused_at ? tg_actions_send(TG_OP_CANCEL, actions.step) : actions;
}

struct tg_actions tg_session_on_evicted(struct tg_session *session)
{
    if (!session->memory.evicted)
        return (struct tg_actions){};
    if (session->state == TG_SESSION_READING_BODY) {
        session->json = tg_memory_quota_new_full_error(&session->worker->memory);
        tg_session_release_body(session);
        return (struct tg_actions){};
    }
    if (session->state != TG_SESSION_RESERVING && session->state != TG_SESSION_CHECKING_MODE)
        return (struct tg_actions){.step = TG_STEP_ABORT};
    struct tg_actions actions =
        refuse_request(session, tg_memory_quota_new_full_error(&session->worker->memory));
    return tg_actions_send(TG_OP_CANCEL, actions.step);
}

void tg_session_get_body_edits(const struct tg_session *session, struct tg_body_edits *edits, GString *text)
{
    struct tg_request_grant grant = tg_session_get_grant(session);

    edits->count = 0;
    if (session->state == TG_SESSION_ADMITTED)
        tg_request_rewrite(&session->request, &grant, edits, text);
}
