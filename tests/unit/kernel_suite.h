/* Running packet tests on both ingress hooks and both address families, each from an empty policy. */
#pragma once

#include "tests/support/datapath_fixture.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define SUITE_MAX_TENANTS 4096
#define SUITE_MAX_FLOWS 1024
#define HOUR 3600

extern struct fixture suite;
extern bool use_ipv6;

/* Network `net` is 10.net.0.0/16 or 2001:db8:net::/48. Each IPv6 `host` has its own /64. */
struct tg_endpoint get_client(int net, int host, uint16_t port);
struct tg_endpoint get_server(void);
void set_tenant(const char *name, int net, struct tg_datapath_limits limits);

struct packet make_udp(int net, int host);
struct packet make_syn(int net, int host, uint16_t port);

struct tg_datapath_limits limit_rate(enum tg_kernel_dimension dimension, struct tg_datapath_rate rate);
struct tg_datapath_limits limit_connections(int64_t max);

uint64_t get_enforced_hits(const char *tenant, enum tg_kernel_dimension dimension);
uint64_t get_global_counter(const char *name);

/* Reopen the datapath on the same pins, like a restarted agent. */
void restart_datapath(uint32_t max_tenants, uint32_t max_flows, const struct tg_datapath_tenant *tenants,
                      size_t count);

struct kernel_test {
    const char *name;
    void (*run)(void);
    bool once; /* run only on XDP with IPv4 */
};

#define ALL_VARIANTS(test) {#test, test, false}
#define ONE_VARIANT(test) {#test, test, true}

int run_kernel_tests(const char *name, const struct kernel_test *tests, size_t count);

int64_t get_connection_count(const char *tenant);

/* Run a handshake, and assert that it succeeds. */
struct connection open_connection(int net, int host, uint16_t port);

/* Move every flow's timestamps back by `duration`, and run the garbage collector. */
void advance_flow_time(tg_time duration);
