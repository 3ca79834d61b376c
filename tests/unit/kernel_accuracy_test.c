/* Token bucket accuracy with all CPUs taking tokens concurrently. */
#include "tests/support/accuracy.h"
#include "tests/unit/kernel_suite.h"

static int get_cpu_count(void)
{
    return sysconf(_SC_NPROCESSORS_ONLN);
}

static void passed_packets_stay_within_rate_and_burst(void)
{
    static const int64_t cases[][2] = {{10, 10}, {1000, 1}, {20000, 20000}, {200000, 100}};

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        struct accuracy result =
            measure_accuracy(&suite, cases[i][0], cases[i][1], get_cpu_count(), 500 * TG_MILLISECOND);

        print_message("# %d CPUs, %ld/s, burst %ld: %lu of %lu passed, %.0f allowed\n", get_cpu_count(),
                      cases[i][0], cases[i][1], result.passed, result.offered, result.allowed);
        assert_in_range(result.passed, MIN((uint64_t)cases[i][1], result.offered) * 99 / 100,
                        result.allowed * 1.01);
    }
}

/* The refill is negligible, so the only missing tokens are those cached on idle CPUs. */
static void cpu_caches_hold_under_one_percent_of_the_burst(void)
{
    enum {
        BURST = 40000
    };
    struct packet packet = make_udp(1, 1);
    struct frame frame;

    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, BURST)));
    build_frame(&frame, &packet);
    for (int cpu = 0; cpu < get_cpu_count(); cpu++) {
        pin_to_cpu(cpu);
        assert_int_equal(fixture_count_passed(&suite, packet, 4), 4);
    }
    run_program(suite.ingress, &frame, 0, BURST, &(uint32_t){});
    assert_in_range(fixture_get_stats(&suite, "acme").passed_packets, BURST * 99 / 100, BURST);
    for (int cpu = 0; cpu < get_cpu_count(); cpu++) {
        pin_to_cpu(cpu);
        fixture_count_passed(&suite, packet, BURST / 100);
    }
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, BURST);
}

static void cached_tokens_do_not_survive_slot_reuse(void)
{
    set_tenant("gone", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 1000000)));
    pin_to_cpu(get_cpu_count() - 1);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 4), 4);
    fixture_apply_change(
        &suite, (struct tg_datapath_change){.removed_names = (const char *[]){"gone"}, .removed_count = 1});
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 10)));
    pin_to_cpu(0);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 10), 10);
    pin_to_cpu(get_cpu_count() - 1);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 10), 0);
}

static void less_than_the_rate_is_never_dropped(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1000, 1, 1)));
    for (int i = 0; i < 300; i++) {
        pin_to_cpu(i % get_cpu_count());
        assert_int_equal(fixture_receive(&suite, make_udp(1, 1)), PASSED);
        g_usleep(1001);
    }
}

int main(void)
{
    const struct kernel_test tests[] = {
        ONE_VARIANT(passed_packets_stay_within_rate_and_burst),
        ONE_VARIANT(cpu_caches_hold_under_one_percent_of_the_burst),
        ONE_VARIANT(cached_tokens_do_not_survive_slot_reuse),
        ONE_VARIANT(less_than_the_rate_is_never_dropped),
    };

    return run_kernel_tests("kernel accuracy", tests, G_N_ELEMENTS(tests));
}
