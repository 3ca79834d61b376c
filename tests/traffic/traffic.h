/* `traffic`: a server, clients and floods for the tests and the demo. Each command prints one JSON object. */
#pragma once

#include "lib/base/address.h"
#include "lib/base/clock.h"

#include <glib.h>

#define MAX_RUN_TIME_S 300 /* the process is killed after this, whatever its options */
#define EVENT_SIZE 200

struct options {
    struct tg_endpoint from, to;
    char *payload, *type, *end, *device;
    int count, rate, source_count, size, segment_size, timeout_s;
    double seconds;
};

extern struct options options;

/* The commands. Each returns the exit status. */
int run_serve(void);
int run_connect(void);
int run_stream(void);
int run_transfer(void);
int run_probe(void);
int run_flood(void);
int run_spoof_close(void);

struct sockaddr_in6 to_socket_address(struct tg_endpoint endpoint);

/* Connect a socket of `type` from FROM to TO, with --timeout for all its I/O. Returns it, or -errno. */
int open_connection(int type);

/* A packet socket on --device. */
int open_packet_socket(void);

void block_sigterm(void);
void wait_for_sigterm(void);

static inline double get_seconds(void)
{
    return (double)tg_read_clock(CLOCK_MONOTONIC) / TG_SECOND;
}

static inline void sleep_until(double seconds)
{
    double delay = seconds - get_seconds();

    if (delay > 0)
        g_usleep(delay * G_USEC_PER_SEC);
}
