/* The usage of one session or task. Only those with a limit are tracked. */
#pragma once

#include "agent/admission/request.h"
#include "agent/runtime/lru_table.h"

#define TG_BUDGETS_MAX 131072
#define TG_BUDGET_TTL (86400 * TG_SECOND)

struct tg_task_budget {
    struct tg_lru_entry lru; /* referenced by its open calls; the owner is the account's name */
    int64_t calls, tokens;   /* settled */
    int64_t held;
    struct tg_budget_limits limit; /* requested by its calls; the policy's limits apply too */
};

void tg_budget_table_init(struct tg_lru_table *budgets);
struct tg_task_budget *tg_budget_acquire(struct tg_lru_table *budgets, int64_t id, tg_time now);

/* The minimum of each pair of limits. */
struct tg_budget_limits tg_budget_limits_intersect(struct tg_budget_limits a, struct tg_budget_limits b);

void tg_budget_save(const struct tg_task_budget *budget, int64_t values[TG_CHECKPOINT_VALUE_COUNT]);
void tg_budget_load(struct tg_task_budget *budget, const int64_t values[TG_CHECKPOINT_VALUE_COUNT]);
