/* The real datapath on a private BPF file system, driven through BPF_PROG_TEST_RUN. */
#pragma once

#include "agent/datapath/datapath.h"
#include "agent/datapath/internal.h"
#include "tests/support/frame.h"

#define FIXTURE_PORT 8000 /* the first of ten protected ports */

enum verdict {
    PASSED,
    DROPPED,
    REPLIED,  /* with a reset */
    ANSWERED, /* with a SYN cookie or a challenge */
};

struct fixture {
    struct tg_datapath *datapath;
    struct event_base *loop;
    int ingress, egress;
    bool tc; /* set before fixture_open to attach to TC */
    char pin_dir[40];
    uint32_t gso_size; /* of the frames given to TC */
};

/* A `burst` of -1 selects the default. */
struct tg_datapath_limits make_unlimited(void);
struct tg_datapath_rate make_rate(int64_t amount, int64_t period_s, int64_t burst);
struct tg_prefix parse_prefix(const char *text);

/* Start with an empty policy, or with `tenants` beside the host and `default`. `interface` may be NULL. */
void fixture_open(struct fixture *fixture, const char *interface, uint32_t max_tenants, uint32_t max_flows,
                  const struct tg_datapath_tenant *tenants, size_t count);
void fixture_use_tc(struct fixture *fixture, bool tc);

/* With `keep_pins`, the next fixture_open reuses the pinned maps. */
void fixture_close(struct fixture *fixture, bool keep_pins);

void fixture_apply_change(struct fixture *fixture, struct tg_datapath_change change);
void fixture_set_host(struct fixture *fixture, struct tg_datapath_limits limits);

/* `match` is one prefix, or NULL. */
void fixture_set_tenant(struct fixture *fixture, const char *name, const char *match,
                        struct tg_datapath_limits limits);
struct tg_datapath_stats fixture_get_stats(struct fixture *fixture, const char *tenant);
uint64_t fixture_get_counter(struct fixture *fixture, const char *name);

/* Run `program` on `frame` `repeat` times, modifying it in place. Returns the CPU time of one run in ns. */
double run_program(int program, struct frame *frame, uint32_t gso_size, uint32_t repeat, uint32_t *action);

enum verdict fixture_receive_frame(struct fixture *fixture, struct frame *frame);
enum verdict fixture_receive(struct fixture *fixture, struct packet packet);
enum verdict fixture_send(struct fixture *fixture, struct packet packet);

/* Receive `packet` `count` times, and return how many passed. */
int fixture_count_passed(struct fixture *fixture, struct packet packet, int count);

/* One connection's two directions, with their next sequence numbers. */
struct connection {
    struct packet client, server;
};

/* Run a handshake. Returns the verdict on the first packet that did not pass, or PASSED. */
enum verdict fixture_connect(struct fixture *fixture, struct connection *connection,
                             struct tg_endpoint client, struct tg_endpoint server);
enum verdict send_from_client(struct fixture *fixture, struct connection *connection, uint8_t flags,
                              uint16_t payload);
enum verdict send_from_server(struct fixture *fixture, struct connection *connection, uint8_t flags,
                              uint16_t payload);

/* Pin the calling thread to `cpu`, or unpin it with -1. */
void pin_to_cpu(int cpu);

/* Give the process a mount namespace with a BPF file system of its own, once. */
void mount_private_bpffs(void);
