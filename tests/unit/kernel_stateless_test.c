/* Real TCP connections over veth during a forged SYN flood, through SYN cookies and through challenges. */
#include "tests/support/veth_fixture.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define CONNECTION_COUNT 30
#define TIMEOUT_MS 900 /* less than the first retransmission of a lost SYN */

struct variant {
    bool tc, ipv6, cookies;
    bool xdp_tx; /* XDP sends its own replies, as on a physical interface */
};

static struct veth veth;
static const struct variant *variant;

static struct tg_endpoint get_server_endpoint(void)
{
    return parse_endpoint(variant->ipv6 ? "[2001:db8::1]:8000" : "192.0.2.1:8000");
}

static struct packet make_forged_syn(uint32_t index, void *)
{
    struct packet syn = {parse_endpoint(variant->ipv6 ? "[2001:db8:1::]:1000" : "172.16.0.0:1000"),
                         get_server_endpoint(), .flags = SYN, .seq = index};

    syn.from.address.s6_addr16[7] = index;
    return syn;
}

static uint64_t get_counter(const char *name)
{
    return fixture_get_counter(&veth.fixture, name);
}

static void wait_for_event(int fd, short event)
{
    assert_int_equal(poll(&(struct pollfd){fd, event, 0}, 1, TIMEOUT_MS), 1);
}

static void transfer_data(int from, int to)
{
    char buffer[10000] = "";

    assert_int_equal(send(from, buffer, sizeof(buffer), MSG_NOSIGNAL), sizeof(buffer));
    for (ssize_t remaining = sizeof(buffer), size; remaining; remaining -= size) {
        wait_for_event(to, POLLIN);
        size = recv(to, buffer, sizeof(buffer), 0);
        assert_true(size > 0);
    }
}

/* Connect from `client_port`, exchange data, and close from the server, which leaves it in TIME-WAIT. */
static void run_connection(int listener, uint16_t client_port)
{
    struct sockaddr_in6 local = {.sin6_family = AF_INET6, .sin6_port = htons(client_port)};
    struct sockaddr_in6 remote = {.sin6_family = AF_INET6,
                                  .sin6_port = htons(FIXTURE_PORT),
                                  .sin6_addr = get_server_endpoint().address};
    int client = socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct tcp_info client_info, server_info;

    setsockopt(client, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    assert_return_code(bind(client, (struct sockaddr *)&local, sizeof(local)), errno);
    assert_true(connect(client, (struct sockaddr *)&remote, sizeof(remote)) == 0 || errno == EINPROGRESS);
    wait_for_event(listener, POLLIN);

    int server = accept(listener, NULL, NULL);

    transfer_data(client, server);
    transfer_data(server, client);
    getsockopt(client, IPPROTO_TCP, TCP_INFO, &client_info, &(socklen_t){sizeof(client_info)});
    getsockopt(server, IPPROTO_TCP, TCP_INFO, &server_info, &(socklen_t){sizeof(server_info)});
    assert_int_equal(server_info.tcpi_options & 7, TCPI_OPT_TIMESTAMPS | TCPI_OPT_SACK | TCPI_OPT_WSCALE);
    assert_int_equal(server_info.tcpi_snd_wscale, client_info.tcpi_rcv_wscale);
    assert_int_equal(server_info.tcpi_rcv_wscale, client_info.tcpi_snd_wscale);
    assert_int_equal(server_info.tcpi_snd_mss, client_info.tcpi_snd_mss);
    close(server);
    wait_for_event(client, POLLIN);
    close(client);
}

static int open_server(void)
{
    struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(FIXTURE_PORT)};
    struct tg_datapath_limits limits = make_unlimited();

    veth_open(&veth);
    run_shell("ip route add default via 192.0.2.2 && ip address add 2001:db8::1/64 dev server0 nodad && "
              "ip neighbour add 2001:db8::2 lladdr 02:00:00:00:00:02 dev server0 && ip route add default via "
              "2001:db8::2");

    int listener = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);

    assert_true(!bind(listener, (struct sockaddr *)&any, sizeof(any)) && !listen(listener, 128));
    veth.fixture.tc = variant->tc;
    fixture_open(&veth.fixture, "server0", 16, 16384, NULL, 0);
    tg_reconciler_stop(g_steal_pointer(&veth.fixture.datapath->reconciler));
    veth.fixture.datapath->bpf.settings->syn_cookies_allowed = variant->cookies;
    if (variant->xdp_tx)
        veth.fixture.datapath->bpf.settings->any_reply_by_tc = false;
    limits.max_connections = 10;
    limits.rates[TG_CONNECTION_RATE] = make_rate(1, 3600, CONNECTION_COUNT);
    fixture_set_tenant(&veth.fixture, "acme", variant->ipv6 ? "2001:db8::/32" : "128.0.0.0/1", limits);
    enter_netns(veth.client_netns);
    run_shell("ip address add 2001:db8::2/64 dev client0 nodad && ip neighbour add 2001:db8::1 lladdr "
              "02:00:00:00:00:01 dev client0");
    if (variant->xdp_tx)
        run_shell("ethtool -K client0 gro on tso off >/dev/null");
    /* The client is behind a stateful firewall, where the test environment has nft. */
    run_shell("! command -v nft >/dev/null || nft 'table inet firewall { chain input { type filter hook "
              "input priority 0; ct state invalid drop; }; }'");
    return listener;
}

static void clients_connect_with_all_options(void **state)
{
    variant = *state;

    int listener = open_server();
    struct frame_batch batch = build_frame_batch(128, make_forged_syn, NULL);

    /* The first batch uses up the unverified connection_rate. Each port is used twice. */
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        veth_send_batch(&veth, &batch);
        run_connection(listener, 20000 + i % (CONNECTION_COUNT / 2));
    }

    bool used_cookies = get_counter("syn_cookies_sent") > 0;

    assert_int_equal(used_cookies, variant->cookies && veth.fixture.datapath->bpf.has_syn_cookies);
    assert_true(get_counter(used_cookies ? "syn_cookies_accepted" : "syn_challenges_passed") > 0);
    assert_int_equal(get_counter("adopted_connections") + get_counter("resets_sent"), 0);
    close(listener);
    g_free(batch.bytes);
}

static int close_veth(void **)
{
    veth_close(&veth);
    return 0;
}

#define VARIANT(name, ...)                                                                                   \
    {                                                                                                        \
        name, clients_connect_with_all_options, NULL, close_veth, &(struct variant)                          \
        {                                                                                                    \
            __VA_ARGS__                                                                                      \
        }                                                                                                    \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        VARIANT("clients connect through cookies (xdp, IPv4)", .cookies = true),
        VARIANT("clients connect through cookies (tc, IPv6)", .tc = true, .ipv6 = true, .cookies = true),
        VARIANT("clients connect through cookies (XDP_TX, IPv6)", .ipv6 = true, .cookies = true,
                .xdp_tx = true),
        VARIANT("clients connect through challenges (xdp, IPv6)", .ipv6 = true),
        VARIANT("clients connect through challenges (tc, IPv4)", .tc = true),
    };

    return cmocka_run_group_tests_name("kernel stateless handshakes", tests, NULL, NULL);
}
