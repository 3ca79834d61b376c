/*
 * The stored columns of a ledger entry, for SQLite, PostgreSQL and tenant blocks: `seq`, the labels,
 * `outcome` and the numbers. The order is part of the tenant block format, so a new number goes at the end.
 */
#pragma once

#include "lib/storage/ledger_entry.h"

/* In the order of union tg_labels. */
#define TG_LABEL_COLUMNS "call, tenant, key_id, model, requested_model, type, session, task, parent, trace"

/* Each is (column, member of struct tg_ledger_entry). Queries with `summary_columns_only` may skip a DETAIL.
 */
#define TG_ENTRY_NUMBER_COUNT(SUMMARY, DETAIL)                                                               \
    SUMMARY(at, at)                                                                                          \
    SUMMARY(admitted_at, admitted_at)                                                                        \
    SUMMARY(period_start, period_start)                                                                      \
    SUMMARY(period_end, period_end)                                                                          \
    SUMMARY(input_tokens, tokens.input)                                                                      \
    SUMMARY(cached_tokens, tokens.cached)                                                                    \
    SUMMARY(output_tokens, tokens.output)                                                                    \
    DETAIL(input_weight, weights.input)                                                                      \
    DETAIL(cached_weight, weights.cached)                                                                    \
    DETAIL(output_weight, weights.output)                                                                    \
    DETAIL(context_weight, weights.context)                                                                  \
    SUMMARY(cost, cost)                                                                                      \
    SUMMARY(charged, charged)                                                                                \
    SUMMARY(granted, granted)                                                                                \
    SUMMARY(correction, correction)                                                                          \
    SUMMARY(provisional, provisional)                                                                        \
    SUMMARY(estimated, estimated)                                                                            \
    SUMMARY(lowered, lowered)                                                                                \
    DETAIL(depth, depth)                                                                                     \
    DETAIL(attempt_group, attempt_group)                                                                     \
    DETAIL(attempt, attempt)                                                                                 \
    DETAIL(digest, digest)

#define TG_COLUMN_NAME(column, member) ", " #column
#define TG_COLUMN_OFFSET(column, member) offsetof(struct tg_ledger_entry, member),

/* The column list for SQL. */
#define TG_ENTRY_COLUMNS                                                                                     \
    "seq, " TG_LABEL_COLUMNS ", outcome" TG_ENTRY_NUMBER_COUNT(TG_COLUMN_NAME, TG_COLUMN_NAME)

/* What both readers select from `rollups`. */
#define TG_ROLLUP_COLUMNS                                                                                    \
    "tenant, nullif(key_id, ''), nullif(model, ''), nullif(type, ''), outcome, day, period_start, "          \
    "input_tokens, cached_tokens, output_tokens, cost, charged, granted, calls"

static const size_t tg_entry_number_offsets[] = {TG_ENTRY_NUMBER_COUNT(TG_COLUMN_OFFSET, TG_COLUMN_OFFSET)};
constexpr int TG_ENTRY_NUMBER_COUNT = sizeof(tg_entry_number_offsets) / sizeof(size_t);

/* The lvalue of number column `index` in `entry`. */
#define TG_ENTRY_NUMBER(entry, index) G_STRUCT_MEMBER(int64_t, entry, tg_entry_number_offsets[index])

/* Set the DETAIL members of `entry` to 0. */
void tg_entry_clear_details(struct tg_ledger_entry *entry);

/*
 * The `outcome` column stores both `kind` and `outcome`: as a name in SQL, and as a code in tenant blocks. An
 * invalid name or code sets TG_ENTRY_UNKNOWN, whose name is NULL and whose code is TG_UNSET.
 * TG_ENTRY_PERIOD_END is stored as a grant and recognised by `labels.call`, so set the labels first.
 */
int64_t tg_entry_get_outcome_code(const struct tg_ledger_entry *entry);
void tg_entry_set_outcome_code(struct tg_ledger_entry *entry, int64_t code);
const char *tg_entry_get_outcome_name(const struct tg_ledger_entry *entry);
void tg_entry_set_outcome_name(struct tg_ledger_entry *entry, const char *name);
