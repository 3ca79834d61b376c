/* What is charged, how often, and to which period. */
#include "tests/support/admission_fixture.h"

static int64_t get_used(void)
{
    return get_period("t")->balance.used;
}

static void repeated_requests_are_idempotent(void **)
{
    set_policy("tenant t request_rate=1/h");
    for (int i = 0; i < 2; i++)
        assert_int_equal(reserve("a input_tokens=10 max_tokens=10")->held, 20);
    assert_int_equal(get_period("t")->held, 20);
    assert_int_equal(settle("a output_tokens=5")->charged, 15);
    commit_ledger();
    for (int i = 0; i < 2; i++, crash_and_restart()) {
        assert_int_equal(settle("a output_tokens=999")->charged, 15);
        assert_true(fixture.result.repeated);
        assert_refused(reserve("a"), "duplicate_completed tenant call");
        progress("a output_tokens=7");
        assert_int_equal(get_account("t")->limiter.in_flight, 0);
        assert_int_equal(get_used(), 15);
    }
    assert_int_equal(fixture.entries->len, 1);
}

static void a_repeat_is_found_in_the_ledger_after_cache_eviction(void **)
{
    fixture.dedup_capacity = 4;
    crash_and_restart();
    reserve("expired input_tokens=30 ttl_ms=1");
    advance_and_expire(1);
    for (int i = 0; i < 10; i++)
        settle("c%d input_tokens=1", i);
    assert_true(settle("c0 input_tokens=1")->repeated);
    assert_int_equal(settle("expired output_tokens=5")->charged, 35);
    assert_int_equal(get_used(), 45);
    fixture.ledger_lookups = 0;
    advance_clock(1);
    settle("new input_tokens=1 admitted_at=%ld", fixture.now.wall_ms);
    assert_int_equal(fixture.ledger_lookups, 0);
}

static void an_expired_hold_frees_its_slot_and_its_settle_corrects_the_charge(void **)
{
    set_policy("tenant t max_in_flight=1");
    reserve("a input_tokens=100 max_tokens=100 ttl_ms=1000");
    advance_and_expire(900);
    progress("a output_tokens=40");
    advance_and_expire(900);
    assert_refused(reserve("b"), "rate_limited tenant max_in_flight");
    advance_and_expire(100);
    assert_int_equal(get_used(), 140);
    assert_true(get_last_entry()->provisional && get_last_entry()->outcome == TG_ABORTED);
    assert_granted(reserve("b"));
    commit_ledger();
    crash_and_restart();
    assert_int_equal(settle("a input_tokens=80 output_tokens=50")->charged, 130);
    assert_true(get_last_entry()->correction);
    assert_int_equal(get_last_entry()->charged, -10);
    assert_true(settle("a outcome=failed")->repeated);
    assert_int_equal(get_used(), 130);
}

static void a_cancel_is_free_until_there_has_been_progress(void **)
{
    set_policy("tenant t request_rate=1/h token_rate=200/h");
    reserve("a input_tokens=100 max_tokens=100");
    assert_int_equal(cancel("a")->charged, 0);
    assert_granted(reserve("b input_tokens=100 max_tokens=100"));
    progress("b output_tokens=3");
    assert_int_equal(cancel("b")->charged, 103);
    assert_int_equal(settle("b outcome=failed")->charged, 0);
    assert_int_equal(get_used(), 0);
}

static void progress_recreates_a_lost_hold(void **)
{
    int64_t admitted_at = reserve("a input_tokens=100 max_tokens=50")->admitted_at;

    crash_and_restart();
    advance_and_expire(10);
    progress("a input_tokens=100 max_tokens=50 output_tokens=5 admitted_at=%ld", admitted_at);
    assert_int_equal(get_period("t")->held, 150);
    assert_int_equal(settle("a output_tokens=9")->charged, 109);
    assert_int_equal(get_last_entry()->admitted_at, admitted_at);
    assert_int_equal(get_period("t")->held, 0);
}

static void a_late_settle_is_charged_once_within_retention(void **)
{
    int64_t admitted_at = fixture.now.wall_ms;

    set_policy("host dedup_window=1min retention=90d");
    advance_and_expire(120 * MINUTE_MS);
    assert_int_equal(settle("a input_tokens=5 admitted_at=%ld", admitted_at)->charged, 5);
    assert_int_equal(get_last_entry()->admitted_at, admitted_at);
    assert_int_equal(tg_admission_get_stats(fixture.admission).late_settles, 1);
    commit_ledger();
    advance_and_expire(40 * DAY_MS);
    crash_and_restart();
    assert_true(settle("a input_tokens=5 admitted_at=%ld", admitted_at)->repeated);
    assert_int_equal(settle("b input_tokens=7 admitted_at=%ld", admitted_at)->charged, 7);
    assert_int_equal(get_period("t")->balance.used, 7); /* its own month is final */
    assert_refused(settle("c input_tokens=5 admitted_at=%ld", fixture.now.wall_ms - 91 * DAY_MS),
                   "invalid_request global retention");
    reserve("long input_tokens=5 ttl_ms=600000");
    advance_and_expire(5 * MINUTE_MS);
    assert_int_equal(settle("long admitted_at=%ld", fixture.now.wall_ms - 5 * MINUTE_MS)->charged, 5);
}

static void a_call_is_charged_after_its_tenant_and_model_are_removed(void **)
{
    set_policy("model m input_weight=2");
    set_policy("model other");
    reserve("a model=m input_tokens=10");
    set_policy("-tenant t");
    set_policy("-model m");
    assert_int_equal(settle("a")->charged, 20);
    assert_refused(settle("hint input_tokens=1"), "unknown_tenant tenant tenant");
    assert_int_equal(
        settle("b tenant=gone model=m input_tokens=3 admitted_at=%ld", fixture.now.wall_ms)->charged, 3);
}

static void a_charge_belongs_to_the_period_of_its_admission(void **)
{
    set_policy("tenant t quota=100/day");
    advance_and_expire(DAY_MS / 2 - MINUTE_MS);
    reserve("a input_tokens=30 max_tokens=10 ttl_ms=600000");
    reserve("b input_tokens=30 max_tokens=10 ttl_ms=600000");
    advance_and_expire(2 * MINUTE_MS);
    cancel("a");
    settle("b output_tokens=10");
    assert_int_equal(get_last_entry()->period_start, parse_time_ms("2026-01-15T00:00:00Z"));
    assert_int_equal(reserve("c max_tokens=500")->max_tokens, 100);
}

static void a_period_ends_while_the_agent_is_down_and_survives_a_wrong_clock(void **)
{
    set_policy("tenant t quota=100/day");
    settle("a input_tokens=100");
    commit_ledger();
    advance_clock(DAY_MS);
    crash_and_restart();
    assert_int_equal(get_used(), 0);
    settle("b input_tokens=7");
    fixture.now.wall_ms += 400 * DAY_MS;
    assert_int_equal(get_used(), 0);
    fixture.now.wall_ms -= 400 * DAY_MS;
    assert_int_equal(get_used(), 7);
    fixture.now.wall_ms -= DAY_MS;
    assert_int_equal(get_used(), 100);
}

static void a_calendar_edit_starts_at_the_next_boundary(void **)
{
    set_policy("tenant t quota=100/month");
    settle("a input_tokens=60");
    set_policy("tenant t quota_anchor=2026-01-20 timezone=Asia/Tokyo");
    commit_ledger();
    crash_and_restart();
    assert_int_equal(get_used(), 60);
    assert_int_equal(get_period("t")->balance.end, parse_time_ms("2026-02-01T00:00:00Z"));
    advance_and_expire(17 * DAY_MS);
    assert_int_equal(get_period("t")->balance.start, parse_time_ms("2026-02-01T00:00:00Z"));
    assert_int_equal(get_period("t")->balance.end, parse_time_ms("2026-02-20T00:00:00+09:00"));
}

static void monthly_usage_does_not_count_against_a_new_daily_quota(void **)
{
    set_policy("tenant u");
    settle("a input_tokens=5000");
    advance_and_expire(3 * DAY_MS);
    settle("b tenant=u input_tokens=60");
    set_policy("tenant t quota=100/day");
    set_policy("tenant u quota=100/day");
    commit_ledger();
    for (int i = 0; i < 2; i++, crash_and_restart()) {
        assert_int_equal(get_used(), 0);
        assert_int_equal(get_period("u")->balance.used, 60);
        assert_int_equal(get_period("u")->balance.end, fixture.now.wall_ms + DAY_MS / 2);
    }
}

static void an_idempotency_key_runs_once(void **)
{
    set_policy("tenant u");
    reserve("a idempotency_key=k digest=d input_tokens=10");
    assert_refused(reserve("b idempotency_key=k digest=d"), "duplicate_in_flight tenant idempotency_key");
    assert_true(fixture.result.refusal.retry_after_ms > 0);
    assert_refused(reserve("b idempotency_key=k digest=e"), "idempotency_conflict tenant idempotency_key");
    settle("a result=answer");
    assert_refused(reserve("b idempotency_key=k digest=d"), "duplicate_completed tenant idempotency_key");
    assert_string_equal(fixture.result.stored_response, "\"answer\"");
    assert_null(reserve("b idempotency_key=k digest=e")->stored_response);
    assert_granted(reserve("b tenant=u idempotency_key=k digest=d"));
    commit_ledger();
    crash_and_restart();
    assert_refused(reserve("b idempotency_key=k digest=d"), "duplicate_completed tenant idempotency_key");
    assert_null(fixture.result.stored_response);
    assert_int_equal(get_used(), 10);
    advance_and_expire(60 * MINUTE_MS);
    assert_granted(reserve("b idempotency_key=k digest=e"));
}

static void stored_results_are_bounded(void **)
{
    g_autofree char *large = g_strnfill(TG_RESULT_MAX, 'x');

    for (int i = 0; i < 40; i++)
        settle("c%d idempotency_key=k%d result=%s", i, i, large);
    assert_in_range(tg_admission_get_stats(fixture.admission).result_bytes, 30 << 20, 32 << 20);
    assert_null(reserve("again idempotency_key=k0")->stored_response);
    assert_non_null(reserve("again idempotency_key=k39")->stored_response);
}

static void a_refused_or_failed_attempt_does_not_use_up_its_key(void **)
{
    set_policy("tenant t max_in_flight=0");
    reserve("a idempotency_key=k digest=d");
    set_policy("tenant t max_in_flight=");
    assert_granted(reserve("b idempotency_key=k digest=e input_tokens=10"));
    assert_int_equal(settle("b outcome=failed")->charged, 0);
    assert_granted(reserve("c idempotency_key=k digest=f input_tokens=10"));
    settle("c output_tokens=5");
    assert_int_equal(get_used(), 15);
}

static void three_attempts_pay_the_input_once_and_the_rate_each_time(void **)
{
    static const struct {
        int output, charged;
    } attempts[] = {{20, 120}, {50, 50}, {10, 10}, {10, 110}};

    set_policy("tenant t token_rate=1000/h");
    for (size_t i = 0; i < G_N_ELEMENTS(attempts); i++) {
        reserve("c%zu idempotency_key=k input_tokens=100 max_tokens=50", i);
        assert_int_equal(settle("c%zu output_tokens=%d outcome=aborted", i, attempts[i].output)->charged,
                         attempts[i].charged);
        commit_ledger();
        crash_and_restart();
    }
    assert_int_equal(tg_bucket_refill(&get_account("t")->limiter.tokens, fixture.now.mono), 1000 - 490);
}

static void a_retry_needs_quota_only_for_its_output(void **)
{
    set_policy("tenant t quota=150/day");
    reserve("a idempotency_key=k input_tokens=100 max_tokens=50");
    settle("a output_tokens=20 outcome=aborted");
    assert_int_equal(reserve("b idempotency_key=k input_tokens=100 max_tokens=50")->max_tokens, 30);
    assert_int_equal(settle("b output_tokens=30")->charged, 30);
}

static void a_keyless_retry_joins_only_an_aborted_attempt(void **)
{
    static const struct {
        int64_t retry;
        const char *outcome;
        int64_t charged;
    } calls[] = {{0, "completed", 10}, {1, "completed", 10}, {0, "aborted", 10},
                 {0, "completed", 0},  {1, "completed", 10}, {2, "completed", 10}};

    for (size_t i = 0; i < G_N_ELEMENTS(calls); i++) {
        assert_granted(reserve("c%zu digest=d retry=%ld input_tokens=10", i, calls[i].retry));
        assert_int_equal(settle("c%zu outcome=%s", i, calls[i].outcome)->charged, calls[i].charged);
    }
}

static void a_repeat_pays_the_input_once_and_all_output_whatever_its_headers(void **)
{
    static const char *const headers[][3] = {
        {"retry=0", "retry=1", "retry=2"},
        {"retry=0", "retry=0", "retry=0"},
        {"type=chat", "type=chat", "type=chat"},
        {"idempotency_key=k", "idempotency_key=k", "idempotency_key=k"},
        {"idempotency_key=x", "retry=0", "idempotency_key=y"},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(headers); i++) {
        for (int attempt = 0; attempt < 3; attempt++) {
            assert_granted(
                reserve("c%zu.%d digest=d%zu input_tokens=5000 %s", i, attempt, i, headers[i][attempt]));
            settle("c%zu.%d output_tokens=200 outcome=aborted", i, attempt);
            commit_ledger();
            crash_and_restart();
        }
        assert_int_equal(get_used(), (i + 1) * 5600);
    }
}

static void a_repeat_that_overtakes_the_abort_still_shares_its_input(void **)
{
    reserve("a digest=d input_tokens=100");
    reserve("b digest=d input_tokens=100");
    assert_int_equal(settle("a output_tokens=3 outcome=interrupted")->charged, 103);
    assert_int_equal(settle("b output_tokens=7")->charged, 7);
}

static void only_one_repeat_at_a_time_runs_without_holding_its_input(void **)
{
    settle("a digest=d input_tokens=100 outcome=aborted");
    assert_int_equal(reserve("b digest=d input_tokens=100 max_tokens=10")->held, 10);
    assert_int_equal(reserve("c digest=d input_tokens=100 max_tokens=10")->held, 110);
    assert_int_equal(settle("c output_tokens=10")->charged, 110);
    assert_int_equal(settle("b output_tokens=10")->charged, 10);
}

static void a_shared_input_cost_never_pays_for_output(void **)
{
    settle("a digest=d input_tokens=1000 outcome=aborted");
    assert_int_equal(reserve("b digest=d input_tokens=100 max_tokens=50 ttl_ms=1")->held, 50);
    advance_and_expire(1);
    for (int i = 0; i < 2; i++)
        settle("c%d digest=d input_tokens=1000 outcome=aborted", i);
    assert_int_equal(settle("b input_tokens=10 output_tokens=50")->charged, 50);
}

static void an_expired_hold_is_charged_with_its_expected_cache_hit(void **)
{
    set_policy("model m cached_weight=0.1");
    assert_int_equal(reserve("a model=m input_tokens=8000 cached_tokens=8000 max_tokens=9 ttl_ms=1")->held,
                     8009);
    advance_and_expire(1);
    assert_int_equal(get_used(), 800);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(repeated_requests_are_idempotent),
        fixture_test(a_repeat_is_found_in_the_ledger_after_cache_eviction),
        fixture_test(an_expired_hold_frees_its_slot_and_its_settle_corrects_the_charge),
        fixture_test(a_cancel_is_free_until_there_has_been_progress),
        fixture_test(progress_recreates_a_lost_hold),
        fixture_test(a_late_settle_is_charged_once_within_retention),
        fixture_test(a_call_is_charged_after_its_tenant_and_model_are_removed),
        fixture_test(a_charge_belongs_to_the_period_of_its_admission),
        fixture_test(a_period_ends_while_the_agent_is_down_and_survives_a_wrong_clock),
        fixture_test(a_calendar_edit_starts_at_the_next_boundary),
        fixture_test(monthly_usage_does_not_count_against_a_new_daily_quota),
        fixture_test(an_idempotency_key_runs_once),
        fixture_test(stored_results_are_bounded),
        fixture_test(a_refused_or_failed_attempt_does_not_use_up_its_key),
        fixture_test(three_attempts_pay_the_input_once_and_the_rate_each_time),
        fixture_test(a_retry_needs_quota_only_for_its_output),
        fixture_test(a_keyless_retry_joins_only_an_aborted_attempt),
        fixture_test(a_repeat_pays_the_input_once_and_all_output_whatever_its_headers),
        fixture_test(a_repeat_that_overtakes_the_abort_still_shares_its_input),
        fixture_test(only_one_repeat_at_a_time_runs_without_holding_its_input),
        fixture_test(a_shared_input_cost_never_pays_for_output),
        fixture_test(an_expired_hold_is_charged_with_its_expected_cache_hit),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
