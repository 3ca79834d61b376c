/* Admission in a fleet. A tenant's period and buckets mirror the whole fleet as last reported, and calls
 * are checked against them as on a standalone host. A call that passes must also fit this host's lease, or
 * waits for a renewal. The fleet module takes requests from here and applies the replies. */
#pragma once

#include "agent/admission/admission.h"
#include "agent/admission/lease/lease_messages.h"

/* Require leases from now on. `on_due` is called when the earliest renewal becomes earlier. */
void tg_leases_start(struct tg_admission *admission, void (*on_due)(void *context), void *context);

/* The time of the earliest renewal, or INT64_MAX. */
tg_time tg_leases_get_next_due(const struct tg_admission *admission);

/* Fill `request` for the next due lease, or return false. That lease is not requested again until the
 * reply is applied or the request is aborted. */
bool tg_leases_take_request(struct tg_admission *admission, struct tg_now now,
                            struct tg_lease_request *request);
void tg_leases_make_query(struct tg_account *account, struct tg_now now, struct tg_lease_request *request);

/* Apply `reply`, and resume the calls that wait for its lease. */
void tg_leases_apply_reply(struct tg_admission *admission, const struct tg_lease_request *request,
                           const struct tg_lease_reply *reply, struct tg_now now);
void tg_leases_abort_request(struct tg_admission *admission, const struct tg_lease_request *request,
                             struct tg_now now);

/* Restore a lease of an earlier process. With a NULL `reply` its amounts are unknown, and it is returned. */
void tg_leases_restore(struct tg_admission *admission, const char *tenant, int64_t start, int64_t end,
                       const struct tg_lease_reply *reply, struct tg_now now);

/* Renew the lease of `tenant` now, because another host waits for it. */
void tg_leases_renew_tenant(struct tg_admission *admission, const char *tenant, struct tg_now now);

/* While disconnected no call waits, and a tenant with no share of a rate gets 1 / `host_count` of it. */
void tg_leases_set_disconnected(struct tg_admission *admission, bool disconnected, int64_t host_count,
                                struct tg_now now);

/* Let calls spend quota that is not leased, until the host reconnects. */
void tg_leases_set_fail_open(struct tg_admission *admission, bool allowed);

/* While draining no call is admitted, and each lease is returned when its last call ends. */
void tg_leases_set_draining(struct tg_admission *admission, bool draining, struct tg_now now);

struct tg_lease_stats tg_leases_get_stats(const struct tg_admission *admission);
