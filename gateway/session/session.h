/*
 * The state machine of one call through the gateway, from its request headers to its settle. (It is unrelated
 * to the `Tollgate-Session` header.) It performs no I/O and reads no clock: the HTTP server reports the
 * events in request_phase.h and response_phase.h, and executes the actions that they return. All `*_ms`
 * arguments are milliseconds on one monotonic clock. A worker and its sessions belong to one thread.
 */
#pragma once

#include "gateway/meter/call_usage.h"
#include "gateway/meter/digest.h"
#include "gateway/meter/request_rewriter.h"
#include "gateway/meter/response_filter.h"
#include "gateway/session/byte_buffer.h"
#include "gateway/session/memory_quota.h"
#include "gateway/session/stall_detector.h"
#include "gateway/session/stored_response.h"
#include "lib/protocol/reply.h"
#include "lib/protocol/traceparent.h"

#define TG_FREE_ERROR_MAX_BYTES 2048 /* of a server's error; a longer one may quote generated text */
#define TG_CALL_ID_SIZE 33           /* 128 random bits in hex, and a NUL */

/* The state that a worker's sessions share. Set up `memory`, `output` and `digest_secret`; zero the rest. */
struct tg_gateway_worker {
    struct tg_estimator estimator;
    struct tg_stall_detector stalls;
    struct tg_memory_quota memory;
    size_t anonymous_bytes; /* of the small bodies that are being read before their tenant is known */
    struct tg_digest_secret digest_secret; /* the same in every worker */
    GString *output; /* events append bytes for the client; the caller sends and truncates it */
    uint8_t entropy[4096];
    size_t entropy_left;
};

struct tg_session_options {
    int64_t hold_ttl_ms;
    bool fail_open;                 /* forward a call unmetered if the agent is unavailable */
    const char *const *pass_fields; /* additions to the allow-list of body fields; may be NULL */
    uint64_t route;                 /* identifies the upstream, for the estimator */
};

enum tg_session_state : uint8_t {
    TG_SESSION_NEW,
    TG_SESSION_IDENTIFYING, /* before the body is read, or on an unknown path */
    TG_SESSION_READING_BODY,
    TG_SESSION_CHECKING_MODE, /* the request is invalid, and passes only if its tenant is in observe mode */
    TG_SESSION_RESERVING,
    TG_SESSION_FETCHING_USAGE,
    TG_SESSION_ADMITTED,  /* forwarded with a hold; exactly one settle follows */
    TG_SESSION_UNMETERED, /* forwarded without a hold */
    TG_SESSION_CLOSED,
};

/* What to do with the HTTP request. */
enum tg_http_step : uint8_t {
    TG_STEP_NONE,
    TG_STEP_WAIT_FOR_AGENT, /* until tg_session_on_agent_reply() or tg_session_on_agent_timeout() */
    TG_STEP_READ_BODY,
    TG_STEP_FORWARD,
    TG_STEP_SEND_ERROR,  /* session->json */
    TG_STEP_SEND_USAGE,  /* session->json */
    TG_STEP_SEND_REPLAY, /* session->replay */
    TG_STEP_END_STREAM,  /* send worker->output, and close the upstream connection */
    TG_STEP_ABORT,       /* close the client's connection */
};

/* Execute the agent request first, then `step`. */
struct tg_actions {
    bool send_to_agent; /* send `op` with session->call, replacing any pending request of this call */
    enum tg_op op;
    enum tg_http_step step;
};

/* The response headers that describe a grant. They are stored with a response, in this order. */
enum tg_grant_header {
    TG_GRANT_MODEL,
    TG_GRANT_MAX_TOKENS,
    TG_GRANT_CHANGED,
    TG_GRANT_HEADER_COUNT,
};

struct tg_session {
    struct tg_gateway_worker *worker;
    struct tg_session_options options;
    enum tg_session_state state;
    enum tg_api api;
    struct tg_protocol_request call; /* what the agent is told; it borrows from the session and the headers */
    char id[TG_CALL_ID_SIZE], idempotency_key[TG_DIGEST_HEX_SIZE], digest[TG_DIGEST_HEX_SIZE];
    char trace[TG_TRACEPARENT_TRACE_LENGTH + 1];

    /* The request phase. */
    const char *path;
    size_t path_length;
    int64_t content_length;             /* or TG_UNSET */
    const char *client_idempotency_key; /* the header */
    bool uses_session_cache;            /* Tollgate-Cache: session */
    bool failed_open;
    bool forwards_api_key;               /* in observe mode, an unknown key may be the upstream's own */
    struct tg_memory_reservation memory; /* for `body`, `replay` and `backlog` */
    struct tg_byte_buffer body;
    bool body_needs_quota;    /* its tenant was identified first */
    size_t anonymous_bytes;   /* otherwise, its part of worker->anonymous_bytes */
    struct tg_digest *hasher; /* in `hasher_storage`; NULL for a small body with no idempotency key */
    struct tg_estimator_key estimator_key;
    enum tg_server_kind server_kind; /* as known when the request was parsed */
    int64_t input_estimate;
    json_object *invalid_error; /* why the call cannot be metered; it is not sent in observe mode */
    json_object *json;          /* the error or the usage statement to send */
    struct {
        GString *bytes; /* the pointers below point into it */
        const char *content_type, *headers[TG_GRANT_HEADER_COUNT], *body;
    } replay;

    /* The response phase. */
    struct tg_protocol_reply reply; /* the grant or the refusal, without its line */
    char *budget;                   /* reply's budget as JSON, or NULL */
    const char *grant_headers[TG_GRANT_HEADER_COUNT];
    char max_tokens_text[24];
    int64_t admitted_at_ms, reported_at_ms, reported_event_count;
    struct tg_response_clock response_clock;
    struct tg_server_activity *server; /* NULL until the request has reached a server */
    size_t response_bytes;
    bool limits_error_body; /* an error response is being forwarded, up to TG_FREE_ERROR_MAX_BYTES */
    bool response_ended;    /* the server will send no more */
    bool error_event_sent;
    struct tg_byte_buffer backlog;
    size_t backlog_offset;
    struct tg_stored_response *stored_response; /* while the response is being recorded */
    char *result;                               /* the finished recording */
    bool has_response;                          /* a 2xx has begun, and `response` is initialized */

    /* Large, so initialized only when needed. */
    char hasher_storage[sizeof(struct tg_digest) + alignof(struct tg_digest)]; /* a session is less aligned */
    struct tg_request_parser request;
    struct tg_change_list changes; /* Tollgate-Changed, from the grant on */
    struct tg_response_filter response;
};

void tg_session_init(struct tg_session *session, struct tg_gateway_worker *worker, enum tg_api api,
                     struct tg_session_options options);

/* Free what the session owns. Call it after tg_session_on_close(). */
void tg_session_clear(struct tg_session *session);

/* Resize session->memory to what the session holds. Returns NULL, or the error to refuse the call with. */
[[nodiscard]] json_object *tg_session_update_memory(struct tg_session *session);

/* Free the request body. Call it only when nothing can send it any more. */
void tg_session_release_body(struct tg_session *session);

/* Assign a new call id. Every reserve needs its own. */
void tg_session_generate_id(struct tg_session *session);

/* The terms on which an admitted call goes upstream. */
static inline struct tg_request_grant tg_session_get_grant(const struct tg_session *session)
{
    return (struct tg_request_grant){session->call.model, session->call.max_tokens,
                                     .observe = session->reply.observe, .server = session->server_kind};
}

static inline struct tg_actions tg_actions_send(enum tg_op op, enum tg_http_step step)
{
    return (struct tg_actions){.send_to_agent = true, .op = op, .step = step};
}
