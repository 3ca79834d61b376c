/* The lease requests and replies that admission exchanges with the fleet module. */
#pragma once

#include "agent/admission/quota/account.h"

#define TG_LEASE_TICK (250 * TG_MILLISECOND) /* routine renewals are batched at this interval */
#define TG_LEASE_WAIT_TIMEOUT (2500 * TG_MILLISECOND)
#define TG_LEASE_IDLE_TIMEOUT (10 * TG_SECOND) /* a lease with no call for this long is returned */

enum tg_resource {
    TG_LEASED_QUOTA,
    TG_LEASED_IN_FLIGHT,
    TG_LEASED_REQUESTS,
    TG_LEASED_TOKENS,
    TG_RESOURCE_COUNT,
};

/* Counted resources come first, then rates. */
#define TG_COUNTED_RESOURCE_COUNT TG_LEASED_REQUESTS
#define TG_RATE_RESOURCE_COUNT (TG_RESOURCE_COUNT - TG_COUNTED_RESOURCE_COUNT)

/* What a host requests beyond its current usage. */
struct tg_lease_demand {
    int64_t minimum, required; /* for the first waiting call, and for all */
    int64_t prefetch;
};

/* For quota, counted from the start of the period, or for calls in flight. */
struct tg_count_request {
    int64_t limit;        /* TG_UNSET for none; a quota includes this host's grants */
    int64_t used, leased; /* `leased` may be used until the reply arrives */
};

struct tg_rate_request {
    int64_t burst;           /* TG_UNSET for no limit */
    double rate, demand;     /* per second */
    int64_t taken;           /* net debits since the last reply, less prepaid tokens */
    double unrefilled;       /* the part of `taken` that refill would not have replaced, with no other host */
    int64_t held, call_size; /* held by running calls, which may return it; the size of one call */
    bool recently_limited;   /* so the host will use its whole share */
};

enum tg_lease_request_kind {
    TG_LEASE_QUERY, /* leases nothing: reads the other hosts' usage */
    TG_LEASE_CURRENT_PERIOD,
    TG_LEASE_PAST_PERIOD, /* for calls that are still open in an earlier period */
    TG_LEASE_REQUEST_KIND_COUNT,
};

struct tg_lease_request {
    struct tg_account *account; /* other threads may read only its name */
    struct tg_lease *lease;     /* NULL for TG_LEASE_QUERY */
    enum tg_lease_request_kind kind;
    bool idle; /* no demand: the lease may be closed once it is empty */
    int64_t at, start, end, unit_ms;
    int64_t spent; /* charged by this host in the period */
    struct tg_count_request counts[TG_COUNTED_RESOURCE_COUNT];
    struct tg_rate_request rates[TG_RATE_RESOURCE_COUNT];
    struct tg_lease_demand demands[TG_RESOURCE_COUNT];
};

struct tg_rate_reply {
    double share, credit; /* usable before the next report */
    int64_t prepaid;      /* for waiting calls; already debited from the fleet's bucket */
    double level;         /* of the fleet's bucket, before `prepaid` */
    double unreported;    /* how much higher the level may be once other hosts report */
};

struct tg_lease_reply {
    int64_t start, end; /* the fleet's period; nothing is leased if it is not the requested one */
    struct tg_remote_usage remote;
    int64_t counts[TG_COUNTED_RESOURCE_COUNT];
    struct tg_rate_reply rates[TG_RATE_RESOURCE_COUNT];
    bool unmet;     /* part of the required amount was not leased */
    bool contended; /* another host waits for what this one can return */
    bool closed;
};

struct tg_lease_stats {
    int64_t lease_count, waiting_count;
    uint64_t wait_total; /* calls that have waited, since the agent started */
    bool disconnected, fail_open, draining;
};
