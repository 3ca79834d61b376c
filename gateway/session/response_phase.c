#include "gateway/session/response_phase.h"

#include "gateway/session/error_response.h"
#include "gateway/session/outcome.h"
#include "gateway/session/pricing.h"

#include <inttypes.h>
#include <stdio.h>

#define PROGRESS_INTERVAL_MS 1000
#define PROGRESS_INTERVAL_EVENTS 256
#define EVENT_STREAM "text/event-stream"

static void describe_grant(struct tg_session *session)
{
    const struct tg_protocol_request *call = &session->call;
    struct tg_request_grant grant = tg_session_get_grant(session);

    tg_request_list_changes(&session->request, &grant, &session->changes);
    if (call->max_tokens > 0)
        snprintf(session->max_tokens_text, sizeof(session->max_tokens_text), "%" PRId64, call->max_tokens);
    session->grant_headers[TG_GRANT_MODEL] = call->model;
    session->grant_headers[TG_GRANT_MAX_TOKENS] = session->max_tokens_text;
    session->grant_headers[TG_GRANT_CHANGED] = session->changes.text;
}

struct tg_actions tg_session_on_grant(struct tg_session *session, int64_t now_ms)
{
    const struct tg_protocol_reply *grant = &session->reply;
    struct tg_protocol_request *call = &session->call;

    session->state = TG_SESSION_ADMITTED;
    session->admitted_at_ms = session->reported_at_ms = now_ms;
    call->tenant = grant->tenant;
    call->key_id = grant->key_id;
    call->admitted_at = grant->admitted_at;
    if (grant->type[0])
        call->type = grant->type;
    if (grant->model[0] && !grant->observe)
        call->model = grant->model;
    if (grant->max_tokens != TG_UNSET && !grant->observe)
        call->max_tokens = grant->max_tokens;
    describe_grant(session);
    return (struct tg_actions){.step = TG_STEP_FORWARD};
}

static void set_usage(struct tg_session *session, struct tg_token_usage usage)
{
    session->call.input_tokens = usage.input;
    session->call.cached_tokens = usage.cached;
    session->call.output_tokens = usage.output;
    session->call.estimated = usage.estimated;
}

static int64_t count_unreported_events(const struct tg_session *session)
{
    return session->has_response ? session->response.parser.text_event_count - session->reported_event_count
                                 : 0;
}

static struct tg_actions report_progress(struct tg_session *session, int64_t now_ms)
{
    session->reported_at_ms = now_ms;
    session->reported_event_count += count_unreported_events(session);
    set_usage(session, tg_pricing_get_observed_usage(session));
    return tg_actions_send(TG_OP_PROGRESS, TG_STEP_NONE);
}

int64_t tg_session_get_timer_ms(const struct tg_session *session)
{
    return MIN(PROGRESS_INTERVAL_MS, session->options.hold_ttl_ms / 4);
}

static void record_waiting(struct tg_session *session, int64_t now_ms)
{
    if (session->server && session->request.stream && !session->response_bytes)
        tg_server_record_waiting(session->server, session->reply.tenant, session->admitted_at_ms, now_ms);
}

struct tg_actions tg_session_on_timer(struct tg_session *session, bool agent_reconnected, int64_t now_ms)
{
    bool renewal_due = now_ms - session->reported_at_ms >= session->options.hold_ttl_ms / 4;

    record_waiting(session, now_ms);
    if (agent_reconnected || renewal_due || count_unreported_events(session) > 0)
        return report_progress(session, now_ms);
    return (struct tg_actions){};
}

static void record_output(struct tg_session *session, const void *data, size_t length)
{
    if (session->stored_response && length &&
        tg_stored_response_append(session->stored_response, data, length))
        g_clear_pointer(&session->stored_response, tg_stored_response_free);
}

/* Record the part of worker->output that follows `offset`. */
static void record_client_output(struct tg_session *session, size_t offset)
{
    const GString *output = session->worker->output;

    record_output(session, output->str + offset, output->len - offset);
}

struct tg_actions tg_session_on_progress_reply(struct tg_session *session,
                                               const struct tg_protocol_reply *reply)
{
    bool is_known = reply->code == TG_BUDGET_EXCEEDED || reply->code == TG_UNAVAILABLE;
    GString *output = session->worker->output;
    size_t offset = output->len;

    if (!reply->stop || !session->has_response || session->reply.observe)
        return (struct tg_actions){};
    tg_response_filter_stop(&session->response, tg_code_names[is_known ? reply->code : TG_QUOTA_EXCEEDED],
                            output);
    record_client_output(session, offset);
    return (struct tg_actions){.step = output->len > offset ? TG_STEP_END_STREAM : TG_STEP_NONE};
}

/* Whether the response ended at a policy limit, which may be higher when the request is repeated. */
static bool was_limited(const struct tg_session *session, int64_t output_tokens)
{
    int64_t max_tokens = session->call.max_tokens;

    return session->response.stopped ||
           (max_tokens != session->request.max_tokens && output_tokens >= max_tokens);
}

static struct tg_actions settle_call(struct tg_session *session, enum tg_outcome outcome, int64_t now_ms)
{
    struct tg_token_usage usage = {};

    if (session->server)
        usage = tg_pricing_compute_usage(session, outcome, now_ms);
    if (outcome == TG_COMPLETED && session->stored_response &&
        !(session->uses_session_cache && was_limited(session, usage.output)))
        session->call.result = session->result = tg_stored_response_encode(session->stored_response);
    g_clear_pointer(&session->stored_response, tg_stored_response_free);
    session->state = TG_SESSION_CLOSED;
    session->call.outcome = outcome;
    session->call.defer_commit = true;
    set_usage(session, usage);
    return tg_actions_send(TG_OP_SETTLE, TG_STEP_NONE);
}

static void start_recording(struct tg_session *session, const struct tg_response_head *head)
{
    session->stored_response = tg_stored_response_new();
    record_output(session, head->content_type, head->content_type_length);
    record_output(session, "", 1);
    for (int i = 0; i < TG_GRANT_HEADER_COUNT; i++)
        record_output(session, session->grant_headers[i], strlen(session->grant_headers[i]) + 1);
}

void tg_session_on_request_sent(struct tg_session *session, const void *address, size_t length)
{
    session->server = tg_stall_detector_find_server(&session->worker->stalls, address, length);
}

/* Whether `field`, which requests running usage from a server of `kind`, was set by the rewriter alone. */
static bool is_added_by_gateway(const struct tg_session *session, enum tg_server_kind kind,
                                enum tg_body_field field)
{
    return session->server_kind == kind && !session->reply.observe &&
           session->request.fields[field].kind != TG_TOKEN_TRUE;
}

/* An error body is free, and it can quote generated text. That of a 5xx also shows the server's internals. */
static void restrict_error_body(struct tg_session *session, const struct tg_response_head *head)
{
    if (head->status >= 500)
        session->json =
            tg_api_error_new("upstream_failed", "retry_later", TG_UNSET,
                             "the inference server returned status %d; nothing was charged", head->status);
    else if (head->content_length > TG_FREE_ERROR_MAX_BYTES)
        session->json = tg_api_error_new_invalid(
            "the inference server returned status %d, with an error of over %d bytes; nothing was charged",
            head->status, TG_FREE_ERROR_MAX_BYTES);
    else
        session->limits_error_body = true;
}

bool tg_session_on_error_data(struct tg_session *session, size_t length)
{
    session->response_bytes += length;
    return session->response_bytes <= TG_FREE_ERROR_MAX_BYTES;
}

struct tg_actions tg_session_on_response_head(struct tg_session *session, const struct tg_response_head *head,
                                              int64_t now_ms)
{
    const struct tg_request_parser *request = &session->request;

    if (head->from_server && !session->server)
        tg_session_on_request_sent(session, "", 0);
    if (head->from_server && head->status / 100 != 2 && !session->reply.observe)
        restrict_error_body(session, head);
    if (!head->from_server || head->status / 100 != 2)
        return settle_call(session, tg_api_is_rejection(head->status) ? TG_REJECTED : TG_FAILED, now_ms);
    bool has_stream_type = head->content_type_length >= strlen(EVENT_STREAM) &&
                           g_ascii_strncasecmp(head->content_type, EVENT_STREAM, strlen(EVENT_STREAM)) == 0;
    bool streamed = !head->is_encoded && (has_stream_type || request->stream);
    struct tg_request_params params = {
        .api = session->api,
        .prompt_count = request->prompt_count,
        .choice_count = request->choice_count,
        .max_tokens = session->call.max_tokens,
        .input_estimate = session->input_estimate,
        .include_usage = request->include_usage,
        .remove_progress = is_added_by_gateway(session, TG_SERVER_LLAMA_CPP, TG_BODY_RETURN_PROGRESS),
        .remove_running_usage = is_added_by_gateway(session, TG_SERVER_VLLM, TG_BODY_CONTINUOUS_USAGE),
        .hide_errors = !session->reply.observe,
        .detect_repetition = session->reply.stop_repetition && !session->reply.observe,
    };
    tg_response_filter_init(&session->response, &params, streamed);
    session->has_response = true;
    if (session->idempotency_key[0] && !head->is_encoded)
        start_recording(session, head);
    return (struct tg_actions){};
}

static void write_error_event(struct tg_session *session)
{
    const struct tg_response_parser *parser = &session->response.parser;
    bool is_free = tg_outcome_is_free(tg_outcome_from_response(session));
    g_autoptr(json_object) error =
        tg_api_error_new("upstream_failed", "retry_later", TG_UNSET,
                         "the inference server failed before the end of the stream; %s",
                         is_free ? "nothing was charged" : "the input and the output so far were charged");

    session->error_event_sent = true;
    tg_error_event_write(session->api, error, MAX(parser->sequence_number + 1, parser->document_count),
                         session->worker->output);
}

bool tg_session_on_response_data(struct tg_session *session, const char *data, size_t length, int64_t now_ms)
{
    const struct tg_response_parser *parser = &session->response.parser;
    GString *output = session->worker->output;
    size_t offset = output->len;

    session->server->output_at_ms = now_ms;
    session->response_bytes += length;
    tg_response_filter_feed(&session->response, data, length, output);
    tg_response_clock_update(&session->response_clock, parser, now_ms);
    if (!parser->streamed)
        g_string_append_len(output, data, length);
    if (session->response.error_hidden && !session->error_event_sent)
        write_error_event(session);
    record_client_output(session, offset);
    if (!session->call.first_token_ms && parser->text_event_count)
        session->call.first_token_ms = MAX(now_ms - session->admitted_at_ms, 1);
    return !session->response.stopped && !session->error_event_sent;
}

bool tg_session_on_response_end(struct tg_session *session, bool broken)
{
    const struct tg_response_parser *parser = &session->response.parser;
    size_t offset = session->worker->output->len;

    session->response_ended = true;
    tg_response_filter_finish(&session->response, session->worker->output);
    bool may_add_event = parser->streamed && parser->has_events && !session->reply.observe;
    bool lacks_error = session->response.error_hidden || (!parser->ended && !parser->failed);
    if (may_add_event && lacks_error && !session->error_event_sent)
        write_error_event(session);
    record_client_output(session, offset);
    return !broken || may_add_event;
}

struct tg_actions tg_session_on_output_sent(struct tg_session *session, int64_t now_ms)
{
    if (session->state != TG_SESSION_ADMITTED)
        return (struct tg_actions){};
    /* The model's slot is free now, however slowly the client reads. */
    if (session->response_ended || session->error_event_sent || session->response.parser.ended)
        return settle_call(session, tg_outcome_from_response(session), now_ms);
    if (count_unreported_events(session) >= PROGRESS_INTERVAL_EVENTS)
        return report_progress(session, now_ms);
    return (struct tg_actions){};
}

struct tg_actions tg_session_on_close(struct tg_session *session, const struct tg_request_close *close,
                                      int64_t now_ms)
{
    if (session->state != TG_SESSION_ADMITTED) {
        bool must_cancel = session->state == TG_SESSION_RESERVING && close->agent_request_sent;
        session->state = TG_SESSION_CLOSED;
        return must_cancel ? tg_actions_send(TG_OP_CANCEL, TG_STEP_NONE) : (struct tg_actions){};
    }
    /* An evicted backlog is the client's doing, and an evicted request body the gateway's. */
    bool client_aborted = session->memory.evicted ? session->has_response : close->client_aborted;
    enum tg_outcome outcome = tg_outcome_from_close(session, client_aborted, now_ms);
    size_t offset = session->worker->output->len;
    record_waiting(session, now_ms);
    if (session->has_response)
        tg_response_filter_finish(&session->response, session->worker->output);
    g_string_truncate(session->worker->output, offset);
    return settle_call(session, outcome, now_ms);
}
