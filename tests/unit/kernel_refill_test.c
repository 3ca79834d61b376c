/* Token bucket arithmetic at its extremes, compared with 128-bit integers. */
#include "bpf/limit/refill.h"

#include <glib.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>

#include <cmocka.h>

#define DAY (86400 * TG_NS_PER_SECOND)
#define MAX_AMOUNT 500000000000000LL /* the largest amount or burst that the agent writes */

static int64_t get_tokens_after(struct tg_kernel_rate rate, uint64_t elapsed, int steps)
{
    struct tg_kernel_bucket bucket = {.refilled_at_ns = 1};

    for (int step = 1; step <= steps; step++)
        tg_bucket_refill(&bucket, &rate, 1 + (unsigned __int128)elapsed * step / steps);
    return bucket.level / TG_UNITS_PER_TOKEN;
}

static void known_cases_are_exact(void **state)
{
    const int64_t line_rate = 400000000000 / 8;
    struct tg_kernel_rate fast = {line_rate * 3600, line_rate}, slow = {1, 1000};

    (void)state;
    assert_int_equal(get_tokens_after(fast, 1, 1), 50);
    assert_int_equal(get_tokens_after(fast, TG_NS_PER_SECOND / 2, 999983), line_rate / 2);
    assert_int_equal(get_tokens_after(fast, 30 * DAY, 1), line_rate);
    assert_int_equal(get_tokens_after(slow, 3600 * TG_NS_PER_SECOND - 1, 7919), 0);
    assert_int_equal(get_tokens_after(slow, 3600 * TG_NS_PER_SECOND, 7919), 1);
    assert_int_equal(get_tokens_after(slow, 30 * DAY, 1), 720);
    assert_int_equal(get_tokens_after((struct tg_kernel_rate){MAX_AMOUNT * 3600, MAX_AMOUNT}, 3650 * DAY, 1),
                     MAX_AMOUNT);
}

static void a_clock_behind_the_bucket_adds_nothing(void **state)
{
    struct tg_kernel_bucket bucket = {.level = 5, .refilled_at_ns = 1000};

    (void)state;
    tg_bucket_refill(&bucket, &(struct tg_kernel_rate){MAX_AMOUNT, MAX_AMOUNT}, 999);
    assert_int_equal(bucket.level, 5);
    assert_int_equal(bucket.refilled_at_ns, 1000);
}

/* A log-uniform random value in 1..`max`. */
static uint64_t get_random_magnitude(GRand *random, uint64_t max)
{
    uint64_t bits = (uint64_t)g_rand_int(random) << 32 | g_rand_int(random);

    return (bits >> g_rand_int_range(random, 0, 64)) % max + 1;
}

static void random_cases_match_wide_arithmetic(void **state)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(1);

    (void)state;
    for (int i = 0; i < 200000; i++) {
        struct tg_kernel_rate rate = {get_random_magnitude(random, MAX_AMOUNT * 3600),
                                      get_random_magnitude(random, MAX_AMOUNT)};
        uint64_t elapsed = get_random_magnitude(random, 3650 * DAY),
                 amount = get_random_magnitude(random, MAX_AMOUNT * 3600);
        unsigned __int128 gained =
            (unsigned __int128)elapsed * rate.per_hour / TG_NS_PER_SECOND / TG_UNITS_PER_TOKEN;
        unsigned __int128 wait = (unsigned __int128)amount * TG_NS_PER_SECOND / rate.per_hour;

        assert_int_equal(get_tokens_after(rate, elapsed, g_rand_int_range(random, 1, 5)),
                         MIN(gained, (uint64_t)rate.burst));
        if (wait < TG_INFINITE_NS / 2)
            assert_in_range(tg_get_refill_time(amount, rate.per_hour), wait > 1001000 ? wait - 1001000 : 0,
                            wait);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_cases_are_exact),
        cmocka_unit_test(a_clock_behind_the_bucket_adds_nothing),
        cmocka_unit_test(random_cases_match_wide_arithmetic),
    };

    return cmocka_run_group_tests_name("kernel refill", tests, NULL, NULL);
}
