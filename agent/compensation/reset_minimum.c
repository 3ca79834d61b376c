#include "agent/compensation/reset_minimum.h"

#include "agent/feedback/rate_scaler.h"
#include "lib/policy/units.h"
#include "lib/storage/sqlite/journal.h"

#define LONGEST_PERIOD_MS (32 * TG_DAY_MS)

struct write_task {
    char id[TG_COMPENSATION_ID_MAX + 1];
    GArray *grants;
    int64_t at;
};

static void write_minimums(struct tg_db *db, const void *data)
{
    const struct write_task *task = data;
    g_autoptr(GString) detail = g_string_new("{");

    for (guint i = 0; i < task->grants->len; i++) {
        const struct tg_planned_grant *planned = &g_array_index(task->grants, struct tg_planned_grant, i);

        if (planned->grant.amount >= 0)
            continue;
        tg_json_open(detail, planned->grant.tenant, '[');
        tg_json_int(detail, NULL, planned->grant.period_start);
        tg_json_int(detail, NULL, planned->effective_quota);
        tg_json_int(detail, NULL, planned->granted);
        tg_json_close(detail, ']');
    }
    tg_json_close(detail, '}');
    tg_journal_write(db, &(struct tg_journal_record){TG_JOURNAL_RESET_MINIMUMS, task->id, "set", "tollgated",
                                                     NULL, detail->str, .at = task->at});
}

static void free_write_task(void *data)
{
    g_array_unref(((struct write_task *)data)->grants);
    g_free(data);
}

void tg_reset_minimums_write(struct tg_ledger *ledger, const char *id, GArray *grants)
{
    struct write_task task = {.grants = g_array_ref(grants), .at = tg_now().wall_ms};

    g_strlcpy(task.id, id, sizeof(task.id));
    tg_ledger_add_commit_task(
        ledger, &(struct tg_commit_task){write_minimums, free_write_task, g_memdup2(&task, sizeof(task))});
}

static bool may_have_minimums(const struct tg_compensation *compensation, int64_t wall_ms)
{
    return tg_spec_may_debit(compensation->spec) && compensation->started_at &&
           compensation->started_at > wall_ms - LONGEST_PERIOD_MS;
}

int64_t tg_reset_minimums_get_version(const GPtrArray *compensations, int64_t wall_ms)
{
    int64_t version = 0;
    bool any = false;

    for (guint i = 0; i < compensations->len; i++) {
        const struct tg_compensation *compensation = compensations->pdata[i];

        any |= may_have_minimums(compensation, wall_ms);
        version += tg_spec_may_debit(compensation->spec) && compensation->started_at;
        version += compensation->state == TG_REVOKED;
    }
    return any ? version : 0;
}

struct stored_minimum {
    struct tg_reset_minimum minimum;
    int64_t at; /* when its reset started */
};

struct read_state {
    GHashTable *minimums;
    const struct tg_compensation *compensation;
};

static int64_t get_int_at(json_object *list, size_t index)
{
    return json_object_is_type(list, json_type_array)
               ? json_object_get_int64(json_object_array_get_idx(list, index))
               : 0;
}

/* A tenant's minimum is that of its latest reset that has not been revoked. */
static void read_minimums(const struct tg_journal_record *record, void *context)
{
    const struct read_state *state = context;
    g_autoptr(json_object) detail = json_tokener_parse(record->detail ?: "");

    if (!json_object_is_type(detail, json_type_object))
        return;
    json_object_object_foreach(detail, tenant, list)
    {
        struct stored_minimum *stored = g_hash_table_lookup(state->minimums, tenant);

        if (!stored)
            g_hash_table_insert(state->minimums, g_strdup(tenant), stored = g_new0(struct stored_minimum, 1));
        if (state->compensation->state != TG_REVOKED && state->compensation->started_at >= stored->at)
            *stored = (struct stored_minimum){{get_int_at(list, 0), get_int_at(list, 1), get_int_at(list, 2)},
                                              state->compensation->started_at};
    }
}

/* A grant that preceded the reset and was revoked after it is no longer part of `granted`. */
static void subtract_revoked_grant(const struct tg_compensation_grant *grant, void *context)
{
    const struct read_state *state = context;
    struct stored_minimum *stored = g_hash_table_lookup(state->minimums, grant->tenant);

    if (stored && stored->minimum.period_start == grant->period_start &&
        state->compensation->started_at < stored->at && state->compensation->revoked_at > stored->at)
        stored->minimum.granted -= grant->amount;
}

int tg_reset_minimums_read(struct tg_ledger_reader *reader, const GPtrArray *compensations, int64_t wall_ms,
                           GHashTable **minimums, struct tg_error *err)
{
    struct read_state state = {.minimums = *minimums =
                                   g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free)};
    int64_t first_at = INT64_MAX;
    int status = 0;

    for (guint i = 0; i < compensations->len && status == 0; i++) {
        state.compensation = compensations->pdata[i];
        if (!may_have_minimums(state.compensation, wall_ms))
            continue;
        first_at = MIN(first_at, state.compensation->started_at);
        status = reader->read_journal(reader, TG_JOURNAL_RESET_MINIMUMS, state.compensation->id,
                                      read_minimums, &state, err);
    }
    for (guint i = 0; i < compensations->len && status == 0; i++) {
        state.compensation = compensations->pdata[i];
        if (state.compensation->state == TG_REVOKED && state.compensation->revoked_at > first_at)
            status = reader->read_grants(reader, state.compensation->id, NULL, subtract_revoked_grant, &state,
                                         err);
    }
    return status;
}

bool tg_reset_minimums_apply(const struct tg_compensator_deps *deps, GHashTableIter *minimums)
{
    g_autoptr(GPtrArray) tenants = g_ptr_array_new();
    void *name, *minimum;
    int count = 0;

    for (; count < TG_TENANTS_PER_SLICE && g_hash_table_iter_next(minimums, &name, &minimum); count++) {
        struct tg_account *account = tg_admission_ensure_account(deps->admission, name);

        account->reset_minimum = *(struct tg_reset_minimum *)minimum;
        if (account->tenant)
            g_ptr_array_add(tenants, account->tenant);
    }
    if (deps->rate_scaler)
        tg_rate_scaler_recompute(deps->rate_scaler, tenants);
    return count == TG_TENANTS_PER_SLICE;
}
