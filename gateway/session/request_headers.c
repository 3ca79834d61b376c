#include "gateway/session/request_headers.h"

#include "gateway/session/error_response.h"
#include "lib/base/text.h"

#define BEARER "Bearer "
#define NAME(text) text, sizeof(text) - 1

static const struct header_spec {
    const char *name;
    size_t name_length;
    enum tg_header header;
    size_t max_bytes; /* for a value that is sent to the agent */
} specs[] = {
    {NAME("authorization"), TG_HEADER_AUTHORIZATION, 0},
    {NAME("x-api-key"), TG_HEADER_API_KEY, 0},
    {NAME("idempotency-key"), TG_HEADER_IDEMPOTENCY_KEY, TG_KEY_MAX},
    {NAME("tollgate-session"), TG_HEADER_SESSION, TG_ID_MAX},
    {NAME("tollgate-task"), TG_HEADER_TASK, TG_ID_MAX},
    {NAME("tollgate-parent"), TG_HEADER_PARENT, TG_ID_MAX},
    {NAME("tollgate-type"), TG_HEADER_TYPE, TG_ID_MAX},
    {NAME("tollgate-cache"), TG_HEADER_CACHE, 0},
    {NAME("traceparent"), TG_HEADER_TRACEPARENT, 0},
    {NAME("x-stainless-retry-count"), TG_HEADER_RETRY_COUNT, 0},
    {NAME("content-encoding"), TG_HEADER_CONTENT_ENCODING, 0},
    {NAME("content-type"), TG_HEADER_CONTENT_TYPE, 0},
    {NAME("accept-encoding"), TG_HEADER_ACCEPT_ENCODING, 0},
    {NAME("forwarded"), TG_HEADER_FORWARDED, 0},
    {NAME("x-forwarded-for"), TG_HEADER_FORWARDED, 0},
    {NAME("x-real-ip"), TG_HEADER_FORWARDED, 0},
    {NAME("via"), TG_HEADER_FORWARDED, 0},
    {NAME("cf-connecting-ip"), TG_HEADER_FORWARDED, 0},
    {NAME("true-client-ip"), TG_HEADER_FORWARDED, 0},
};

enum tg_header tg_header_classify(const char *name, size_t length)
{
    for (size_t i = 0; i < G_N_ELEMENTS(specs); i++)
        if (specs[i].name_length == length && memcmp(specs[i].name, name, length) == 0)
            return specs[i].header;
    return TG_HEADER_OTHER;
}

static bool is_valid_text(const char *value, size_t max_bytes)
{
    return !value || (strlen(value) <= max_bytes && tg_text_is_printable(value, strlen(value)));
}

static json_object *parse_api_key(struct tg_session *session, const char *const *headers)
{
    const char *authorization = headers[TG_HEADER_AUTHORIZATION], *key = headers[TG_HEADER_API_KEY];

    if (authorization && g_ascii_strncasecmp(authorization, BEARER, strlen(BEARER)) == 0)
        key = authorization + strlen(BEARER) + strspn(authorization + strlen(BEARER), " ");
    if (!is_valid_text(key, TG_KEY_MAX))
        return tg_api_error_new("unknown_tenant", "check_api_key", TG_UNSET,
                                "the API key must be printable text of at most %d bytes", TG_KEY_MAX);
    session->call.api_key = key;
    return NULL;
}

static json_object *validate_headers(const struct tg_session *session, const char *const *headers)
{
    const char *cache = headers[TG_HEADER_CACHE], *encoding = headers[TG_HEADER_CONTENT_ENCODING];

    for (const struct header_spec *spec = specs; spec < specs + G_N_ELEMENTS(specs); spec++)
        if (spec->max_bytes && !is_valid_text(headers[spec->header], spec->max_bytes))
            return tg_api_error_new_invalid("%s must be printable text of at most %zu bytes", spec->name,
                                            spec->max_bytes);
    if (cache && (strcmp(cache, "session") != 0 || !headers[TG_HEADER_SESSION]))
        return tg_api_error_new_invalid("Tollgate-Cache must be `session`, and needs a Tollgate-Session");
    if (session->api != TG_API_EMBEDDINGS && g_strcmp0(headers[TG_HEADER_TYPE], "embedding") == 0)
        return tg_api_error_new_invalid("Tollgate-Type can be `embedding` only on /v1/embeddings");
    if (session->api && encoding && g_ascii_strcasecmp(encoding, "identity") != 0)
        return tg_api_error_new_invalid("the body must be sent without a Content-Encoding");
    return NULL;
}

json_object *tg_session_parse_head(struct tg_session *session, const struct tg_request_head *head)
{
    const char *const *headers = head->headers;
    struct tg_protocol_request *call = &session->call;
    guint64 retry_count;

    session->path = head->path;
    session->path_length = head->path_length;
    session->content_length = head->content_length;
    call->client = head->client;
    call->server = head->server;
    call->proxied = head->proxied;
    call->forwarded = headers[TG_HEADER_FORWARDED];
    call->peer = head->peer;
    call->connection_id = head->connection_id;
    json_object *error = parse_api_key(session, headers);
    if (!error)
        error = validate_headers(session, headers);
    if (error)
        return error;
    if (tg_traceparent_parse(headers[TG_HEADER_TRACEPARENT], &(struct tg_traceparent){})) {
        call->traceparent = headers[TG_HEADER_TRACEPARENT];
        call->trace = memcpy(session->trace, call->traceparent + TG_TRACEPARENT_TRACE_OFFSET,
                             TG_TRACEPARENT_TRACE_LENGTH);
    }
    call->session = headers[TG_HEADER_SESSION];
    call->parent = headers[TG_HEADER_PARENT];
    call->task = headers[TG_HEADER_TASK] ?: call->trace;
    call->type = session->api == TG_API_EMBEDDINGS ? "embedding" : headers[TG_HEADER_TYPE];
    session->client_idempotency_key = headers[TG_HEADER_IDEMPOTENCY_KEY];
    session->uses_session_cache = headers[TG_HEADER_CACHE] && !session->client_idempotency_key;
    if (headers[TG_HEADER_RETRY_COUNT] &&
        g_ascii_string_to_unsigned(headers[TG_HEADER_RETRY_COUNT], 10, 0, G_MAXUINT64, &retry_count, NULL))
        call->retry = MIN(retry_count, UINT8_MAX);
    return NULL;
}
