/* Classification: prefixes, ports, unmatched sources and bound flows. */
#include "tests/support/prefix.h"
#include "tests/unit/kernel_suite.h"

#include <string.h>

#define RANDOM_TENANTS 300

static struct in6_addr get_random_address(GRand *random, const struct tg_prefix *near)
{
    struct in6_addr address = near->address;

    /* Keeping a random number of leading bits makes prefixes nest, and addresses just miss them. */
    for (int bit = g_rand_int_range(random, use_ipv6 ? 3 : 96, 129); bit < 128; bit++)
        address.s6_addr[bit / 8] ^= g_rand_boolean(random) << (7 - bit % 8);
    return address;
}

static int find_longest_match(const struct tg_prefix *prefixes, int count, const struct in6_addr *address)
{
    int best = -1;

    for (int i = 0; i < count; i++)
        if (prefix_contains(&prefixes[i], address) &&
            (best < 0 || prefixes[i].length > prefixes[best].length))
            best = i;
    return best;
}

static void the_longest_prefix_wins(void)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(2 * use_ipv6 + suite.tc);
    struct tg_prefix prefixes[RANDOM_TENANTS] = {{make_udp(1, 1).from.address, 128}};
    struct tg_datapath_tenant tenants[RANDOM_TENANTS];
    char names[RANDOM_TENANTS][8];
    uint64_t expected[RANDOM_TENANTS + 1] = {};

    for (int i = 1; i < RANDOM_TENANTS;) {
        struct tg_prefix *next = &prefixes[i];
        bool taken = false;

        *next = (struct tg_prefix){get_random_address(random, &prefixes[g_rand_int_range(random, 0, i)]),
                                   g_rand_int_range(random, use_ipv6 ? 8 : 100, 129)};
        for (uint32_t bit = next->length; bit < 128; bit++)
            next->address.s6_addr[bit / 8] &= ~(0x80 >> bit % 8);
        for (int other = 0; other < i; other++)
            taken |= !memcmp(next, &prefixes[other], sizeof(*next));
        i += !taken;
    }
    for (int i = 0; i < RANDOM_TENANTS; i++) {
        g_snprintf(names[i], sizeof(names[i]), "t%d", i);
        tenants[i] = (struct tg_datapath_tenant){
            .name = names[i], .limits = make_unlimited(), .prefixes = &prefixes[i], 1};
    }
    fixture_apply_change(&suite,
                         (struct tg_datapath_change){.tenants = tenants, .tenant_count = RANDOM_TENANTS});
    for (int i = 0; i < 3000; i++) {
        struct packet packet = make_udp(1, 1);

        packet.from.address =
            get_random_address(random, &prefixes[g_rand_int_range(random, 0, RANDOM_TENANTS)]);
        expected[1 + find_longest_match(prefixes, RANDOM_TENANTS, &packet.from.address)]++;
        fixture_receive(&suite, packet);
    }
    for (int i = -1; i < RANDOM_TENANTS; i++)
        assert_int_equal(fixture_get_stats(&suite, i < 0 ? "default" : names[i]).passed_packets,
                         expected[1 + i]);
}

static void a_port_selects_the_tenant_if_no_prefix_matches(void)
{
    struct tg_datapath_tenant by_port = {
        "ported", make_unlimited(), NULL, 0, (struct tg_port_range[]){{8001, 8002}, {8009, 8020}}, 2};

    fixture_apply_change(&suite, (struct tg_datapath_change){.tenants = &by_port, .tenant_count = 1});
    set_tenant("acme", 1, make_unlimited());
    fixture_set_tenant(&suite, "everyone", use_ipv6 ? "0.0.0.0/0" : "::/0", make_unlimited());
    for (int net = 1; net <= 2; net++) {
        for (const uint16_t *port = (const uint16_t[]){8000, 8001, 8002, 8020, 0}; *port; port++) {
            struct packet packet = make_udp(net, 1);

            packet.to.port = *port;
            fixture_receive(&suite, packet);
        }
    }
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, 3);
    assert_int_equal(fixture_get_stats(&suite, "ported").passed_packets, 2);
    assert_int_equal(fixture_get_stats(&suite, "default").passed_packets, 1);
}

static void a_policy_that_does_not_fit_changes_nothing(void)
{
    enum {
        COUNT = 70000
    };
    g_autofree struct tg_prefix *prefixes = g_new(struct tg_prefix, COUNT);
    struct tg_datapath_tenant tenant = {
        "acme", limit_rate(TG_PACKET_RATE, make_rate(0, 1, -1)), prefixes, COUNT, NULL, 0};
    struct tg_error err;

    set_tenant("acme", 1, make_unlimited());
    for (int i = 0; i < COUNT; i++)
        prefixes[i] = (struct tg_prefix){get_client(1 + i / 65536, i % 65536, 1).address, 128};
    assert_int_not_equal(
        tg_datapath_prepare(suite.datapath, &(struct tg_datapath_change){NULL, &tenant, 1, NULL, 0}, &err),
        0);
    assert_non_null(strstr(err.text, "raise --max-tenants"));
    set_tenant("other", 3, make_unlimited());
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 3), 3);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, 3);

    tenant.prefix_count = 49152;
    fixture_apply_change(&suite, (struct tg_datapath_change){.tenants = &tenant, .tenant_count = 1});
    assert_int_equal(fixture_receive(&suite, make_udp(1, 49151)), DROPPED);
    assert_int_equal(fixture_receive(&suite, make_udp(1, 49152)), PASSED);
}

static void share_network(int net)
{
    struct tg_prefix shared = {get_client(net, 0, 1).address, use_ipv6 ? 48 : 112};

    shared.address.s6_addr[15] = 0;
    fixture_apply_change(
        &suite, (struct tg_datapath_change){
                    .host = &(struct tg_datapath_host){make_unlimited(), &shared, 1, HOUR * TG_SECOND}});
}

static void default_limits_each_address_separately(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 5));
    struct packet neighbour = make_udp(1, 1);

    open_connection(1, 3, 1000);
    limits.max_connections = 1;
    fixture_set_tenant(&suite, "default", NULL, limits);
    share_network(2);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 20), 5);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 2), 20), 5);
    neighbour.from.address.s6_addr[15] = 99; /* in the same /64 */
    assert_int_equal(fixture_count_passed(&suite, neighbour, 20), use_ipv6 ? 0 : 5);
    assert_int_equal(fixture_count_passed(&suite, make_udp(2, 1), 20), 20);

    assert_int_equal(fixture_receive(&suite, make_syn(1, 3, 1001)), REPLIED);
    open_connection(1, 4, 1000);
    open_connection(2, 1, 1000);
    open_connection(2, 1, 1001);
    assert_int_equal(get_connection_count("default"), 4);
}

static void a_flood_of_addresses_blocks_no_other_source(void)
{
    fixture_set_tenant(&suite, "default", NULL, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 5)));
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 20), 5);
    for (int source = 0; source < 100000; source++)
        fixture_receive(&suite, make_udp(10 + source / 65536, source % 65536));
    assert_true(get_global_counter("address_table_full") > 0);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 20), 0);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 2), 3), 3);
}

static void unmatched_sources_leave_half_of_the_host_bucket(void)
{
    fixture_set_host(&suite, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 100)));
    set_tenant("acme", 1, make_unlimited());
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 1), 1);
    assert_int_equal(fixture_count_passed(&suite, make_udp(2, 1), 200), 49);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 200), 50);
}

static void bind_flow(const char *tenant, const struct connection *connection)
{
    tg_datapath_bind_flow(
        suite.datapath,
        &(struct tg_binding){tenant, &connection->client.from, .server = &connection->client.to},
        &(struct tg_binding_refusal){});
}

static void binding_affects_only_the_bound_flow(void)
{
    struct connection connection = open_connection(1, 1, 1000), neighbour = open_connection(1, 1, 1001);

    fixture_set_tenant(&suite, "keyed", NULL, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 2)));
    bind_flow("keyed", &connection);
    bind_flow("keyed", &connection);
    for (int i = 0; i < 5; i++) {
        assert_int_equal(send_from_client(&suite, &connection, ACK, 300), i < 2 ? PASSED : DROPPED);
        assert_int_equal(send_from_client(&suite, &neighbour, ACK, 300), PASSED);
    }
    send_from_server(&suite, &connection, ACK, 100);
    assert_true(fixture_get_stats(&suite, "keyed").egress_bytes > 100);
    advance_flow_time(TG_SECOND);
    assert_int_equal(get_connection_count("keyed"), 1);

    /* The next tenant in the slot does not inherit the flow. */
    fixture_apply_change(
        &suite, (struct tg_datapath_change){
                    NULL, &(struct tg_datapath_tenant){.name = "successor", .limits = make_unlimited()}, 1,
                    (const char *[]){"keyed"}, 1});
    assert_int_equal(get_connection_count("successor"), 0);
    assert_int_equal(get_connection_count("default"), 2);
}

static void a_tenant_that_may_send_nothing_keeps_no_flow(void)
{
    struct tg_datapath_limits blocking[] = {make_unlimited(), limit_rate(TG_PACKET_RATE, make_rate(0, 1, -1)),
                                            limit_rate(TG_BYTE_RATE, make_rate(100, 1, 0))};

    blocking[0].mode = TG_SUSPENDED;
    for (size_t i = 0; i < G_N_ELEMENTS(blocking); i++) {
        struct connection before = open_connection(1, 1, 1000 + i), after = open_connection(1, 2, 1000 + i);

        fixture_set_tenant(&suite, "keyed", NULL, make_unlimited());
        bind_flow("keyed", &before);
        assert_int_equal(get_connection_count("keyed"), 1);
        fixture_set_tenant(&suite, "keyed", NULL, blocking[i]);
        advance_flow_time(TG_SECOND);
        bind_flow("keyed", &after);
        assert_int_equal(send_from_client(&suite, &before, ACK, 300), PASSED);
        assert_int_equal(send_from_client(&suite, &after, ACK, 300), PASSED);
    }
}

static void behind_dnat_the_client_alone_must_be_unique(void)
{
    struct connection only = open_connection(1, 1, 1000), twice = open_connection(1, 2, 1000), again;
    struct tg_endpoint inner = parse_endpoint("172.17.0.2:80"), other_port = get_server();

    other_port.port++;
    assert_int_equal(fixture_connect(&suite, &again, twice.client.from, other_port), PASSED);
    fixture_set_tenant(&suite, "keyed", NULL, make_unlimited());
    tg_datapath_bind_flow(suite.datapath, &(struct tg_binding){"keyed", &twice.client.from, .server = &inner},
                          &(struct tg_binding_refusal){});
    assert_int_equal(get_connection_count("keyed"), 0);
    tg_datapath_bind_flow(suite.datapath, &(struct tg_binding){"keyed", &only.client.from, .server = &inner},
                          &(struct tg_binding_refusal){});
    assert_int_equal(get_connection_count("keyed"), 1);
}

static void shared_and_matched_sources_are_never_bound(void)
{
    struct connection pooled = open_connection(1, 1, 1000), sibling = open_connection(1, 1, 1001);
    struct connection proxied = open_connection(2, 1, 1000), matched = open_connection(3, 1, 1000);

    fixture_set_tenant(&suite, "one", NULL, make_unlimited());
    fixture_set_tenant(&suite, "two", NULL, make_unlimited());
    set_tenant("acme", 3, make_unlimited());
    share_network(2);
    bind_flow("one", &proxied);
    bind_flow("one", &matched);
    bind_flow("one", &sibling);
    bind_flow("one", &pooled);
    assert_int_equal(get_connection_count("one"), 2);

    bind_flow("two", &pooled);
    advance_flow_time(0);
    bind_flow("two", &sibling);
    assert_int_equal(get_connection_count("one") + get_connection_count("two"), 0);

    fixture_set_tenant(&suite, "default", NULL, limit_rate(TG_PACKET_RATE, make_rate(0, 1, -1)));
    assert_int_equal(send_from_client(&suite, &pooled, ACK, 300), PASSED);
    assert_int_equal(fixture_receive(&suite, make_udp(1, 2)), DROPPED);
}

static void check_state_survives(uint32_t max_tenants, uint32_t max_flows)
{
    struct tg_prefix net = parse_prefix("10.1.0.0/16");
    struct tg_datapath_tenant tenants[] = {
        {"keyed", make_unlimited(), NULL, 0, NULL, 0},
        {"acme", limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 20)), &net, 1, NULL, 0}};

    tenants[1].limits.max_connections = 2;
    fixture_set_tenant(&suite, "gone", "10.3.0.0/16", make_unlimited());
    fixture_apply_change(&suite, (struct tg_datapath_change){.tenants = tenants, .tenant_count = 2});
    tg_datapath_scale_rates(suite.datapath, "acme", 0.5, false, 600 * TG_SECOND);

    struct connection first = open_connection(1, 1, 1000), keyed = open_connection(2, 1, 1000);

    open_connection(1, 1, 1001);
    open_connection(3, 1, 1000);
    bind_flow("keyed", &keyed);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 5), 5);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1002)), REPLIED);

    restart_datapath(max_tenants, max_flows, tenants, 2);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1002)), REPLIED);
    assert_int_equal(fixture_count_passed(&suite, make_udp(1, 1), 10), 3);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, 12);
    assert_int_equal(fixture_get_stats(&suite, "acme").effective_rates[TG_PACKET_RATE].burst, 10);
    assert_int_equal(get_enforced_hits("acme", TG_MAX_CONNECTIONS), 2);
    assert_int_equal(get_global_counter("resets_sent"), 2);
    assert_int_equal(get_connection_count("keyed"), 1);
    assert_int_equal(get_connection_count("default"), 1);
    send_from_client(&suite, &first, RST, 0);
    assert_int_equal(get_connection_count("acme"), 1);
}

static void state_survives_a_restart(void)
{
    check_state_survives(SUITE_MAX_TENANTS, SUITE_MAX_FLOWS);
}

static void state_survives_a_change_of_sizes(void)
{
    check_state_survives(2, 8);
}

int main(void)
{
    const struct kernel_test tests[] = {
        ALL_VARIANTS(the_longest_prefix_wins),
        ALL_VARIANTS(a_port_selects_the_tenant_if_no_prefix_matches),
        ONE_VARIANT(a_policy_that_does_not_fit_changes_nothing),
        ALL_VARIANTS(default_limits_each_address_separately),
        ONE_VARIANT(a_flood_of_addresses_blocks_no_other_source),
        ONE_VARIANT(unmatched_sources_leave_half_of_the_host_bucket),
        ALL_VARIANTS(binding_affects_only_the_bound_flow),
        ONE_VARIANT(a_tenant_that_may_send_nothing_keeps_no_flow),
        ALL_VARIANTS(behind_dnat_the_client_alone_must_be_unique),
        ALL_VARIANTS(shared_and_matched_sources_are_never_bound),
        ONE_VARIANT(state_survives_a_restart),
        ONE_VARIANT(state_survives_a_change_of_sizes),
    };

    return run_kernel_tests("kernel tenants", tests, G_N_ELEMENTS(tests));
}
