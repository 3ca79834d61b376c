#include "agent/admission/idempotency.h"

#include "lib/policy/cost.h"

/* The last value of a checkpoint. */
enum {
    ATTEMPT_COUNT_MASK = 3,
    FLAG_KEY_USED = 4,
    FLAG_COMPLETED = 8,
};
static_assert(TG_GROUP_ATTEMPTS_MAX == ATTEMPT_COUNT_MASK && TG_CHECKPOINT_VALUE_COUNT >= 5);

static void free_response(struct tg_retry_group *group)
{
    if (!group->stored_response)
        return;

    size_t length = strlen(group->stored_response);

    tg_holder_table_remove(&group->table->responses, group->lru.owner, &group->response_link, length);
    group->table->result_bytes -= length;
    g_clear_pointer(&group->stored_response, g_free);
}

static void store_response(struct tg_idempotency_table *table, struct tg_retry_group *group,
                           const struct tg_slice *response)
{
    free_response(group);
    group->table = table;
    group->stored_response = g_strndup(response->text, response->length);
    group->response_link.data = group;

    size_t length = strlen(group->stored_response);

    tg_holder_table_add(&table->responses, group->lru.owner, &group->response_link, length);
    table->result_bytes += length;
    while (table->result_bytes > TG_RESULT_BYTES_MAX)
        free_response(tg_holder_table_find_largest(&table->responses)->items.head->data);
}

static void free_group(void *group)
{
    free_response(group);
    g_free(group);
}

void tg_idempotency_init(struct tg_idempotency_table *table)
{
    *table = (struct tg_idempotency_table){};
    tg_lru_table_init(&table->groups, sizeof(struct tg_retry_group), TG_RETRY_GROUPS_MAX, free_group);
    tg_holder_table_init(&table->responses);
}

void tg_idempotency_clear(struct tg_idempotency_table *table)
{
    tg_lru_table_clear(&table->groups);
    tg_holder_table_clear(&table->responses);
}

bool tg_retry_group_check(const struct tg_retry_group *group, int64_t digest, struct tg_refusal *refusal)
{
    if (!group || (!group->key_used && !group->lru.ref_count))
        return true;
    if (group->digest != digest)
        return tg_refuse(refusal, TG_IDEMPOTENCY_CONFLICT, TG_SCOPE_TENANT, "idempotency_key",
                         "this idempotency key was used for a different request");
    if (group->completed)
        return tg_refuse(refusal, TG_DUPLICATE_COMPLETED, TG_SCOPE_TENANT, "idempotency_key",
                         "a call with this idempotency key has completed");
    if (!group->lru.ref_count)
        return true;
    tg_refuse(refusal, TG_DUPLICATE_IN_FLIGHT, TG_SCOPE_TENANT, "idempotency_key",
              "a call with this idempotency key is queued or running");
    refusal->retry_after_ms = TG_DEFAULT_RETRY_MS;
    return false;
}

static int64_t get_max_input_cost(const struct tg_retry_group *group)
{
    int64_t max_cost = 0;

    for (int i = 0; i < TG_GROUP_ATTEMPTS_MAX; i++)
        max_cost = MAX(max_cost, group->input_costs[i]);
    return max_cost;
}

int64_t tg_retry_group_get_next_attempt(const struct tg_retry_group *group, int64_t *paid)
{
    /* One attempt at a time: otherwise any number of them could run without holding their input. */
    if (!group || group->lru.ref_count || group->completed || group->attempt_count == 0 ||
        group->attempt_count == TG_GROUP_ATTEMPTS_MAX)
        return 0;
    *paid = get_max_input_cost(group);
    return group->attempt_count + 1;
}

/* The billable cost of an attempt. */
struct cost_parts {
    int64_t input, output;
};

static struct cost_parts split_cost(const struct tg_ledger_entry *total)
{
    if (!total || tg_outcome_is_free(total->outcome))
        return (struct cost_parts){};

    int64_t output = tg_compute_cost(&total->weights, &(struct tg_tokens){.output = total->tokens.output});

    return (struct cost_parts){total->cost - output, output};
}

static void record_key(struct tg_idempotency_table *table, const char *tenant,
                       const struct tg_ledger_entry *total, const struct tg_slice *response, tg_time now)
{
    struct tg_retry_group *group = tg_lru_table_acquire(&table->groups, total->attempt_group, now);

    group->lru.owner = tenant;
    if (!group->key_used && group->lru.ref_count == 1)
        group->digest = total->digest;
    /* The digests differ if this is a late correction, and another request has used the key since. */
    if (group->digest == total->digest) {
        group->completed |= total->outcome == TG_COMPLETED;
        if (!tg_outcome_is_free(total->outcome))
            group->key_used = true;
        else if (total->correction && total->attempt == 1)
            group->key_used = group->completed || group->attempt_count > 1;
        if (response && response->text && total->outcome == TG_COMPLETED)
            store_response(table, group, response);
    }
    tg_lru_table_release(&table->groups, &group->lru, now);
}

/* Returns by how much the group's highest input cost changes. */
static int64_t record_input(struct tg_retry_group *group, const struct tg_ledger_entry *total,
                            int64_t input_cost)
{
    if (total->attempt == 1 && !total->correction) {
        memset(group->input_costs, 0, sizeof(group->input_costs));
        group->attempt_count = 0;
        group->completed = false;
    }

    int64_t before = get_max_input_cost(group);

    group->input_costs[total->attempt - 1] = input_cost;
    group->attempt_count = MAX(group->attempt_count, total->attempt);
    group->attempt_count -= tg_outcome_is_free(total->outcome) && group->attempt_count == total->attempt;
    group->completed |= total->outcome == TG_COMPLETED;
    return get_max_input_cost(group) - before;
}

int64_t tg_idempotency_record_attempt(struct tg_idempotency_table *table, const char *tenant,
                                      const struct tg_ledger_entry *total,
                                      const struct tg_ledger_entry *previous, const struct tg_slice *response,
                                      tg_time now)
{
    int64_t billable = tg_outcome_is_free(total->outcome) ? 0 : total->cost;

    if (total->attempt && total->attempt_group != total->digest)
        record_key(table, tenant, total, response, now);
    if (!total->attempt || (total->attempt == 1 && !previous && !tg_outcome_is_unfinished(total->outcome)))
        return billable - (previous ? previous->charged : 0);

    int64_t id = total->digest ?: total->attempt_group;
    struct tg_retry_group *group = tg_lru_table_find(&table->groups, id, now);
    struct cost_parts cost = split_cost(total), previous_cost = split_cost(previous);

    /* Once its group is evicted or has restarted, a correction keeps the discount of its first entry. */
    if (previous && (!group || group->input_costs[total->attempt - 1] != previous_cost.input))
        return MAX(billable - previous->cost, cost.output - previous->charged);
    group = tg_lru_table_acquire(&table->groups, id, now);
    group->lru.owner = tenant;

    int64_t charged = record_input(group, total, cost.input) + cost.output - previous_cost.output;

    tg_lru_table_release(&table->groups, &group->lru, now);
    return charged;
}

void tg_retry_group_save(const struct tg_retry_group *group, int64_t values[TG_CHECKPOINT_VALUE_COUNT])
{
    values[0] = group->digest;
    memcpy(values + 1, group->input_costs, sizeof(group->input_costs));
    values[4] = group->attempt_count | group->key_used * FLAG_KEY_USED | group->completed * FLAG_COMPLETED;
}

void tg_retry_group_load(struct tg_retry_group *group, const int64_t values[TG_CHECKPOINT_VALUE_COUNT])
{
    group->digest = values[0];
    memcpy(group->input_costs, values + 1, sizeof(group->input_costs));
    group->attempt_count = values[4] & ATTEMPT_COUNT_MASK;
    group->key_used = values[4] & FLAG_KEY_USED;
    group->completed = values[4] & FLAG_COMPLETED;
}
