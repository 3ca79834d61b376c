/* Checks lease invariants under seeded loads and faults. Usage: fleet_simulation URI [FIRST_SEED [SEEDS]] */
#include "lib/storage/postgres/schema.h"
#include "tests/support/fleet_simulator.h"

#include <stdio.h>

#define PACED_RUNS 3 /* for each seed */

/* Crosses midnight with skewed clocks. Holds that are lost in a crash are never settled. */
static void test_quota_under_faults(void)
{
    start_simulation("quota", "{\"quota\":\"" G_STRINGIFY(QUOTA) "/day\"}", 8000);
    sim.faults = true;
    set_load(60, 60, 60);
    run_for(35);
    sim.faults = false;
    set_load(random_between(20, 200), random_between(20, 200), random_between(0, 200));
    for (int seconds = 0; seconds < 60 && get_charged_and_held(1) < QUOTA * 99 / 100; seconds++)
        run_for(1);
    set_load(20, 20, 20);
    run_for(8);
    set_load(0, 0, 0);
    run_for(2);
    REQUIRE(get_charged_and_held(1) >= QUOTA * 99 / 100, "only %ld could be used", get_charged_and_held(1));
    finish_simulation();
}

static void test_rate_follows_load(void)
{
    start_simulation("rate", "{\"request_rate\":\"200/s\"}", 0);
    set_load(100, 10, 10);
    run_for(3);
    REQUIRE(sim.result_counts[TG_RATE_LIMITED] == 0, "%ld refused under the rate",
            sim.result_counts[TG_RATE_LIMITED]);
    set_load(360, 20, 20);
    run_for(3);
    set_load(20, 360, 20);

    int64_t moving = run_for(2), settled = run_for(4), moved = -sim.hosts[1].admitted;

    run_for(2);
    moved += sim.hosts[1].admitted;
    REQUIRE(labs(moving - 400) <= 60 && labs(settled - 800) <= 40 && moved >= 300,
            "%ld calls in the first 2 s, %ld in the next 4, then %ld in 2 on the new host", moving, settled,
            moved);
    finish_simulation();
}

static void test_in_flight_slots_are_shared(void)
{
    start_simulation("flight", "{\"max_in_flight\":\"8\"}", 0);
    set_load(100, 0, 0);
    run_for(2);
    set_load(100, 100, 100);

    int64_t admitted = run_for(6);

    /* A call lasts 155 ms on average. */
    REQUIRE(admitted >= 200, "only %ld calls", admitted);
    for (struct host *host = sim.hosts; host < sim.hosts + HOSTS; host++)
        REQUIRE(host->admitted >= 40, "a host got only %ld", host->admitted);
    finish_simulation();
}

/* A client that paces itself with its own token bucket. Its calls have only output tokens. */
static struct pace {
    bool tokens, mixed, refunds;
    int calls_per_host; /* before it moves to the next host; 0 for a random host each time */
    int seconds;
    int64_t size, next, sent, pause_until_ms;
    struct tg_token_bucket own;
    struct tg_token_bucket reference; /* a standalone host's bucket, debited by every admitted call */
    int64_t max_deficit;              /* the most tokens that `reference` lacked for a call */
} pace;

/* Send calls as fast as the client's bucket allows, with occasional pauses. */
static void send_paced(void)
{
    tg_time now = get_host_time(sim.hosts).mono;

    while (sim.now_ms >= pace.pause_until_ms &&
           !tg_bucket_get_wait_ms(&pace.own, MIN(pace.next, pace.own.burst), now)) {
        int host =
            pace.calls_per_host ? pace.sent / pace.calls_per_host % HOSTS : random_between(0, HOSTS - 1);

        tg_bucket_add(&pace.own, -pace.next, now);
        send_call(&sim.hosts[host], 0, pace.next);
        pace.sent++;
        pace.next = pace.mixed ? random_between(1, 2 * pace.size) : pace.size;
        if (random_between(1, 30) == 1)
            pace.pause_until_ms = sim.now_ms + random_between(0, 3000);
    }
}

static void admit_paced(const struct tg_admission_result *result, struct running_call *call)
{
    tg_time now = get_host_time(sim.hosts).mono;
    int64_t amount = pace.tokens ? result->max_tokens : 1;
    int64_t deficit = MIN(amount, pace.reference.burst) - tg_bucket_refill(&pace.reference, now);

    call->output = pace.refunds ? call->output : call->max_tokens;
    pace.max_deficit = MAX(pace.max_deficit, deficit);
    tg_bucket_add(&pace.reference, -amount, now);
}

static void settle_paced(const struct running_call *call)
{
    int64_t refund = pace.tokens ? call->max_tokens - call->output : 0;

    tg_bucket_add(&pace.own, refund, get_host_time(sim.hosts).mono);
    tg_bucket_add(&pace.reference, refund, get_host_time(sim.hosts).mono);
}

/* The seed selects the rate, and a burst that may be below one call. The client sends `percent` of it. */
static void start_paced(const char *scenario, int percent)
{
    static const int calls_per_minute[] = {10, 60, 300, 2400}, calls_per_host_choices[] = {0, 1, 7, 1000};
    static const int burst_tenths[] = {2, 7, 10, 20, 50, 300};

    g_rand_set_seed(sim.rng, sim.seed);
    pace = (struct pace){.tokens = random_between(0, 3)};
    pace.calls_per_host = calls_per_host_choices[random_between(0, 3)];
    pace.mixed = pace.tokens && random_between(0, 1);
    pace.refunds = random_between(0, 1);
    pace.next = pace.size = pace.tokens ? 1000 : 1;

    int calls = calls_per_minute[random_between(0, 3)], tenths = burst_tenths[random_between(0, 5)];
    int64_t rate = calls * pace.size, burst = MAX(tenths * pace.size / 10, 1);
    const char *unit = pace.tokens ? "token" : "request";
    g_autofree char *fields =
        g_strdup_printf("{\"%s_rate\":\"%ld/min\",\"%s_burst\":\"%ld\"}", unit, rate, unit, burst);

    start_simulation(scenario, fields, 0);
    pace.seconds = CLAMP(3000 / calls, 8, 60);
    pace.own = pace.reference = (struct tg_token_bucket){rate, burst, burst, .period = 60 * TG_SECOND};
    pace.own.rate = rate * percent / 100;
    pace.own.burst = pace.own.level = MAX(burst * percent / 100, burst);
    sim.client = (struct client){send_paced, admit_paced, settle_paced};
}

static void run_paced(void)
{
    run_for(pace.seconds);
    pace.pause_until_ms = INT64_MAX;
    run_for(3);
}

static void test_no_refusal_below_rate(void)
{
    start_paced("under", 80);
    run_paced();
    REQUIRE(sim.result_counts[TG_OK] == pace.sent, "%ld of %ld calls passed", sim.result_counts[TG_OK],
            pace.sent);
    finish_simulation();
}

static void test_rate_is_enforced(void)
{
    start_paced("over", 300);
    run_paced();
    REQUIRE(pace.max_deficit <= pace.reference.burst + pace.size * (1 + pace.mixed),
            "%ld ahead of a standalone host", pace.max_deficit);
    finish_simulation();
}

/* Tokens taken during a partition, or under a larger burst, must not become debt. */
static void test_no_spurious_debt(void)
{
    start_simulation("debt", "{\"token_rate\":\"30k/s\"}", 0);
    set_load(30, 30, 10);
    sim.faults = true;
    run_for(20);
    sim.faults = false;
    set_load(30, 30, 10);
    run_for(8);
    edit_tenant("{\"token_rate\":\"30k/s\",\"token_burst\":\"5k\"}");
    set_load(10, 10, 10);
    sim.result_counts[TG_RATE_LIMITED] = 0;
    run_for(3);
    REQUIRE(sim.result_counts[TG_RATE_LIMITED] == 0, "%ld refused", sim.result_counts[TG_RATE_LIMITED]);
    finish_simulation();
}

static void send_to_any(const struct running_call *)
{
    send_call(&sim.hosts[random_between(0, HOSTS - 1)], 10, 10);
}

static void test_single_slot_follows_calls(void)
{
    start_simulation("slot", "{\"max_in_flight\":\"1\"}", 0);
    sim.client.settled = send_to_any;
    send_to_any(NULL);

    int64_t admitted = run_for(10);

    REQUIRE(sim.result_counts[TG_RATE_LIMITED] == 0 && admitted >= 15, "one was refused, or only %ld passed",
            admitted);
    finish_simulation();
}

int main(int argc, char **argv)
{
    if (argc < 2)
        errx(2, "usage: fleet_simulation URI [FIRST_SEED [SEEDS]]");

    int first = argc > 2 ? g_ascii_strtoll(argv[2], NULL, 10) : 1,
        seeds = argc > 3 ? g_ascii_strtoll(argv[3], NULL, 10) : 3;

    sim.pg = tg_pg_new(argv[1], 60000);
    sim.rng = g_rand_new();
    for (sim.seed = first; sim.seed < first + seeds; sim.seed++) {
        test_no_spurious_debt();
        test_single_slot_follows_calls();
        test_quota_under_faults();
        test_rate_follows_load();
        test_in_flight_slots_are_shared();
    }
    for (sim.seed = first * PACED_RUNS; sim.seed < (first + seeds) * PACED_RUNS; sim.seed++) {
        test_no_refusal_below_rate();
        test_rate_is_enforced();
    }
    printf("%d seeds, %ld calls\n", seeds, sim.calls);
    return 0;
}
