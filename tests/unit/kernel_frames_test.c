/* Frame parsing: no encapsulation evades a limit or causes a drop, and resets are well-formed. */
#include "tests/unit/kernel_suite.h"

#include <string.h>

static void block_all_tenants(void)
{
    struct tg_datapath_limits none = limit_rate(TG_PACKET_RATE, make_rate(0, 1, -1));

    set_tenant("acme", 1, none);
    fixture_set_tenant(&suite, "default", NULL, none);
}

static void only_protected_ports_are_touched(void)
{
    struct packet packet = make_syn(1, 1, FIXTURE_PORT);
    struct frame frame;

    block_all_tenants();
    for (int port = FIXTURE_PORT - 2; port < FIXTURE_PORT + 12; port++) {
        packet.to.port = port;
        assert_int_equal(fixture_receive(&suite, packet),
                         port >= FIXTURE_PORT && port < FIXTURE_PORT + 10 ? DROPPED : PASSED);
    }

    /* ICMP, neighbour discovery included, with the protected port's number where a port would be. */
    packet = make_udp(1, 1);
    packet.protocol = use_ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
    assert_int_equal(fixture_receive(&suite, packet), PASSED);

    packet.protocol = IPPROTO_UDP;
    build_frame(&frame, &packet);
    frame.bytes[12] = 0x08, frame.bytes[13] = 0x06; /* ARP */
    assert_int_equal(fixture_receive_frame(&suite, &frame), PASSED);
    assert_int_equal(get_enforced_hits("acme", TG_PACKET_RATE), 10);
}

static void tags_and_options_change_nothing(void)
{
    int count = 0;

    for (int tags = 0; tags <= 3; tags++) {
        for (int extensions = 0; extensions <= 10; extensions += 5) {
            struct packet packet = make_udp(1, 1);

            packet.vlan_tag_count = tags;
            packet.extension_count = extensions;
            set_tenant("acme", 1, make_unlimited());
            assert_int_equal(fixture_receive(&suite, packet), PASSED);
            block_all_tenants();
            assert_int_equal(fixture_receive(&suite, packet), DROPPED);
            assert_int_equal(get_enforced_hits("acme", TG_PACKET_RATE), ++count);
        }
    }
}

static struct packet make_fragment(struct packet datagram, uint16_t id, uint16_t offset, uint16_t size)
{
    datagram.id = id + 100 * suite.tc;
    datagram.fragment_offset = offset;
    datagram.fragment_size = size;
    return datagram;
}

static void fragments_are_charged_to_their_tenant_in_any_order(void)
{
    struct packet datagram = make_udp(1, 1), other = datagram;

    set_tenant("acme", 1, limit_rate(TG_PACKET_RATE, make_rate(1, HOUR, 6)));
    datagram.payload_size = other.payload_size = 2000 - 8 + 1;
    other.to.port = 53;

    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 1, 0, 1000)), PASSED);
    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 1, 1000, 1000)), PASSED);
    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 1, 2000, 1)), PASSED);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, 3);

    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 2, 2000, 1)), PASSED);
    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 2, 1000, 1000)), PASSED);
    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 2, 0, 1000)), PASSED);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, 6);
    assert_in_range(fixture_get_stats(&suite, "acme").passed_bytes, 2 * 2001, 2 * 2001 + 6 * 62);

    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 3, 0, 1000)), DROPPED);
    assert_int_equal(fixture_receive(&suite, make_fragment(datagram, 3, 2000, 1)), DROPPED);
    assert_int_equal(fixture_receive(&suite, make_fragment(other, 4, 0, 1000)), PASSED);
    assert_int_equal(fixture_receive(&suite, make_fragment(other, 4, 1000, 1000)), PASSED);
}

static void a_fragment_is_never_read_as_tcp(void)
{
    struct packet syn = make_syn(1, 1, 1000), first = make_fragment(syn, 10, 0, 8);
    struct frame frame;

    set_tenant("acme", 1, make_unlimited());

    /* A non-first fragment whose payload looks like a SYN. */
    syn = make_fragment(syn, 11, 0, 20);
    build_frame(&frame, &syn);
    frame.bytes[use_ipv6 ? 14 + 40 + 3 : 14 + 7] |= 8;
    assert_int_equal(fixture_receive_frame(&suite, &frame), PASSED);
    assert_int_equal(fixture_get_stats(&suite, "acme").connection_count, 0);

    /* A first fragment that ends before the TCP flags, followed by padding. */
    first.padding = 30;
    assert_int_equal(fixture_receive(&suite, first), DROPPED);
    assert_int_equal(get_global_counter("malformed_packets"), 1);
    first.to.port = 22;
    assert_int_equal(fixture_receive(&suite, first), PASSED);
}

static void jumbo_frames_and_aggregates_count_as_on_the_wire(void)
{
    struct packet packet = make_syn(1, 1, 1000);
    size_t headers = 14 + (use_ipv6 ? 40 : 20) + 20;

    set_tenant("acme", 1, make_unlimited());
    packet.flags = ACK;
    packet.payload_size = suite.tc ? 3100 : 8900; /* XDP receives this in several buffers */
    suite.gso_size = 1000;
    assert_int_equal(fixture_receive(&suite, packet), PASSED);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_packets, suite.tc ? 4 : 1);
    assert_int_equal(fixture_get_stats(&suite, "acme").passed_bytes,
                     packet.payload_size + (suite.tc ? 4 : 1) * headers);
}

static void a_reset_matches_its_syn(void)
{
    set_tenant("acme", 1, limit_connections(0));
    for (int shape = 0; shape < 16; shape++) {
        struct packet syn = make_syn(1, 1, 1000), reset;
        struct frame frame;

        syn.padding = shape & 1 ? 9 : 0;
        syn.payload_size = shape & 2 ? 101 : 0;
        syn.vlan_tag_count = shape & 4 ? 2 : 0;
        syn.extension_count = shape & 8 ? 3 : 0;
        build_frame(&frame, &syn);
        assert_int_equal(fixture_receive_frame(&suite, &frame), REPLIED);
        assert_int_equal(parse_frame(&frame, &reset), FRAME_PORTS);
        assert_memory_equal(frame.bytes, ((uint8_t[]){2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1}), 12);
        assert_int_equal(frame.size, 14 + 4 * syn.vlan_tag_count + (use_ipv6 ? 40 : 20) + 20);
        assert_true(IN6_ARE_ADDR_EQUAL(&reset.to.address, &syn.from.address) &&
                    reset.to.port == syn.from.port);
        assert_true(IN6_ARE_ADDR_EQUAL(&reset.from.address, &syn.to.address) &&
                    reset.from.port == syn.to.port);
        assert_int_equal(reset.flags, RST | ACK);
        assert_int_equal(reset.ack, syn.seq + 1 + syn.payload_size);
        assert_int_equal(reset.checksum, CHECKSUM_VALID);
    }
}

static void resets_are_rate_limited(void)
{
    tg_time start = tg_read_clock(CLOCK_MONOTONIC);
    struct packet syn = make_syn(1, 1, 1000);
    int resets = 0;

    set_tenant("acme", 1, limit_connections(0));
    for (int i = 0; i < 5000; i++)
        resets += fixture_receive(&suite, syn) == REPLIED;
    assert_in_range(resets, 1000, 1020 + (tg_read_clock(CLOCK_MONOTONIC) - start) / TG_MILLISECOND);
    assert_int_equal(get_global_counter("resets_sent"), resets);
    assert_int_equal(get_enforced_hits("acme", TG_MAX_CONNECTIONS), 5000);
}

static void build_random_frame(GRand *random, struct frame *frame, uint16_t id)
{
    static const uint8_t header_bytes[] = {0,  1,  6,    8,    17,   0x20, 43,   44,  0x45,
                                           51, 60, 0x81, 0x86, 0x88, 0xa8, 0xdd, 0xff};
    struct packet packet = g_rand_boolean(random) ? make_udp(1, 1) : make_syn(1, 1, 1000);

    packet.to.port += g_rand_int_range(random, -3, 12);
    packet.payload_size = g_rand_int_range(random, 0, 64);
    packet.padding = g_rand_int_range(random, 0, 20);
    packet.vlan_tag_count = g_rand_boolean(random) ? 0 : g_rand_int_range(random, 0, 10);
    packet.extension_count = g_rand_boolean(random) ? 0 : g_rand_int_range(random, 0, use_ipv6 ? 18 : 11);
    packet.id = id;
    packet.fragment_size =
        g_rand_int_range(random, 0, 4) ? 0 : g_rand_int_range(random, 1, 9 + packet.payload_size);
    build_frame(frame, &packet);
    for (int mutation = g_rand_int_range(random, -2, 3); mutation > 0; mutation--)
        frame->bytes[g_rand_int_range(random, 12, frame->size)] =
            g_rand_boolean(random) ? g_rand_int(random)
                                   : header_bytes[g_rand_int_range(random, 0, sizeof(header_bytes))];
    if (!g_rand_int_range(random, 0, 8))
        frame->size = g_rand_int_range(random, 14, frame->size + 1);
    /* BPF_PROG_TEST_RUN rejects shorter frames for TC. */
    while (suite.tc && frame->size < 54)
        frame->bytes[frame->size++] = 0;
}

static void random_frames_are_read_as_the_reference_reads_them(void)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(2 * use_ipv6 + suite.tc);
    int seen[FRAME_HIDDEN + 1] = {};
    uint64_t malformed = 0, charged = 0;

    block_all_tenants();
    for (int i = 0; i < 8000; i++) {
        struct frame frame;
        struct packet read;

        build_random_frame(random, &frame, 1000 + i);

        enum frame_kind kind = parse_frame(&frame, &read);
        bool protected = read.to.port >= FIXTURE_PORT && read.to.port < FIXTURE_PORT + 10;
        bool bad = kind == FRAME_HIDDEN || (kind == FRAME_NO_FLAGS && protected),
             limited = kind == FRAME_PORTS && protected;

        seen[kind]++;
        if (kind == FRAME_LATER) /* its verdict depends on earlier frames */
            continue;
        malformed += bad;
        charged += limited;
        if (fixture_receive_frame(&suite, &frame) != (bad || limited ? DROPPED : PASSED))
            fail_msg("frame %d, of kind %d", i, kind);
    }
    assert_int_equal(get_global_counter("malformed_packets"), malformed);
    assert_int_equal(get_enforced_hits("acme", TG_PACKET_RATE) + get_enforced_hits("default", TG_PACKET_RATE),
                     charged);
    for (int kind = 0; kind <= FRAME_HIDDEN; kind++)
        assert_true(seen[kind] > 0);
}

int main(void)
{
    const struct kernel_test tests[] = {
        ALL_VARIANTS(only_protected_ports_are_touched),
        ALL_VARIANTS(tags_and_options_change_nothing),
        ALL_VARIANTS(fragments_are_charged_to_their_tenant_in_any_order),
        ALL_VARIANTS(a_fragment_is_never_read_as_tcp),
        ALL_VARIANTS(jumbo_frames_and_aggregates_count_as_on_the_wire),
        ALL_VARIANTS(a_reset_matches_its_syn),
        ONE_VARIANT(resets_are_rate_limited),
        ALL_VARIANTS(random_frames_are_read_as_the_reference_reads_them),
    };

    return run_kernel_tests("kernel frames", tests, G_N_ELEMENTS(tests));
}
