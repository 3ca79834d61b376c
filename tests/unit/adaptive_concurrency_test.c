/* The adaptive concurrency limit, against a simulated server whose reports may lag. */
#include "tests/support/admission_fixture.h"

#define STEP_MS 50
#define REPORT_STEPS 5
#define LAG_MAX 8

static struct tg_model *get_model(void)
{
    return tg_admission_find_model(fixture.admission, "m");
}

static void report_load(int64_t running, int64_t waiting)
{
    tg_admission_report_load(fixture.admission, get_model(),
                             &(struct tg_replica_load){running, waiting, false}, 1, fixture.now);
}

static void reserve_calls(const char *prefix, int count)
{
    for (int i = 0; i < count; i++)
        reserve("%s%d model=m", prefix, i);
}

static void calls_wait_while_the_server_has_a_queue_and_start_when_the_limit_is_cleared(void **)
{
    set_policy("model m slots=12");
    reserve_calls("a", 8);
    report_load(4, 4);
    assert_queued(reserve("b model=m"));
    for (int i = 0; i < 3; i++)
        settle("a%d", i);
    assert_null(get_queued_result("b"));
    settle("a3");
    assert_non_null(get_queued_result("b"));
    reserve_calls("c", 20);
    tg_admission_clear_load(fixture.admission, get_model(), fixture.now);
    assert_int_equal(get_model()->running_count, 12);
}

static void external_load_does_not_starve_the_model(void **)
{
    set_policy("model m queue_timeout=1h");
    report_load(8, 1000000000);
    assert_granted(reserve("first model=m"));
    reserve_calls("a", 40);
    assert_int_equal(get_model()->running_count, 1);
    settle("first");
    for (int i = 0; i < 20; i++) {
        settle("a%d", i);
        report_load(8, 1000000000);
    }
    assert_int_equal(get_model()->running_count, 9);
}

static void a_stale_report_does_not_lower_the_limit_repeatedly(void **)
{
    set_policy("model m queue_timeout=1h");
    reserve_calls("a", 40);
    report_load(16, 24);
    reserve_calls("b", 100);
    for (int i = 0; i < 40; i++) {
        settle("a%d", i);
        report_load(16, 24);
    }
    assert_int_equal(get_model()->running_count, 18);
}

static void an_idle_replica_is_not_starved_for_a_busy_one(void **)
{
    set_policy("model m queue_timeout=1h");
    reserve_calls("a", 20);
    tg_admission_report_load(fixture.admission, get_model(),
                             (struct tg_replica_load[]){{4, 15, true}, {1, 0, false}}, 2, fixture.now);
    assert_granted(reserve("b model=m"));
    tg_admission_report_load(fixture.admission, get_model(),
                             (struct tg_replica_load[]){{4, 10, true}, {4, 3, false}}, 2, fixture.now);
    assert_queued(reserve("c model=m"));
}

static void a_full_cache_sets_a_limit_that_expires_without_saturation(void **)
{
    set_policy("model m queue_timeout=1h");
    reserve_calls("a", 4);
    tg_admission_report_load(fixture.admission, get_model(), &(struct tg_replica_load){4, 0, true}, 1,
                             fixture.now);
    assert_queued(reserve("b model=m"));
    report_load(4, 0);
    assert_non_null(get_queued_result("b"));
    advance_and_expire(30000);
    report_load(5, 0);
    assert_int_equal(get_model()->concurrency.limit, 0);
}

/* Calls are numbered in request order, which with one tenant is also the order of admission and service. */
struct server {
    GRand *rng;
    int capacity, lag, demand;
    int requested, served;
    GArray *running; /* of struct job */
    struct tg_replica_load reports[LAG_MAX + 1];
    int64_t idle_slots, waiting, longest_queue, lowest_limit, highest_limit;
};

struct job {
    int call, steps_left;
};

static void step_server(struct server *server)
{
    for (guint i = server->running->len; i-- > 0;)
        if (--g_array_index(server->running, struct job, i).steps_left == 0) {
            settle("c%d", g_array_index(server->running, struct job, i).call);
            g_array_remove_index_fast(server->running, i);
        }

    int64_t waiting = get_model()->running_count - server->running->len;

    for (; waiting > 0 && (int)server->running->len < server->capacity; waiting--)
        g_array_append_vals(server->running,
                            &(struct job){server->served++, g_rand_int_range(server->rng, 10, 120)}, 1);
    while (get_model()->running_count + get_model()->queue.length < server->demand)
        reserve("c%d model=m ttl_ms=3600000", server->requested++);
    server->idle_slots += MAX(server->capacity - (int)server->running->len, 0);
    server->waiting += waiting;
    server->longest_queue = MAX(server->longest_queue, waiting);
    server->reports[0] = (struct tg_replica_load){server->running->len, waiting, false};
    advance_and_expire(STEP_MS);
}

/* Reset the server's statistics and run for `seconds`. Returns the number of steps. */
static int run_server(struct server *server, int seconds)
{
    int steps = seconds * 1000 / STEP_MS;

    server->idle_slots = server->waiting = server->longest_queue = server->highest_limit = 0;
    server->lowest_limit = INT64_MAX;
    for (int i = 1; i <= steps; i++) {
        step_server(server);
        if (i % REPORT_STEPS)
            continue;
        tg_admission_report_load(fixture.admission, get_model(), &server->reports[server->lag], 1,
                                 fixture.now);
        memmove(server->reports + 1, server->reports, LAG_MAX * sizeof(struct tg_replica_load));
        server->lowest_limit = MIN(server->lowest_limit, get_model()->concurrency.limit);
        server->highest_limit = MAX(server->highest_limit, get_model()->concurrency.limit);
    }
    return steps;
}

static void assert_converges(struct server *server, int capacity)
{
    int slack = MAX(capacity / 8, 1);

    server->capacity = capacity;
    run_server(server, 90);

    int steps = run_server(server, 30);

    assert_int_equal(server->idle_slots, 0);
    assert_in_range(server->waiting / steps, 0, 2 * slack);
    assert_in_range(server->longest_queue, 0, 3 * slack);
    assert_in_range(server->lowest_limit, capacity + 1, server->highest_limit);
    assert_in_range(server->highest_limit - server->lowest_limit, 0, slack);
}

static void the_limit_converges_just_above_the_server_capacity_at_any_lag(void **state)
{
    for (int lag = 0; lag <= LAG_MAX; lag += 4) {
        struct server server = {g_rand_new_with_seed(lag), .lag = lag, .demand = 200,
                                .running = g_array_new(false, false, sizeof(struct job))};

        set_policy("model m queue_timeout=1h");
        assert_converges(&server, 64);
        assert_converges(&server, 4);
        server.capacity = 100;
        run_server(&server, 5);
        assert_int_equal(server.running->len, 100);
        assert_converges(&server, 100);
        g_array_unref(server.running);
        g_rand_free(server.rng);
        fixture_teardown(state);
        fixture_setup(state);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(calls_wait_while_the_server_has_a_queue_and_start_when_the_limit_is_cleared),
        fixture_test(external_load_does_not_starve_the_model),
        fixture_test(a_stale_report_does_not_lower_the_limit_repeatedly),
        fixture_test(an_idle_replica_is_not_starved_for_a_busy_one),
        fixture_test(a_full_cache_sets_a_limit_that_expires_without_saturation),
        fixture_test(the_limit_converges_just_above_the_server_capacity_at_any_lag),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
