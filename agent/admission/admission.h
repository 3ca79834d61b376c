/*
 * Admission control: decides whether a call may run, what it reserves and what it is charged. This header is
 * the whole interface. Admission does no I/O and runs on one thread: the time is an argument, and whatever
 * must be stored or sent is published to observers (call_events.h).
 */
#pragma once

#include "agent/admission/call_events.h"
#include "agent/admission/registry.h"
#include "agent/admission/reserve.h"
#include "agent/admission/restore.h"
#include "agent/admission/settle.h"
#include "agent/admission/stats.h"

/* `policy` is borrowed. `secret` keys the hashes and must not change across restarts. `dedup_capacity` is the
 * number of charged calls that are cached. */
struct tg_admission *tg_admission_new(const struct tg_policy *policy, const uint8_t secret[TG_SECRET_SIZE],
                                      uint32_t dedup_capacity, struct tg_now now);
void tg_admission_free(struct tg_admission *admission);

/* Apply `change`, which the policy already contains. Bucket levels and counters are kept. */
void tg_admission_configure(struct tg_admission *admission, const struct tg_change *change,
                            struct tg_now now);

/* While `outage` is set (the ledger cannot be written), reserves are refused as unavailable. */
void tg_admission_set_outage(struct tg_admission *admission, bool outage);

/* Update the concurrency limit of `model` from the loads of its `count` (at least 1) replicas. */
void tg_admission_report_load(struct tg_admission *admission, struct tg_model *model,
                              const struct tg_replica_load *loads, int count, struct tg_now now);

/* Remove that limit, because no replica reports its load. The configured slots still apply. */
void tg_admission_clear_load(struct tg_admission *admission, struct tg_model *model, struct tg_now now);

struct tg_admission_stats tg_admission_get_stats(const struct tg_admission *admission);
