#include "tests/traffic/traffic.h"

#include "lib/base/fd.h"
#include "tests/support/frame.h"

#include <errno.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>

struct options options = {.payload = "ping",
                          .type = "udp",
                          .end = "close",
                          .device = "client0",
                          .count = 1,
                          .source_count = 1,
                          .timeout_s = 3,
                          .seconds = 1};

struct sockaddr_in6 to_socket_address(struct tg_endpoint endpoint)
{
    return (struct sockaddr_in6){
        .sin6_family = AF_INET6, .sin6_port = htons(endpoint.port), .sin6_addr = endpoint.address};
}

int open_connection(int type)
{
    struct sockaddr_in6 from = to_socket_address(options.from), to = to_socket_address(options.to);
    TG_AUTO_CLOSE int fd = socket(AF_INET6, type, 0);
    struct timeval timeout = {.tv_sec = options.timeout_s};

    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
    setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (bind(fd, (struct sockaddr *)&from, sizeof(from)) || connect(fd, (struct sockaddr *)&to, sizeof(to)))
        return -errno;
    return tg_take_fd(&fd);
}

static sigset_t sigterm_set;

void block_sigterm(void)
{
    sigemptyset(&sigterm_set);
    sigaddset(&sigterm_set, SIGTERM);
    sigprocmask(SIG_BLOCK, &sigterm_set, NULL);
}

void wait_for_sigterm(void)
{
    sigwaitinfo(&sigterm_set, NULL);
}

int open_packet_socket(void)
{
    struct sockaddr_ll device = {.sll_family = AF_PACKET, .sll_ifindex = if_nametoindex(options.device)};
    int fd = socket(AF_PACKET, SOCK_RAW, 0);

    if (!device.sll_ifindex || bind(fd, (struct sockaddr *)&device, sizeof(device)))
        g_error("%s: %s", options.device, g_strerror(errno));
    return fd;
}

static const struct {
    const char *name;
    int (*run)(void);
} commands[] = {{"serve", run_serve},   {"connect", run_connect},   {"spoof-close", run_spoof_close},
                {"stream", run_stream}, {"transfer", run_transfer}, {"probe", run_probe},
                {"flood", run_flood}};

static struct tg_endpoint parse_address_or_endpoint(const char *text)
{
    struct tg_prefix bare;
    struct tg_error err;

    return tg_prefix_parse(text, &bare, &err) ? parse_endpoint(text) : (struct tg_endpoint){bare.address, 0};
}

int main(int argc, char **argv)
{
    const GOptionEntry entries[] = {
        {"payload", 0, 0, G_OPTION_ARG_STRING, &options.payload, "The command for the server", NULL},
        {"type", 0, 0, G_OPTION_ARG_STRING, &options.type,
         "Of a flood: udp, syn, or socket (UDP through the stack)", NULL},
        {"end", 0, 0, G_OPTION_ARG_STRING, &options.end,
         "close, reset, wait (for the server) or hold (until SIGTERM)", NULL},
        {"device", 0, 0, G_OPTION_ARG_STRING, &options.device, "The interface for spoofed frames", NULL},
        {"count", 0, 0, G_OPTION_ARG_INT, &options.count, "Connections, packets or events", NULL},
        {"rate", 0, 0, G_OPTION_ARG_INT, &options.rate, "Packets, requests or events a second", NULL},
        {"sources", 0, 0, G_OPTION_ARG_INT, &options.source_count, "Number of source addresses", NULL},
        {"size", 0, 0, G_OPTION_ARG_INT, &options.size, "Payload bytes", NULL},
        {"segment", 0, 0, G_OPTION_ARG_INT, &options.segment_size, "UDP GSO segment size", NULL},
        {"seconds", 0, 0, G_OPTION_ARG_DOUBLE, &options.seconds, "Duration", NULL},
        {"timeout", 0, 0, G_OPTION_ARG_INT, &options.timeout_s, "Socket timeout in seconds", NULL},
        G_OPTION_ENTRY_NULL,
    };
    g_autoptr(GOptionContext) context =
        g_option_context_new("serve ENDPOINT | connect|spoof-close|stream|transfer|probe|flood FROM TO");

    g_option_context_add_main_entries(context, entries, NULL);
    signal(SIGPIPE, SIG_IGN);
    alarm(MAX_RUN_TIME_S);
    setlinebuf(stdout);
    if (g_option_context_parse(context, &argc, &argv, NULL) && (argc == 3 || argc == 4)) {
        options.from = parse_address_or_endpoint(argv[2]);
        options.to = parse_endpoint(argv[argc - 1]);
        for (size_t i = 0; i < G_N_ELEMENTS(commands); i++)
            if (g_str_equal(argv[1], commands[i].name))
                return commands[i].run();
    }
    fputs(g_option_context_get_help(context, true, NULL), stderr);
    return 2;
}
