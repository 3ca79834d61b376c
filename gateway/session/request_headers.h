/* The request headers that the gateway interprets. */
#pragma once

#include "gateway/session/session.h"

enum tg_header : uint8_t {
    TG_HEADER_OTHER,
    TG_HEADER_AUTHORIZATION,
    TG_HEADER_API_KEY,
    TG_HEADER_IDEMPOTENCY_KEY,
    TG_HEADER_SESSION,
    TG_HEADER_TASK,
    TG_HEADER_PARENT,
    TG_HEADER_TYPE,
    TG_HEADER_CACHE,
    TG_HEADER_TRACEPARENT,
    TG_HEADER_RETRY_COUNT,
    TG_HEADER_CONTENT_ENCODING,
    TG_HEADER_CONTENT_TYPE,
    TG_HEADER_ACCEPT_ENCODING,
    TG_HEADER_FORWARDED, /* any header that a proxy adds */
    TG_HEADER_COUNT,
};

/* Everything that precedes a request's body. The strings must outlive the session. */
struct tg_request_head {
    const char *path; /* normalized, and not NUL-terminated */
    size_t path_length;
    bool is_usage_request;                /* GET /tollgate/usage */
    int64_t content_length;               /* TG_UNSET if the body is chunked */
    const char *headers[TG_HEADER_COUNT]; /* NULL where absent or empty */
    const char *client, *server;          /* "ip:port", or NULL */
    const char *peer;                     /* the TCP peer, if that is a balancer or a proxy; else NULL */
    bool proxied;                         /* `peer` is a trusted layer-7 proxy */
    int64_t connection_id;
};

/* `name` is in lower case. */
enum tg_header tg_header_classify(const char *name, size_t length);

/* Copy `head` into the session. Returns NULL, or the error for an invalid header. */
[[nodiscard]] json_object *tg_session_parse_head(struct tg_session *session,
                                                 const struct tg_request_head *head);
