/* Token buckets, modes, rate scaling and policy changes, through the real programs. */
#include "tests/unit/kernel_suite.h"

#include <event2/event.h>

static size_t get_frame_size(struct packet packet)
{
    struct frame frame;

    build_frame(&frame, &packet);
    return frame.size;
}

static void a_burst_passes_and_the_rest_is_counted(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 20)));
    set_tenant("other", 2, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 20)));
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 15), 15);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 2), 35), 5);
    assert_int_equal(fixture_count_passed(&suite, make_udp(2, 1), 20), 20);

    struct tg_datapath_stats stats = fixture_get_stats(&suite, "acme");

    assert_int_equal(stats.passed_packets, 20);
    assert_int_equal(stats.passed_bytes, 20 * get_frame_size(make_udp(1, 1)));
    assert_int_equal(stats.limit_hits[TG_PACKET_RATE][TG_ENFORCE], 30);
    assert_int_equal(fixture_get_stats(&suite, NULL).passed_packets, 40);
    assert_int_equal(get_enforced_hits("other", TG_PACKET_RATE), 0);
}

static void bytes_are_limited_and_a_smaller_packet_still_fits(void)
{
    struct packet large = make_udp(1, 1), small = make_udp(1, 1);

    large.payload_size = 1000;
    set_tenant(
        "acme", 1,
        limit_rate(TG_BYTE_RATE, make_rate(1, HOUR, 3 * get_frame_size(large) + 2 * get_frame_size(small))));
    assert_int_equal(fixture_count_passed(&suite, large, 10), 3);
    assert_int_equal(fixture_count_passed(&suite, small, 10), 2);
    assert_int_equal(get_enforced_hits("acme", TG_BYTE_RATE), 15);
}

static void a_packet_larger_than_the_burst_passes_from_a_full_bucket(void)
{
    struct packet large = make_udp(1, 1);

    large.payload_size = 1400;
    set_tenant("acme", 1, limit_rate(TG_BYTE_RATE, make_rate(1, HOUR, 500)));
    assert_int_equal(fixture_count_passed(&suite, large, 3), 1);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 3), 0);
}

static void syns_over_the_connection_rate_are_dropped(void)
{
    set_tenant("acme", 1, limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 3)));
    assert_int_equal(fixture_count_passed(&suite, make_syn(1, 1, 1000), 3), 3); /* retransmissions are free */
    for (int port = 1000; port < 1003; port++)
        open_connection(1, 1, port);
    for (int port = 1003; port < 1010; port++)
        assert_int_equal(fixture_receive(&suite, make_syn(1, 1, port)), DROPPED);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 5), 5);
    assert_int_equal(get_enforced_hits("acme", TG_CONNECTION_RATE), 7);
    assert_int_equal(fixture_get_stats(&suite, "acme").connection_count, 3);
}

static void zero_allows_nothing(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(0, 1, 5)));
    set_tenant("other", 2, limit_rate(TG_BYTE_RATE, make_rate(1000, 1, 0)));
    set_tenant("third", 3, limit_connections(0));
    assert_int_equal(
        fixture_count_passed(&suite, make_udp(1, 1), 5) + fixture_count_passed(&suite, make_udp(2, 1), 5), 0);
    assert_int_equal(fixture_receive(&suite, make_syn(3, 1, 1000)), REPLIED);
}

static void a_refusal_costs_no_other_bucket(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 10));

    limits.rates[TG_CONNECTION_RATE] = make_rate(1, HOUR, 2);
    limits.max_connections = 0;
    set_tenant("acme", 1, limits);
    assert_int_equal(fixture_count_passed(&suite, make_syn(1, 1, 1000), 30), 0);
    assert_int_equal(get_enforced_hits("acme", TG_MAX_CONNECTIONS), 30);

    limits.max_connections = TG_UNSET;
    set_tenant("acme", 1, limits);
    for (int port = 1000; port < 1030; port++)
        assert_int_equal(fixture_receive(&suite, make_syn(1, 1, port)), port < 1002 ? PASSED : ANSWERED);

    fixture_set_host(&suite, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 3)));
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 30), 3);
    assert_int_equal(get_enforced_hits(NULL, TG_PACKET_RATE), 27);

    fixture_set_host(&suite, make_unlimited());
    pin_to_cpu(1);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 30), 5);
}

static void observing_counts_and_passes(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 5)),
                              host = make_unlimited();

    limits.mode = TG_OBSERVE;
    limits.max_connections = 0;
    set_tenant("acme", 1, limits);
    assert_int_equal(fixture_count_passed(&suite, make_syn(1, 1, 1000), 1) +
                         fixture_count_passed(&suite, make_udp(1, 1), 19),
                     20);
    assert_int_equal(fixture_get_stats(&suite, "acme").limit_hits[TG_PACKET_RATE][TG_OBSERVE], 15);
    assert_int_equal(fixture_get_stats(&suite, "acme").limit_hits[TG_MAX_CONNECTIONS][TG_OBSERVE], 1);

    limits.mode = TG_ENFORCE;
    set_tenant("acme", 1, limits);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 7), 0);

    limits.mode = TG_SUSPENDED;
    set_tenant("other", 2, limits);
    assert_int_equal(fixture_count_passed(&suite, make_udp(2, 1), 4), 0);
    assert_int_equal(get_enforced_hits("other", TG_SUSPENSION), 4);

    host.mode = TG_OBSERVE;
    fixture_set_host(&suite, host);
    assert_int_equal(
        fixture_count_passed(&suite, make_udp(1, 1), 3) + fixture_count_passed(&suite, make_udp(2, 1), 3), 6);
    assert_int_equal(fixture_get_stats(&suite, "acme").limit_hits[TG_PACKET_RATE][TG_OBSERVE], 18);
    assert_int_equal(get_enforced_hits("acme", TG_PACKET_RATE), 7);
}

static void a_change_neither_refills_nor_resets(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 10)));
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 15), 10);
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(2, HOUR, 1000)));
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 15), 0);
    assert_int_equal(get_enforced_hits("acme", TG_PACKET_RATE), 20);

    /* The time before a change is credited at the old rate. */
    g_usleep(300000);

    tg_time start = tg_read_clock(CLOCK_MONOTONIC);

    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(100, 1, 1000)));

    int passed = fixture_count_passed(&suite, make_udp(1, 1), 40);

    assert_in_range(passed, 0, (tg_read_clock(CLOCK_MONOTONIC) - start) * 100 / TG_SECOND + 1);
}

static void a_prepared_change_applies_only_after_commit(void)
{
    struct tg_prefix moved = parse_prefix("10.1.0.0/16");
    struct tg_datapath_tenant tenant = {
        "new", limit_rate(TG_PACKET_RATE, make_rate(0, 1, -1)), &moved, 1, NULL, 0};
    struct tg_datapath_change change = {NULL, &tenant, 1, (const char *[]){"acme"}, 1};
    struct tg_datapath_stats stats;
    struct tg_error err;

    set_tenant("acme", 1, make_unlimited());
    assert_int_equal(tg_datapath_prepare(suite.datapath, &change, &err), 0);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 2), 2);
    tg_datapath_abort(suite.datapath);
    set_tenant("other", 2, make_unlimited());
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 2), 2);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, 4);

    fixture_apply_change(&suite, change);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 3), 0);
    assert_false(tg_datapath_get_stats(suite.datapath, "acme", &stats));
    assert_int_equal(fixture_get_stats(&suite, "new").passed_packets, 0);
    assert_int_equal(get_enforced_hits("new", TG_PACKET_RATE), 3);
}

static void rate_scaling_applies_and_expires(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(100, HOUR, 1000)));
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 10), 10);
    tg_datapath_scale_rates(suite.datapath, "acme", 0.05, false, 60 * TG_SECOND);
    assert_int_equal(fixture_get_stats(&suite, "acme").effective_rates[TG_PACKET_RATE].burst, 50);
    assert_true(fixture_get_stats(&suite, "acme").effective_rates[TG_CONNECTION_RATE].per_second < 0);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 100), 50);

    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(100, HOUR, 2000)));
    assert_int_equal(fixture_get_stats(&suite, "acme").effective_rates[TG_PACKET_RATE].burst, 100);
    tg_datapath_scale_rates(suite.datapath, "acme", 0.05, false, 20 * TG_MILLISECOND);
    g_usleep(30000);
    assert_int_equal(fixture_get_stats(&suite, "acme").effective_rates[TG_PACKET_RATE].burst, 2000);
}

static void rate_scaling_during_a_change_stays_with_its_tenant(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_PACKET_RATE, make_rate(100, HOUR, 1000));
    struct tg_datapath_tenant tenants[] = {{"new", limits, NULL, 0, NULL, 0},
                                           {"edited", limits, NULL, 0, NULL, 0}};
    struct tg_datapath_change change = {NULL, tenants, 2, (const char *[]){"replaced", "removed"}, 2};
    struct tg_error err;

    set_tenant("replaced", 1, limits);
    set_tenant("removed", 2, limits);
    set_tenant("edited", 3, limits);
    for (int commit = 0; commit < 2; commit++) {
        assert_int_equal(tg_datapath_prepare(suite.datapath, &change, &err), 0);
        tg_datapath_scale_rates(suite.datapath, "replaced", 0.1, false, 60 * TG_SECOND);
        tg_datapath_scale_rates(suite.datapath, "removed", 0.1, false, 60 * TG_SECOND);
        tg_datapath_scale_rates(suite.datapath, "edited", commit ? 0.25 : 0.5, false, 60 * TG_SECOND);
        assert_int_equal(fixture_get_stats(&suite, "replaced").effective_rates[TG_PACKET_RATE].burst, 100);
        (commit ? tg_datapath_commit : tg_datapath_abort)(suite.datapath);
        assert_int_equal(fixture_get_stats(&suite, "edited").effective_rates[TG_PACKET_RATE].burst,
                         commit ? 250 : 500);
    }
    assert_int_equal(fixture_get_stats(&suite, "new").effective_rates[TG_PACKET_RATE].burst, 1000);
}

static void a_retry_storm_sets_a_base_for_unlimited_rates(void)
{
    set_tenant("acme", 1, make_unlimited());
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 30), 30);

    tg_time start = tg_read_clock(CLOCK_MONOTONIC);

    tg_datapath_scale_rates(suite.datapath, "acme", 0.05, true, 60 * TG_SECOND);

    int passed = fixture_count_passed(&suite, make_udp(1, 1), 200);

    assert_in_range(passed, 10, 11 + (tg_read_clock(CLOCK_MONOTONIC) - start) * 10 / TG_SECOND);
    tg_datapath_scale_rates(suite.datapath, "acme", 1, false, 0);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 200), 200);
}

static void cache_collisions_keep_tokens_and_counts_separate(void)
{
    g_autofree struct tg_datapath_tenant *fillers =
        g_new0(struct tg_datapath_tenant, TG_TENANT_CACHE_SIZE / 2 - 1);
    char names[TG_TENANT_CACHE_SIZE / 2][8];

    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 4000)));
    for (int i = 0; i < TG_TENANT_CACHE_SIZE / 2 - 1; i++) {
        g_snprintf(names[i], sizeof(names[i]), "t%d", i);
        fillers[i] = (struct tg_datapath_tenant){.name = names[i], .limits = make_unlimited()};
    }
    fixture_apply_change(&suite, (struct tg_datapath_change){.tenants = fillers,
                                                             .tenant_count = TG_TENANT_CACHE_SIZE / 2 - 1});
    set_tenant("other", 2, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 3000)));
    assert_int_equal(tg_slots_find(suite.datapath->slots, "other") -
                         tg_slots_find(suite.datapath->slots, "acme"),
                     TG_TENANT_CACHE_SIZE / 2);
    for (int round = 0; round < 1000; round++)
        for (int net = 1; net <= 2; net++)
            fixture_count_passed(&suite, make_udp(net, 1), 5);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, 4000);
    assert_int_equal(fixture_get_stats(&suite, "other").passed_packets, 3000);
    assert_int_equal(get_enforced_hits("other", TG_PACKET_RATE), 2000);
    assert_int_equal(get_enforced_hits("acme", TG_PACKET_RATE), 1000);

    /* A cached tenant drop ends when the limit is removed. */
    set_tenant("acme", 1, make_unlimited());
    set_tenant("other", 2, make_unlimited());
    assert_int_equal(
        fixture_count_passed(&suite, make_udp(1, 1), 1) + fixture_count_passed(&suite, make_udp(2, 1), 1), 2);
}

static void a_repeated_flood_is_counted_exactly_and_stops_no_other_packet(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 3));
    struct packet other_port = make_syn(1, 1, 2000);

    other_port.to.port = 22;
    set_tenant("acme", 1, limits);
    for (int port = 1000; port < 1100; port++) {
        fixture_connect(&suite, &(struct connection){}, get_client(1, 1, port), get_server());
        assert_int_equal(get_enforced_hits("acme", TG_CONNECTION_RATE), MAX(port - 1002, 0));
    }
    assert_int_equal(
        fixture_count_passed(&suite, make_udp(1, 1), 1) + fixture_count_passed(&suite, other_port, 1), 2);
    assert_int_equal(fixture_count_passed(&suite, make_syn(1, 2, 1000), 3), 0);
    assert_int_equal(fixture_receive(&suite, make_syn(2, 1, 1000)), PASSED);

    /* A longer prefix inside the flooding tenant's belongs to its own tenant. */
    fixture_set_tenant(&suite, "inner", use_ipv6 ? "2001:db8:1:7::/64" : "10.1.0.7", make_unlimited());
    assert_int_equal(fixture_count_passed(&suite, make_syn(1, 0, 1000), 5), 0);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 7, 1000)), PASSED);

    limits.mode = TG_OBSERVE;
    set_tenant("acme", 1, limits);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1100)), PASSED);
    assert_int_equal(get_enforced_hits("acme", TG_CONNECTION_RATE), 105);
}

static void egress_is_limited_but_not_bare_acknowledgements(void)
{
    struct connection connection;
    int sent = 0;

    set_tenant("acme", 1, limit_rate(TG_EGRESS_RATE, make_rate(5500, HOUR, -1)));
    assert_int_equal(fixture_connect(&suite, &connection, get_client(1, 1, 1000), get_server()), PASSED);
    for (int i = 0; i < 10; i++)
        sent += send_from_server(&suite, &connection, ACK, 1000) == PASSED;
    assert_int_equal(sent, 5);
    assert_int_equal(send_from_server(&suite, &connection, ACK, 0), PASSED);
    assert_int_equal(get_enforced_hits("acme", TG_EGRESS_RATE), 5);
    connection.server.payload_size = 1000;
    assert_int_equal(fixture_get_stats(&suite, "acme").egress_bytes, 5 * get_frame_size(connection.server));
}

static void append_event(const struct tg_drop_sample *event, void *events)
{
    g_array_append_val(events, *event);
}

static void drops_are_sampled_at_a_bounded_rate(void)
{
    g_autoptr(GArray) events = g_array_new(false, false, sizeof(struct tg_drop_sample));
    struct tg_datapath_limits limits = limit_rate(TG_PACKET_RATE, make_rate(0, 1, -1));

    tg_datapath_set_sample_handler(suite.datapath, append_event, events);
    g_usleep(250000);
    event_base_loop(suite.loop, EVLOOP_NONBLOCK);
    g_array_set_size(events, 0);

    tg_time start = tg_read_clock(CLOCK_MONOTONIC);

    limits.mode = TG_OBSERVE; /* every packet then takes the slow path, which samples */
    set_tenant("acme", 1, limits);
    fixture_count_passed(&suite, make_udp(1, 7), 2000);
    event_base_loop(suite.loop, EVLOOP_NONBLOCK);
    assert_in_range(events->len, 1, 11 + (tg_read_clock(CLOCK_MONOTONIC) - start) * 10 / TG_SECOND);

    const struct tg_drop_sample *event = &g_array_index(events, struct tg_drop_sample, 0);
    char text[TG_ADDRESS_TEXT_SIZE];

    assert_string_equal(event->tenant, "acme");
    assert_string_equal(tg_endpoint_format(&event->client, text), "10.1.0.7:5000");
    assert_true(event->dimension == TG_PACKET_RATE && event->observed && !event->global);
}

int main(void)
{
    const struct kernel_test tests[] = {
        ALL_VARIANTS(a_burst_passes_and_the_rest_is_counted),
        ALL_VARIANTS(bytes_are_limited_and_a_smaller_packet_still_fits),
        ALL_VARIANTS(a_packet_larger_than_the_burst_passes_from_a_full_bucket),
        ALL_VARIANTS(syns_over_the_connection_rate_are_dropped),
        ALL_VARIANTS(zero_allows_nothing),
        ALL_VARIANTS(a_refusal_costs_no_other_bucket),
        ALL_VARIANTS(observing_counts_and_passes),
        ALL_VARIANTS(a_repeated_flood_is_counted_exactly_and_stops_no_other_packet),
        ALL_VARIANTS(egress_is_limited_but_not_bare_acknowledgements),
        ONE_VARIANT(a_change_neither_refills_nor_resets),
        ONE_VARIANT(a_prepared_change_applies_only_after_commit),
        ONE_VARIANT(rate_scaling_during_a_change_stays_with_its_tenant),
        ONE_VARIANT(rate_scaling_applies_and_expires),
        ONE_VARIANT(a_retry_storm_sets_a_base_for_unlimited_rates),
        ONE_VARIANT(cache_collisions_keep_tokens_and_counts_separate),
        ONE_VARIANT(drops_are_sampled_at_a_bounded_rate),
    };

    return run_kernel_tests("kernel rates", tests, G_N_ELEMENTS(tests));
}
