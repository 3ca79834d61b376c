/* A shared table, queue or bucket that one tenant fills does not affect another. */
#include "tests/support/admission_fixture.h"

static void the_largest_holder_is_found_after_any_updates(void **)
{
    enum {
        OWNER_COUNT = 37,
        ITEM_COUNT = 200
    };
    g_autoptr(GRand) rng = g_rand_new_with_seed(1);
    int64_t sizes[OWNER_COUNT] = {};
    GList links[ITEM_COUNT] = {};
    struct tg_holder_table table;

    tg_holder_table_init(&table);
    for (int step = 0; step < 50000; step++) {
        int item = g_rand_int_range(rng, 0, ITEM_COUNT), size = 1 + item % 11;
        int64_t *owner = &sizes[item * item % OWNER_COUNT], largest = 0;

        (links[item].data ? tg_holder_table_remove : tg_holder_table_add)(&table, owner, &links[item], size);
        *owner += links[item].data ? -size : size;
        links[item].data = links[item].data ? NULL : owner;
        for (int i = 0; i < OWNER_COUNT; i++)
            largest = MAX(largest, sizes[i]);
        assert_int_equal(tg_holder_table_get_size(&table, owner), *owner);
        assert_int_equal(tg_holder_table_find_largest(&table)->size, largest);
    }
    tg_holder_table_clear(&table);
}

static void a_full_queue_evicts_the_newest_call_of_its_largest_holder(void **)
{
    set_policy("model m slots=1 queue_depth=4");
    set_policy("tenant u");
    for (int i = 0; i < 5; i++)
        reserve("t%d model=m max_tokens=10", i);
    assert_refused(reserve("t5 model=m"), "queue_full model queue_depth");
    assert_queued(reserve("u0 tenant=u model=m"));
    assert_refused(get_queued_result("t4"), "queue_full model queue_depth");
    assert_queued(reserve("u1 tenant=u model=m"));
    assert_refused(reserve("u2 tenant=u model=m"), "queue_full model queue_depth");
    assert_refused(reserve("t5 model=m"), "queue_full model queue_depth");
    assert_null(get_queued_result("t2"));
    assert_int_equal(get_period("t")->held, 30);
    assert_int_equal(fixture.entries->len, 0);
}

static void queued_calls_do_not_use_up_a_shared_max_in_flight(void **)
{
    set_policy("model busy slots=1");
    set_policy("model idle");
    set_policy("host max_in_flight=4");
    set_policy("tenant u");
    for (int i = 0; i < 4; i++)
        reserve("t%d model=busy", i);
    assert_granted(reserve("u0 tenant=u model=idle"));
    assert_refused(get_queued_result("t3"), "queue_full model queue_depth");
    assert_refused(reserve("t4 model=idle"), "rate_limited global max_in_flight");
    set_policy("host max_in_flight=");
    set_policy("model busy max_in_flight=3");
    assert_queued(reserve("u1 tenant=u model=busy"));
    assert_refused(get_queued_result("t2"), "queue_full model queue_depth");
}

static void stored_responses_are_evicted_from_their_largest_holder(void **)
{
    g_autofree char *large = g_strnfill(TG_RESULT_MAX, 'x');

    set_policy("tenant u");
    settle("a tenant=u idempotency_key=k result=kept");
    for (int i = 0; i < 40; i++)
        settle("c%d idempotency_key=k%d result=%s", i, i, large);
    assert_null(reserve("b idempotency_key=k0")->stored_response);
    assert_string_equal(reserve("b tenant=u idempotency_key=k")->stored_response, "\"kept\"");
}

static void rejected_calls_drain_only_their_own_tenants_bucket(void **)
{
    set_policy("host token_rate=1000/h");
    set_policy("tenant t token_rate=1000/h");
    set_policy("tenant u");
    reserve("a input_tokens=900 max_tokens=0");
    assert_int_equal(settle("a outcome=rejected")->charged, 0);
    assert_refused(reserve("b input_tokens=900 max_tokens=0"), "rate_limited tenant token_rate");
    assert_granted(reserve("b tenant=u input_tokens=1000 max_tokens=0"));
}

struct flood {
    const char *policy;
    int max_tokens, output, duration_ms; /* of the calls of `t`, which tries one every 10 ms */
    int small_cost;   /* of the calls of `u`, which makes one every 3 s and retries when told */
    int max_refusals; /* of `u`, in all */
    int min_admitted; /* of `t` */
};

static void run_flood(const struct flood *flood)
{
    enum {
        DURATION_MS = 60000
    };
    bool running[DURATION_MS / 10] = {};
    int admitted = 0, small_admitted = 0, refusals = 0, due_ms = 1500;

    set_policy("tenant u");
    set_policy("model m");
    set_policy("%s", flood->policy);
    for (int ms = 0; ms < DURATION_MS; ms += 10, advance_clock(10)) {
        if (ms >= flood->duration_ms && running[(ms - flood->duration_ms) / 10])
            settle("t%d output_tokens=%d", ms - flood->duration_ms, flood->output);
        running[ms / 10] = !reserve("t%d model=m max_tokens=%d", ms, flood->max_tokens)->refusal.code;
        admitted += running[ms / 10];
        if (ms < due_ms)
            continue;
        if (reserve("u%d tenant=u model=m input_tokens=%d max_tokens=0", ms, flood->small_cost)
                ->refusal.code) {
            refusals++;
            due_ms = ms + fixture.result.refusal.retry_after_ms;
        } else {
            settle("u%d tenant=u", ms);
            due_ms = 1500 + ++small_admitted * 3000;
        }
    }
    assert_int_equal(small_admitted, 20);
    assert_in_range(refusals, 1, flood->max_refusals);
    assert_in_range(admitted, flood->min_admitted, DURATION_MS);
}

static void a_flood_does_not_starve_a_smaller_tenant_of_a_shared_limit(void **state)
{
    static const struct flood floods[] = {
        {"host request_rate=10/s", 1, 1, 10, 1, 1, 570},
        {"model m token_rate=1000/s", 50, 50, 10, 200, 1, 1100},
        {"model m token_rate=1000/s", 50, 50, 10, 800, 20, 800},
        {"host token_rate=60000/min", 60000, 1, 10, 200, 20,
         100}, /* holds of the whole burst, which are refunded */
        {"host max_in_flight=8", 1, 1, 2000, 1, 2, 200},
        {"model m max_in_flight=2", 1, 1, 2000, 1, 2, 29},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(floods); i++) {
        run_flood(&floods[i]);
        fixture_teardown(state);
        fixture_setup(state);
    }
}

static void unused_claims_cannot_block_a_shared_rate(void **)
{
    int admitted = 0;

    set_policy("host token_rate=1000/s");
    set_policy("tenant u");
    for (int ms = 0; ms < 60000; ms += 10, advance_clock(10)) {
        if (!reserve("t%d input_tokens=50 max_tokens=0", ms)->refusal.code)
            admitted += settle("t%d", ms)->charged;
        /* `u` asks for the whole burst whenever it is sure to be refused. */
        if (tg_admission_get_host_limiter(fixture.admission)->tokens.level < 500)
            assert_refused(reserve("u%d tenant=u input_tokens=1000 max_tokens=0", ms),
                           "rate_limited global token_rate");
    }
    assert_in_range(admitted, 40000, 61000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_largest_holder_is_found_after_any_updates),
        fixture_test(a_full_queue_evicts_the_newest_call_of_its_largest_holder),
        fixture_test(queued_calls_do_not_use_up_a_shared_max_in_flight),
        fixture_test(stored_responses_are_evicted_from_their_largest_holder),
        fixture_test(a_flood_does_not_starve_a_smaller_tenant_of_a_shared_limit),
        fixture_test(unused_claims_cannot_block_a_shared_rate),
        fixture_test(rejected_calls_drain_only_their_own_tenants_bucket),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
