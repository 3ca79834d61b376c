/*
 * Posts a body on one connection at a fixed rate, which wrk cannot, with each tenant's key in turn. It prints
 * what tests/bench/gateway/wrk.lua does.
 *
 *     http_fixed_rate ADDRESS PORT PATH BODY_FILE TENANTS RATE SECONDS
 */
#include "lib/base/clock.h"

#include <arpa/inet.h>
#include <err.h>
#include <glib.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#define LENGTH_HEADER "\r\nContent-Length:"

/* Returns true if the response is a 200. It must have a Content-Length. */
static bool send_request(int fd, const char *request)
{
    static char response[65536];
    size_t received = 0, expected = SIZE_MAX;

    if (write(fd, request, strlen(request)) != (ssize_t)strlen(request))
        err(1, "write");
    while (received < expected) {
        ssize_t chunk_bytes = read(fd, response + received, sizeof(response) - 1 - received);

        if (chunk_bytes <= 0)
            errx(1, "the response is truncated or exceeds 64 KiB");
        received = MIN(received + chunk_bytes, sizeof(response) - 1);
        response[received] = '\0';

        const char *body = strstr(response, "\r\n\r\n"), *length = strstr(response, LENGTH_HEADER);

        if (body && !length)
            errx(1, "the response has no Content-Length");
        if (body)
            expected =
                body + strlen("\r\n\r\n") - response + strtoul(length + strlen(LENGTH_HEADER), NULL, 10);
    }
    return g_str_has_prefix(response, "HTTP/1.1 200");
}

static int compare_times(const void *a, const void *b)
{
    return (*(const tg_time *)a > *(const tg_time *)b) - (*(const tg_time *)a < *(const tg_time *)b);
}

int main(int argc, char **argv)
{
    g_autofree char *body = NULL;

    if (argc != 8 || !g_file_get_contents(argv[4], &body, NULL, NULL))
        errx(2, "usage: ADDRESS PORT PATH BODY_FILE TENANTS RATE SECONDS");

    struct sockaddr_in server = {AF_INET, htons(strtol(argv[2], NULL, 10)), .sin_addr = {inet_addr(argv[1])}};
    long tenants = strtol(argv[5], NULL, 10), rate = strtol(argv[6], NULL, 10);
    long count = rate * strtol(argv[7], NULL, 10), failures = 0;
    g_autofree tg_time *latencies = g_new(tg_time, count);
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    if (count < 1 || tenants < 1 || fd < 0 || connect(fd, (struct sockaddr *)&server, sizeof(server)))
        err(1, "%s", argv[1]);
    prctl(PR_SET_TIMERSLACK, 1);

    tg_time begin = tg_read_clock(CLOCK_MONOTONIC);

    for (long i = 0; i < count; i++) {
        g_autofree char *request =
            g_strdup_printf("POST %s HTTP/1.1\r\nHost: %s\r\nContent-Type: application/json\r\n"
                            "Authorization: Bearer benchmark-key-number-%ld" LENGTH_HEADER " %zu\r\n\r\n%s",
                            argv[3], argv[1], i % tenants + 1, strlen(body), body);
        tg_time due = begin + (i + 1) * TG_SECOND / rate;

        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due / TG_SECOND, due % TG_SECOND},
                        NULL);

        tg_time sent = tg_read_clock(CLOCK_MONOTONIC);

        failures += !send_request(fd, request);
        latencies[i] = tg_read_clock(CLOCK_MONOTONIC) - sent;
    }

    double seconds = (double)(tg_read_clock(CLOCK_MONOTONIC) - begin) / TG_SECOND;

    qsort(latencies, count, sizeof(*latencies), compare_times);
    printf("%.0f %ld %ld %ld\n", count / seconds, latencies[count / 2] / 1000,
           latencies[count * 99 / 100] / 1000, failures);
    return 0;
}
