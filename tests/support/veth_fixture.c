#include "tests/support/veth_fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#define BATCH 64

void enter_netns(int namespace)
{
    if (setns(namespace, CLONE_NEWNET))
        g_error("setns: %s", g_strerror(errno));
}

void run_shell(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    g_autofree char *command = g_strdup_vprintf(format, args);
    va_end(args);
    if (system(command)) /* NOLINT(bugprone-command-processor): the callers pass constant formats */
        g_error("failed: %s", command);
}

static int create_netns(void)
{
    if (unshare(CLONE_NEWNET))
        g_error("cannot make a network namespace: %s", g_strerror(errno));
    return open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
}

void veth_open(struct veth *veth)
{
    static int veths;

    *veth = (struct veth){.server_netns = create_netns()};
    veth->client_netns = create_netns();
    g_snprintf(veth->pin_dir, sizeof(veth->pin_dir), "/sys/fs/bpf/lane%d", veths++);
    run_shell(
        "ip link add client0 address 02:00:00:00:00:02 type veth peer server0 address 02:00:00:00:00:01 "
        "netns /proc/%d/fd/%d && "
        "ip link set lo up && ip link set client0 up && ip address add 192.0.2.2/24 dev client0 && "
        "ip route add local 10.0.0.0/8 dev lo && ip neighbour add 192.0.2.1 lladdr 02:00:00:00:00:01 dev "
        "client0",
        getpid(), veth->server_netns);

    struct sockaddr_ll device = {.sll_family = AF_PACKET, .sll_ifindex = if_nametoindex("client0")};

    veth->packet_socket = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);
    if (bind(veth->packet_socket, (struct sockaddr *)&device, sizeof(device)) ||
        setsockopt(veth->packet_socket, SOL_PACKET, PACKET_QDISC_BYPASS, &(int){1}, sizeof(int)))
        g_error("packet socket: %s", g_strerror(errno));
    enter_netns(veth->server_netns);
    run_shell(
        "ip link set lo up && ip link set server0 up && ip address add 192.0.2.1/24 dev server0 && "
        "ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev server0 && ip route add 10.0.0.0/8 via "
        "192.0.2.2");
}

void veth_close(struct veth *veth)
{
    enter_netns(veth->server_netns);
    if (veth->fixture.datapath)
        fixture_close(&veth->fixture, false);
    run_shell("ip link delete server0");
    close(veth->packet_socket);
    close(veth->client_netns);
    close(veth->server_netns);
}

void veth_attach(struct veth *veth, enum tg_hook_point point, const char *program)
{
    mount_private_bpffs();
    enter_netns(veth->server_netns);

    int status =
        tg_hook_attach(veth->pin_dir, if_nametoindex("server0"), point, get_baseline_program(program));

    if (status)
        g_error("cannot attach %s: %s", program, g_strerror(-status));
}

void veth_load_nft(struct veth *veth, const char *family, const char *hook, const char *sets,
                   const char *rules)
{
    static int tables;

    enter_netns(veth->server_netns);
    run_shell("nft -f - <<END\ntable %s bench%d {\n%s\nchain limits {\ntype filter hook %s;\n%s\n}\n}\nEND",
              family, tables++, sets, hook, rules);
}

struct frame_batch build_frame_batch(size_t count, struct packet (*make)(uint32_t index, void *context),
                                     void *context)
{
    struct frame_batch frame_batch = {.count = count};
    struct frame frame;

    for (size_t i = 0; i < count; i++) {
        struct packet packet = make(i, context);

        build_frame(&frame, &packet);
        frame_batch.size = frame.size;
        frame_batch.bytes = frame_batch.bytes ?: g_malloc_n(count, frame.size);
        memcpy(frame_batch.bytes + i * frame.size, frame.bytes, frame.size);
    }
    return frame_batch;
}

double veth_send_batch(const struct veth *veth, const struct frame_batch *frame_batch)
{
    struct iovec frames[BATCH];
    struct mmsghdr messages[BATCH];
    tg_time start = tg_read_clock(CLOCK_THREAD_CPUTIME_ID);

    for (size_t sent = 0; sent < frame_batch->count;) {
        size_t count = MIN(BATCH, frame_batch->count - sent);

        for (size_t i = 0; i < count; i++) {
            frames[i] =
                (struct iovec){frame_batch->bytes + (sent + i) * frame_batch->size, frame_batch->size};
            messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &frames[i], .msg_iovlen = 1}};
        }

        int done = sendmmsg(veth->packet_socket, messages, count, 0);

        if (done < 0 && errno != ENOBUFS)
            g_error("sendmmsg: %s", g_strerror(errno));
        sent += MAX(done, 1); /* a frame that overflows the peer's queue is lost */
    }
    return (double)(tg_read_clock(CLOCK_THREAD_CPUTIME_ID) - start) / frame_batch->count;
}

static struct sockaddr_in to_sockaddr(struct tg_endpoint from, uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {from.address.s6_addr32[3]}};
}

int veth_listen(const struct veth *veth)
{
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons(FIXTURE_PORT)};

    enter_netns(veth->server_netns);

    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (bind(fd, (struct sockaddr *)&any, sizeof(any)) || listen(fd, 4096))
        g_error("cannot listen: %s", g_strerror(errno));
    return fd;
}

int connect_to_server(struct tg_endpoint from, int flags)
{
    struct sockaddr_in local = to_sockaddr(from, 0),
                       server = to_sockaddr(parse_endpoint("192.0.2.1:1"), FIXTURE_PORT);
    int fd = socket(AF_INET, SOCK_STREAM | flags, 0);

    setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (bind(fd, (struct sockaddr *)&local, sizeof(local)) ||
        (connect(fd, (struct sockaddr *)&server, sizeof(server)) && !(flags & SOCK_NONBLOCK)))
        g_error("cannot connect: %s", g_strerror(errno));
    return fd;
}
