/* Clients that use the kernel's TCP stack. */
#include "tests/traffic/traffic.h"

#include "lib/base/fd.h"
#include "tests/support/bench_common.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

static char buffer[65536];

static bool send_ping(int fd)
{
    return send(fd, "ping", 4, 0) == 4 && recv(fd, buffer, sizeof(buffer), 0) == 5;
}

static bool send_payload(int fd)
{
    if (g_str_equal(options.payload, "ping"))
        return send_ping(fd);
    return !*options.payload || send(fd, options.payload, strlen(options.payload), 0) > 0;
}

static void reset_connection(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(fd);
}

static void close_connection(int fd)
{
    if (g_str_equal(options.end, "close"))
        shutdown(fd, SHUT_WR);
    while (recv(fd, buffer, sizeof(buffer), 0) > 0)
        ;
    close(fd);
}

static bool has_all_tcp_options(int fd)
{
    const int expected = TCPI_OPT_TIMESTAMPS | TCPI_OPT_SACK | TCPI_OPT_WSCALE;
    struct tcp_info info = {};

    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)});
    return (info.tcpi_options & expected) == expected;
}

/* Open --count connections in sequence, from --sources consecutive addresses. With --end hold, fail unless
 * all still respond at SIGTERM. */
int run_connect(void)
{
    g_autoptr(GArray) held = g_array_new(false, false, sizeof(int));
    int served = 0, refused = 0, broken_count = 0, missing_options = 0, served_within_1s = 0;
    double first_start = get_seconds(), max_connect_time = 0;

    if (g_str_equal(options.end, "hold"))
        block_sigterm();
    for (int i = 0; i < options.count; i++) {
        if (options.rate)
            sleep_until(first_start + (double)i / options.rate);

        double start = get_seconds();
        int fd = open_connection(SOCK_STREAM);
        uint32_t *source = &options.from.address.s6_addr32[3];

        *source = htonl(ntohl(*source) + (i + 1 < options.source_count));
        refused += fd == -ECONNREFUSED;
        if (fd < 0)
            continue;
        missing_options += !has_all_tcp_options(fd);

        bool succeeded = send_payload(fd);
        double connect_time =
            get_seconds() - start; /* to the reply, which shows that the server accepted it */

        served += succeeded;
        served_within_1s += succeeded && connect_time < 1;
        max_connect_time = MAX(max_connect_time, connect_time);
        /* After a failure, retransmissions could otherwise still complete the handshake. */
        if (!succeeded || g_str_equal(options.end, "reset"))
            reset_connection(fd);
        else if (g_str_equal(options.end, "hold"))
            g_array_append_val(held, fd);
        else
            close_connection(fd);
    }
    printf("{\"served\":%d,\"served_within_1s\":%d,\"refused\":%d,\"failed\":%d,\"missing_options\":%d,"
           "\"max_connect_ms\":%.0f}\n",
           served, served_within_1s, refused, options.count - served - refused, missing_options,
           max_connect_time * 1000);
    if (held->len)
        wait_for_sigterm();
    for (guint i = 0; i < held->len && !broken_count; i++)
        broken_count += !send_ping(g_array_index(held, int, i));
    return broken_count;
}

/* Request --count events at --rate, and report the largest delay. */
int run_stream(void)
{
    TG_AUTO_CLOSE int fd = open_connection(SOCK_STREAM);
    double start = 0, max_delay = 0;
    int events = 0;

    dprintf(fd, "stream %d %d", options.count, options.rate);
    for (; recv(fd, buffer, EVENT_SIZE, MSG_WAITALL) == EVENT_SIZE; events++) {
        start = start ?: get_seconds();
        max_delay = MAX(max_delay, get_seconds() - start - (double)events / options.rate);
    }
    printf("{\"events\":%d,\"worst_delay_ms\":%.0f}\n", events, max_delay * 1000);
    return 0;
}

/* --payload download or upload, in 64 kB writes. The rate excludes the first --count seconds (the burst). */
int run_transfer(void)
{
    TG_AUTO_CLOSE int fd = open_connection(SOCK_STREAM);
    bool upload = g_str_equal(options.payload, "upload");
    double start = get_seconds() + options.count, first = 0, last = 0;
    int64_t byte_count = 0, first_bytes = 0, last_bytes = 0;
    ssize_t size;

    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){4 * sizeof(buffer)}, sizeof(int));
    send_payload(fd);
    while (last < start + options.seconds &&
           (size = upload ? send(fd, buffer, sizeof(buffer), 0) : recv(fd, buffer, sizeof(buffer), 0)) > 0) {
        int unacknowledged = 0;

        ioctl(fd, SIOCOUTQ, &unacknowledged);
        byte_count += size;
        last = get_seconds();
        last_bytes = byte_count - unacknowledged;
        if (!first && last >= start) {
            first = last;
            first_bytes = last_bytes;
        }
    }
    printf("{\"bytes\":%ld,\"seconds\":%.3f,\"bytes_per_second\":%.0f}\n", last_bytes,
           last - start + options.count,
           first && last > first ? (last_bytes - first_bytes) / (last - first) : 0);
    return 0;
}

static bool send_http_request(void)
{
    TG_AUTO_CLOSE int fd = open_connection(SOCK_STREAM);

    if (fd < 0 || dprintf(fd, "GET / HTTP/1.0\r\n\r\n") < 0)
        return false;

    ssize_t size = recv(fd, buffer, sizeof(buffer), MSG_WAITALL);

    return size > 12 && !memcmp(buffer + 8, " 200", 4);
}

/* HTTP requests at --rate, each on a new connection. */
int run_probe(void)
{
    g_autoptr(GArray) latencies = g_array_new(false, false, sizeof(double));
    double start = get_seconds(), now;
    int failed = 0;

    for (int i = 1; (now = get_seconds()) < start + options.seconds; i++) {
        bool succeeded = send_http_request();
        double latency_ms = (get_seconds() - now) * 1000;

        failed += !succeeded;
        g_array_append_val(latencies, latency_ms);
        sleep_until(start + (double)i / options.rate);
    }

    double p50 = sort_and_get_median((double *)latencies->data, latencies->len);

    printf("{\"requests\":%u,\"failed\":%d,\"p50_ms\":%.3f,\"p99_ms\":%.3f}\n", latencies->len, failed, p50,
           g_array_index(latencies, double, latencies->len * 99 / 100));
    return 0;
}
