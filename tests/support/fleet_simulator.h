/* A fleet on a simulated clock: the real admission code of several hosts, and the real SQL functions. */
#pragma once

#include "agent/fleet/heartbeat.h"

#include <err.h>

#define HOSTS 3
#define PERIODS 2
#define STEP_MS 5
#define DAY_MS INT64_C(86400000)
#define MIDNIGHT (20500 * DAY_MS)
#define QUOTA 300000

struct running_call {
    int64_t ends_ms, output, max_tokens;
    char id[24];
};

struct host {
    struct tg_waiter waiter;
    struct tg_admission *admission;
    struct tg_heartbeat heartbeat;
    GQueue calls;
    double calls_per_second;
    int64_t skew_ms, partitioned_until_ms, next_heartbeat_ms;
    int64_t reply_ms; /* when the pending heartbeat finishes; 0 if there is none */
    bool replied, disconnected;
    int64_t used[PERIODS], replicated[PERIODS], admitted;
    struct tg_lease_reply stored[PERIODS]; /* the contents of fleet.db */
};

/* Hooks for a scenario's own client, in addition to the random load. */
struct client {
    void (*step)(void);
    void (*admitted)(const struct tg_admission_result *result, struct running_call *call);
    void (*settled)(const struct running_call *call);
};

struct simulator {
    struct tg_pg *pg;
    GRand *rng;
    int seed;
    char tenant[32];
    struct tg_policy *policy;
    struct host hosts[HOSTS];
    int64_t started_ms, now_ms, calls;
    bool faults;
    int64_t result_counts[TG_CODES];
    struct client client;
};
extern struct simulator sim;

#define REQUIRE(condition, ...)                                                                              \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            warnx("%s, at %ld ms: %s", sim.tenant, sim.now_ms - sim.started_ms, #condition);                 \
            errx(1, __VA_ARGS__);                                                                            \
        }                                                                                                    \
    } while (0)

int random_between(int min, int max);
struct tg_now get_host_time(const struct host *host);

/* `fields` is the JSON policy of the only tenant. sim.seed determines all that happens. */
void start_simulation(const char *scenario, const char *fields, int skew_ms);
void finish_simulation(void);

/* Replace the tenant's policy on all hosts. */
void edit_tenant(const char *fields);

/* Set the mean random load of each host, in calls per second. */
void set_load(double first, double second, double third);
void send_call(struct host *host, int64_t input, int64_t max_tokens);

/* Advance the clock, checking the invariants at each step. Returns the number of admitted calls. */
int64_t run_for(int seconds);

/* The sum over all hosts. */
int64_t get_charged_and_held(int period);
