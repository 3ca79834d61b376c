/* The backend metrics parser, `traceparent` parsing, and call metrics. */
#include "agent/backend/metrics_parser.h"
#include "agent/telemetry/call_metrics.h"
#include "lib/protocol/traceparent.h"
#include "tests/support/admission_fixture.h"

/* Returns "running waiting cache memory", with " full" if the cache is full; or the error message. */
static const char *parse_metrics(const char *text)
{
    static struct tg_error err;
    struct tg_backend_metrics metrics;

    if (tg_backend_metrics_parse(text, &metrics, &err) == 0)
        g_snprintf(err.text, sizeof(err.text), "%ld %ld %g %g%s", metrics.load.running, metrics.load.waiting,
                   metrics.cache_usage, metrics.memory_bytes, metrics.load.cache_full ? " full" : "");
    return err.text;
}

static const char *parse_seed(const char *name)
{
    g_autofree char *path = g_build_filename("tests/fuzz/seeds/metrics_parser", name, NULL), *text = NULL;

    assert_true(g_file_get_contents(path, &text, NULL, NULL));
    return parse_metrics(text);
}

static void test_parses_each_servers_metrics(void **)
{
    assert_string_equal(parse_seed("vllm"), "64 12 0.75 1.5e+09");
    assert_string_equal(parse_seed("sglang"), "16 3 0.97 nan full");
    assert_string_equal(parse_seed("llama"), "2 1 1 nan");
    assert_string_equal(parse_metrics(" sglang_num_running_reqs {a=\"} 9\\\"\",} 2 1700000000\r\n\r\n"
                                      "sglang_token_usage NaN\r\nsglang_num_queue_reqs\t1e1"),
                        "2 10 nan nan");
}

static void test_rejects_invalid_queue_metrics(void **)
{
    static const char *const suffixes[] = {"",      " NaN", " +Inf", " -1",
                                           " 1e10", " 3x",  "\n3",   "{a=\"b} 3\n\"} 3"};

    for (size_t i = 0; i < G_N_ELEMENTS(suffixes); i++) {
        g_autofree char *metrics =
            g_strconcat("vllm:num_requests_running 1\nvllm:num_requests_waiting", suffixes[i], NULL);

        assert_string_equal(parse_metrics(metrics), "vllm:num_requests_waiting is not a count of calls");
    }
    assert_non_null(strstr(parse_metrics("<html>"), "no queue"));
    assert_non_null(strstr(parse_metrics("llamacpp:requests_deferred 9\n"), "no queue"));
}

#define TRACE "0af7651916cd43dd8448eb211c80319c"
#define SPAN "b7ad6b7169203331"

static bool is_accepted(const char *header)
{
    struct tg_traceparent parent = {};

    tg_traceparent_parse(header, &parent);
    return parent.trace[15] == 0x9c || parent.span[0] == 0xb7;
}

static void test_ignores_malformed_traceparent(void **)
{
    assert_true(is_accepted("00-" TRACE "-" SPAN "-01"));
    assert_true(is_accepted("01-" TRACE "-" SPAN "-00-more"));
    assert_false(is_accepted("00-" TRACE "-" SPAN "-01-more"));
    assert_false(is_accepted("ff-" TRACE "-" SPAN "-01"));
    assert_false(is_accepted("00-" TRACE "-" SPAN));
    assert_false(is_accepted("00-" TRACE "-0000000000000000-01"));
    assert_false(is_accepted("00-00000000000000000000000000000000-" SPAN "-01"));
    assert_false(is_accepted("00-" TRACE "0-" SPAN "-01"));
    assert_false(is_accepted(NULL));
}

static void test_counts_task_when_idle_or_evicted(void **)
{
    struct tg_call_metrics *metrics = tg_call_metrics_new(fixture.admission, fixture.policy);

    for (int i = 0; i < 4; i++) {
        settle("a%d task=long%s", i, i ? " parent=a0" : "");
        advance_and_expire(4 * MINUTE_MS);
        tg_call_metrics_expire_tasks(metrics, fixture.now.mono);
    }
    assert_int_equal(metrics->subcalls.count, 0);
    advance_and_expire(MINUTE_MS);
    tg_call_metrics_expire_tasks(metrics, fixture.now.mono);
    assert_true(metrics->subcalls.count == 1 && metrics->subcalls.sum == 3 && metrics->depth.sum == 3);
    for (int i = 0; i <= TG_TASKS_MAX; i++)
        settle("b%d task=t%d", i, i);
    assert_int_equal(g_hash_table_size(metrics->tasks.entries), TG_TASKS_MAX);
    assert_int_equal(metrics->subcalls.count, 2);
    tg_call_metrics_free(metrics);
}

static void test_counts_expired_then_settled_call_once(void **)
{
    struct tg_call_metrics *metrics = tg_call_metrics_new(fixture.admission, fixture.policy);

    reserve("a input_tokens=10");
    advance_and_expire(70);
    progress("a output_tokens=5");
    advance_and_expire(MINUTE_MS);
    settle("a input_tokens=12 output_tokens=8");
    assert_int_equal(tg_call_metrics_find_model(metrics, NULL)->first_token.sum, 70 * TG_MILLISECOND);
    assert_true(get_account("t")->settled_input == 12 && get_account("t")->settled_output == 8);
    assert_int_equal(
        ((struct tg_type_metrics *)tg_call_metrics_find_model(metrics, NULL)->types->pdata[0])->cost.count,
        1);
    tg_call_metrics_free(metrics);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_parses_each_servers_metrics),
        cmocka_unit_test(test_rejects_invalid_queue_metrics),
        cmocka_unit_test(test_ignores_malformed_traceparent),
        fixture_test(test_counts_task_when_idle_or_evicted),
        fixture_test(test_counts_expired_then_settled_call_once),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
