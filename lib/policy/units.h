/* Parsers for numbers with units: 10k, 1.5MiB, 600/min, 30s. On failure they return -EINVAL and write no
 * output. */
#pragma once

#include "lib/base/clock.h"
#include "lib/base/error.h"

#define TG_AMOUNT_MAX INT64_C(1000000000000000)
#define TG_RATIO_ONE INT64_C(1000000) /* 1.0 as a ratio, which is held in millionths */

#define TG_DAY_S 86400
#define TG_DAY_MS (TG_DAY_S * INT64_C(1000))
#define TG_WEEK_S (7 * TG_DAY_S)
#define TG_MONTH_S (31 * TG_DAY_S) /* a marker for the calendar month */

/* Parse an integer from 0 to TG_AMOUNT_MAX with an optional k, M or G; if `bytes`, also kB, MiB, Mbit and so
 * on. */
[[nodiscard]] int tg_amount_parse(const char *text, bool bytes, int64_t *amount, struct tg_error *err);

/* Parse an amount per second, minute or hour. */
[[nodiscard]] int tg_rate_parse(const char *text, bool bytes, int64_t *amount, int32_t *period_s,
                                struct tg_error *err);

/* Parse an amount per day, week or month. */
[[nodiscard]] int tg_quota_parse(const char *text, int64_t *amount, int32_t *period_s, struct tg_error *err);

/* Parse a decimal with at most six places into millionths. */
[[nodiscard]] int tg_ratio_parse(const char *text, int64_t *ratio, struct tg_error *err);

/* Parse a duration such as 500ms, 30s, 10min, 2h or 400d into nanoseconds. */
[[nodiscard]] int tg_duration_parse(const char *text, tg_time *duration, struct tg_error *err);
