/* The token estimator, and the usage of calls that end without a final count. Servers' responses are
 * scripted. */
#include "gateway/meter/call_usage.h"
#include "gateway/meter/response_filter.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define STREAM ",\"stream\":true"
#define ROLE_EVENT "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"}}]}\n\n"

#define assert_near(actual, expected, percent)                                                               \
    assert_in_range(actual, (expected) * (100 - (percent)) / 100, (expected) * (100 + (percent)) / 100)

static struct fixture {
    struct tg_estimator estimator;
    struct tg_request_parser request;
    struct tg_response_filter response;
    struct tg_response_clock clock;
    struct tg_call_observation call;
    int64_t now_ms;
    char prompt[1 << 20];
} fixture;

static int reset_fixture(void **)
{
    tg_estimator_clear(&fixture.estimator);
    fixture.now_ms = 1;
    return 0;
}

/* `length` bytes of random characters from `alphabet`. Prompts with the same `seed` share a prefix. */
static char *make_prompt(const char *alphabet, int seed, size_t length)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(seed);

    for (size_t i = 0; i < length; i++)
        fixture.prompt[i] = alphabet[g_rand_int_range(rng, 0, strlen(alphabet))];
    fixture.prompt[length] = '\0';
    return fixture.prompt;
}

static char *make_prose(int seed, size_t length)
{
    return make_prompt("etaoin ", seed, length);
}

static char *make_digits(int seed, size_t length)
{
    return make_prompt("0123456789", seed, length);
}

/* Returns the input estimate for the hold. */
static int64_t start_call(const char *caller, const char *prompt, const char *fields)
{
    g_autofree char *body = g_strdup_printf("{\"messages\":[{\"content\":\"%s\"}]%s}", prompt, fields);
    struct tg_error err;

    tg_request_parser_init(&fixture.request, TG_API_CHAT, NULL);
    assert_int_equal(tg_request_parser_feed(&fixture.request, body, strlen(body), &err), 0);
    assert_int_equal(tg_request_parser_finish(&fixture.request, &err), 0);
    fixture.clock = (struct tg_response_clock){};
    fixture.call =
        (struct tg_call_observation){.key = tg_estimator_make_key(0, fixture.request.model, caller),
                                     .request = &fixture.request,
                                     .clock = &fixture.clock,
                                     .max_tokens = fixture.request.max_tokens,
                                     .started_at_ms = fixture.now_ms};
    return tg_estimate_input(&fixture.estimator, fixture.call.key, &fixture.request.input);
}

[[gnu::format(printf, 2, 3)]] static void receive(int64_t after_ms, const char *format, ...)
{
    struct tg_request_params params = {TG_API_CHAT, 1, fixture.request.choice_count,
                                       .max_tokens = fixture.request.max_tokens};
    g_autoptr(GString) data = g_string_new(NULL), output = g_string_new(NULL);
    va_list args;

    va_start(args, format);
    g_string_vprintf(data, format, args);
    va_end(args);
    if (!fixture.call.response)
        tg_response_filter_init(&fixture.response, &params, fixture.request.stream);
    fixture.call.response = &fixture.response.parser;
    fixture.now_ms += after_ms;
    tg_response_filter_feed(&fixture.response, data->str, data->len, output);
    tg_response_clock_update(&fixture.clock, fixture.call.response, fixture.now_ms);
}

static void receive_text(int event_count, const char *text)
{
    for (int i = 0; i < event_count; i++)
        receive(10, "data: {\"choices\":[{\"delta\":{\"content\":\"%s\"}}]}\n\n", text);
}

static struct tg_token_usage end_call(int64_t after_ms, enum tg_outcome outcome)
{
    g_autoptr(GString) output = g_string_new(NULL);

    fixture.call.outcome = outcome;
    fixture.call.ended_at_ms = fixture.now_ms += after_ms;
    if (fixture.call.response)
        tg_response_filter_finish(&fixture.response, output);

    struct tg_token_usage usage = tg_call_usage_compute(&fixture.estimator, &fixture.call);

    if (fixture.call.response)
        tg_response_filter_clear(&fixture.response);
    return usage;
}

/* A call that is not streamed, to a server that generates 100 tokens a second. */
static void complete_call(const char *caller, const char *prompt, int input, int cached, int output)
{
    start_call(caller, prompt, "");
    receive(10L * output,
            "{\"usage\":{\"prompt_tokens\":%d,\"completion_tokens\":%d,\"prompt_tokens_details\":{\"cached_"
            "tokens\":%d}}}",
            input, output, cached);
    assert_false(end_call(0, TG_COMPLETED).estimated);
}

static struct tg_token_usage abort_call(const char *caller, const char *prompt, const char *fields,
                                        int after_ms)
{
    start_call(caller, prompt, fields);
    return end_call(after_ms, TG_ABORTED);
}

static void a_hold_is_sized_only_by_the_callers_own_calls_to_the_model(void **)
{
    assert_near(start_call("a", make_prose(1, 6000), ""), 1500, 1);
    complete_call("a", make_prose(2, 3000), 1000, 0, 1);
    assert_near(start_call("a", make_prose(1, 6000), ""), 2000, 1);
    assert_near(start_call("a", make_prose(1, 6000), ",\"model\":\"other\""), 1500, 1);
    assert_near(start_call("b", make_prose(1, 6000), ""), 1500, 1);
    complete_call("b", make_prose(3, 3000), 3000, 0, 1);
    assert_near(start_call("a", make_prose(1, 6000), ""), 2000, 1);
}

static void template_overhead_does_not_skew_bytes_per_token(void **)
{
    complete_call("a", make_prose(1, 20), 65, 0, 1);
    assert_int_equal(start_call("a", make_prose(2, 20), ""), 65);
    assert_in_range(start_call("a", make_prose(3, 400000), ""), 100055, 100065);
}

static void digits_and_prose_are_learned_separately(void **)
{
    complete_call("a", make_prose(1, 4000), 900, 0, 1);
    for (int seed = 2; seed < 30; seed++)
        complete_call("a", make_digits(seed, 4000), 4000, 0, 1);
    assert_near(abort_call("a", make_prose(30, 8000), "", 1).input, 1800, 2);
    assert_near(abort_call("a", make_digits(31, 6000), "", 1).input, 6000, 2);
}

static void a_new_caller_is_priced_by_a_median_that_one_caller_cannot_raise(void **)
{
    complete_call("honest", make_prose(1, 3000), 1000, 0, 100);
    for (int seed = 2; seed < 30; seed++)
        complete_call("dense", make_prose(seed, 3000), 3000, 0, 1);

    struct tg_token_usage usage = abort_call("new", make_prose(30, 6000), ",\"model\":\"invented\"", 2500);

    assert_near(usage.input, 2000, 1);
    assert_near(usage.output, 250, 3);
}

static void invented_model_names_evict_no_other_caller(void **)
{
    complete_call("a", make_prose(1, 3000), 1000, 0, 1);
    for (int i = 0; i < 4 * TG_ESTIMATOR_CALLER_SLOTS; i++) {
        g_autofree char *model = g_strdup_printf("%d", i);

        tg_estimator_add_sample(&fixture.estimator, tg_estimator_make_key(0, model, "b"),
                                TG_STAT_TEMPLATE_TOKENS, 1, 1);
    }
    assert_near(start_call("a", make_prose(2, 6000), ""), 2000, 1);
}

static void an_abort_gets_the_count_and_the_cache_discount_of_its_prefix(void **)
{
    complete_call("a", make_prose(1, 32000), 8000, 0, 1);
    assert_int_equal(abort_call("a", make_prose(1, 32000), "", 1).cached, 8000);

    struct tg_token_usage extended = abort_call("a", make_prose(1, 40000), "", 1);
    char *edited = make_prose(1, 32000);

    assert_near(extended.input, 10000, 1);
    assert_near(extended.cached, 8000, 1);
    edited[16000] = 'x';
    assert_near(abort_call("a", edited, "", 1).cached, 4000, 1);
    edited[0] = 'x';
    assert_int_equal(abort_call("a", edited, "", 1).cached, 0);
    assert_int_equal(abort_call("b", make_prose(1, 32000), "", 1).cached, 0);
    assert_int_equal(abort_call("a", make_prose(1, 32000), ",\"tools\":[{\"type\":\"function\"}]", 1).cached,
                     0);
    fixture.now_ms += 6 * 60 * 1000;
    assert_int_equal(abort_call("a", make_prose(1, 32000), "", 1).cached, 0);
}

static void a_server_that_does_not_cache_gives_aborts_no_discount(void **)
{
    complete_call("a", make_prose(1, 32000), 8000, 0, 1);
    complete_call("a", make_prose(1, 32000), 8000, 0, 1);
    assert_int_equal(abort_call("a", make_prose(1, 32000), "", 1).cached, 0);
}

static void an_unstreamed_abort_is_priced_by_the_clock_up_to_max_tokens(void **)
{
    assert_int_equal(abort_call("a", "hi", "", 2500).output, 50);
    complete_call("a", "hi", 5, 0, 100);
    assert_near(abort_call("a", "hi", "", 2500).output, 250, 1);
    assert_int_equal(abort_call("a", "hi", ",\"max_tokens\":70,\"n\":2", 2500).output, 140);
}

static void output_that_is_generated_but_not_sent_is_charged(void **)
{
    complete_call("a", "hi", 5, 0, 100);
    start_call("a", "hi", STREAM);
    receive(50, ROLE_EVENT);
    for (int i = 0; i < 60; i++)
        receive(500, ": keep-alive\n\n");
    receive_text(52, " the");
    assert_near(end_call(5, TG_ABORTED).output, 3052, 1);

    start_call("a", "hi", STREAM);
    receive(50, ROLE_EVENT);
    assert_near(end_call(10000, TG_ABORTED).output, 1000, 1);
}

static void a_wait_before_the_first_event_or_before_a_failure_is_not_output(void **)
{
    complete_call("a", "hi", 5, 0, 100);
    start_call("a", "hi", STREAM);
    receive(20000, ROLE_EVENT);
    receive_text(9, " the");
    assert_int_equal(end_call(30000, TG_INTERRUPTED).output, 9);
}

static void an_event_may_hold_several_tokens(void **)
{
    start_call("a", "hi", STREAM);
    receive_text(1000, " like that");
    assert_near(end_call(5, TG_ABORTED).output, 2500, 1);

    start_call("a", "hi", STREAM);
    receive_text(100, " a b");
    receive(1, "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":200}}\n\ndata: "
               "[DONE]\n\n");
    end_call(0, TG_COMPLETED);
    start_call("a", "hi", STREAM);
    receive_text(1000, " a b");
    assert_near(end_call(5, TG_ABORTED).output, 2000, 1);
}

static void running_usage_is_charged_with_the_discount_that_it_omits(void **)
{
    complete_call("a", make_prose(1, 32000), 8000, 0, 1);
    start_call("a", make_prose(1, 32000), STREAM);
    receive(50, ROLE_EVENT);
    receive(30000, "data: {\"choices\":[{\"delta\":{\"content\":\"x\"},\"stop_reason\":null}],"
                   "\"usage\":{\"prompt_tokens\":8000,\"completion_tokens\":3052}}\n\n");

    struct tg_token_usage usage = end_call(5, TG_ABORTED);

    assert_int_equal(usage.input, 8000);
    assert_int_equal(usage.cached, 8000);
    assert_int_equal(usage.output, 3052);
    assert_int_equal(tg_estimator_get_server_kind(&fixture.estimator, tg_estimator_make_key(0, "new", "b")),
                     TG_SERVER_VLLM);
    assert_int_equal(tg_estimator_get_server_kind(&fixture.estimator, tg_estimator_make_key(1, "", "a")),
                     TG_SERVER_UNKNOWN);
}

#define FIXTURE_TEST(test) cmocka_unit_test_setup(test, reset_fixture)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_hold_is_sized_only_by_the_callers_own_calls_to_the_model),
        FIXTURE_TEST(template_overhead_does_not_skew_bytes_per_token),
        FIXTURE_TEST(digits_and_prose_are_learned_separately),
        FIXTURE_TEST(a_new_caller_is_priced_by_a_median_that_one_caller_cannot_raise),
        FIXTURE_TEST(invented_model_names_evict_no_other_caller),
        FIXTURE_TEST(an_abort_gets_the_count_and_the_cache_discount_of_its_prefix),
        FIXTURE_TEST(a_server_that_does_not_cache_gives_aborts_no_discount),
        FIXTURE_TEST(an_unstreamed_abort_is_priced_by_the_clock_up_to_max_tokens),
        FIXTURE_TEST(output_that_is_generated_but_not_sent_is_charged),
        FIXTURE_TEST(a_wait_before_the_first_event_or_before_a_failure_is_not_output),
        FIXTURE_TEST(an_event_may_hold_several_tokens),
        FIXTURE_TEST(running_usage_is_charged_with_the_discount_that_it_omits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
