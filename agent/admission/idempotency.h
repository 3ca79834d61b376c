/*
 * Retry groups, which serve two rules:
 * - The group of an idempotency key lets its request complete once, and stores the response.
 * - The group of a digest makes the quota pay the input once among the attempts that follow an aborted or
 *   interrupted one. Each attempt pays for its own output. Without a digest, the key's group does this too.
 */
#pragma once

#include "agent/admission/request.h"
#include "agent/runtime/lru_table.h"

#define TG_GROUP_ATTEMPTS_MAX 3 /* a further attempt restarts the group, and is charged in full */
#define TG_RETRY_GROUPS_MAX 131072
#define TG_RESULT_BYTES_MAX (32 << 20)

struct tg_retry_group {
    struct tg_lru_entry lru; /* referenced while an attempt is open; the owner is the account's name */
    struct tg_idempotency_table *table;
    int64_t digest;
    int64_t input_costs[TG_GROUP_ATTEMPTS_MAX];
    uint8_t attempt_count;
    bool key_used; /* by an attempt that was not free */
    bool completed;
    char *stored_response;
    GList response_link;
};

struct tg_idempotency_table {
    struct tg_lru_table groups;
    struct tg_holder_table responses; /* the groups with a stored response, sized in bytes */
    size_t result_bytes;
};

void tg_idempotency_init(struct tg_idempotency_table *table);
void tg_idempotency_clear(struct tg_idempotency_table *table);

/* Whether a later attempt may share the input cost of one that ended with `outcome`. */
static inline bool tg_outcome_is_unfinished(enum tg_outcome outcome)
{
    return outcome != TG_COMPLETED && !tg_outcome_is_free(outcome);
}

/* Returns false, with `refusal`, unless an attempt with `digest` may use the key of `group` (or NULL). */
bool tg_retry_group_check(const struct tg_retry_group *group, int64_t digest, struct tg_refusal *refusal);

/* If an attempt may join `group` (or NULL), return its number, from 2, and set `paid` to the input cost that
 * is already charged. Otherwise return 0. */
int64_t tg_retry_group_get_next_attempt(const struct tg_retry_group *group, int64_t *paid);

/* Record the end of an attempt, and return the charge of its last entry. `total` is the sum of its entries,
 * and `previous` (or NULL) the sum before the last. `tenant` is the account's own name string, and `response`
 * may be NULL. */
int64_t tg_idempotency_record_attempt(struct tg_idempotency_table *table, const char *tenant,
                                      const struct tg_ledger_entry *total,
                                      const struct tg_ledger_entry *previous, const struct tg_slice *response,
                                      tg_time now);

/* Save and load all of a group but its stored response. */
void tg_retry_group_save(const struct tg_retry_group *group, int64_t values[TG_CHECKPOINT_VALUE_COUNT]);
void tg_retry_group_load(struct tg_retry_group *group, const int64_t values[TG_CHECKPOINT_VALUE_COUNT]);
