/*
 * time_command SOCKET COMMAND...: run COMMAND with its output discarded, while pinging the agent. Prints its
 * run time and the longest ping latency (how long it blocked admission), both in milliseconds.
 */
#include "include/tollgate/client.h"
#include "lib/base/clock.h"

#include <err.h>
#include <glib.h>
#include <poll.h>
#include <stdio.h>
#include <sys/pidfd.h>
#include <sys/wait.h>

static tg_time measure_ping(struct tg_client *client)
{
    static const char line[] = "{\"op\":\"ping\"}\n";
    tg_time sent = tg_read_clock(CLOCK_MONOTONIC);
    const char *reply;

    if (tg_client_send(client, line, sizeof(line) - 1) || tg_client_receive(client, &reply))
        errx(1, "lost the agent");
    return tg_read_clock(CLOCK_MONOTONIC) - sent;
}

int main(int argc, char **argv)
{
    GSpawnFlags flags = G_SPAWN_SEARCH_PATH | G_SPAWN_DO_NOT_REAP_CHILD | G_SPAWN_STDOUT_TO_DEV_NULL |
                        G_SPAWN_CHILD_INHERITS_STDIN;
    tg_time started = tg_read_clock(CLOCK_MONOTONIC), max_latency = 0;
    struct tg_client *client;
    GPid child;
    int status;

    if (argc < 3 || tg_client_open(argv[1], 0, &client) ||
        !g_spawn_async(NULL, argv + 2, NULL, flags, NULL, NULL, &child, NULL))
        errx(2, "usage: time_command SOCKET COMMAND...");
    for (struct pollfd ended = {pidfd_open(child, 0), POLLIN, 0}; poll(&ended, 1, 1) == 0;) {
        tg_time latency = measure_ping(client);

        max_latency = MAX(max_latency, latency);
    }
    printf("%.1f %.1f\n", (tg_read_clock(CLOCK_MONOTONIC) - started) / 1e6, max_latency / 1e6);
    tg_client_close(client);
    return waitpid(child, &status, 0) != child || status != 0;
}
