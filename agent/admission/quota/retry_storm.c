#include "agent/admission/quota/retry_storm.h"

#include <glib.h>

#define CLIENT_COUNT_MAX 256
#define WAIT_MIN_MS 100
#define WAIT_MAX_MS 10000
#define REFUSAL_RATIO_MIN 10 /* a lower ratio is no storm */
#define CONFIRMATION_DELAY TG_SECOND
#define STORM_DURATION (10 * TG_SECOND)
#define REPEAT_WINDOW (60 * TG_SECOND)

bool tg_retry_storm_record_refusal(struct tg_retry_storm *storm, int64_t retry_after_ms, tg_time now)
{
    tg_time retry_at = now + CLAMP(retry_after_ms ?: WAIT_MAX_MS, WAIT_MIN_MS, WAIT_MAX_MS) * TG_MILLISECOND;

    if (now >= storm->window_ends_at) {
        storm->refused_count = storm->admitted_count = 0;
        storm->window_ends_at = retry_at;
    }
    storm->window_ends_at = MIN(storm->window_ends_at, retry_at);
    storm->refused_count++;
    if (storm->refused_count <= CLIENT_COUNT_MAX ||
        storm->refused_count / REFUSAL_RATIO_MIN < storm->admitted_count)
        return false;

    if (!storm->last_detected_at || now - storm->last_detected_at > WAIT_MAX_MS * TG_MILLISECOND)
        storm->first_detected_at = now;
    storm->last_detected_at = storm->window_ends_at = now;
    if (now - storm->first_detected_at < CONFIRMATION_DELAY &&
        !(storm->active_until && now < storm->active_until + REPEAT_WINDOW))
        return false;
    storm->active_until = now + STORM_DURATION;
    return true;
}
