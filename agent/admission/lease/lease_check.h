/* Checks whether this host's lease is enough for a call, and queues the call if it is not. */
#pragma once

#include "agent/admission/lease/lease_state.h"

#define TG_LEASE_RETRY_INTERVAL (100 * TG_MILLISECOND) /* while the fleet cannot meet the demand */

enum tg_lease_result {
    TG_LEASE_SUFFICIENT,
    TG_LEASE_REFUSED,
    TG_LEASE_PENDING, /* the call may wait; the refusal applies if the wait times out */
};

/* Check the lease for an unreserved call. On entry, `refusal` has the result of tg_check_limits. */
enum tg_lease_result tg_lease_check_call(struct tg_lease_table *leases, const struct tg_call *call,
                                         struct tg_now now, struct tg_refusal *refusal);

/* Lower `spendable` to the quota that is leased for a running call. Sets `code` if that is the limit. */
int64_t tg_lease_limit_hold(struct tg_lease_table *leases, const struct tg_call *call, int64_t spendable,
                            tg_time now, enum tg_code *code);

int64_t tg_call_get_demand(const struct tg_call *call, enum tg_resource resource);

/* Whether a call that waits for a lease may continue to wait. */
bool tg_call_may_wait(const struct tg_call *call, tg_time now);

/* A call that waits for a lease is queued, but holds nothing. tg_call_release_hold ends the wait. */
void tg_call_wait_for_lease(struct tg_lease_table *leases, struct tg_call *call, struct tg_waiter *waiter,
                            tg_time now);
void tg_call_cancel_lease_wait(struct tg_lease_table *leases, struct tg_call *call);
