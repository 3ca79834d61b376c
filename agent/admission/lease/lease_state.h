/* This host's lease of one tenant's limits in one period, and its renewal schedule. */
#pragma once

#include "agent/admission/call.h"
#include "agent/admission/lease/lease_messages.h"

#define TG_LEASE_REPORT_INTERVAL (2 * TG_SECOND) /* while the lease is in use */

/* What this host may debit from a tenant's bucket before it reports. The fleet owns and refills the
 * bucket, so unused tokens are not lost. */
struct tg_rate_lease {
    double share, credit, unreported; /* from the last reply */
    int64_t prepaid;                  /* likewise */
    double level;
    double refill_left;    /* the refill still allowed before the next report: at most share * burst */
    int64_t taken;         /* as in struct tg_rate_request */
    double unrefilled;     /* likewise */
    uint64_t bucket_taken; /* the bucket's `taken` at `updated_at` */
    int64_t burst;         /* likewise */
    tg_time updated_at, refused_at;
};

struct tg_lease {
    struct tg_account *account;
    struct tg_period *period; /* referenced */
    int64_t counts[TG_COUNTED_RESOURCE_COUNT];
    int64_t limits[TG_COUNTED_RESOURCE_COUNT]; /* the limits that `counts` are parts of; 0 if unknown */
    struct tg_rate_lease rates[TG_RATE_RESOURCE_COUNT];
    int64_t low_watermarks[TG_COUNTED_RESOURCE_COUNT]; /* renew early when less than this is unused */

    struct {
        double demand;     /* per second, smoothed */
        int64_t offered;   /* since `demand` was last updated */
        int64_t call_size; /* a decaying maximum */
    } load[TG_RATE_RESOURCE_COUNT];
    int64_t peak_in_flight;
    int64_t hold_shortfall; /* quota that running calls without max_tokens lack */
    tg_time used_at, requested_at, replied_at;
    bool unmet;
    bool uses_fallback; /* disconnected since the last reply, so `refill_left` does not apply */

    GQueue waiting_calls; /* calls, linked by queue_link */
    int64_t waiting_demand[TG_RESOURCE_COUNT];

    tg_time due;
    GSequenceIter *schedule_iter; /* NULL while a request is pending */
};

struct tg_lease_table {
    GSequence *schedule; /* earliest `due` first */
    GHashTable *all;
    struct tg_call_observer observer;
    void (*on_due)(void *context);
    void *context;
    int64_t host_count;
    struct tg_lease_stats stats;
};

struct tg_lease_table *tg_lease_table_new(void (*on_due)(void *context), void *context);
void tg_lease_table_free(struct tg_lease_table *leases);

/* Find or create the lease of `period`. */
struct tg_lease *tg_lease_ensure(struct tg_lease_table *leases, struct tg_account *account,
                                 struct tg_period *period, tg_time now);

/* Find or create the current period's lease, and move the rate leases to it. NULL if no limit is leased. */
struct tg_lease *tg_lease_ensure_current(struct tg_lease_table *leases, struct tg_account *account,
                                         struct tg_now now);

void tg_lease_close(struct tg_lease_table *leases, struct tg_lease *lease);

/* Move the renewal of `lease` to `due` if that is earlier. */
void tg_lease_advance_renewal(struct tg_lease_table *leases, struct tg_lease *lease, tg_time due);

/* Renew `lease` ahead of those that are merely overdue, because a call waits. */
void tg_lease_renew_now(struct tg_lease_table *leases, struct tg_lease *lease, tg_time now);

/* Advance the renewal to `due` rounded up to a multiple of `step`, so that renewals are batched. */
void tg_lease_schedule_renewal(struct tg_lease_table *leases, struct tg_lease *lease, tg_time due,
                               tg_time step);

/* This host's usage of a counted resource. */
int64_t tg_lease_get_used(const struct tg_lease *lease, enum tg_resource resource);

/* The limit of a counted resource, with this host's grants; TG_UNSET for none. */
int64_t tg_lease_get_limit(const struct tg_lease *lease, enum tg_resource resource);

/* Record the size of `call`, which determines how much is prefetched. */
void tg_lease_record_call_size(struct tg_lease *lease, const struct tg_call *call);

struct tg_token_bucket *tg_lease_get_bucket(const struct tg_lease *lease, int rate);

/* Apply the refill and the debits up to `now` to the rate lease at index `rate`, and return it. */
struct tg_rate_lease *tg_lease_update_rate(struct tg_lease *lease, int rate, tg_time now);
double tg_lease_get_rate_capacity(const struct tg_lease *lease, int rate);

/* The index of the tenant's rate that caused `refusal`, if waiting helps; else -1. */
int tg_refusal_get_rate_index(const struct tg_refusal *refusal);

bool tg_lease_was_recently_limited(const struct tg_lease *lease, int rate, tg_time now);

/* Schedule a renewal if `lease` is low, or renew now if its debits exceed the unreported limit. */
void tg_lease_renew_if_low(struct tg_lease_table *leases, struct tg_lease *lease, tg_time now);

/* Give `lease` 1 / host_count of each rate of which it has no share. */
void tg_lease_use_fallback_share(const struct tg_lease_table *leases, struct tg_lease *lease, tg_time now);
