#include "lib/protocol/request.h"

#include "lib/json/writer.h"
#include "lib/protocol/traceparent.h"

const char *const tg_op_names[TG_OP_COUNT] = {
    [TG_OP_RESERVE] = "reserve",     [TG_OP_SETTLE] = "settle",     [TG_OP_PROGRESS] = "progress",
    [TG_OP_CANCEL] = "cancel",       [TG_OP_IDENTIFY] = "identify", [TG_OP_USAGE] = "usage",
    [TG_OP_STATEMENT] = "statement", [TG_OP_PING] = "ping",
};

static void write_string(GString *out, const char *key, const char *value)
{
    if (value && *value)
        tg_json_string(out, key, value);
}

static void write_int(GString *out, const char *key, int64_t value)
{
    if (value != TG_UNSET)
        tg_json_int(out, key, value);
}

static void write_nonzero(GString *out, const char *key, int64_t value)
{
    write_int(out, key, value ?: TG_UNSET);
}

static void write_labels(GString *out, const struct tg_protocol_request *request)
{
    write_string(out, "key_id", request->key_id);
    write_string(out, "model", request->model);
    write_string(out, "type", request->type);
    write_string(out, "session", request->session);
    write_string(out, "task", request->task);
    write_string(out, "parent", request->parent);
    write_string(out, "trace", request->trace);
    /* A later version of the header may end in arbitrary bytes, which must not invalidate the line. */
    if (tg_traceparent_parse(request->traceparent, &(struct tg_traceparent){}))
        tg_json_bytes(out, "traceparent", request->traceparent, TG_TRACEPARENT_LENGTH);
    write_string(out, "idempotency_key", request->idempotency_key);
    write_string(out, "digest", request->digest);
    write_int(out, "retry", request->retry);
    if (request->budget.calls == TG_UNSET && request->budget.tokens == TG_UNSET &&
        request->budget.depth == TG_UNSET)
        return;
    tg_json_open(out, "budget", '{');
    write_int(out, "calls", request->budget.calls);
    write_int(out, "tokens", request->budget.tokens);
    write_int(out, "depth", request->budget.depth);
    tg_json_close(out, '}');
}

static void write_connection(GString *out, const struct tg_protocol_request *request)
{
    write_string(out, "server", request->server);
    tg_json_flag_if(out, "proxied", request->proxied);
    write_string(out, "peer", request->peer);
    write_nonzero(out, "connection", request->connection_id);
    tg_json_flag_if(out, "forwarded", request->forwarded);
}

/* Progress and settle repeat the fields of the reserve, because a restarted agent has lost the hold. */
static void write_call(GString *out, enum tg_op op, const struct tg_protocol_request *request)
{
    write_labels(out, request);
    write_int(out, "input_tokens", MIN(request->input_tokens, TG_TOKENS_MAX));
    write_nonzero(out, "cached_tokens", MIN(request->cached_tokens, TG_TOKENS_MAX));
    tg_json_flag_if(out, "estimated", request->estimated);
    if (op != TG_OP_SETTLE) {
        write_int(out, "max_tokens", request->max_tokens);
        write_nonzero(out, "n", request->n == 1 ? 0 : request->n);
        write_nonzero(out, "ttl_ms", request->ttl_ms == TG_TTL_DEFAULT_MS ? 0 : request->ttl_ms);
    }
    if (op == TG_OP_RESERVE) {
        tg_json_flag_if(out, "finite", request->requires_max_tokens);
        write_connection(out, request);
    } else {
        write_int(out, "output_tokens", MIN(request->output_tokens, TG_TOKENS_MAX));
        write_nonzero(out, "first_token_ms", request->first_token_ms);
    }
    if (op == TG_OP_SETTLE) {
        write_string(out, "outcome",
                     request->outcome == TG_COMPLETED ? NULL : tg_outcome_names[request->outcome]);
        write_string(out, "result", request->result);
        tg_json_flag_if(out, "patient", request->defer_commit);
    }
}

void tg_protocol_encode(enum tg_op op, const struct tg_protocol_request *request, GString *out)
{
    tg_json_open(out, NULL, '{');
    tg_json_string(out, "op", tg_op_names[op]);
    write_string(out, "call", request->call);
    write_string(out, "tenant", request->tenant);
    if (request->admitted_at > 0) {
        tg_json_int(out, "admitted_at", request->admitted_at);
    } else {
        write_string(out, "api_key", request->api_key);
        write_string(out, "client", request->client);
    }
    if (op == TG_OP_RESERVE || op == TG_OP_PROGRESS || op == TG_OP_SETTLE) {
        write_call(out, op, request);
    } else if (op == TG_OP_CANCEL && request->refused_at > 0) {
        tg_json_int(out, "refused_at", request->refused_at);
        write_string(out, "model", request->model);
    } else if (op == TG_OP_IDENTIFY && request->precheck) {
        tg_json_bool(out, "precheck", true);
        write_labels(out, request);
        write_connection(out, request);
    } else if (op == TG_OP_PING) {
        write_string(out, "owner", request->owner);
    }
    tg_json_end_line(out);
}
