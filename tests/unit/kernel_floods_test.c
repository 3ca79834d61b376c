/* Floods with forged sources: traffic classes, challenges, and the limits of key-only tenants. */
#include "tests/unit/kernel_suite.h"

#define FLOOD_SIZE 2000

/* Send forged SYNs from `net`, and return how many reach the stack. None may be dropped or reset. */
static int flood_syns(int net, int count)
{
    int passed_count = 0;

    for (int host = 100; host < 100 + count; host++) {
        enum verdict verdict = fixture_receive(&suite, make_syn(net, host, 1000));

        assert_true(verdict == PASSED || verdict == ANSWERED);
        passed_count += verdict == PASSED;
    }
    return passed_count;
}

/* Connect as a TCP stack does: reset a challenge, and send the SYN again. */
static enum verdict connect_through_challenge(struct connection *connection, struct tg_endpoint client)
{
    struct packet syn = {client, get_server(), .flags = SYN, .seq = -40U}, challenge;
    struct frame frame;
    enum verdict verdict = fixture_connect(&suite, connection, client, get_server());

    if (verdict != ANSWERED)
        return verdict;
    build_frame(&frame, &syn);
    if (fixture_receive_frame(&suite, &frame) == ANSWERED) {
        assert_int_equal(parse_frame(&frame, &challenge), FRAME_PORTS);
        assert_int_equal(challenge.checksum, CHECKSUM_VALID);
        assert_int_equal(challenge.flags, SYN | ACK);
        assert_in_range(syn.seq - challenge.ack, 0, 65535);
        assert_int_equal(fixture_receive(&suite, (struct packet){client, get_server(), .flags = RST,
                                                                 .seq = challenge.ack}),
                         DROPPED);
    }
    return fixture_connect(&suite, connection, client, get_server());
}

static void forged_syns_spend_no_connection_limit(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 30));
    struct connection connection;

    limits.max_connections = 20;
    set_tenant("acme", 1, limits);
    assert_int_equal(flood_syns(1, FLOOD_SIZE), 30);
    for (int host = 1; host <= 20; host++)
        assert_int_equal(connect_through_challenge(&connection, get_client(1, host, 1000)), PASSED);
    assert_int_equal(get_connection_count("acme"), 20);
    assert_int_equal(connect_through_challenge(&connection, get_client(1, 21, 1000)), REPLIED);
}

static void forged_syns_spend_no_host_limit(void)
{
    struct connection connection;

    fixture_set_host(&suite, limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 20)));
    assert_int_equal(flood_syns(9, FLOOD_SIZE), 20);
    for (int host = 1; host <= 25; host++)
        assert_int_equal(connect_through_challenge(&connection, get_client(8, host, 1000)),
                         host <= 20 ? PASSED : DROPPED);
}

static void a_full_handshake_table_does_not_fail_open(void)
{
    struct connection connection;

    fixture_set_tenant(&suite, "default", NULL, limit_connections(5));
    assert_in_range(flood_syns(9, FLOOD_SIZE), 1, TG_MAX_TRANSIENT_FLOWS(SUITE_MAX_FLOWS));
    for (int i = 0; i < 10; i++)
        assert_int_equal(connect_through_challenge(&connection, get_client(8, 1, 1000 + i)),
                         i < 5 ? PASSED : REPLIED);
    assert_int_equal(get_connection_count("default"), 5);
}

static void a_challenge_proves_only_its_own_syn_once(void)
{
    struct packet syn = make_syn(1, 1, 1000), reset = syn, challenge;
    struct frame frame;

    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 5)));
    flood_syns(1, 10);
    syn.vlan_tag_count = 1;
    syn.payload_size = 100;
    build_frame(&frame, &syn);
    assert_int_equal(fixture_receive_frame(&suite, &frame), ANSWERED);
    assert_int_equal(parse_frame(&frame, &challenge), FRAME_PORTS);
    assert_true(challenge.checksum == CHECKSUM_VALID && challenge.vlan_tag_count == 1 &&
                !challenge.payload_size);
    reset.flags = RST;
    reset.seq = challenge.ack + 1;
    fixture_receive(&suite, reset);
    assert_int_equal(fixture_receive(&suite, syn), ANSWERED);
    reset.seq--;
    fixture_receive(&suite, reset);
    syn.seq += 1 << 17;
    assert_int_equal(fixture_receive(&suite, syn), ANSWERED);
    syn.seq -= 1 << 17;
    syn.from.port += use_ipv6; /* as behind a NAT that selects random ports */
    assert_int_equal(fixture_count_passed(&suite, syn, 5), 1);
}

static void a_known_source_skips_one_challenge_for_each_handshake(void)
{
    set_tenant("acme", 1, limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 300)));
    open_connection(1, 1, 999);
    flood_syns(1, FLOOD_SIZE);
    for (int port = 1000; port < 1200; port++)
        open_connection(1, 1, port);
    assert_int_equal(fixture_count_passed(&suite, make_syn(1, 1, 2000), 500), 1);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 2001)), ANSWERED);
}

static void replies_by_another_interface_cause_no_challenge(void)
{
    for (int round = 0; round < 10; round++) {
        assert_int_equal(flood_syns(round, 200), 200);
        advance_flow_time(4 * TG_SECOND);
    }
}

static void a_host_in_observe_mode_answers_nothing(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 5));

    limits.mode = TG_OBSERVE;
    fixture_set_host(&suite, limits);
    assert_int_equal(flood_syns(9, FLOOD_SIZE), FLOOD_SIZE);
}

static void stray_packets_cannot_starve_a_connection(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 21)));

    struct connection connection = open_connection(1, 1, 1000);
    struct packet stray = connection.client;
    int passed_count = 0;

    /* The first ones guess the tuple, but not the sequence number. */
    stray.seq += 1U << 30;
    for (int i = 0; i < 300; i++) {
        stray.flags = (uint8_t[]){ACK, RST, FIN | ACK}[i % 3];
        stray.from.port += i > 30;
        passed_count += fixture_receive(&suite, stray) == PASSED;
        passed_count += fixture_receive(&suite, make_udp(1, i)) == PASSED;
    }
    assert_int_equal(passed_count, 20);
    for (int i = 0; i < 25; i++)
        assert_int_equal(send_from_client(&suite, &connection, ACK, 300), i < 20 ? PASSED : DROPPED);

    struct tg_tenant_view view;

    tg_bpf_refresh_view(suite.datapath->bpf.control_fd, tg_slots_find(suite.datapath->slots, "acme"), &view);
    assert_int_equal(view.counters.enforced.packet_rate, 585);
    assert_int_equal(view.counters.unverified.packet_rate, 580);
}

static int bind_connection(const char *tenant, const struct connection *connection, uint64_t bind_flags)
{
    struct tg_kernel_message message = {
        .request = {.op = TG_KERNEL_BIND_FLOW,
                    .slot = tg_slots_find(suite.datapath->slots, tenant),
                    .tuple = tg_tuple_from_endpoints(&connection->client.from, &connection->client.to),
                    .bind_flags = bind_flags}};
    int result = tg_bpf_exchange_message(suite.datapath->bpf.control_fd, &message);

    assert_int_equal(result > 0, message.request.retry_after_ns > 0);
    return result;
}

static void binding_enforces_the_connection_limits_of_a_key(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 3));
    struct connection connections[4];

    limits.max_connections = 2;
    fixture_set_tenant(&suite, "keyed", NULL, limits);
    for (int i = 0; i < 4; i++) {
        connections[i] = open_connection(1, i, 1000);
        assert_int_equal(bind_connection("keyed", &connections[i], 0), i < 2 ? 0 : 1 + TG_MAX_CONNECTIONS);
    }
    assert_int_equal(bind_connection("keyed", &connections[0], 0), 0);
    for (int i = 0; i < 2; i++)
        send_from_client(&suite, &connections[i], RST, 0);
    assert_int_equal(bind_connection("keyed", &connections[2], 0), 0);
    assert_int_equal(bind_connection("keyed", &connections[3], 0), 1 + TG_CONNECTION_RATE);
    assert_int_equal(get_connection_count("keyed"), 1);
    assert_int_equal(get_enforced_hits("keyed", TG_MAX_CONNECTIONS), 2);
}

static void a_dedicated_connection_of_a_shared_source_is_bound(void)
{
    struct connection connection = open_connection(1, 1, 1000);
    struct tg_prefix balancer = {connection.client.from.address, 128};

    fixture_apply_change(
        &suite, (struct tg_datapath_change){
                    .host = &(struct tg_datapath_host){make_unlimited(), &balancer, 1, HOUR * TG_SECOND}});
    fixture_set_tenant(&suite, "keyed", NULL, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 1)));
    bind_connection("keyed", &connection, 0);
    assert_int_equal(get_connection_count("keyed"), 0);
    bind_connection("keyed", &connection, TG_BIND_DEDICATED);
    advance_flow_time(TG_SECOND);
    assert_int_equal(get_connection_count("keyed"), 1);
    assert_int_equal(send_from_client(&suite, &connection, ACK, 300), PASSED);
    assert_int_equal(send_from_client(&suite, &connection, ACK, 300), DROPPED);
}

static void a_retry_storm_is_dropped_at_the_syn_but_not_a_retransmission(void)
{
    struct connection connection = open_connection(1, 1, 1000);

    fixture_set_tenant(&suite, "keyed", NULL, limit_rate(TG_CONNECTION_RATE, make_rate(1, HOUR, 1)));
    bind_connection("keyed", &connection, 0);
    open_connection(1, 1, 1001);
    bind_connection("keyed", &connection, TG_BIND_RETRY_STORM);
    for (int port = 1002; port < 1012; port++)
        assert_int_equal(fixture_connect(&suite, &connection, get_client(1, 1, port), get_server()), DROPPED);
    assert_int_equal(get_enforced_hits("keyed", TG_CONNECTION_RATE), 10);
    open_connection(1, 1, 1011);
    open_connection(1, 2, 1000);
}

int main(void)
{
    const struct kernel_test tests[] = {
        ALL_VARIANTS(forged_syns_spend_no_connection_limit),
        ALL_VARIANTS(forged_syns_spend_no_host_limit),
        ALL_VARIANTS(a_full_handshake_table_does_not_fail_open),
        ALL_VARIANTS(a_challenge_proves_only_its_own_syn_once),
        ONE_VARIANT(a_known_source_skips_one_challenge_for_each_handshake),
        ONE_VARIANT(replies_by_another_interface_cause_no_challenge),
        ONE_VARIANT(a_host_in_observe_mode_answers_nothing),
        ALL_VARIANTS(stray_packets_cannot_starve_a_connection),
        ONE_VARIANT(binding_enforces_the_connection_limits_of_a_key),
        ALL_VARIANTS(a_dedicated_connection_of_a_shared_source_is_bound),
        ALL_VARIANTS(a_retry_storm_is_dropped_at_the_syn_but_not_a_retransmission),
    };

    return run_kernel_tests("kernel floods", tests, G_N_ELEMENTS(tests));
}
