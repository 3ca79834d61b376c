/* Admission's gauges and counters. Only admission writes them; the counters start at 0 with the process. */
#pragma once

#include "include/tollgate/protocol.h"

#include <stdint.h>

struct tg_admission_stats {
    int64_t in_flight, queued, budget_count, idempotency_key_count, result_bytes;
    uint64_t admitted, settled, repeated_settles, late_settles, expired_holds;
    uint64_t budgets_evicted, idempotency_keys_evicted;
    uint64_t refused[TG_CODES];
};
