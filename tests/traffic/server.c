/* A TCP server with the commands ping, stream COUNT RATE, download, upload, reset and close-silently. */
#include "tests/traffic/traffic.h"

#include "lib/base/fd.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

static char zeros[65536];

static void send_events(int fd, const char *arguments)
{
    char *rest;
    long count = strtol(arguments, &rest, 10), rate = strtol(rest, NULL, 10);
    double start = get_seconds();

    for (long i = 0; i < count && send(fd, zeros, EVENT_SIZE, 0) == EVENT_SIZE; i++)
        sleep_until(start + (double)(i + 1) / rate);
}

/* Returns whether the connection stays open. */
static bool handle_command(int fd, const char *line)
{
    if (g_str_has_prefix(line, "ping"))
        return send(fd, "pong\n", 5, 0) == 5;
    if (g_str_has_prefix(line, "stream "))
        send_events(fd, line + strlen("stream "));
    while (g_str_has_prefix(line, "download") && send(fd, zeros, sizeof(zeros), 0) > 0)
        ;
    while (g_str_has_prefix(line, "upload") && recv(fd, NULL, sizeof(zeros), MSG_TRUNC) > 0)
        ;
    if (g_str_has_prefix(line, "reset"))
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    if (g_str_has_prefix(line, "close-silently")) /* in repair mode, close() sends no packet */
        setsockopt(fd, IPPROTO_TCP, TCP_REPAIR, &(int){1}, sizeof(int));
    return false;
}

static void *serve_connection(void *connection)
{
    TG_AUTO_CLOSE int fd = GPOINTER_TO_INT(connection);
    char line[64];
    ssize_t size;

    do {
        size = recv(fd, line, sizeof(line) - 1, 0);
        line[MAX(size, 0)] = '\0';
    } while (size > 0 && handle_command(fd, line));
    return NULL;
}

int run_serve(void)
{
    struct sockaddr_in6 address = to_socket_address(options.to);
    int listener = socket(AF_INET6, SOCK_STREAM, 0), fd;

    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 4096))
        g_error("cannot listen: %s", g_strerror(errno));
    puts("{\"listening\":true}");
    while ((fd = accept(listener, NULL, NULL)) >= 0)
        g_thread_unref(g_thread_new("connection", serve_connection, GINT_TO_POINTER(fd)));
    return 1;
}
