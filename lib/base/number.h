/* Integer comparison and addition that cannot overflow, and the marker of an absent number. */
#pragma once

#include <stdckdint.h>
#include <stdint.h>

/* The value of a count, limit or time that is absent. For a limit it means unlimited. */
#define TG_UNSET (-1)

/* Three-way comparison for an ascending sort: -1, 0 or 1. */
#define TG_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Return `a` + `b`, clamped to +-INT64_MAX on overflow. */
static inline int64_t tg_add_saturating(int64_t a, int64_t b)
{
    int64_t sum;

    if (ckd_add(&sum, a, b))
        return b > 0 ? INT64_MAX : -INT64_MAX;
    return sum;
}
