/* A limit on a model's running calls, derived from its replicas' metrics, so that calls wait in the fair
 * queue instead of theirs. It leaves the replicas a short queue, from which a free slot is filled
 * immediately. */
#pragma once

#include "agent/admission/request.h"

struct tg_replica_load {
    int64_t running, waiting;
    bool cache_full;
};

struct tg_adaptive_concurrency {
    int64_t limit; /* 0 for none */
    int replica_count;
    int64_t backend_waiting; /* on all replicas, in the last reports */
    bool saturated;          /* likewise */
    bool call_ended;         /* since the last reports */
    int unsaturated_reports; /* consecutive, while the limit kept calls queued */
    tg_time saturated_at;
};

/* Update the limit from the loads of `count` replicas and the model's own running and queued calls. */
void tg_adaptive_concurrency_update(struct tg_adaptive_concurrency *concurrency,
                                    const struct tg_replica_load *loads, int count, int64_t running_count,
                                    int64_t queued_count, tg_time now);
