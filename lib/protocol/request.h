/* Encoder of control protocol requests, shared by libtollgate and the nginx module. */
#pragma once

#include "include/tollgate/protocol.h"
#include "lib/base/number.h"

#include <glib.h>

enum tg_op : uint8_t {
    TG_OP_RESERVE,
    TG_OP_SETTLE,
    TG_OP_PROGRESS,
    TG_OP_CANCEL,
    TG_OP_IDENTIFY,
    TG_OP_USAGE,
    TG_OP_STATEMENT,
    TG_OP_PING,
    TG_OP_COUNT,
};
extern const char *const tg_op_names[TG_OP_COUNT];

/*
 * The fields of one call, kept from reserve to settle. Start from TG_PROTOCOL_REQUEST_INIT. Strings are
 * borrowed. A field that is NULL, "", TG_UNSET, false or the protocol's default is not sent.
 */
struct tg_protocol_request {
    const char *call, *tenant, *key_id;
    const char *api_key, *client, *server, *peer; /* not sent once `admitted_at` is set */
    const char *model, *type, *session, *task, *parent, *trace, *idempotency_key, *digest;
    const char *traceparent; /* the raw header; not sent if it is malformed */
    const char *result;
    const char *owner;                                  /* sent by a ping, which binds the connection to it */
    int64_t input_tokens, cached_tokens, output_tokens; /* clamped to TG_TOKENS_MAX */
    int64_t max_tokens, retry;
    int64_t n, ttl_ms, first_token_ms, admitted_at, refused_at, connection_id; /* 0 is also unset */
    struct {
        int64_t calls, tokens, depth;
    } budget;
    enum tg_outcome outcome;
    bool estimated, proxied, forwarded;
    bool precheck;            /* of an identify */
    bool requires_max_tokens; /* "finite" on the wire */
    bool defer_commit;        /* "patient" on the wire */
};

#define TG_PROTOCOL_REQUEST_INIT                                                                             \
    ((struct tg_protocol_request){.input_tokens = TG_UNSET,                                                  \
                                  .output_tokens = TG_UNSET,                                                 \
                                  .max_tokens = TG_UNSET,                                                    \
                                  .retry = TG_UNSET,                                                         \
                                  .budget = {TG_UNSET, TG_UNSET, TG_UNSET}})

/* Append one line to `out` with the fields of `request` that `op` carries. */
void tg_protocol_encode(enum tg_op op, const struct tg_protocol_request *request, GString *out);
