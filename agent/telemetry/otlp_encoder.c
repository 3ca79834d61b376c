#include "agent/telemetry/otlp_encoder.h"

#include "agent/admission/call.h"
#include "lib/base/version.h"

#include <sodium.h>

#define KIND_SERVER 2
#define STATUS_ERROR 2
#define TRACE_SIZE 16
#define SPAN_SIZE 8

static void add_id(GString *out, const char *key, const void *bytes, size_t size)
{
    char hex[2 * TRACE_SIZE + 1];

    tg_json_string(out, key, sodium_bin2hex(hex, sizeof(hex), bytes, size));
}

/* OTLP/JSON encodes 64-bit integers as strings. */
static void add_int64(GString *out, const char *key, int64_t value)
{
    tg_json_int(out, key, value);

    size_t digits = out->len;

    while (out->str[digits - 1] != ':')
        digits--;
    g_string_append_c(g_string_insert_c(out, digits, '"'), '"');
}

static GString *open_attribute(GString *out, const char *key)
{
    tg_json_open(out, NULL, '{');
    tg_json_string(out, "key", key);
    tg_json_open(out, "value", '{');
    return out;
}

static void add_string_attribute(GString *out, const char *key, const char *value)
{
    if (!value)
        return;
    tg_json_string(open_attribute(out, key), "stringValue", value);
    g_string_append(out, "}}");
}

static void add_int_attribute(GString *out, const char *key, int64_t value)
{
    if (value == TG_UNSET)
        return;
    add_int64(open_attribute(out, key), "intValue", value);
    g_string_append(out, "}}");
}

static void add_bool_attribute(GString *out, const char *key, bool value)
{
    if (value)
        g_string_append(open_attribute(out, key), "\"boolValue\":true}}");
}

static bool parse_trace_id(const char *text, void *trace)
{
    return text && strlen(text) == 2 * (size_t)TRACE_SIZE &&
           sodium_hex2bin(trace, TRACE_SIZE, text, strlen(text), NULL, NULL, NULL) == 0 &&
           !sodium_is_zero(trace, TRACE_SIZE);
}

/* Ids are keyed hashes of names, so that without a `traceparent` a task is still one trace, and a sub-call is
 * the child of its parent. */
static void add_ids(GString *out, const struct tg_admission *admission, const struct tg_call_event *event)
{
    const struct tg_call *call = event->call;
    const union tg_labels *labels = &call->labels;
    const struct tg_traceparent *parent = &call->trace_parent;
    struct tg_call_id trace, span = call->id;

    /* A call that was not charged may be retried under the same id, and needs a distinct span id. */
    if (event->type != TG_EVENT_CALL_CHARGED)
        span.halves[1] ^= event->now.mono;
    add_id(out, "spanId", &span.halves[1], SPAN_SIZE);
    if (!sodium_is_zero(parent->span, SPAN_SIZE)) {
        add_id(out, "traceId", parent->trace, TRACE_SIZE);
        add_id(out, "parentSpanId", parent->span, SPAN_SIZE);
        return;
    }
    if (!parse_trace_id(labels->trace, &trace))
        trace = tg_admission_hash_name(admission, labels->tenant, 'T', labels->trace ?: labels->task ?: labels->call);
    add_id(out, "traceId", &trace, TRACE_SIZE);
    if (labels->parent && (labels->trace || labels->task)) {
        span = tg_admission_hash_name(admission, labels->tenant, TG_HASH_CALL, labels->parent);
        add_id(out, "parentSpanId", &span.halves[1], SPAN_SIZE);
    }
}

static void add_times(GString *out, const struct tg_call_event *event)
{
    const struct tg_call *call = event->call;
    tg_time end = tg_read_clock(CLOCK_REALTIME), arrived = call->queued_at ?: call->started_at;
    tg_time start = arrived ? end - (event->now.mono - arrived) : end;

    /* It was admitted before a restart. */
    if (!arrived && event->type == TG_EVENT_CALL_CHARGED)
        start = MIN(event->total->admitted_at, end / TG_MILLISECOND) * TG_MILLISECOND;
    add_int64(out, "startTimeUnixNano", start);
    add_int64(out, "endTimeUnixNano", end);
}

static void add_request(GString *out, const struct tg_call *call, tg_time now)
{
    add_string_attribute(out, "tollgate.call", call->labels.call);
    add_string_attribute(out, "tollgate.tenant", call->labels.tenant);
    add_string_attribute(out, "tollgate.type", call->labels.type);
    add_string_attribute(out, "tollgate.session", call->labels.session);
    add_string_attribute(out, "tollgate.task", call->labels.task);
    add_string_attribute(out, "tollgate.parent", call->labels.parent);
    add_string_attribute(out, "gen_ai.request.model", call->labels.model);
    add_int_attribute(out, "gen_ai.request.max_tokens", call->max_tokens);
    add_string_attribute(out, "tollgate.lowered_by", call->reservation.lowered_by);
    add_string_attribute(out, "tollgate.rerouted_by", call->reservation.rerouted_by);
    if (call->queued_at)
        add_int_attribute(out, "tollgate.queue_ms",
                          ((call->started_at ?: now) - call->queued_at) / TG_MILLISECOND);
}

static void add_charge(GString *out, const struct tg_call *call, const struct tg_ledger_entry *total)
{
    add_string_attribute(out, "gen_ai.response.model", total->labels.model);
    add_int_attribute(out, "gen_ai.usage.input_tokens", total->tokens.input);
    add_int_attribute(out, "gen_ai.usage.output_tokens", total->tokens.output);
    add_int_attribute(out, "tollgate.cached_tokens", total->tokens.cached ?: TG_UNSET);
    add_int_attribute(out, "tollgate.cost", total->cost);
    add_int_attribute(out, "tollgate.charged", total->charged);
    add_int_attribute(out, "tollgate.first_token_ms", call->first_token_ms);
    add_bool_attribute(out, "tollgate.estimated", total->estimated);
    add_bool_attribute(out, "tollgate.provisional", total->provisional);
}

bool tg_event_ends_span(const struct tg_call_event *event)
{
    if (event->type == TG_EVENT_CALL_REFUSED)
        return !event->call->account->observed;
    return event->type == TG_EVENT_CALL_CANCELLED ||
           (event->type == TG_EVENT_CALL_CHARGED && !event->total->correction);
}

void tg_span_write(GString *out, const struct tg_admission *admission, const struct tg_call_event *event)
{
    const struct tg_call *call = event->call;
    const struct tg_refusal *refusal = event->type == TG_EVENT_CALL_REFUSED ? event->refusal : NULL;
    const struct tg_ledger_entry *total = event->type == TG_EVENT_CALL_CHARGED ? event->total : NULL;
    const char *operation = strcmp(call->labels.type, "embedding") == 0 ? "embeddings" : "chat";
    const char *outcome = total ? tg_outcome_names[total->outcome] : refusal ? "refused" : "cancelled";
    const char *error = refusal ? tg_code_names[refusal->code]
                        : total && total->outcome != TG_COMPLETED && total->outcome != TG_ABORTED ? outcome
                                                                                                  : NULL;
    g_autofree char *name =
        g_strjoin(" ", operation, call->reservation.model ? call->reservation.model->name : NULL, NULL);

    tg_json_open(out, NULL, '{');
    add_ids(out, admission, event);
    tg_json_string(out, "name", name);
    tg_json_int(out, "kind", KIND_SERVER);
    add_times(out, event);
    tg_json_open(out, "attributes", '[');
    add_string_attribute(out, "gen_ai.operation.name", operation);
    add_string_attribute(out, "tollgate.outcome", outcome);
    add_string_attribute(out, "error.type", error);
    add_request(out, call, event->now.mono);
    if (total)
        add_charge(out, call, total);
    if (refusal) {
        add_string_attribute(out, "tollgate.scope", tg_scope_names[refusal->scope]);
        add_string_attribute(out, "tollgate.dimension", refusal->dimension);
    }
    tg_json_close(out, ']');
    if (error)
        tg_json_raw(out, "status", "{\"code\":" G_STRINGIFY(STATUS_ERROR) "}");
    tg_json_close(out, '}');
}

void tg_span_open_request(GString *out, const char *host_name)
{
    g_string_append(out, "{\"resourceSpans\":[{\"resource\":{\"attributes\":[");
    add_string_attribute(out, "service.name", "tollgate");
    add_string_attribute(out, "service.version", TG_VERSION);
    add_string_attribute(out, "host.name", host_name);
    g_string_append(out, "]},\"scopeSpans\":[{\"scope\":{\"name\":\"tollgated\"},\"spans\":[");
}

void tg_span_close_request(GString *out)
{
    g_string_append(out, "]}]}]}");
}
