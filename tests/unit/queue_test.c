/* Slots, the fair queue, and fallback and light models. */
#include "tests/support/admission_fixture.h"

static void a_queued_call_holds_its_limits_and_starts_when_a_slot_frees(void **)
{
    set_policy("model m slots=1 queue_depth=1");
    set_policy("tenant t quota=1000/day");
    assert_granted(reserve("a model=m input_tokens=10 max_tokens=10"));
    assert_queued(reserve("b model=m input_tokens=100 max_tokens=100"));
    assert_refused(reserve("b model=m"), "duplicate_in_flight tenant call");
    assert_refused(reserve("c model=m max_tokens=1"), "queue_full model queue_depth");
    assert_int_equal(fixture.result.refusal.queue_position, 2);
    assert_int_equal(get_period("t")->held, 220);
    set_policy("model m input_weight=2");
    assert_null(get_queued_result("b"));
    settle("a");
    assert_int_equal(get_queued_result("b")->held, 300);
}

static void a_timeout_is_free_and_reports_the_expected_wait(void **)
{
    set_policy("model m slots=1 queue_timeout=2s");
    set_policy("tenant t request_rate=3/h");
    reserve("timed model=m");
    advance_and_expire(4000);
    settle("timed");
    reserve("a model=m max_tokens=1");
    reserve("b model=m");
    advance_and_expire(1999);
    assert_null(get_queued_result("b"));
    advance_and_expire(1);
    assert_refused(get_queued_result("b"), "queue_timeout model queue_timeout");
    assert_int_equal(get_queued_result("b")->refusal.queue_position, 1);
    assert_in_range(get_queued_result("b")->refusal.expected_wait_ms, 4000, 4001);
    assert_int_equal(get_queued_result("b")->requests.remaining, 1);
    assert_int_equal(get_period("t")->held, 1);
}

static void a_timeout_falls_back_where_allowed_at_that_models_weights(void **)
{
    set_policy("model small slots=1 input_weight=0.1");
    set_policy("model big slots=1 queue_timeout=1s fallback=small input_weight=10");
    set_policy("tenant u allow_fallback=true");
    reserve("a model=big");
    reserve("b model=big input_tokens=100");
    reserve("c tenant=u model=big input_tokens=100");
    advance_and_expire(1);
    reserve("d tenant=u model=big input_tokens=100");
    advance_and_expire(1000);
    assert_refused(get_queued_result("b"), "queue_timeout model queue_timeout");
    assert_string_equal(get_queued_result("c")->labels.model, "small");
    assert_string_equal(get_queued_result("c")->rerouted_by, "fallback");
    assert_refused(get_queued_result("d"), "queue_timeout model queue_timeout");
    assert_int_equal(settle("c tenant=u model=big")->charged, 10);
    assert_string_equal(get_last_entry()->labels.requested_model, "big");
}

static void small_calls_go_to_the_light_model(void **)
{
    set_policy("model small input_weight=0.5");
    set_policy("model big light_model=small light_below=100");
    assert_string_equal(reserve("a model=big input_tokens=50 max_tokens=49")->rerouted_by, "light_model");
    assert_int_equal(fixture.result.held, 74);
    assert_null(reserve("b model=big input_tokens=50 max_tokens=50")->rerouted_by);
    set_policy("tenant t models=big");
    assert_string_equal(reserve("c model=big input_tokens=1 max_tokens=1")->labels.model, "big");
}

static void a_cancel_a_settle_or_a_closed_connection_dequeues_a_call(void **)
{
    set_policy("model m slots=1");
    reserve("a model=m max_tokens=1");
    for (int i = 0; i < 4; i++)
        assert_queued(reserve("q%d model=m input_tokens=9", i));
    cancel("q0");
    assert_refused(get_queued_result("q0"), "cancelled tenant call");
    assert_int_equal(settle("q1 outcome=aborted input_tokens=9")->charged, 0);
    tg_admission_remove_waiter(fixture.admission, &fixture.waiter, fixture.now);
    assert_int_equal(get_period("t")->held, 1);
    assert_int_equal(tg_admission_get_stats(fixture.admission).queued, 0);
    assert_int_equal(fixture.entries->len, 0);
}

static void an_edit_starts_or_refuses_queued_calls(void **)
{
    set_policy("model m slots=1");
    set_policy("tenant u");
    reserve("a model=m");
    reserve("b tenant=u model=m");
    reserve("c model=m");
    set_policy("tenant u mode=suspended");
    set_policy("model m slots=2");
    assert_refused(get_queued_result("b"), "forbidden tenant mode");
    assert_refused(get_queued_result("c"), "ok");
    assert_int_equal(get_account("u")->limiter.in_flight, 0);
}

static void short_calls_cannot_starve_a_long_one_of_token_slots(void **)
{
    set_policy("model m token_slots=1000");
    set_policy("tenant u");
    assert_refused(reserve("huge model=m input_tokens=1001"), "context_too_long model token_slots");
    reserve("a model=m input_tokens=100 max_tokens=100");
    assert_queued(reserve("long tenant=u model=m input_tokens=800 max_tokens=100"));
    assert_queued(reserve("b model=m input_tokens=100 max_tokens=100"));
    settle("a");
    assert_non_null(get_queued_result("long"));
    assert_null(get_queued_result("b"));
}

struct workload {
    const char *tenant;
    int input, max_tokens, output, concurrency;
    int64_t served;
};

/* Each workload keeps `concurrency` calls open on a model with one slot. */
static void run_workloads(struct workload *workloads, int count)
{
    int next = 0;

    set_policy("model m slots=1");
    reserve("first model=m");
    for (int i = 0; i < count; i++)
        for (int k = 0; k < workloads[i].concurrency; k++)
            reserve("%d.%d tenant=%s model=m input_tokens=%d max_tokens=%d", i, next++, workloads[i].tenant,
                    workloads[i].input, workloads[i].max_tokens);
    settle("first");
    for (int round = 0; round < 5000; round++) {
        g_autoptr(GList) started = g_hash_table_get_keys(fixture.queued_results);
        g_autofree char *call = g_strdup(started->data);
        struct workload *dispatched = &workloads[call[0] - '0'];

        assert_null(started->next);
        g_hash_table_remove_all(fixture.queued_results);
        dispatched->served +=
            settle("%s tenant=%s output_tokens=%d", call, dispatched->tenant, dispatched->output)->charged;
        reserve("%c.%d tenant=%s model=m input_tokens=%d max_tokens=%d", call[0], next++, dispatched->tenant,
                dispatched->input, dispatched->max_tokens);
    }
}

static void tenants_get_tokens_by_weight_whatever_the_size_or_number_of_their_calls(void **)
{
    struct workload workloads[] = {
        {"short", 10, 10, 10, .concurrency = 50},
        {"long", 900, 100, 100, .concurrency = 1},
        {"modest", 50, 4000, 50, .concurrency = 3},
        {"heavy", 100, 100, 100, .concurrency = 3},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(workloads); i++)
        set_policy("tenant %s weight=%d", workloads[i].tenant, i == 3 ? 3 : 1);
    run_workloads(workloads, G_N_ELEMENTS(workloads));
    for (size_t i = 1; i < G_N_ELEMENTS(workloads); i++)
        assert_float_equal((double)workloads[i].served / workloads[0].served, i == 3 ? 3 : 1, 0.05);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(a_queued_call_holds_its_limits_and_starts_when_a_slot_frees),
        fixture_test(a_timeout_is_free_and_reports_the_expected_wait),
        fixture_test(a_timeout_falls_back_where_allowed_at_that_models_weights),
        fixture_test(small_calls_go_to_the_light_model),
        fixture_test(a_cancel_a_settle_or_a_closed_connection_dequeues_a_call),
        fixture_test(an_edit_starts_or_refuses_queued_calls),
        fixture_test(short_calls_cannot_starve_a_long_one_of_token_slots),
        fixture_test(tenants_get_tokens_by_weight_whatever_the_size_or_number_of_their_calls),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
