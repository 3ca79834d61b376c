/* The gateway's session: one test for each way that a call is admitted, refused or settled. */
#include "tests/support/session_fixture.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define STREAM_REQUEST "{'model':'m','stream':true,'max_tokens':100,'messages':[{'content':'abcdefghijklm'}]}"
#define PLAIN_REQUEST "{'model':'m','max_tokens':100,'messages':[{'content':'abcdefghijklm'}]}"
#define IDENTITY "{'op':'identify','ok':true,'tenant':'t','key_id':'k'}"

static struct session_fixture fixture;
static struct tg_session *const session = &fixture.session;

static int set_up(void **)
{
    session_init(&fixture, session_worker_new());
    return 0;
}

static int tear_down(void **)
{
    session_send_close(&fixture, true);
    tg_session_clear(session);
    assert_int_equal(fixture.worker->memory.used_bytes, 0);
    session_worker_free(fixture.worker);
    return 0;
}

static void start_next_call(void)
{
    session_send_close(&fixture, false);
    tg_session_clear(session);
    g_string_truncate(fixture.worker->output, 0);
    session_init(&fixture, fixture.worker);
}

static enum tg_http_step send_request(const char *body)
{
    assert_int_equal(session_send_head(&fixture, strlen(body)), TG_STEP_READ_BODY);
    return session_send_body(&fixture, body);
}

static void admit_request(const char *body)
{
    assert_int_equal(send_request(body), TG_STEP_WAIT_FOR_AGENT);
    assert_int_equal(session_send_reply(&fixture, SESSION_GRANT), TG_STEP_FORWARD);
}

static void start_stream(void)
{
    admit_request(STREAM_REQUEST);
    session_send_response_head(&fixture, 200, "text/event-stream");
    session_send_data(&fixture, SESSION_TOKEN_EVENT SESSION_TOKEN_EVENT);
}

static void assert_sent(enum tg_op op)
{
    assert_true(fixture.actions.send_to_agent);
    assert_string_equal(tg_op_names[fixture.actions.op], tg_op_names[op]);
}

/* `expected` is "outcome input output". */
static void assert_settled(const char *expected)
{
    const struct tg_protocol_request *call = &session->call;
    g_autofree char *actual = g_strdup_printf("%s %ld %ld", tg_outcome_names[call->outcome],
                                              call->input_tokens, call->output_tokens);

    assert_int_equal(fixture.sent_count[TG_OP_SETTLE], 1);
    assert_string_equal(actual, expected);
}

static void assert_refused(const char *code)
{
    assert_int_equal(fixture.actions.step, TG_STEP_SEND_ERROR);
    assert_string_equal(tg_json_get_string(session->json, "code"), code);
}

static void a_stream_settles_at_the_server_usage_at_its_last_event(void **)
{
    start_stream();
    session_send_data(&fixture, SESSION_FINAL_EVENTS);
    assert_sent(TG_OP_SETTLE);
    session_send_close(&fixture, true);
    assert_settled("completed 9 2");
}

static void a_grant_changes_the_request_and_is_flagged_unless_observed(void **)
{
    g_autoptr(GString) text = g_string_new(NULL);
    struct tg_body_edits edits;

    send_request(PLAIN_REQUEST);
    session_send_reply(&fixture, "{'op':'reserve','ok':true,'model':'small','max_tokens':7}");
    tg_session_get_body_edits(session, &edits, text);
    assert_string_equal(text->str, "7\"small\"");
    assert_string_equal(session->grant_headers[TG_GRANT_CHANGED], "model, max_tokens");
    start_next_call();
    send_request(PLAIN_REQUEST);
    session_send_reply(&fixture, "{'op':'reserve','ok':true,'model':'small','max_tokens':7,'observe':true}");
    tg_session_get_body_edits(session, &edits, text);
    assert_int_equal(edits.count, 0);
    assert_true(session->forwards_api_key);
}

static void an_aborted_stream_pays_for_its_output(void **)
{
    start_stream();
    session_send_close(&fixture, true);
    assert_settled("aborted 5 2");
}

static void an_abort_without_a_stream_is_priced_by_time(void **)
{
    admit_request(PLAIN_REQUEST);
    fixture.now_ms += 2000;
    session_send_close(&fixture, true);
    assert_settled("aborted 5 40");
}

static void an_error_status_is_free_and_a_5xx_body_is_replaced(void **)
{
    static const struct {
        int status;
        enum tg_outcome outcome;
    } cases[] = {{400, TG_REJECTED}, {403, TG_REJECTED}, {404, TG_REJECTED}, {401, TG_FAILED},
                 {408, TG_FAILED},   {429, TG_FAILED},   {302, TG_FAILED},   {500, TG_FAILED}};

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        admit_request(PLAIN_REQUEST);
        session_send_response_head(&fixture, cases[i].status, "application/json");
        assert_sent(TG_OP_SETTLE);
        assert_int_equal(session->call.outcome, cases[i].outcome);
        assert_true(session->call.input_tokens > 0);
        assert_int_equal(session->json != NULL, cases[i].status >= 500);
        start_next_call();
    }
}

static void a_truncated_stream_is_interrupted_and_gets_an_error_event(void **)
{
    start_stream();
    assert_true(session_send_end(&fixture, true));
    assert_settled("interrupted 5 2");
    assert_non_null(
        strstr(fixture.worker->output->str, "\n\ndata: {\"error\":{\"code\":\"upstream_failed\""));
}

static void a_truncated_body_is_interrupted_and_left_unterminated(void **)
{
    admit_request(PLAIN_REQUEST);
    session_send_response_head(&fixture, 200, "application/json");
    session_send_data(&fixture, "{'choices':[{'message':{'content':'twenty bytes of text");
    assert_false(session_send_end(&fixture, true));
    assert_settled("interrupted 5 5");
}

static void a_tenant_cannot_make_a_server_look_hung(void **)
{
    for (int i = 0; i < 3; i++) {
        admit_request(i % 2 ? STREAM_REQUEST : PLAIN_REQUEST);
        fixture.now_ms += 5500;
        session_send_close(&fixture, true);
        assert_int_equal(session->call.outcome, TG_ABORTED);
        start_next_call();
    }
}

static void every_body_has_a_digest_whatever_its_headers(void **)
{
    send_request(PLAIN_REQUEST);
    g_autofree char *digest = g_strdup(session->call.digest);
    start_next_call();
    fixture.head.headers[TG_HEADER_RETRY_COUNT] = "1";
    send_request(PLAIN_REQUEST);
    assert_string_equal(session->call.digest, digest);
    start_next_call();
    send_request(STREAM_REQUEST);
    assert_string_not_equal(session->call.digest, digest);
}

static void many_small_bodies_wait_for_their_keys_to_be_checked(void **)
{
    g_autofree struct session_fixture *others = g_new(struct session_fixture, 64);

    for (int i = 0; i < 64; i++) {
        session_init(&others[i], fixture.worker);
        assert_int_equal(session_send_head(&others[i], TG_SMALL_BUFFER_BYTES), TG_STEP_READ_BODY);
    }
    assert_int_equal(session_send_head(&fixture, 2), TG_STEP_WAIT_FOR_AGENT);
    assert_true(session->call.precheck);
    for (int i = 0; i < 64; i++)
        tg_session_clear(&others[i].session);
    assert_int_equal(fixture.worker->anonymous_bytes, 0);
}

static void start_upload(struct session_fixture *upload, const char *tenant, size_t bytes)
{
    g_autofree char *identity = g_strdup_printf("{'op':'identify','ok':true,'tenant':'%s'}", tenant);
    g_autofree char *body = g_strnfill(bytes, ' ');

    session_send_head(upload, TG_UNSET);
    session_send_reply(upload, identity);
    tg_session_on_body_data(&upload->session, body, bytes);
}

/* `padding` spaces and then `json`, in chunks of `chunk_bytes`. The caller frees the result. */
static char *compute_digest(size_t padding, size_t chunk_bytes, const char *json)
{
    g_autofree char *spaces = g_strnfill(padding, ' ');

    start_next_call();
    start_upload(&fixture, "t", 0);
    for (size_t offset = 0; offset < padding; offset += chunk_bytes)
        tg_session_on_body_data(session, spaces, MIN(chunk_bytes, padding - offset));
    session_send_body(&fixture, json);
    assert_sent(TG_OP_RESERVE);
    return g_strdup(session->call.digest);
}

static void a_digest_does_not_depend_on_chunking_at_any_size(void **)
{
    static const size_t paddings[] = {100, TG_SMALL_BUFFER_BYTES - 7, TG_SMALL_BUFFER_BYTES - 6, 200000};

    for (size_t i = 0; i < G_N_ELEMENTS(paddings); i++) {
        g_autofree char *whole = compute_digest(paddings[i], paddings[i], "{'n':1}");
        g_autofree char *chunked = compute_digest(paddings[i], 999, "{'n':1}");
        g_autofree char *other = compute_digest(paddings[i], 999, "{'n':2}");
        assert_string_equal(chunked, whole);
        assert_string_not_equal(other, whole);
    }
}

static void full_memory_evicts_from_the_largest_tenant(void **)
{
    static const size_t sizes[] = {520000, 510000, 600000};
    g_autofree struct session_fixture *others = g_new(struct session_fixture, G_N_ELEMENTS(sizes));

    for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++) {
        session_init(&others[i], fixture.worker);
        start_upload(&others[i], (const char *[]){"a", "b", "c"}[i], sizes[i]);
    }
    assert_non_null(others[2].session.json);
    assert_false(others[0].session.memory.evicted);
    start_upload(&fixture, "t", 100000);
    assert_true(others[0].session.memory.evicted && !others[1].session.memory.evicted);
    session_record(&others[0], tg_session_on_evicted(&others[0].session));
    assert_int_equal(others[0].session.body.capacity, 0);
    assert_int_equal(session_send_body(&others[0], "{}"), TG_STEP_SEND_ERROR);
    assert_int_equal(session_send_body(&fixture, "{}"), TG_STEP_WAIT_FOR_AGENT);
    for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++)
        tg_session_clear(&others[i].session);
}

static void a_backlog_keeps_its_order_and_is_bounded(void **)
{
    GString *output = fixture.worker->output;
    size_t written = 0, read = 0;

    start_stream();
    do {
        g_string_truncate(output, 0);
        for (int i = 0; i < 3000; i++)
            g_string_append_c(output, (char)(written++ % 251));
        size_t length = MIN(tg_backlog_get_length(session), written < 500000 ? 2900 : 1000);
        for (size_t i = 0; i < length; i++)
            assert_int_equal((uint8_t)tg_backlog_get_data(session)[i], read++ % 251);
        if (length)
            tg_backlog_consume(session, length);
    } while (tg_backlog_append_output(session));
    assert_in_range(session->backlog.length, 1 << 20, (1 << 20) + 3000);
}

static void progress_is_sent_for_new_output_a_reconnect_or_an_expiring_hold(void **)
{
    start_stream();
    assert_true(tg_session_on_timer(session, false, fixture.now_ms).send_to_agent);
    assert_int_equal(session->call.output_tokens, 2);
    assert_false(tg_session_on_timer(session, false, fixture.now_ms + 1000).send_to_agent);
    assert_true(tg_session_on_timer(session, true, fixture.now_ms + 2000).send_to_agent);
    assert_true(tg_session_on_timer(session, false, fixture.now_ms + 17000).send_to_agent);
}

static void a_stop_reply_terminates_the_stream(void **)
{
    start_stream();
    assert_int_equal(session_send_reply(&fixture, "{'op':'progress','ok':true}"), TG_STEP_NONE);
    assert_int_equal(
        session_send_reply(&fixture, "{'op':'progress','ok':true,'stop':true,'code':'budget_exceeded'}"),
        TG_STEP_END_STREAM);
    assert_non_null(strstr(fixture.worker->output->str, "\"stopped\":\"budget_exceeded\""));
    session_send_close(&fixture, false);
    assert_settled("completed 5 2");
}

static void a_reserve_that_times_out_or_is_abandoned_is_cancelled(void **)
{
    send_request(PLAIN_REQUEST);
    session_send_timeout(&fixture, false);
    assert_refused("unavailable");
    assert_sent(TG_OP_CANCEL);
    assert_true(session->call.refused_at > 0);
    start_next_call();
    send_request(PLAIN_REQUEST);
    session_send_close(&fixture, true);
    assert_sent(TG_OP_CANCEL);
    assert_int_equal(session->call.refused_at, 0);
}

static void fail_open_forwards_a_valid_request_only(void **)
{
    session->options.fail_open = true;
    send_request(PLAIN_REQUEST);
    assert_int_equal(session_send_timeout(&fixture, true), TG_STEP_FORWARD);
    assert_sent(TG_OP_CANCEL);
    assert_false(session->forwards_api_key);
    start_next_call();
    session->options.fail_open = true;
    session_send_head(&fixture, TG_UNSET);
    assert_int_equal(session_send_timeout(&fixture, true), TG_STEP_READ_BODY);
    session_send_body(&fixture, "{'n':'2'}");
    assert_refused("invalid_request");
}

static void an_invalid_request_passes_only_in_observe_mode(void **)
{
    send_request("nonsense");
    assert_sent(TG_OP_IDENTIFY);
    session_send_reply(&fixture, IDENTITY);
    assert_refused("invalid_request");
    start_next_call();
    send_request("nonsense");
    assert_int_equal(session_send_reply(&fixture, "{'op':'identify','ok':true,'observe':true}"),
                     TG_STEP_FORWARD);
    assert_int_equal(session->state, TG_SESSION_UNMETERED);
}

static void a_large_body_needs_a_tenant_and_fits_the_memory_limit(void **)
{
    g_autofree char *body = g_strnfill(fixture.worker->memory.limit_bytes + 1, ' ');

    assert_int_equal(session_send_head(&fixture, TG_UNSET), TG_STEP_WAIT_FOR_AGENT);
    session_send_reply(&fixture, "{'op':'identify','ok':false,'error':{'code':'unknown_tenant'}}");
    assert_refused("unknown_tenant");
    start_next_call();
    session_send_head(&fixture, TG_UNSET);
    assert_int_equal(session_send_reply(&fixture, IDENTITY), TG_STEP_READ_BODY);
    session_send_body(&fixture, body);
    assert_refused("request_too_large");
}

static void a_stored_response_is_replayed(void **)
{
    fixture.head.headers[TG_HEADER_IDEMPOTENCY_KEY] = "once";
    start_stream();
    session_send_data(&fixture, SESSION_FINAL_EVENTS);
    g_autofree char *output = g_strdup(fixture.worker->output->str);
    g_autofree char *reply =
        g_strdup_printf("{'op':'reserve','ok':false,'error':{'code':'duplicate_completed'},'result':'%s'}",
                        session->call.result);
    start_next_call();
    send_request(STREAM_REQUEST);
    assert_int_equal(session_send_reply(&fixture, reply), TG_STEP_SEND_REPLAY);
    assert_string_equal(session->replay.body, output);
    assert_string_equal(session->replay.content_type, "text/event-stream");
    assert_string_equal(session->replay.headers[TG_GRANT_MAX_TOKENS], "100");
}

static void a_session_cache_miss_reserves_again_under_a_new_id(void **)
{
    fixture.head.headers[TG_HEADER_CACHE] = "session";
    fixture.head.headers[TG_HEADER_SESSION] = "s";
    send_request(PLAIN_REQUEST);
    g_autofree char *first_id = g_strdup(session->call.call);
    assert_string_not_equal(session->call.idempotency_key, "");
    session_send_reply(&fixture, "{'op':'reserve','ok':false,'error':{'code':'duplicate_in_flight'}}");
    assert_sent(TG_OP_RESERVE);
    assert_string_not_equal(session->call.call, first_id);
    assert_string_equal(session->call.idempotency_key, "");
}

#define SESSION_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SESSION_TEST(a_stream_settles_at_the_server_usage_at_its_last_event),
        SESSION_TEST(a_grant_changes_the_request_and_is_flagged_unless_observed),
        SESSION_TEST(an_aborted_stream_pays_for_its_output),
        SESSION_TEST(an_abort_without_a_stream_is_priced_by_time),
        SESSION_TEST(an_error_status_is_free_and_a_5xx_body_is_replaced),
        SESSION_TEST(a_truncated_stream_is_interrupted_and_gets_an_error_event),
        SESSION_TEST(a_truncated_body_is_interrupted_and_left_unterminated),
        SESSION_TEST(a_tenant_cannot_make_a_server_look_hung),
        SESSION_TEST(every_body_has_a_digest_whatever_its_headers),
        SESSION_TEST(many_small_bodies_wait_for_their_keys_to_be_checked),
        SESSION_TEST(a_digest_does_not_depend_on_chunking_at_any_size),
        SESSION_TEST(full_memory_evicts_from_the_largest_tenant),
        SESSION_TEST(a_backlog_keeps_its_order_and_is_bounded),
        SESSION_TEST(progress_is_sent_for_new_output_a_reconnect_or_an_expiring_hold),
        SESSION_TEST(a_stop_reply_terminates_the_stream),
        SESSION_TEST(a_reserve_that_times_out_or_is_abandoned_is_cancelled),
        SESSION_TEST(fail_open_forwards_a_valid_request_only),
        SESSION_TEST(an_invalid_request_passes_only_in_observe_mode),
        SESSION_TEST(a_large_body_needs_a_tenant_and_fits_the_memory_limit),
        SESSION_TEST(a_stored_response_is_replayed),
        SESSION_TEST(a_session_cache_miss_reserves_again_under_a_new_id),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
