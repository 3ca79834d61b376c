#include "agent/telemetry/histogram.h"

#include "lib/base/clock.h"

#define BOUNDS(unit, ...)                                                                                    \
    {                                                                                                        \
        sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), unit,                                            \
        {                                                                                                    \
            __VA_ARGS__                                                                                      \
        }                                                                                                    \
    }
#define MS TG_MILLISECOND
#define S TG_SECOND

const struct tg_histogram_bounds tg_time_bounds =
    BOUNDS(S, MS, 5 * MS, 10 * MS, 25 * MS, 50 * MS, 100 * MS, 250 * MS, 500 * MS, S, 2500 * MS, 5 * S,
           10 * S, 30 * S, 60 * S, 180 * S, 600 * S);
const struct tg_histogram_bounds tg_token_bounds =
    BOUNDS(1, 10, 30, 100, 300, 1000, 3000, 10000, 30000, 100000, 300000, 1000000, 3000000);
const struct tg_histogram_bounds tg_count_bounds = BOUNDS(1, 0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000);
const struct tg_histogram_bounds tg_ratio_bounds =
    BOUNDS(1000, 250, 500, 750, 900, 950, 1050, 1100, 1250, 1500, 2000, 4000);
