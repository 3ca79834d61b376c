/* Parsers for dates, times and time ranges. On failure they return -EINVAL and leave their output unchanged.
 */
#pragma once

#include "lib/base/error.h"

#include <stdint.h>

/* Parse a date with an optional time of day and no zone into `seconds` since 1970, as if it were UTC. */
[[nodiscard]] int tg_local_time_parse(const char *text, int64_t *seconds, struct tg_error *err);

/* The half-open interval [from, to), in milliseconds since 1970. */
struct tg_range {
    int64_t from, to;
};

/*
 * Parse one of these forms into milliseconds since 1970. A time with no zone is UTC, not local time.
 *   2026-01-31, 2026-01-31T09:00, 2026-01-31 09:00:30.250+02:00, 2026-01 (their start)
 *   09:00 (of today), today, yesterday, tomorrow, now
 *   -2h, now-2h, 2h ago, +30min, in 30min
 *   @1769850000 (seconds), 1769850000000 (milliseconds, as our JSON has them)
 */
[[nodiscard]] int tg_time_parse(const char *text, int64_t now_ms, int64_t *time_ms, struct tg_error *err);

/*
 * Parse FROM..TO; an omitted TO is now. A day or a month as TO is inclusive, and a time of day as TO is on
 * FROM's day. A day or a month alone is also a range, and so is a duration such as 2h, which ends now.
 */
[[nodiscard]] int tg_range_parse(const char *text, int64_t now_ms, struct tg_range *range,
                                 struct tg_error *err);
