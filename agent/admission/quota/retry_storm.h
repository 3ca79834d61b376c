/* Detects a tenant that ignores Retry-After. A window lasts until its earliest refusal may be retried.
 * Clients that wait as told are refused once each in it, so a count above any likely number of clients is
 * a detection. */
#pragma once

#include "lib/base/clock.h"

struct tg_retry_storm {
    uint32_t refused_count, admitted_count; /* in this window */
    tg_time window_ends_at;
    tg_time first_detected_at, last_detected_at;
    tg_time active_until;
};

/* `retry_after_ms` is 0 for a final refusal. Returns true if this one starts or extends a storm. */
bool tg_retry_storm_record_refusal(struct tg_retry_storm *storm, int64_t retry_after_ms, tg_time now);

static inline bool tg_retry_storm_is_active(const struct tg_retry_storm *storm, tg_time now)
{
    return now < storm->active_until;
}
