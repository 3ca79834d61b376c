/*
 * libtollgate: a client of the control protocol, for metering calls from C. Link with -ltollgate.
 *
 * A client is one blocking connection, for one thread at a time. Each function returns 0 once the agent has
 * replied, even with a refusal, or else -errno. After an error the next request reconnects. Every request is
 * idempotent, so to recover, repeat it.
 */
#pragma once

#include "protocol.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct tg_client;

/*
 * One attempt at a call, kept from reserve to settle. The fields have the protocol's names. Zero-initialise
 * it: apart from input_tokens and output_tokens, a field that is zero is not sent.
 */
struct tg_client_call {
    const char *id; /* the protocol's `call`: required, and unique to this attempt */
    const char *tenant, *api_key;
    const char *model, *type, *session, *task, *parent, *trace, *traceparent, *idempotency_key, *digest;
    const char *client, *server, *peer; /* "ip:port" */
    int64_t input_tokens, cached_tokens, output_tokens, max_tokens, n, ttl_ms;
    int64_t retry, first_token_ms, refused_at, connection;
    struct {
        int64_t calls, tokens, depth;
    } budget;
    bool estimated, finite, proxied, forwarded, patient;

    /* Set by tg_client_reserve() when the call is admitted. */
    struct {
        char tenant[TG_ID_MAX + 1], model[TG_ID_MAX + 1], key_id[TG_ID_MAX + 1], type[TG_ID_MAX + 1];
        int64_t max_tokens; /* 0 if there is no output limit */
        int64_t admitted_at;
    } granted;
};

/* Its strings are valid until the next request on the client. */
struct tg_client_reply {
    enum tg_code code;                                    /* one that the library lacks is TG_FORBIDDEN */
    const char *scope, *dimension, *suggestion, *message; /* NULL with TG_OK */
    int64_t retry_after_ms;                               /* 0 if waiting does not help */
    const char *tenant;                                   /* NULL if the reply names none */
    const char *result;                                   /* stored for the idempotency key, or NULL */
    int64_t held, charged;
    bool stop;
    const char *json; /* the whole reply */
};

/* Connect to the socket at `path`. `timeout_ms` bounds each reply (0: no limit); allow for queue_timeout. */
int tg_client_open(const char *path, int timeout_ms, struct tg_client **client);
void tg_client_close(struct tg_client *client);

/* Authenticate call->api_key or call->client, and set reply->tenant. Nothing is debited. */
int tg_client_identify(struct tg_client *client, const struct tg_client_call *call,
                       struct tg_client_reply *reply);

int tg_client_reserve(struct tg_client *client, struct tg_client_call *call, struct tg_client_reply *reply);

/* Report call->output_tokens so far, and renew the hold. */
int tg_client_progress(struct tg_client *client, const struct tg_client_call *call,
                       struct tg_client_reply *reply);

/*
 * Charge the call; repeat it after TG_UNAVAILABLE. `result` may be NULL, and is omitted above 512 KiB, where
 * escaping could exceed TG_LINE_MAX.
 */
int tg_client_settle(struct tg_client *client, const struct tg_client_call *call, enum tg_outcome outcome,
                     const char *result, struct tg_client_reply *reply);

int tg_client_cancel(struct tg_client *client, const struct tg_client_call *call,
                     struct tg_client_reply *reply);

/* Raw access: send complete lines, and receive one, which is valid until the next request on the client. */
int tg_client_send(struct tg_client *client, const char *lines, size_t length);
int tg_client_receive(struct tg_client *client, const char **line);

#ifdef __cplusplus
}
#endif
