/* The result of `tollctl explain`: a tree of calls, with its cost attributed to causes. */
#pragma once

#include "lib/report/call_totals.h"

#define TG_EXPLAIN_CALLS_MAX 1000000

/* Each token of a tree's cost is attributed to exactly one cause. */
enum tg_cost_cause {
    TG_COST_RETRIES,
    TG_COST_REPEATS,
    TG_COST_RECURSION,
    TG_COST_ESTIMATES,
    TG_COST_OUTPUT,
    TG_COST_CONTEXT,
    TG_COST_CAUSE_COUNT,
};

struct tg_call_node {
    struct tg_ledger_entry total; /* for a refused call, only the labels, times and digest */
    const char *host;
    const char *code, *scope, *dimension; /* NULL unless it was refused */
    int64_t requested_cost;               /* of a refused call */
    const struct tg_call_node *retry_of, *repeat_of;
    const char *refund_id; /* the refund that returned its charge, or NULL */
    int64_t level;         /* depth in the tree, from 0 */
    struct tg_call_node *first_child, *next_sibling;
    bool visited;
};

/* Whether the call did not run because the same request had already completed. */
static inline bool tg_call_node_is_duplicate(const struct tg_call_node *node)
{
    return g_strcmp0(node->code, tg_code_names[TG_DUPLICATE_COMPLETED]) == 0;
}

struct tg_explanation {
    const char *kind; /* what the id names: "call", "task", "trace" or "session" */
    const char *tenant;
    GPtrArray *nodes; /* in pre-order, with siblings by admission time */
    int64_t call_count, sub_call_count, refused_count;
    int64_t cost, charged, sub_call_cost, refunded;
    int64_t cost_by_cause[TG_COST_CAUSE_COUNT];
    enum tg_cost_cause main_cause; /* TG_COST_CAUSE_COUNT if it cost nothing */
    GStringChunk *strings;
};
