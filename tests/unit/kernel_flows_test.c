/* Connection counts through every way that TCP opens and closes, and ACK credit. */
#include "tests/unit/kernel_suite.h"

#include <pthread.h>

static void only_a_completed_handshake_is_counted(void)
{
    set_tenant("acme", 1, limit_connections(2));

    struct connection connection = open_connection(1, 1, 1000);

    assert_int_equal(fixture_count_passed(&suite, make_syn(1, 1, 1001), 3), 3);
    assert_int_equal(get_connection_count("acme"), 1);
    open_connection(1, 1, 1001);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1002)), REPLIED);
    send_from_server(&suite, &connection, RST | ACK, 0);
    open_connection(1, 1, 1002);
    assert_int_equal(get_connection_count("acme"), 2);
}

static void every_orderly_close_ends_the_flow_with_its_last_packet(void)
{
    /* Upper case is sent by the server, lower case by the client: F is a FIN, A an ACK, D data. */
    static const char *const closes[] = {"fFa", "fADDFa", "FfA", "FadAfA", "dDfAFa"};

    set_tenant("acme", 1, limit_connections(1));
    for (size_t i = 0; i < G_N_ELEMENTS(closes); i++) {
        struct connection connection = open_connection(1, 1, 1000);

        for (const char *step = closes[i]; *step; step++) {
            char what = g_ascii_toupper(*step);

            assert_int_equal(get_connection_count("acme"), 1);
            (what == *step ? send_from_server : send_from_client)(
                &suite, &connection, what == 'F' ? FIN | ACK : ACK, what == 'D' ? 200 : 0);
        }
        assert_int_equal(get_connection_count("acme"), 0);
        send_from_server(&suite, &connection, ACK, 0); /* from TIME-WAIT */
        assert_int_equal(get_connection_count(NULL), 0);
    }
}

static void an_exact_reset_ends_the_flow_immediately(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 2)));
    for (int unfinished = 0; unfinished < 2; unfinished++) {
        struct connection connection = open_connection(1, 1, 1000 + unfinished);
        struct frame frame;
        struct packet read;

        connection.client.flags = RST | ACK;
        connection.client.checksum = unfinished ? CHECKSUM_PARTIAL : CHECKSUM_VALID;
        build_frame(&frame, &connection.client);
        assert_int_equal(fixture_receive_frame(&suite, &frame),
                         PASSED); /* in the second iteration the bucket is empty */
        assert_int_equal(get_connection_count("acme"), 0);
        assert_int_equal(parse_frame(&frame, &read), FRAME_PORTS);
        assert_int_equal(read.checksum, CHECKSUM_VALID);
    }
}

static void a_reset_after_unacknowledged_data_ends_the_flow_later(void)
{
    set_tenant("acme", 1, make_unlimited());

    struct connection acked = open_connection(1, 1, 1000), silent = open_connection(1, 1, 1001);

    for (struct connection **connection = (struct connection *[]){&acked, &silent, NULL}; *connection;
         connection++) {
        send_from_client(&suite, *connection, ACK, 300);
        send_from_client(&suite, *connection, RST | ACK, 0);
    }
    assert_int_equal(get_connection_count("acme"), 2);
    send_from_server(&suite, &acked, ACK, 0);
    assert_int_equal(get_connection_count("acme"), 1);
    advance_flow_time(2 * TG_SECOND);
    assert_int_equal(get_connection_count("acme"), 0);
}

static void invalid_resets_and_fins_do_not_end_the_flow(void)
{
    set_tenant("acme", 1, limit_connections(1));

    struct connection connection = open_connection(1, 1, 1000);
    struct packet forged[8];

    for (size_t i = 0; i < G_N_ELEMENTS(forged); i++) {
        forged[i] = connection.client;
        forged[i].flags = RST;
    }
    forged[0].checksum = CHECKSUM_INVALID;
    forged[1].ttl = 1;
    forged[2].seq -= 1;
    forged[3].seq += 1U << 30;
    forged[4].extension_count = 1;
    forged[5].flags = FIN | ACK;
    forged[6].flags = SYN;
    forged[7].flags = FIN | SYN | ACK;
    for (size_t i = 0; i < G_N_ELEMENTS(forged); i++) {
        fixture_receive(&suite, forged[i]);
        advance_flow_time(2 * TG_SECOND);
        assert_int_equal(get_connection_count("acme"), 1);
    }

    /* An in-window RST causes a challenge ACK, after which unverified resets are ignored. */
    forged[2].seq += 100;
    fixture_receive(&suite, forged[2]);
    send_from_server(&suite, &connection, ACK, 0);
    fixture_receive(&suite, forged[2]);
    advance_flow_time(2 * TG_SECOND);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1001)), REPLIED);
}

static void a_server_segment_reopens_or_adopts_the_flow(void)
{
    set_tenant("acme", 1, limit_connections(1));

    struct connection connection = open_connection(1, 1, 1000), older = connection;

    send_from_client(&suite, &connection, RST, 0);
    send_from_server(&suite, &connection, ACK, 0);
    assert_int_equal(get_connection_count("acme"), 1);

    /* An untracked connection is adopted when the server sends data, even over the limit. */
    older.client.from.port = older.server.to.port = 999;
    assert_int_equal(send_from_client(&suite, &older, ACK, 100), PASSED);
    assert_int_equal(send_from_server(&suite, &older, ACK, 100), PASSED);
    assert_int_equal(get_connection_count("acme"), 2);
    assert_int_equal(get_global_counter("adopted_connections"), 1);
}

static void a_reused_tuple_is_counted_once(void)
{
    set_tenant("acme", 1, limit_connections(1));
    open_connection(1, 1, 1000);

    struct connection again = open_connection(1, 1, 1000); /* the first ended with no packet */

    assert_int_equal(get_connection_count("acme"), 1);
    send_from_client(&suite, &again, RST, 0);
    open_connection(1, 1, 1000);
    assert_int_equal(get_connection_count("acme"), 1);
    assert_int_equal(get_connection_count(NULL), 1);
}

static void an_idle_flow_expires_only_at_its_timeout(void)
{
    set_tenant("acme", 1, make_unlimited());
    open_connection(1, 1, 1000);

    struct connection closing = open_connection(1, 1, 1001);

    send_from_server(&suite, &closing, FIN | ACK, 0);
    fixture_receive(&suite, make_syn(1, 1, 1002));
    advance_flow_time(4 * TG_SECOND);
    assert_int_equal(get_connection_count("acme"), 2);
    advance_flow_time(HOUR * TG_SECOND);
    assert_int_equal(get_connection_count("acme"), 1);
    advance_flow_time(HOUR * TG_SECOND);
    assert_int_equal(get_connection_count("acme"), 0);
}

static struct connection start_handshake(int net, uint16_t port)
{
    struct connection connection = {make_syn(net, 1, port),
                                    {.from = get_server(), .to = get_client(net, 1, port), .seq = 5}};

    assert_int_equal(send_from_client(&suite, &connection, SYN, 0), PASSED);
    assert_int_equal(send_from_server(&suite, &connection, SYN | ACK, 0), PASSED);
    return connection;
}

static void a_late_handshake_is_checked_against_the_limit(void)
{
    set_tenant("acme", 1, limit_connections(1));

    struct connection late = start_handshake(1, 1000);

    advance_flow_time(10 * TG_SECOND);

    struct connection prompt = open_connection(1, 1, 1001);

    assert_int_equal(send_from_client(&suite, &late, ACK, 0), REPLIED);
    send_from_client(&suite, &prompt, RST, 0);
    assert_int_equal(send_from_client(&suite, &late, ACK, 0), PASSED);
    assert_int_equal(get_connection_count("acme"), 1);
}

static void the_host_limit_counts_only_finished_handshakes(void)
{
    fixture_set_host(&suite, limit_connections(1));

    struct connection first = start_handshake(1, 1000), second = start_handshake(2, 1000);
    struct packet blind = first.client;

    blind.flags = ACK;
    blind.ack += 1;
    fixture_receive(&suite, blind);
    assert_int_equal(send_from_client(&suite, &second, ACK, 0), PASSED);
    assert_int_equal(send_from_client(&suite, &first, ACK, 0), REPLIED);
    assert_int_equal(fixture_receive(&suite, make_syn(3, 1, 1000)), REPLIED);
    assert_int_equal(get_connection_count(NULL), 1);
    assert_int_equal(get_enforced_hits(NULL, TG_MAX_CONNECTIONS), 2);
}

static void an_ack_of_an_earlier_syn_ack_cannot_evade_the_count(void)
{
    set_tenant("acme", 1, limit_connections(1));

    struct connection earlier = start_handshake(1, 1000), later = earlier;

    later.client.seq += 1000;
    later.server.seq += 1000;
    assert_int_equal(send_from_client(&suite, &later, SYN, 0), PASSED);
    send_from_server(&suite, &later, SYN | ACK, 0);
    assert_int_equal(send_from_client(&suite, &earlier, ACK, 0), DROPPED);
    assert_int_equal(send_from_client(&suite, &later, ACK, 0), PASSED);
    assert_int_equal(get_connection_count("acme"), 1);
}

/* Another BPF program rewrites the server's address and port after our ingress, and restores them after our
 * egress. */
static void limits_hold_through_nat_in_another_program(void)
{
    struct tg_datapath_limits limits = limit_rate(TG_EGRESS_RATE, make_rate(2500, HOUR, -1));
    struct connection connections[2];
    int sent_count = 0;

    limits.max_connections = 2;
    set_tenant("acme", 1, limits);
    for (int i = 0; i < 2; i++) {
        struct connection *connection = &connections[i];

        *connection =
            (struct connection){make_syn(1, 1, 1000 + i),
                                {.from = get_client(200, 1, 80), .to = get_client(1, 1, 1000 + i), .seq = 5}};
        connection->client.to.port += i;
        assert_int_equal(send_from_client(&suite, connection, SYN, 0), PASSED);
        send_from_server(&suite, connection, SYN | ACK, 0);
        assert_int_equal(send_from_client(&suite, connection, ACK, 0), PASSED);
    }
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1002)), REPLIED);
    for (int i = 0; i < 10; i++)
        sent_count += send_from_server(&suite, &connections[i % 2], ACK, 1000) == PASSED;
    assert_int_equal(sent_count, 2);

    struct packet unrelated = connections[0].server;

    unrelated.to.port = 999;
    unrelated.flags = ACK;
    unrelated.payload_size = 1000;
    assert_int_equal(fixture_send(&suite, unrelated), PASSED);
    send_from_server(&suite, &connections[0], RST | ACK, 0);
    assert_int_equal(get_connection_count("acme"), 1);
}

static void a_full_table_refuses_and_evicts_nobody(void)
{
    struct connection connection;
    int refused = 0;

    set_tenant("quiet", 1, make_unlimited());
    open_connection(1, 1, 1000);
    for (int host = 0; host < SUITE_MAX_FLOWS + 99; host++)
        refused += fixture_connect(&suite, &connection, get_client(9, host, 1000), get_server()) == REPLIED;
    assert_int_equal(refused, 100);
    assert_int_equal(get_enforced_hits(NULL, TG_MAX_FLOWS), 100);
    assert_int_equal(get_connection_count("quiet"), 1);
}

static void counts_follow_a_change_of_policy(void)
{
    struct connection connection = open_connection(1, 1, 1000);

    open_connection(1, 2, 1000);
    set_tenant("acme", 1, limit_connections(2));
    assert_int_equal(get_connection_count("default"), 0);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1001)), REPLIED);
    fixture_apply_change(
        &suite, (struct tg_datapath_change){.removed_names = (const char *[]){"acme"}, .removed_count = 1});
    set_tenant("next", 2, make_unlimited());
    send_from_client(&suite, &connection, RST, 0);
    assert_int_equal(get_connection_count("default"), 1);
    assert_int_equal(get_connection_count("next"), 0);
}

static void ack_credit_exempts_only_small_acks_of_the_flow(void)
{
    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 1)));

    struct connection connection = open_connection(1, 1, 1000);
    struct packet stray = connection.client, ack = connection.client;

    for (int i = 0; i < 2000; i++) {
        send_from_server(&suite, &connection, ACK, 200);
        assert_int_equal(send_from_client(&suite, &connection, ACK, 0), PASSED);
        assert_int_equal(send_from_client(&suite, &connection, ACK, 35),
                         PASSED); /* a window update of HTTP/2 under TLS */
    }
    assert_int_equal(send_from_client(&suite, &connection, ACK, 200), DROPPED);
    stray.flags = ack.flags = ACK;
    stray.from.port++;
    assert_int_equal(fixture_receive(&suite, stray), DROPPED);

    for (int i = 0; i < 2000; i++)
        send_from_server(&suite, &connection, ACK, 200);
    assert_int_equal(fixture_count_passed(&suite, ack, 1000), 512);
    for (int i = 0; i < 10; i++)
        send_from_server(&suite, &connection, ACK, 0);
    assert_int_equal(fixture_count_passed(&suite, ack, 10), 1);
}

static void a_suspended_tenant_may_only_acknowledge(void)
{
    struct tg_datapath_limits limits = make_unlimited();
    struct connection connection = open_connection(1, 1, 1000);

    limits.mode = TG_SUSPENDED;
    set_tenant("acme", 1, limits);
    send_from_server(&suite, &connection, ACK, 1000);
    assert_int_equal(send_from_client(&suite, &connection, ACK, 10), DROPPED);
    assert_int_equal(send_from_client(&suite, &connection, ACK, 0), PASSED);
    assert_int_equal(fixture_receive(&suite, make_syn(1, 1, 1001)), DROPPED);
}

static void *send_random_segments(void *cpu)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(GPOINTER_TO_INT(cpu));
    static const uint8_t flags[] = {SYN, SYN | ACK, ACK, ACK, FIN | ACK, RST};

    pin_to_cpu(GPOINTER_TO_INT(cpu));
    for (int i = 0; i < 20000; i++) {
        struct packet packet = make_syn(1, 1, 1000 + g_rand_int_range(random, 0, 4));

        packet.flags = flags[g_rand_int_range(random, 0, sizeof(flags))];
        packet.seq = g_rand_int_range(random, 0, 2);
        packet.ack = g_rand_int_range(random, 1, 3);
        packet.payload_size = !g_rand_int_range(random, 0, 8);
        if (g_rand_boolean(random))
            fixture_receive(&suite, packet);
        else
            fixture_send(&suite, (struct packet){packet.to, packet.from, .flags = packet.flags, packet.seq,
                                                 packet.ack, packet.payload_size});
    }
    return NULL;
}

static bool count_flow(const struct tg_datapath_flow *flow, void *count)
{
    *(int *)count += !g_str_equal(flow->state, "opening");
    return true;
}

static void counts_match_the_table_after_concurrent_updates(void)
{
    pthread_t other;
    struct tg_error err;
    int listed = 0;

    set_tenant("acme", 1, limit_connections(3));
    pthread_create(&other, NULL, send_random_segments, GINT_TO_POINTER(1));
    send_random_segments(GINT_TO_POINTER(0));
    pthread_join(other, NULL);
    assert_int_equal(tg_datapath_list_flows(suite.datapath, "acme", count_flow, &listed, &err), 0);
    assert_int_equal(get_connection_count("acme"), listed);
    advance_flow_time(3 * HOUR * TG_SECOND);

    struct tg_tenant_view view;

    tg_bpf_refresh_view(suite.datapath->bpf.control_fd, tg_slots_find(suite.datapath->slots, "acme"), &view);
    assert_int_equal(view.connections, 0);
}

int main(void)
{
    const struct kernel_test tests[] = {
        ALL_VARIANTS(only_a_completed_handshake_is_counted),
        ALL_VARIANTS(every_orderly_close_ends_the_flow_with_its_last_packet),
        ALL_VARIANTS(an_exact_reset_ends_the_flow_immediately),
        ALL_VARIANTS(a_reset_after_unacknowledged_data_ends_the_flow_later),
        ALL_VARIANTS(invalid_resets_and_fins_do_not_end_the_flow),
        ALL_VARIANTS(a_server_segment_reopens_or_adopts_the_flow),
        ALL_VARIANTS(a_reused_tuple_is_counted_once),
        ALL_VARIANTS(an_idle_flow_expires_only_at_its_timeout),
        ALL_VARIANTS(a_late_handshake_is_checked_against_the_limit),
        ALL_VARIANTS(the_host_limit_counts_only_finished_handshakes),
        ALL_VARIANTS(an_ack_of_an_earlier_syn_ack_cannot_evade_the_count),
        ALL_VARIANTS(limits_hold_through_nat_in_another_program),
        ALL_VARIANTS(a_full_table_refuses_and_evicts_nobody),
        ALL_VARIANTS(counts_follow_a_change_of_policy),
        ALL_VARIANTS(ack_credit_exempts_only_small_acks_of_the_flow),
        ALL_VARIANTS(a_suspended_tenant_may_only_acknowledge),
        ONE_VARIANT(counts_match_the_table_after_concurrent_updates),
    };

    return run_kernel_tests("kernel flows", tests, G_N_ELEMENTS(tests));
}
