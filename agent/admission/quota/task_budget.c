#include "agent/admission/quota/task_budget.h"

void tg_budget_table_init(struct tg_lru_table *budgets)
{
    tg_lru_table_init(budgets, sizeof(struct tg_task_budget), TG_BUDGETS_MAX, g_free);
    budgets->ttl = TG_BUDGET_TTL;
}

struct tg_task_budget *tg_budget_acquire(struct tg_lru_table *budgets, int64_t id, tg_time now)
{
    bool exists = tg_lru_table_find(budgets, id, now);
    struct tg_task_budget *budget = tg_lru_table_acquire(budgets, id, now);

    if (!exists)
        budget->limit = TG_NO_BUDGET_LIMITS;
    return budget;
}

static int64_t get_lower_limit(int64_t a, int64_t b)
{
    return a == TG_UNSET ? b : b == TG_UNSET ? a : MIN(a, b);
}

struct tg_budget_limits tg_budget_limits_intersect(struct tg_budget_limits a, struct tg_budget_limits b)
{
    return (struct tg_budget_limits){get_lower_limit(a.calls, b.calls), get_lower_limit(a.tokens, b.tokens),
                                     get_lower_limit(a.depth, b.depth)};
}

void tg_budget_save(const struct tg_task_budget *budget, int64_t values[TG_CHECKPOINT_VALUE_COUNT])
{
    values[0] = budget->calls;
    values[1] = budget->tokens;
    values[2] = budget->limit.calls;
    values[3] = budget->limit.tokens;
    values[4] = budget->limit.depth;
}

void tg_budget_load(struct tg_task_budget *budget, const int64_t values[TG_CHECKPOINT_VALUE_COUNT])
{
    budget->calls = values[0];
    budget->tokens = values[1];
    budget->limit = (struct tg_budget_limits){values[2], values[3], values[4]};
}
