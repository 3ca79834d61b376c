#include "gateway/session/error_response.h"

static const struct error_mapping {
    const char *code;
    int status;
    const char *openai_type, *anthropic_type;
} mappings[] = {
    {"rate_limited", 429, "rate_limit_error", "rate_limit_error"},
    {"quota_exceeded", 429, "insufficient_quota", "rate_limit_error"},
    {"budget_exceeded", 429, "insufficient_quota", "rate_limit_error"},
    {"queue_timeout", 503, "server_error", "overloaded_error"},
    {"queue_full", 503, "server_error", "overloaded_error"},
    {"duplicate_in_flight", 409, "invalid_request_error", "invalid_request_error"},
    {"duplicate_completed", 409, "invalid_request_error", "invalid_request_error"},
    {"idempotency_conflict", 422, "invalid_request_error", "invalid_request_error"},
    {"context_too_long", 400, "invalid_request_error", "invalid_request_error"},
    {"invalid_request", 400, "invalid_request_error", "invalid_request_error"},
    {"unknown_tenant", 401, "authentication_error", "authentication_error"},
    {"forbidden", 403, "permission_error", "permission_error"},
    {"unknown_path", 404, "invalid_request_error", "not_found_error"},
    {"request_too_large", 413, "invalid_request_error", "request_too_large"},
    {"upstream_failed", 502, "server_error", "api_error"},
    {"upstream_timeout", 504, "server_error", "timeout_error"},
    {"unavailable", 503, "server_error", "api_error"}, /* also any code that a newer agent adds */
};

json_object *tg_api_error_new(const char *code, const char *suggestion, int64_t retry_after_ms,
                              const char *format, ...)
{
    json_object *error = json_object_new_object();
    va_list arguments;

    va_start(arguments, format);
    g_autofree char *message = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    json_object_object_add(error, "code", json_object_new_string(code));
    json_object_object_add(error, "message", json_object_new_string(message));
    json_object_object_add(error, "suggestion", json_object_new_string(suggestion));
    if (retry_after_ms != TG_UNSET)
        json_object_object_add(error, "retry_after_ms", json_object_new_int64(retry_after_ms));
    return error;
}

json_object *tg_api_error_new_too_large(size_t limit_bytes)
{
    return tg_api_error_new("request_too_large", "reduce_context_length", TG_UNSET,
                            "the request body exceeds the limit of %zu bytes", limit_bytes);
}

static const struct error_mapping *find_mapping(const char *code)
{
    const struct error_mapping *mapping = mappings;

    while (mapping < mappings + G_N_ELEMENTS(mappings) - 1 && g_strcmp0(mapping->code, code) != 0)
        mapping++;
    return mapping;
}

/* A retry before the agent's delay would be refused, so jitter only adds: up to a tenth. */
static struct tg_error_response compute_retry_advice(int status, json_object *error, uint32_t random)
{
    json_object *retry_after = json_object_object_get(error, "retry_after_ms");
    int64_t delay_ms = CLAMP(json_object_get_int64(retry_after), 1, INT64_MAX / 2);

    if (!retry_after)
        return (struct tg_error_response){status, TG_UNSET, status >= 500};
    if (delay_ms >= TG_RETRY_AFTER_MAX_MS)
        return (struct tg_error_response){status, delay_ms, false};
    delay_ms += random % (delay_ms / 10 + 10);
    return (struct tg_error_response){status, MIN(delay_ms, TG_RETRY_AFTER_MAX_MS - 1), true};
}

/* Append the API's JSON object around `error`, without its closing brace. */
static const struct error_mapping *write_envelope(enum tg_api api, json_object *error, GString *out)
{
    const struct error_mapping *mapping = find_mapping(tg_json_get_string(error, "code"));
    bool anthropic = api == TG_API_MESSAGES;

    json_object_object_add(
        error, "type", json_object_new_string(anthropic ? mapping->anthropic_type : mapping->openai_type));
    if (!anthropic)
        json_object_object_add(error, "param", NULL);
    g_string_append(out, anthropic ? "{\"type\":\"error\",\"error\":" : "{\"error\":");
    g_string_append(out, json_object_to_json_string_ext(error, JSON_C_TO_STRING_NOSLASHESCAPE));
    return mapping;
}

void tg_error_event_write(enum tg_api api, json_object *error, int64_t sequence_number, GString *out)
{
    g_string_append(out, tg_api_has_choices(api) ? "data: " : "event: error\ndata: ");
    write_envelope(api, error, out);
    /* This API's event is flat. The nested `error` stays, because it is what makes the SDKs throw. */
    if (api == TG_API_RESPONSES) {
        tg_json_string(out, "type", "error");
        tg_json_string(out, "code", tg_json_get_string(error, "code"));
        tg_json_string(out, "message", tg_json_get_string(error, "message"));
        tg_json_string(out, "param", NULL);
        tg_json_int(out, "sequence_number", sequence_number);
    }
    g_string_append(out, "}\n\n");
}

struct tg_error_response tg_error_response_write(enum tg_api api, json_object *error, uint32_t random,
                                                 GString *body)
{
    const struct error_mapping *mapping = write_envelope(api, error, body);

    g_string_append(body, "}\n");
    return compute_retry_advice(mapping->status, error, random);
}
