/* The response filter and token usage. The recordings are from llama-server with the tiny model. */
#include "tests/support/meter_oracle.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define RECORDINGS "tests/fuzz/seeds/response/"
#define ESTIMATE 17

/* Tests write ' for ". */
#define WORD                                                                                                 \
    "data: {'id':'c','choices':[{'index':0,'delta':{'content':' "                                            \
    "word'},'finish_reason':null}],'usage':null}\n\n"
#define FINISH "data: {'choices':[{'index':0,'delta':{},'finish_reason':'stop'}]}\n\n"
#define USAGE "data: {'choices':[],'usage':{'prompt_tokens':9,'completion_tokens':2}}\n\n"
#define DONE "data: [DONE]\n\n"

static struct tg_request_params make_params(enum tg_api api, int64_t choices, int64_t max_tokens)
{
    return (struct tg_request_params){api, 1, choices, max_tokens, .input_estimate = ESTIMATE};
}

static char *to_json(const char *text)
{
    return g_strdelimit(g_strdup(text), "'", '"');
}

/* `expected` is "input cached output", then whichever of "estimated", "truncated" and "failed" apply. */
static void assert_usage(struct tg_request_params params, const char *text, const char *expected)
{
    g_autofree char *data = to_json(text);
    size_t length = strlen(data);

    /* The Content-Type must make no difference. */
    for (int streamed = 0; streamed <= 1; streamed++) {
        struct oracle_response actual = oracle_filter_response(&params, streamed, data, length, 1, 1);
        g_autofree char *summary =
            g_strdup_printf("%ld %ld %ld%s%s%s", actual.count.input, actual.count.cached, actual.count.output,
                            actual.count.estimated ? " estimated" : "", actual.ended ? "" : " truncated",
                            actual.failed ? " failed" : "");

        g_string_free(actual.out, TRUE);
        assert_string_equal(summary, expected);
        for (size_t split = 0; split <= length; split += streamed == (data[0] != '{') ? 1 : 37)
            oracle_check_response(&params, streamed, data, length, split, length);
    }
}

static void assert_recording(const char *name, struct tg_request_params params, const char *expected)
{
    g_autofree char *path = g_strconcat(RECORDINGS, name, NULL), *data = NULL;

    assert_true(g_file_get_contents(path, &data, NULL, NULL));
    assert_usage(params, data, expected);
}

static void recordings_give_the_server_usage_for_any_chunking(void **)
{
    assert_recording("chat.json", make_params(TG_API_CHAT, 1, 3), "60 0 3");
    assert_recording("chat.sse", make_params(TG_API_CHAT, 1, 3), "60 0 3");
    assert_recording("responses.json", make_params(TG_API_RESPONSES, 1, 3), "54 0 3");
    assert_recording("responses.sse", make_params(TG_API_RESPONSES, 1, 3), "54 0 3");
    assert_recording("messages.json", make_params(TG_API_MESSAGES, 1, 3), "60 59 3");
    assert_recording("messages.sse", make_params(TG_API_MESSAGES, 1, 3), "60 59 3");
}

static void usage_for_one_choice_is_extended_to_all(void **)
{
    struct tg_request_params batch = {TG_API_COMPLETIONS, 2, 2, 3, .input_estimate = ESTIMATE};

    assert_recording("chat-three.json", make_params(TG_API_CHAT, 3, 3), "60 0 9");
    assert_recording("chat-three.sse", make_params(TG_API_CHAT, 3, 3), "60 0 9");
    assert_recording("completions-batch.sse", batch, "15 0 6");
    assert_recording("completions-batch.json", batch, "17 0 6 estimated");
    assert_usage(
        make_params(TG_API_COMPLETIONS, 2, 50),
        "{'choices':[{'text':'abcd','finish_reason':'stop'},{'text':'abcdabcd','finish_reason':'stop'}],"
        "'usage':{'prompt_tokens':5,'completion_tokens':2},'timings':{}}",
        "5 0 6 estimated");
}

static void usage_for_all_choices_is_used_as_is(void **)
{
    assert_usage(
        make_params(TG_API_COMPLETIONS, 2, 50),
        "{'choices':[{'text':'a','finish_reason':'stop'},{'text':'b','finish_reason':'stop'}],"
        "'usage':{'prompt_tokens':5,'completion_tokens':2,'prompt_tokens_details':{'cached_tokens':4}}}",
        "5 4 2");
}

static void later_counts_replace_earlier_ones_field_by_field(void **)
{
    assert_usage(
        make_params(TG_API_MESSAGES, 1, 99),
        "event: message_start\r\ndata: {'type':'message_start','message':{'usage':{'input_tokens':10,"
        "'cache_read_input_tokens':20,'cache_creation_input_tokens':5,'output_tokens':1}}}\r\n\r\n"
        ": a comment\n\n"
        "data:{'type':'message_delta','usage':{'output_tokens':4}}\n\n"
        "data: {'type':'message_delta',\ndata: 'usage':{'input_tokens':null,'output_tokens':7}}\n\n"
        "data: {'type':'message_stop'}",
        "35 20 7");
}

static void usage_in_generated_text_is_not_usage(void **)
{
    assert_usage(make_params(TG_API_MESSAGES, 1, 99),
                 "{'usage':{'input_tokens':3,'output_tokens':8},'content':[{'input':{'usage':{'output_tokens'"
                 ":1},'error':{}}}]}",
                 "3 0 8");
}

static void missing_usage_is_an_estimate(void **)
{
    struct tg_request_params chat = make_params(TG_API_CHAT, 1, TG_UNSET);

    assert_usage(chat, WORD WORD FINISH DONE, "17 0 2 estimated");
    assert_usage(
        chat, WORD WORD FINISH "data: {'choices':[],'usage':{'prompt_tokens':0,'completion_tokens':0}}\n\n",
        "17 0 2 estimated");
    assert_usage(chat,
                 "data: {'choices':[{'delta':{'tool_calls':[{'function':{'arguments':'twenty bytes of "
                 "text'}}]}}]}\n\n" DONE,
                 "17 0 5 estimated");
    assert_usage(chat, "{'choices':[{'message':{'content':'twenty bytes of text'}}]}", "17 0 5 estimated");
    assert_usage(chat, "{not JSON, and twenty}", "17 0 6 estimated");
    assert_usage(make_params(TG_API_CHAT, 1, 3),
                 "{'choices':[{'message':{'content':'twenty bytes of text'}}]}", "17 0 3 estimated");
    assert_usage(make_params(TG_API_EMBEDDINGS, 1, 0), "{'data':[{'embedding':[0.5,-1e-3]}]}",
                 "17 0 0 estimated");
    assert_usage(make_params(TG_API_EMBEDDINGS, 1, 0), "{'data':[],'usage':{'prompt_tokens':5}}", "5 0 0");
}

static void errors_and_truncation_are_detected(void **)
{
    struct tg_request_params chat = make_params(TG_API_CHAT, 1, 99);

    assert_usage(chat, WORD WORD, "17 0 2 estimated truncated");
    assert_usage(chat, "{'choices':[{'message':{'content':'four", "17 0 1 estimated truncated");
    assert_usage(chat, WORD "data: {'error':{'message':'no memory'}}\n\n" DONE, "17 0 1 estimated failed");
    assert_usage(chat, WORD "data: {'id':'\\u12\n\n", "17 0 2 estimated truncated");
    assert_usage(chat, WORD "error: {}\n\n", "17 0 1 estimated truncated failed");
    assert_usage(chat, "{'error':null,'usage':{'prompt_tokens':1,'completion_tokens':1}}", "1 0 1");
}

static void assert_forwarded(struct tg_request_params params, const char *text, const char *expected)
{
    g_autofree char *data = to_json(text), *expected_json = to_json(expected);
    g_autoptr(GString) out = oracle_filter_response(&params, true, data, strlen(data), 7, 7).out;

    assert_string_equal(out->str, expected_json);
}

static void only_an_unrequested_usage_event_is_removed(void **)
{
    static const char mixed[] =
        "data: {'choices':[{'finish_reason':'stop'}],'usage':{'prompt_tokens':1}}\n\n";
    struct tg_request_params chat = make_params(TG_API_CHAT, 1, 99);

    assert_forwarded(chat, WORD FINISH USAGE DONE, WORD FINISH DONE);
    assert_forwarded(chat, mixed, mixed);
    chat.include_usage = true;
    assert_forwarded(chat, WORD FINISH USAGE DONE, WORD FINISH USAGE DONE);
}

static char *replace_newlines(const char *text, const char *line_ending)
{
    g_auto(GStrv) lines = g_strsplit(text, "\n", -1);

    return g_strjoinv(line_ending, lines);
}

static void every_sse_framing_is_parsed(void **)
{
    static const char *const line_endings[] = {"\n", "\r", "\r\n"};
    struct tg_request_params chat = make_params(TG_API_CHAT, 1, 99);

#define HEAD "\xef\xbb\xbf" WORD ": ping\n\nid: 7\nretry: 5\nunknown\ndata\n\n" FINISH
    for (size_t i = 0; i < G_N_ELEMENTS(line_endings); i++) {
        g_autofree char *stream = replace_newlines(
            HEAD
            "data:{'choices':[],\n: ping\ndata:'usage':{'prompt_tokens':9,'completion_tokens':2}}\n\n" DONE,
            line_endings[i]);
        g_autofree char *expected = replace_newlines(HEAD DONE, line_endings[i]);

        assert_usage(chat, stream, "9 0 2");
        assert_forwarded(chat, stream, expected);
    }
    assert_usage(chat, "\xef\xbb\xbf" USAGE DONE, "9 0 2");
    assert_usage(chat, WORD "event: error\ndata: {'message':'no memory'}\n\n",
                 "17 0 1 estimated truncated failed");
    assert_usage(chat, DONE WORD WORD, "17 0 2 estimated");
}

static void a_body_that_is_not_events_is_forwarded_and_charged(void **)
{
    static const char body[] =
        "\xef\xbb\xbf\n {'choices':[],\n\n'usage':{'prompt_tokens':9,'completion_tokens':2}}";
    struct tg_request_params chat = make_params(TG_API_CHAT, 1, 99);

    assert_usage(chat, body, "9 0 2");
    assert_forwarded(chat, body, body);
    assert_usage(chat, "twenty bytes of text", "17 0 5 estimated");
    assert_forwarded(chat, "twenty bytes of text", "twenty bytes of text");
}

static void usage_outside_the_usual_fields_is_counted(void **)
{
    struct tg_request_params chat = make_params(TG_API_CHAT, 1, TG_UNSET);

    assert_usage(chat,
                 WORD
                 "data: {'choices':[{'finish_reason':'stop'}],'x_groq':{'id':'r','usage':{'prompt_tokens':50,"
                 "'completion_tokens':400}}}\n\n" DONE,
                 "50 0 400");
    assert_usage(
        chat,
        WORD "data: {'choices':[{'finish_reason':'stop','usage':{'prompt_tokens':50,'completion_tokens':400,"
             "'cached_tokens':8}}]}\n\n" DONE,
        "50 8 400");
    assert_usage(chat, "{'usage':{'prompt_tokens':50,'completion_tokens':4,'num_cached_tokens':32}}",
                 "50 32 4");
    assert_usage(chat, "{'usage':{'prompt_tokens':50,'completion_tokens':4,'total_tokens':954}}", "50 0 904");
    assert_usage(chat, "{'usage':{'prompt_tokens':50,'total_tokens':60}}", "50 0 10");
    assert_usage(
        chat,
        "{'usage':{'prompt_tokens':5,'cache_read_input_tokens':45,'completion_tokens':4,'total_tokens':54}}",
        "50 45 4");
    assert_usage(
        chat,
        "{'usage':{'prompt_tokens':50,'cache_read_input_tokens':45,'completion_tokens':4,'total_tokens':54}}",
        "50 45 4");
    assert_usage(chat, "{'choices':[{'text':'a'}],'timings':{'cache_n':45,'prompt_n':5,'predicted_n':4}}",
                 "50 45 4");
    assert_usage(make_params(TG_API_EMBEDDINGS, 1, 0), "{'data':[],'usage':{'total_tokens':5}}", "5 0 0");
    assert_usage(
        make_params(TG_API_MESSAGES, 1, 99),
        "data: {'type':'message_start','message':{'usage':{'input_tokens':100,'output_tokens':1}}}\n\n"
        "data: {'type':'message_delta','usage':{'input_tokens':200,'output_tokens':8,'iterations':["
        "{'type':'compaction','input_tokens':100,'cache_read_input_tokens':50000,'output_tokens':130},"
        "{'type':'message','input_tokens':200,'output_tokens':8}]}}\n\n"
        "data: {'type':'message_stop'}\n\n",
        "50300 50000 138");
}

#define CHOICE(index) "data: {'choices':[{'index':" #index ",'delta':{'content':'a'}}]"
#define TIMINGS(index, output)                                                                               \
    CHOICE(index) ",'timings':{'cache_n':40,'prompt_n':10,'predicted_n':" #output "}}\n\n"
#define RUNNING(index, output)                                                                               \
    CHOICE(index) ",'usage':{'prompt_tokens':50,'completion_tokens':" #output "}}\n\n"
#define PROGRESS(processed)                                                                                  \
    "data: "                                                                                                 \
    "{'choices':[{'delta':{'role':'assistant'}}],'prompt_progress':{'total':50,'cache':5,'processed'"        \
    ":" #processed "},'timings':{'cache_n':1,'prompt_n':1,'predicted_n':700}}\n\n"

static void running_usage_counts_an_unfinished_stream(void **)
{
    struct tg_request_params one = make_params(TG_API_CHAT, 1, 99), two = make_params(TG_API_CHAT, 2, 99);

    two.remove_running_usage = true;
    assert_usage(one, PROGRESS(5) TIMINGS(0, 1) TIMINGS(0, 30), "50 40 30 truncated");
    assert_usage(one, RUNNING(0, 1) RUNNING(0, 30), "50 0 30 truncated");
    assert_usage(two, TIMINGS(0, 1) TIMINGS(1, 7) TIMINGS(0, 30), "50 40 37 truncated");
    assert_usage(two, RUNNING(0, 1) RUNNING(1, 7) RUNNING(0, 30), "50 0 37 truncated");
    assert_usage(two, RUNNING(0, 1) RUNNING(1, 7) USAGE DONE, "9 0 2");
    assert_usage(one, TIMINGS(0, 1) WORD WORD, "50 40 3 estimated truncated");
}

static void reports_that_only_the_gateway_requested_are_removed(void **)
{
    static const char stream[] = PROGRESS(5) PROGRESS(35) PROGRESS(50) "id: 1\r\n" RUNNING(0, 1) USAGE DONE;
    struct tg_request_params params = make_params(TG_API_CHAT, 1, 99);
    g_autofree char *data = to_json(stream);
    g_autoptr(GString) out = g_string_new(NULL);
    struct tg_response_filter filter;

    params.include_usage = true;
    assert_forwarded(params, stream, stream);
    params.remove_progress = params.remove_running_usage = true;
    assert_forwarded(params, stream, "id: 1\r\n" CHOICE(0) ",'usage':null}\n\n" USAGE DONE);
    tg_response_filter_init(&filter, &params, true);
    tg_response_filter_feed(&filter, data, strlen(data), out);
    assert_memory_equal(&filter.parser.prefill, (&(struct tg_prefill_progress){50, 5, 50, 30}),
                        sizeof(filter.parser.prefill));
    assert_true(filter.parser.has_running_usage && !filter.parser.has_cached);
    tg_response_filter_clear(&filter);
}

static void a_server_error_is_hidden_and_the_output_ends_between_events(void **)
{
    static const char rejection[] =
        "data: {'error':{'status_code':400,'failed_generation':'twenty bytes of text'}}\n\n";
    struct tg_request_params chat = make_params(TG_API_CHAT, 1, 99);
    g_autofree char *text = g_strnfill(2 * TG_RESPONSE_MAX_BUFFERED, 'x');
    g_autofree char *large_error = g_strconcat(WORD "data: {'error':{'message':'", text, "'}}\n\n", NULL);
    g_autofree char *large_event = g_strconcat("data: {'choices':[{'text':'", text, NULL);
    g_autofree char *large_event_ended = g_strconcat(large_event, "\n\n", NULL);

    chat.hide_errors = true;
    assert_forwarded(chat, WORD "data: {'error':{'code':500,'message':'text'}}\n\n" WORD DONE, WORD);
    assert_forwarded(chat, WORD "event: response.failed\ndata: {}\n\n", WORD);
    assert_forwarded(chat, large_error, WORD);
    assert_forwarded(chat, rejection, rejection);
    assert_usage(chat, rejection, "17 0 5 estimated truncated failed");
    assert_forwarded(chat, WORD "data: {'choices':[{'te", WORD);
    assert_forwarded(chat, WORD "event: mess", WORD);
    assert_forwarded(chat, WORD "data: [DONE]", WORD DONE);
    assert_forwarded(chat, large_event, large_event_ended);

    static const char plain_error[] = "event: error\ndata: the model crashed\n\n";
    struct oracle_response actual =
        oracle_filter_response(&chat, true, plain_error, strlen(plain_error), 7, 7);

    assert_true(actual.failed && actual.out->len == 0 && actual.count.output == 0);
    g_string_free(actual.out, TRUE);
}

static void a_large_event_is_not_buffered(void **)
{
    struct tg_request_params params = make_params(TG_API_CHAT, 1, TG_UNSET);
    g_autofree char *head = to_json("data: {'choices':[{'delta':{'content':'"), *text = g_strnfill(4096, 'x');
    g_autoptr(GString) out = g_string_new(NULL);
    struct tg_response_filter response;

    tg_response_filter_init(&response, &params, true);
    tg_response_filter_feed(&response, head, strlen(head), out);
    for (int i = 0; i < 1000; i++)
        tg_response_filter_feed(&response, text, 4096, out);
    assert_int_equal(out->len, strlen(head) + 4096000);
    assert_true(response.buffer->allocated_len <= 2 * TG_RESPONSE_MAX_BUFFERED);
    tg_response_filter_clear(&response);
}

static void a_stop_waits_for_the_end_of_an_event(void **)
{
    struct tg_request_params params = make_params(TG_API_CHAT, 1, TG_UNSET);
    g_autofree char *data = to_json(WORD WORD WORD);
    g_autoptr(GString) out = g_string_new(NULL);
    struct tg_response_filter response;
    size_t event = strlen(WORD);

    tg_response_filter_init(&response, &params, true);
    tg_response_filter_feed(&response, data, event + 9, out);
    tg_response_filter_stop(&response, "quota_exceeded", out);
    assert_int_equal(out->len, event);
    tg_response_filter_feed(&response, data + event + 9, 2 * event - 9, out);
    assert_true(response.stopped && response.parser.ended);
    assert_memory_equal(out->str, data, 2 * event);
    assert_string_equal(
        g_strdelimit(out->str + 2 * event, "\"", '\''),
        "data: {'id':'c','object':'chat.completion.chunk','created':0,'model':'',"
        "'tollgate':{'stopped':'quota_exceeded'},'choices':[{'index':0,'delta':{},'logprobs':null,"
        "'finish_reason':'length'}]}\n\n" DONE);
    assert_int_equal(tg_token_usage_compute(&response.parser).output, 2);
    tg_response_filter_clear(&response);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(recordings_give_the_server_usage_for_any_chunking),
        cmocka_unit_test(usage_for_one_choice_is_extended_to_all),
        cmocka_unit_test(usage_for_all_choices_is_used_as_is),
        cmocka_unit_test(later_counts_replace_earlier_ones_field_by_field),
        cmocka_unit_test(usage_in_generated_text_is_not_usage),
        cmocka_unit_test(missing_usage_is_an_estimate),
        cmocka_unit_test(errors_and_truncation_are_detected),
        cmocka_unit_test(only_an_unrequested_usage_event_is_removed),
        cmocka_unit_test(every_sse_framing_is_parsed),
        cmocka_unit_test(a_body_that_is_not_events_is_forwarded_and_charged),
        cmocka_unit_test(usage_outside_the_usual_fields_is_counted),
        cmocka_unit_test(running_usage_counts_an_unfinished_stream),
        cmocka_unit_test(reports_that_only_the_gateway_requested_are_removed),
        cmocka_unit_test(a_server_error_is_hidden_and_the_output_ends_between_events),
        cmocka_unit_test(a_large_event_is_not_buffered),
        cmocka_unit_test(a_stop_waits_for_the_end_of_an_event),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
