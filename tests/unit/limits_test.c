/* Rates, quotas, budgets and output limits: which calls are admitted, and what they reserve. */
#include "tests/support/admission_fixture.h"

static void five_reserves_of_60_against_100_admit_one(void **)
{
    set_policy("tenant t quota=100/day");
    assert_int_equal(reserve("a input_tokens=20 max_tokens=40")->held, 60);
    for (int i = 0; i < 4; i++) {
        assert_refused(reserve("b%d input_tokens=20 max_tokens=40", i), "rate_limited tenant quota");
        assert_true(fixture.result.refusal.retry_after_ms > 0);
    }
    assert_int_equal(settle("a output_tokens=5")->charged, 25);
    assert_int_equal(reserve("b0 input_tokens=20 max_tokens=40")->max_tokens, 40);
}

static void a_call_that_cannot_fit_whole_is_lowered_and_flagged(void **)
{
    set_policy("model m output_weight=3");
    set_policy("tenant t quota=100/day");
    assert_int_equal(reserve("a model=m input_tokens=20 max_tokens=500 n=2")->max_tokens, 13);
    assert_string_equal(fixture.result.lowered_by, "quota");
    assert_int_equal(fixture.result.held, 98);
    settle("a output_tokens=26");
    assert_true(get_last_entry()->lowered);
    assert_refused(reserve("b model=m input_tokens=1 max_tokens=5"), "quota_exceeded tenant quota");
    assert_int_equal(fixture.result.refusal.retry_after_ms, DAY_MS / 2);
    assert_refused(reserve("b model=m input_tokens=100 max_tokens=5"), "quota_exceeded tenant quota");
    assert_int_equal(fixture.result.refusal.retry_after_ms, 0);
}

static void a_refusal_debits_no_limit(void **)
{
    set_policy("tenant t request_rate=2/h token_rate=100/h quota=1000/day task_max_calls=2");
    set_policy("host max_in_flight=1");
    assert_granted(reserve("a task=x input_tokens=10 max_tokens=10"));
    for (int i = 0; i < 10; i++)
        assert_refused(reserve("b task=x input_tokens=40 max_tokens=40"),
                       "rate_limited global max_in_flight");
    settle("a output_tokens=10");
    assert_granted(reserve("b task=x input_tokens=40 max_tokens=40"));
    assert_int_equal(fixture.result.tokens.remaining, 0);
    assert_int_equal(fixture.result.task.calls, 0);
}

static void the_wait_is_the_longest_of_the_rates_and_exact(void **)
{
    set_policy("tenant t request_rate=1/s token_rate=60/min");
    assert_granted(reserve("a input_tokens=60 max_tokens=0"));
    assert_refused(reserve("b input_tokens=7 max_tokens=0"), "rate_limited tenant token_rate");
    assert_int_equal(fixture.result.refusal.retry_after_ms, 7000);
    advance_clock(6999);
    assert_int_equal(reserve("b input_tokens=7 max_tokens=0")->refusal.retry_after_ms, 1);
    advance_clock(1);
    assert_granted(reserve("b input_tokens=7 max_tokens=0"));
}

static void only_a_tenants_own_bucket_goes_into_debt_for_a_large_call(void **)
{
    set_policy("tenant t token_rate=100/min");
    assert_granted(reserve("a input_tokens=400 max_tokens=100"));
    assert_int_equal(reserve("b input_tokens=400 max_tokens=100")->refusal.retry_after_ms, 5 * MINUTE_MS);
    set_policy("tenant u");
    set_policy("model m token_rate=100/min");
    assert_refused(reserve("c tenant=u model=m input_tokens=400 max_tokens=100"),
                   "rate_limited model token_rate");
    assert_int_equal(fixture.result.refusal.retry_after_ms, 0);
    assert_int_equal(reserve("d tenant=u model=m input_tokens=40")->held, 100);
}

static void a_limit_of_zero_refuses_without_a_retry_time(void **)
{
    static const char *const fields[] = {"request_rate", "token_rate", "max_in_flight", "quota"};

    for (size_t i = 0; i < G_N_ELEMENTS(fields); i++) {
        set_policy("tenant t %s=0", fields[i]);
        assert_string_equal(reserve("a input_tokens=0 max_tokens=0")->refusal.dimension, fields[i]);
        assert_int_equal(fixture.result.refusal.retry_after_ms, 0);
        set_policy("tenant t %s=", fields[i]);
    }
}

static void a_steady_80_percent_is_never_refused(void **)
{
    set_policy("tenant t request_rate=100/min token_rate=10k/min");
    for (int i = 0; i < 800; i++) {
        assert_granted(reserve("c%d input_tokens=50 max_tokens=50", i));
        advance_and_expire(750);
        settle("c%d output_tokens=50", i);
    }
}

static void a_rate_is_exact_at_both_ends_of_its_range(void **)
{
    set_policy("tenant t request_rate=1/h token_rate=1000000G/s");
    assert_granted(reserve("a input_tokens=4294967295 max_tokens=4294967295 n=2048 ttl_ms=86400000"));
    for (int second = 0; second < 3600; second++, advance_clock(1000))
        assert_int_equal(reserve("b max_tokens=1")->refusal.retry_after_ms, (3600 - second) * 1000);
    assert_granted(reserve("b max_tokens=1"));
    advance_clock(30 * DAY_MS);
    assert_granted(reserve("c max_tokens=1"));
    assert_refused(reserve("d max_tokens=1"), "rate_limited tenant request_rate");
}

static void an_edit_neither_refills_a_bucket_nor_resets_a_count(void **)
{
    set_policy("plan p token_rate=100/h quota=1000/month");
    set_policy("tenant t plan=p");
    settle("a input_tokens=90");
    set_policy("plan p token_rate=200/h quota=2000/month");
    assert_refused(reserve("b input_tokens=11 max_tokens=0"), "rate_limited tenant token_rate");
    assert_int_equal(get_period("t")->balance.used, 90);
    set_policy("-tenant t");
    assert_refused(reserve("b"), "unknown_tenant tenant tenant");
    set_policy("tenant t");
    assert_int_equal(get_period("t")->balance.used, 90);
}

static void cost_is_weighted_and_rounded_up_once(void **)
{
    set_policy("model m input_weight=0.5 cached_weight=0.05 output_weight=2.5 long_context_above=1000 "
               "long_context_weight=2");
    assert_int_equal(settle("a model=m input_tokens=1000 cached_tokens=401 output_tokens=3")->charged, 328);
    assert_int_equal(reserve("b model=m input_tokens=900 max_tokens=10")->held, 475);
    set_policy("model m input_weight=7");
    assert_int_equal(settle("b input_tokens=1001 output_tokens=10")->charged, 1051);
}

static void a_type_sets_the_default_and_maximum_output(void **)
{
    assert_int_equal(reserve("a input_tokens=1")->max_tokens, TG_UNSET);
    assert_int_equal(reserve("b input_tokens=1 finite=true")->max_tokens, 4096);
    set_policy("type chat default_max_tokens=100 max_tokens=200");
    set_policy("type code max_tokens=900 stop_repetition=true");
    assert_string_equal(reserve("c")->lowered_by, "default_max_tokens");
    assert_int_equal(fixture.result.max_tokens, 100);
    assert_int_equal(reserve("d type=poem max_tokens=5000")->max_tokens, 200);
    assert_null(reserve("e max_tokens=200")->lowered_by);
    assert_int_equal(reserve("f type=embedding input_tokens=8")->held, 8);
    set_policy("tenant t default_type=code");
    assert_int_equal(reserve("g")->max_tokens, 900);
    assert_true(fixture.result.stop_repetition);
}

static void a_call_without_max_tokens_grows_its_hold_until_the_quota_is_spent(void **)
{
    int64_t output = 0;

    set_policy("tenant t quota=5000/day");
    reserve("other input_tokens=500 max_tokens=500");
    assert_int_equal(reserve("a input_tokens=100")->held, 1124);
    while (!progress("a output_tokens=%ld", output += 100)->stop)
        assert_in_range(fixture.result.held, 100 + output + 1, 4000);
    assert_int_equal(output, 3900);
    assert_int_equal(fixture.result.stop, TG_QUOTA_EXCEEDED);
    assert_false(progress("other output_tokens=500")->stop);
}

static void context_lowers_the_output_and_refuses_the_input(void **)
{
    set_policy("model m context_length=1000");
    assert_int_equal(reserve("a model=m input_tokens=900 max_tokens=500 n=3")->max_tokens, 100);
    assert_string_equal(fixture.result.lowered_by, "context_length");
    assert_refused(reserve("b model=m input_tokens=1000 max_tokens=1"),
                   "context_too_long model context_length");
    assert_null(reserve("c model=m input_tokens=1500 max_tokens=200 estimated=true")->lowered_by);
    assert_int_equal(reserve("d model=m input_tokens=400 estimated=true finite=true")->max_tokens, 500);
    assert_int_equal(reserve("e model=m input_tokens=1200 estimated=true finite=true")->max_tokens, 256);
}

static void a_limit_that_overflows_an_estimated_context_is_lowered_to_fit(void **)
{
    set_policy("model m context_length=32768");
    assert_int_equal(reserve("a model=m input_tokens=12000 max_tokens=32000 estimated=true")->max_tokens,
                     17768);
    assert_string_equal(fixture.result.lowered_by, "context_length");
    assert_null(reserve("b model=m input_tokens=12000 max_tokens=20768 estimated=true")->lowered_by);
    assert_int_equal(reserve("c model=m input_tokens=32000 max_tokens=32000 estimated=true")->max_tokens,
                     256);
    set_policy("type chat max_tokens=20000");
    assert_int_equal(reserve("d model=m input_tokens=12000 max_tokens=32000 estimated=true")->max_tokens,
                     17768);
}

static void an_estimate_leaves_the_context_check_to_the_server(void **)
{
    set_policy("model m context_length=16384 token_slots=20000");
    assert_granted(reserve("a model=m input_tokens=50000 max_tokens=100 estimated=true"));
    assert_null(fixture.result.lowered_by);
}

static void a_final_refusal_allows_for_an_overestimate(void **)
{
    set_policy("tenant t quota=1000/day");
    assert_refused(reserve("a input_tokens=1100 max_tokens=10"), "quota_exceeded tenant quota");
    assert_refused(reserve("a input_tokens=1300 max_tokens=10 estimated=true"),
                   "quota_exceeded tenant quota");
    assert_int_equal(fixture.result.refusal.retry_after_ms, 0);
    assert_int_equal(reserve("a input_tokens=1100 max_tokens=10 estimated=true")->held, 890);
    assert_int_equal(settle("a input_tokens=900 output_tokens=10")->charged, 910);
    assert_int_equal(reserve("b input_tokens=1100 max_tokens=10 estimated=true")->refusal.retry_after_ms,
                     DAY_MS / 2);
}

static void the_tolerance_for_estimates_cannot_overshoot_a_quota_twice(void **)
{
    set_policy("tenant t quota=1000/day");
    assert_granted(reserve("a input_tokens=1200 max_tokens=10 estimated=true"));
    assert_refused(reserve("b input_tokens=1200 max_tokens=10 estimated=true"), "rate_limited tenant quota");
    settle("a input_tokens=1200 output_tokens=10");
    commit_ledger();
    for (int day = 0; day < 3; day++, advance_clock(DAY_MS), crash_and_restart())
        assert_refused(reserve("b input_tokens=1200 max_tokens=10 estimated=true"),
                       "quota_exceeded tenant quota");
}

static void a_stream_is_stopped_when_its_real_input_spends_the_quota(void **)
{
    set_policy("tenant t quota=1000/day");
    reserve("a input_tokens=100 max_tokens=500 estimated=true");
    assert_false(progress("a input_tokens=900 output_tokens=99")->stop);
    assert_int_equal(progress("a input_tokens=900 output_tokens=100")->stop, TG_QUOTA_EXCEEDED);
    set_policy("tenant u quota=1000/day");
    reserve("b tenant=u input_tokens=1100 max_tokens=100 estimated=true");
    assert_false(progress("b tenant=u input_tokens=1100 output_tokens=1 estimated=true")->stop);
    assert_int_equal(progress("b tenant=u input_tokens=1090 output_tokens=2")->stop, TG_QUOTA_EXCEEDED);
    set_policy("tenant v quota=1000/day");
    reserve("c tenant=v input_tokens=100 max_tokens=50 estimated=true");
    assert_false(progress("c tenant=v input_tokens=200 output_tokens=50")->stop);
}

static void model_names_are_resolved_before_the_allow_list(void **)
{
    assert_string_equal(reserve("a model=anything")->labels.model, "anything");
    set_policy("model big aliases=gpt");
    set_policy("model small");
    assert_refused(reserve("b model=anything"), "invalid_request model models");
    assert_string_equal(reserve("b model=gpt")->labels.model, "big");
    set_policy("tenant t models=small");
    assert_refused(reserve("c model=gpt"), "forbidden tenant models");
    assert_refused(reserve("c"), "forbidden tenant models");
    set_policy("host default_model=small");
    assert_string_equal(reserve("c model=anything")->rerouted_by, "default_model");
    assert_string_equal(fixture.result.labels.requested_model, "anything");
}

static void a_runaway_task_ends_with_a_partial_result(void **)
{
    set_policy("tenant t task_max_tokens=250 task_max_depth=2 session_max_calls=4");
    assert_int_equal(reserve("root session=s task=x input_tokens=50 max_tokens=50")->task.tokens, 150);
    assert_int_equal(settle("root output_tokens=50")->session.calls, 3);
    assert_int_equal(reserve("child session=s task=x parent=root input_tokens=50 max_tokens=50")->task.depth,
                     1);
    assert_refused(reserve("leaf session=s task=x parent=child input_tokens=30 max_tokens=50"),
                   "rate_limited task task_max_tokens");
    settle("child output_tokens=50");
    assert_int_equal(reserve("leaf session=s task=x parent=child input_tokens=30 max_tokens=50")->max_tokens,
                     20);
    settle("leaf output_tokens=20");
    assert_refused(reserve("deep task=y parent=leaf"), "budget_exceeded task task_max_depth");
    assert_refused(reserve("more task=x input_tokens=1"), "budget_exceeded task task_max_tokens");
    assert_int_equal(fixture.result.task.tokens, 0);
    assert_granted(reserve("fourth session=s max_tokens=1"));
    assert_refused(reserve("fifth session=s max_tokens=1"), "budget_exceeded session session_max_calls");
}

static void a_requested_budget_only_tightens_and_survives_a_crash(void **)
{
    set_policy("tenant t task_max_calls=3");
    assert_int_equal(reserve("a task=x budget={\"calls\":9,\"tokens\":100} max_tokens=10")->task.calls, 2);
    settle("a input_tokens=70");
    commit_ledger();
    crash_and_restart();
    assert_int_equal(reserve("b task=x budget=5000 max_tokens=500")->max_tokens, 30);
    assert_int_equal(fixture.result.task.calls, 1);
    set_policy("tenant u");
    assert_int_equal(reserve("b tenant=u task=x max_tokens=500")->max_tokens, 500);
}

static void observe_mode_counts_and_alters_nothing(void **)
{
    set_policy("type chat max_tokens=5");
    set_policy("tenant t mode=observe token_rate=10/min quota=10/day");
    for (int i = 0; i < 3; i++) {
        assert_granted(reserve("c%d input_tokens=100 max_tokens=100", i));
        assert_int_equal(fixture.result.max_tokens, 100);
        assert_int_equal(settle("c%d output_tokens=100", i)->charged, 200);
    }
    settle("hint input_tokens=5000");
    assert_true(get_account("t")->limit_hits[0].observed);
    assert_int_equal(get_account("t")->limit_hits[0].count, 3);
    set_policy("tenant t mode=enforce quota=");
    assert_int_equal(tg_admission_get_rate_scale(fixture.admission, get_account("t"), fixture.now).debt, 0);
    set_policy("tenant t mode=suspended");
    assert_refused(reserve("d"), "forbidden tenant mode");
    set_policy("host mode=observe");
    assert_granted(reserve("d"));
    assert_string_equal(reserve("e tenant=nobody")->labels.tenant, "default");
}

static void host_debt_is_limited_to_one_burst(void **)
{
    set_policy("tenant u");
    set_policy("host token_rate=1000/min mode=observe");
    settle("a input_tokens=1000000");
    set_policy("host mode=");
    assert_int_equal(reserve("b tenant=u input_tokens=1000 max_tokens=0")->refusal.retry_after_ms, MINUTE_MS);
    settle("c input_tokens=1000000");
    assert_int_equal(reserve("b tenant=u input_tokens=1000 max_tokens=0")->refusal.retry_after_ms,
                     2 * MINUTE_MS);
}

static void in_an_outage_only_observed_calls_pass_and_they_hold_nothing(void **)
{
    tg_admission_set_outage(fixture.admission, true);
    assert_refused(reserve("a"), "unavailable global ledger");
    set_policy("host mode=observe");
    assert_int_equal(reserve("a max_tokens=7")->max_tokens, 7);
    progress("a output_tokens=1");
    assert_int_equal(tg_admission_get_stats(fixture.admission).in_flight, 0);
}

static void an_address_identifies_a_tenant_only_with_allow_keyless(void **)
{
    set_policy("tenant t match=10.0.0.0/8,::/0 allow_keyless=true");
    set_policy("tenant u match=10.1.0.0/16");
    assert_string_equal(reserve("a client=10.2.0.1:9")->labels.tenant, "t");
    assert_string_equal(reserve("b client=[2001:db8::1]:9")->labels.tenant, "t");
    assert_refused(reserve("c client=10.1.0.1:9"), "unknown_tenant tenant api_key");
    assert_refused(reserve("c client=11.0.0.1:9"), "unknown_tenant tenant api_key");
}

static struct tg_rate_scale get_rate_scale(void)
{
    return tg_admission_get_rate_scale(fixture.admission, get_account("t"), fixture.now);
}

static void the_rate_scale_follows_debt_and_a_spent_quota(void **)
{
    set_policy("tenant t token_rate=1000/min quota=10k/day");
    settle("a input_tokens=4000");
    assert_float_equal(get_rate_scale().factor, 0.25, 1e-9);
    advance_and_expire(2 * MINUTE_MS);
    commit_ledger();
    crash_and_restart();
    assert_float_equal(get_rate_scale().factor, 0.5, 1e-9);
    advance_and_expire(MINUTE_MS);
    assert_null(get_rate_scale().reason);
    settle("b input_tokens=6000");
    assert_string_equal(get_rate_scale().reason, "quota_spent");
    assert_float_equal(get_rate_scale().factor, 0.05, 1e-9);
    advance_and_expire(DAY_MS / 2);
    assert_null(get_rate_scale().reason);
}

static void debt_cleared_by_an_edit_does_not_return_after_a_crash(void **)
{
    set_policy("tenant t token_rate=10/h");
    settle("a input_tokens=4000");
    set_policy("tenant t token_rate=");
    set_policy("tenant t token_rate=10/h");
    commit_ledger();
    crash_and_restart();
    assert_int_equal(get_rate_scale().debt, 0);
}

static void only_clients_that_ignore_the_retry_time_lower_the_rate_scale(void **)
{
    int64_t retry_at_ms[256] = {};

    set_policy("tenant t request_rate=2/s");
    for (int ms = 0; ms < 5000; ms += 10, advance_clock(10))
        for (size_t client = 0; client < G_N_ELEMENTS(retry_at_ms); client++)
            if (retry_at_ms[client] <= ms) {
                reserve("p%d.%zu", ms, client);
                retry_at_ms[client] = ms + MAX(fixture.result.refusal.retry_after_ms, 100);
                assert_null(get_rate_scale().reason);
            }
    advance_clock(5000);
    for (int ms = 0; ms < 2000; ms++, advance_clock(1)) {
        reserve("h%d", ms);
        assert_true(ms > 1000 || !get_rate_scale().retry_storm);
    }
    assert_true(get_rate_scale().retry_storm);
    assert_float_equal(get_rate_scale().factor, 0.05, 1e-9);
    advance_clock(10000);
    assert_null(get_rate_scale().reason);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(five_reserves_of_60_against_100_admit_one),
        fixture_test(a_call_that_cannot_fit_whole_is_lowered_and_flagged),
        fixture_test(a_refusal_debits_no_limit),
        fixture_test(the_wait_is_the_longest_of_the_rates_and_exact),
        fixture_test(only_a_tenants_own_bucket_goes_into_debt_for_a_large_call),
        fixture_test(a_limit_of_zero_refuses_without_a_retry_time),
        fixture_test(a_steady_80_percent_is_never_refused),
        fixture_test(a_rate_is_exact_at_both_ends_of_its_range),
        fixture_test(an_edit_neither_refills_a_bucket_nor_resets_a_count),
        fixture_test(cost_is_weighted_and_rounded_up_once),
        fixture_test(a_type_sets_the_default_and_maximum_output),
        fixture_test(a_call_without_max_tokens_grows_its_hold_until_the_quota_is_spent),
        fixture_test(context_lowers_the_output_and_refuses_the_input),
        fixture_test(a_limit_that_overflows_an_estimated_context_is_lowered_to_fit),
        fixture_test(an_estimate_leaves_the_context_check_to_the_server),
        fixture_test(a_final_refusal_allows_for_an_overestimate),
        fixture_test(the_tolerance_for_estimates_cannot_overshoot_a_quota_twice),
        fixture_test(a_stream_is_stopped_when_its_real_input_spends_the_quota),
        fixture_test(model_names_are_resolved_before_the_allow_list),
        fixture_test(a_runaway_task_ends_with_a_partial_result),
        fixture_test(a_requested_budget_only_tightens_and_survives_a_crash),
        fixture_test(observe_mode_counts_and_alters_nothing),
        fixture_test(host_debt_is_limited_to_one_burst),
        fixture_test(in_an_outage_only_observed_calls_pass_and_they_hold_nothing),
        fixture_test(an_address_identifies_a_tenant_only_with_allow_keyless),
        fixture_test(the_rate_scale_follows_debt_and_a_spent_quota),
        fixture_test(debt_cleared_by_an_edit_does_not_return_after_a_crash),
        fixture_test(only_clients_that_ignore_the_retry_time_lower_the_rate_scale),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
