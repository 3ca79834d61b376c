/* The control protocol's encoders and parsers, on both sides, with valid and corrupt lines. */
#include "agent/metering/reply_writer.h"
#include "agent/metering/request_parser.h"
#include "lib/protocol/reply.h"
#include "tests/support/admission_fixture.h"

#include <errno.h>

static const char valid[] =
    "{\"op\":\"reserve\",\"call\":\"c\\\"\\\\\\u00e9\",\"tenant\":\"t\",\"model\":\"m\",\"input_tokens\":12,"
    "\"max_tokens\":5.0,\"n\":2,\"budget\":{\"calls\":3},\"client\":\"[::1]:80\",\"finite\":true,"
    "\"outcome\":\"failed\",\"result\":[1,{\"a\":null}] ,\"later\":{\"x\":1},\"task\":null}";

/* The refusal of `line` if it is invalid, and otherwise a grant that echoes its fields. */
static json_object *build_reply(const char *line, size_t length)
{
    g_autoptr(GString) out = g_string_new(NULL);
    g_autofree char *response = NULL;
    struct tg_parsed_request parsed;
    struct tg_admission_result result;

    tg_admission_result_init(&result, NULL);

    if (tg_parse_request(line, length, &parsed, &result.refusal)) {
        result.labels = parsed.request.labels;
        result.stored_response = response =
            g_utf8_make_valid(parsed.request.result.text ?: "null", parsed.request.result.length ?: 4);
        result.max_tokens = parsed.request.max_tokens;
    }
    tg_reply_write_result(out, "reserve", &result, tg_reply_write_reservation);
    assert_true(out->str[out->len - 1] == '\n' && g_utf8_validate(out->str, out->len, NULL));
    return json_tokener_parse(out->str);
}

static void strings_round_trip_through_request_and_reply(void **)
{
    g_autoptr(json_object) reply = build_reply(valid, strlen(valid));

    assert_string_equal(tg_json_get_string(reply, "call"), "c\"\\é");
    assert_int_equal(tg_json_get_int(reply, "max_tokens"), 5);
    assert_string_equal(tg_json_get_string(reply, "result"), "[ 1, { \"a\": null } ]");
}

static void an_invalid_line_is_refused_with_the_field_name(void **)
{
    static const struct {
        const char *line, *dimension;
    } cases[] = {
        {"{\"call\":\"a\"", "line"},
        {"[]", "line"},
        {"null", "line"},
        {"{} {}", "line"},
        {"{\"c\\u0061ll\":[{}]}", "call"},
        {"{\"call\":7}", "call"},
        {"{\"tenant\":\"a\\u0000b\"}", "tenant"},
        {"{\"task\":\"\xff\"}", "task"},
        {"{\"input_tokens\":-1}", "input_tokens"},
        {"{\"input_tokens\":\"5\"}", "input_tokens"},
        {"{\"input_tokens\":1.5}", "input_tokens"},
        {"{\"input_tokens\":18446744073709551617}", "input_tokens"},
        {"{\"input_tokens\":1e400}", "input_tokens"},
        {"{\"input_tokens\":NaN}", "line"},
        {"{\"input_tokens\":1,\"cached_tokens\":2}", "cached_tokens"},
        {"{\"outcome\":\"done\"}", "outcome"},
        {"{\"client\":\"10.0.0.1\"}", "client"},
        {"{\"budget\":{\"token\":5}}", "budget"},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_autoptr(json_object) reply = build_reply(cases[i].line, strlen(cases[i].line));

        assert_string_equal(tg_json_get_string(json_object_object_get(reply, "error"), "dimension")
                                ?: cases[i].line,
                            cases[i].dimension);
    }
}

static void a_mutated_line_gets_one_valid_reply(void **)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(3);
    int granted = 0;

    for (int round = 0; round < 30000; round++) {
        size_t length =
            g_rand_int_range(rng, 0, 8) ? sizeof(valid) - 1 : (size_t)g_rand_int_range(rng, 1, sizeof(valid));
        g_autofree char *line = g_memdup2(valid, length);

        for (int changes = g_rand_int_range(rng, 1, 4); changes > 0; changes--)
            line[g_rand_int_range(rng, 0, length)] =
                g_rand_boolean(rng) ? g_rand_int(rng) : (guint32)valid[g_rand_int_range(rng, 0, length)];

        g_autoptr(json_object) reply = build_reply(line, length);

        assert_non_null(reply);
        granted += tg_json_get_int(reply, "ok");
    }
    assert_in_range(granted, 1000, 29000);
}

static void the_agent_parses_every_field_that_the_encoder_writes(void **)
{
    struct tg_protocol_request request = {
        .call = "c\"1",
        .api_key = "key",
        .client = "192.0.2.1:5",
        .server = "192.0.2.2:80",
        .model = "m",
        .traceparent = "01-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01-\xff",
        .result = "a\nb",
        .input_tokens = INT64_MAX,
        .output_tokens = 7,
        .max_tokens = 0,
        .retry = 2,
        .n = 3,
        .first_token_ms = 9,
        .budget = {4, TG_UNSET, 0},
        .outcome = TG_INTERRUPTED,
        .proxied = true,
        .requires_max_tokens = true,
        .defer_commit = true,
    };
    g_autoptr(GString) line = g_string_new(NULL);
    struct tg_parsed_request parsed;
    const struct tg_request *got = &parsed.request;
    struct tg_refusal refusal;

    tg_protocol_encode(TG_OP_RESERVE, &request, line);
    assert_true(tg_parse_request(line->str, line->len - 1, &parsed, &refusal));
    assert_string_equal(got->labels.call, request.call);
    assert_string_equal(parsed.api_key, "key");
    assert_true(parsed.client.port == 5 && parsed.server.port == 80 && parsed.proxied &&
                got->requires_max_tokens);
    assert_true(got->tokens.input == TG_TOKENS_MAX && got->tokens.output == TG_UNSET && got->max_tokens == 0);
    assert_true(got->budget.calls == 4 && got->budget.tokens == TG_UNSET && got->budget.depth == 0);
    assert_true(got->retry == 2 && got->choice_count == 3 && got->trace_parent.span[0] == 0xb7);

    request.tenant = "t";
    request.admitted_at = 1000;
    tg_protocol_encode(TG_OP_SETTLE, &request, g_string_truncate(line, 0));
    assert_true(tg_parse_request(line->str, line->len - 1, &parsed, &refusal));
    assert_null(parsed.api_key);
    assert_true(got->admitted_at == 1000 && got->tokens.output == 7 && got->first_token_ms == 9);
    assert_true(got->outcome == TG_INTERRUPTED && parsed.defer_commit);
    assert_memory_equal(got->result.text, "\"a\\nb\"", got->result.length);
}

static void the_reply_parser_ignores_unknown_members(void **)
{
    static const char line[] =
        "{\"op\":\"reserve\",\"call\":null,\"ok\":true,\"model\":\"a\\\"b\",\"later\":{\"stop\":true},"
        "\"limits\":{\"tokens\":{\"remaining\":7}},\"budget\":{\"task\":{\"calls\":2}}}";
    static const char refusal[] = "{\"op\":\"later\",\"ok\":false,\"error\":{\"code\":\"later\"}}";
    struct tg_protocol_reply reply;

    assert_int_equal(tg_protocol_parse_reply(&reply, line, strlen(line)), 0);
    assert_true(reply.ok && !reply.stop && !reply.call[0] && reply.max_tokens == TG_UNSET);
    assert_string_equal(reply.model, "a\"b");
    assert_int_equal(reply.tokens.remaining, 7);
    assert_int_equal(reply.requests.remaining, TG_UNSET);

    g_autofree char *budget = tg_protocol_reply_dup_budget(&reply);

    assert_string_equal(budget, "{\"task\":{\"calls\":2}}");
    assert_int_equal(tg_protocol_parse_reply(&reply, line, strlen(line) - 1), -EPROTO);
    assert_int_equal(tg_protocol_parse_reply(&reply, refusal, strlen(refusal)), 0);
    assert_true(reply.op == TG_OP_COUNT && reply.code == TG_FORBIDDEN);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strings_round_trip_through_request_and_reply),
        cmocka_unit_test(an_invalid_line_is_refused_with_the_field_name),
        cmocka_unit_test(a_mutated_line_gets_one_valid_reply),
        cmocka_unit_test(the_agent_parses_every_field_that_the_encoder_writes),
        cmocka_unit_test(the_reply_parser_ignores_unknown_members),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
