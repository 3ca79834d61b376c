#include "lib/report/explain.h"

#include "lib/base/number.h"

#include "lib/report/call_tree_query.h"
#include "lib/report/compensations.h"

const char *const tg_cost_cause_names[TG_COST_CAUSE_COUNT] = {
    "retries", "repeats", "recursion", "estimated usage", "long output", "long context"};

/* The calls with one digest or idempotency key. */
struct request_group {
    const struct tg_call_node *last, *completed;
    int64_t max_cost;
};

/*
 * Link `node` to the previous call with the same request. Returns the cost that sending it once would save.
 */
static int64_t link_to_previous(struct tg_call_node *node, GHashTable *request_groups)
{
    const struct tg_ledger_entry *total = &node->total;
    const int64_t *key = total->digest ? &total->digest : &total->attempt_group;

    if (!*key)
        return 0;

    struct request_group *request_group = g_hash_table_lookup(request_groups, key);

    if (!request_group)
        g_hash_table_insert(request_groups, (void *)key, request_group = g_new0(struct request_group, 1));

    int64_t wasted_cost = MIN(total->cost, request_group->max_cost);

    node->repeat_of = request_group->completed;
    node->retry_of = request_group->completed ? NULL : request_group->last;
    request_group->last = node;
    request_group->max_cost = MAX(request_group->max_cost, total->cost);
    if (!request_group->completed && !node->code && total->outcome == TG_COMPLETED)
        request_group->completed = node;
    return wasted_cost;
}

static void attribute_cost(struct tg_explanation *explanation, const struct tg_call_node *node,
                           int64_t wasted_cost)
{
    const struct tg_ledger_entry *total = &node->total;
    int64_t *cost_by_cause = explanation->cost_by_cause, remaining_cost = total->cost - wasted_cost;
    double output = (double)total->tokens.output * total->weights.output;
    double input = (double)(total->tokens.input - total->tokens.cached) * total->weights.input +
                   (double)total->tokens.cached * total->weights.cached;

    cost_by_cause[node->repeat_of ? TG_COST_REPEATS : TG_COST_RETRIES] += wasted_cost;
    if (total->estimated) {
        cost_by_cause[TG_COST_ESTIMATES] += remaining_cost;
    } else if (node->level && total->cost <= explanation->cost / 2) {
        cost_by_cause[TG_COST_RECURSION] += remaining_cost;
    } else if (remaining_cost > 0) {
        /* The long-context premium is attributed to the context, even the part on output tokens. */
        double premium = MAX(total->weights.context / 1e6, 1);
        int64_t for_output =
            output > 0 ? (int64_t)(remaining_cost * output / (input + output) / premium + 0.5) : 0;

        cost_by_cause[TG_COST_OUTPUT] += for_output;
        cost_by_cause[TG_COST_CONTEXT] += remaining_cost - for_output;
    }
}

/* Append `root` and its descendants to `order`. Iterative, because the depth is unbounded. */
static void append_subtree(struct tg_call_node *root, GPtrArray *order)
{
    g_autoptr(GPtrArray) stack = g_ptr_array_new();

    root->next_sibling = NULL;
    g_ptr_array_add(stack, root);
    while (stack->len) {
        struct tg_call_node *node = g_ptr_array_steal_index(stack, stack->len - 1);

        node->visited = true;
        g_ptr_array_add(order, node);
        if (node->next_sibling)
            g_ptr_array_add(stack, node->next_sibling);
        for (struct tg_call_node *child = node->first_child; child; child = child->next_sibling)
            child->level = node->level + 1;
        if (node->first_child)
            g_ptr_array_add(stack, node->first_child);
    }
}

static void detach_node(struct tg_call_node *node, struct tg_call_node *parent)
{
    struct tg_call_node **link = &parent->first_child;

    while (*link != node)
        link = &(*link)->next_sibling;
    *link = node->next_sibling;
}

/*
 * Link `nodes`, which are sorted by time, into trees. Returns them in pre-order, in an array that owns them.
 */
static GPtrArray *build_tree(const GPtrArray *nodes)
{
    g_autoptr(GHashTable) by_call = g_hash_table_new(g_str_hash, g_str_equal);
    g_autofree struct tg_call_node **parents = g_new(struct tg_call_node *, nodes->len);
    GPtrArray *order = g_ptr_array_new_full(nodes->len, g_free);

    for (guint i = 0; i < nodes->len; i++)
        g_hash_table_insert(by_call, (void *)((struct tg_call_node *)nodes->pdata[i])->total.labels.call,
                            nodes->pdata[i]);
    for (guint i = nodes->len; i-- > 0;) {
        struct tg_call_node *node = nodes->pdata[i];

        parents[i] =
            node->total.labels.parent ? g_hash_table_lookup(by_call, node->total.labels.parent) : NULL;
        if (parents[i]) {
            node->next_sibling = parents[i]->first_child;
            parents[i]->first_child = node;
        }
    }
    for (guint i = 0; i < nodes->len; i++)
        if (!parents[i])
            append_subtree(nodes->pdata[i], order);
    /* Clients choose `parent`, so the remaining nodes may form cycles. Break each at its earliest call. */
    for (guint i = 0; i < nodes->len; i++)
        if (parents[i] && !((struct tg_call_node *)nodes->pdata[i])->visited) {
            detach_node(nodes->pdata[i], parents[i]);
            append_subtree(nodes->pdata[i], order);
        }
    return order;
}

static void add_to_totals(struct tg_explanation *explanation, struct tg_call_node *node,
                          const GPtrArray *refunds)
{
    const struct tg_ledger_entry *total = &node->total;
    const struct tg_compensation *refund = total->charged ? tg_refunds_find(refunds, total) : NULL;

    explanation->refused_count += node->code && !tg_call_node_is_duplicate(node);
    explanation->call_count += !node->code;
    explanation->sub_call_count += !node->code && node->level;
    explanation->cost = tg_add_saturating(explanation->cost, total->cost);
    explanation->charged = tg_add_saturating(explanation->charged, total->charged);
    explanation->sub_call_cost = tg_add_saturating(explanation->sub_call_cost, node->level ? total->cost : 0);
    if (refund) {
        node->refund_id = g_string_chunk_insert_const(explanation->strings, refund->id);
        explanation->refunded = tg_add_saturating(explanation->refunded, total->charged);
    }
}

int tg_explanation_read(struct tg_ledger_reader *reader, const char *tenant, const char *id,
                        struct tg_explanation *explanation, struct tg_error *err)
{
    g_autoptr(GHashTable) request_groups = g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL, g_free);
    g_autoptr(GPtrArray) refunds = NULL;

    *explanation = (struct tg_explanation){.nodes = g_ptr_array_new_with_free_func(g_free),
                                           .main_cause = TG_COST_CAUSE_COUNT,
                                           .strings = g_string_chunk_new(256)};

    int status = tg_call_tree_query(reader, tenant, id, explanation, err);

    if (status == 0)
        status = tg_compensations_read(reader, NULL, &refunds, err);
    if (status)
        return status;

    g_autoptr(GPtrArray) by_time = explanation->nodes;

    g_ptr_array_set_free_func(by_time, NULL);
    explanation->nodes = build_tree(by_time);
    tg_compensations_keep_refunds(refunds);
    for (guint i = 0; i < by_time->len; i++)
        add_to_totals(explanation, by_time->pdata[i], refunds);
    for (guint i = 0; i < by_time->len; i++)
        attribute_cost(explanation, by_time->pdata[i], link_to_previous(by_time->pdata[i], request_groups));
    for (int cause = 0, largest = -1; cause < TG_COST_CAUSE_COUNT; cause++)
        if (explanation->cost_by_cause[cause] > (largest < 0 ? 0 : explanation->cost_by_cause[largest]))
            explanation->main_cause = largest = cause;
    return 0;
}

void tg_explanation_clear(struct tg_explanation *explanation)
{
    g_clear_pointer(&explanation->nodes, g_ptr_array_unref);
    g_clear_pointer(&explanation->strings, g_string_chunk_free);
}
