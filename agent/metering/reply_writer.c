#include "agent/metering/reply_writer.h"

static void write_int_unless(GString *out, const char *key, int64_t value, int64_t absent)
{
    if (value != absent)
        tg_json_int(out, key, value);
}

void tg_reply_open(GString *out, const char *op, const char *call, bool ok)
{
    tg_json_open(out, NULL, '{');
    tg_json_string(out, "op", op);
    tg_json_string(out, "call", call);
    tg_json_bool(out, "ok", ok);
}

static void write_error(GString *out, const struct tg_refusal *refusal)
{
    tg_json_open(out, "error", '{');
    tg_json_string(out, "code", tg_code_names[refusal->code]);
    tg_json_string(out, "scope", tg_scope_names[refusal->scope]);
    tg_json_string(out, "dimension", refusal->dimension);
    write_int_unless(out, "retry_after_ms", refusal->retry_after_ms, 0);
    write_int_unless(out, "queue_position", refusal->queue_position, 0);
    write_int_unless(out, "expected_wait_ms", refusal->expected_wait_ms, 0);
    tg_json_string(out, "suggestion", refusal->suggestion);
    tg_json_message(out, "message", refusal->message);
    tg_json_close(out, '}');
}

void tg_reply_write_refusal(GString *out, const char *op, const char *call, const struct tg_refusal *refusal)
{
    tg_reply_open(out, op, call, false);
    write_error(out, refusal);
    tg_json_end_line(out);
}

static void write_rate_limit(GString *out, const char *key, const struct tg_rate_limit_status *status)
{
    if (status->limit == TG_UNSET)
        return;
    tg_json_open(out, key, '{');
    tg_json_int(out, "limit", status->limit);
    tg_json_int(out, "remaining", status->remaining);
    tg_json_int(out, "reset_ms", status->reset_ms);
    tg_json_close(out, '}');
}

static void write_rate_limits(GString *out, const struct tg_admission_result *result)
{
    if (result->requests.limit == TG_UNSET && result->tokens.limit == TG_UNSET)
        return;
    tg_json_open(out, "limits", '{');
    write_rate_limit(out, "requests", &result->requests);
    write_rate_limit(out, "tokens", &result->tokens);
    tg_json_close(out, '}');
}

static void write_budget(GString *out, const char *key, struct tg_budget_limits remaining)
{
    if (!tg_budget_has_limit(remaining))
        return;
    tg_json_open(out, key, '{');
    write_int_unless(out, "calls", remaining.calls, TG_UNSET);
    write_int_unless(out, "tokens", remaining.tokens, TG_UNSET);
    write_int_unless(out, "depth", remaining.depth, TG_UNSET);
    tg_json_close(out, '}');
}

void tg_reply_write_identity(GString *out, const struct tg_admission_result *result)
{
    tg_json_string_if(out, "tenant", result->labels.tenant);
    tg_json_string_if(out, "key_id", result->labels.key_id);
    tg_json_flag_if(out, "observe", result->observe);
    tg_json_string_if(out, "digest_key", result->digest_key);
}

void tg_reply_write_reservation(GString *out, const struct tg_admission_result *result)
{
    tg_reply_write_identity(out, result);
    tg_json_string_if(out, "model", result->labels.model);
    write_int_unless(out, "max_tokens", result->max_tokens, TG_UNSET);
    tg_json_int(out, "held", result->held);
    tg_json_int(out, "admitted_at", result->admitted_at);
    tg_json_string_if(out, "type", result->labels.type);

    tg_json_string_if(out, "lowered_by", result->lowered_by);
    tg_json_string_if(out, "rerouted_by", result->rerouted_by);
    tg_json_string_if(out, "requested_model", result->labels.requested_model);
    tg_json_flag_if(out, "stop_repetition", result->stop_repetition);
    write_rate_limits(out, result);
}

void tg_reply_write_progress(GString *out, const struct tg_admission_result *result)
{
    tg_json_bool(out, "stop", result->stop);
    tg_json_string_if(out, "code", result->stop ? tg_code_names[result->stop] : NULL);
}

void tg_reply_write_charge(GString *out, const struct tg_admission_result *result)
{
    tg_json_int(out, "charged", result->charged);
    tg_json_flag_if(out, "repeated", result->repeated);
}

void tg_reply_write_result(GString *out, const char *op, const struct tg_admission_result *result,
                           tg_reply_body_writer *write_body)
{
    tg_reply_open(out, op, result->labels.call, result->refusal.code == TG_OK);
    if (result->refusal.code == TG_OK) {
        write_body(out, result);
    } else {
        write_error(out, &result->refusal);
        tg_json_string_if(out, "tenant", result->labels.tenant);
        write_rate_limits(out, result);
    }
    if (result->stored_response)
        tg_json_raw(out, "result", result->stored_response);
    if (tg_budget_has_limit(result->session) || tg_budget_has_limit(result->task)) {
        tg_json_open(out, "budget", '{');
        write_budget(out, "task", result->task);
        write_budget(out, "session", result->session);
        tg_json_close(out, '}');
    }
    tg_json_end_line(out);
}
