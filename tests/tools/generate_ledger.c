/*
 * Writes a ledger in format 1 with calls spread over the last 30 days, for the report benchmarks and the
 * migration test. Tasks (task0, task1, ...) have eight calls, and sessions five tasks. Tenant t0 makes a
 * tenth of the calls, and t1 to t999 share the rest.
 */
#include "lib/policy/calendar.h"
#include "lib/policy/cost.h"
#include "lib/policy/units.h"
#include "lib/storage/sqlite/entry_index.h"

#include <err.h>
#include <stdio.h>

#define SPAN_MS (30 * INT64_C(86400000))
#define TENANT_COUNT 1000
#define CALLS_PER_TASK 8
#define TASKS_PER_SESSION 5

struct task {
    char name[32], session[40], tenant[8], key[16], main_call[33];
};

static void make_random_id(GRand *rng, char id[33])
{
    snprintf(id, 33, "%08x%08x%08x%08x", g_rand_int(rng), g_rand_int(rng), g_rand_int(rng), g_rand_int(rng));
}

static void start_task(GRand *rng, int64_t number, struct task *task)
{
    static int64_t task_counts[TENANT_COUNT];
    int tenant = number % 10 == 0 ? 0 : 1 + (int)((number - number / 10) % (TENANT_COUNT - 1));

    snprintf(task->name, sizeof(task->name), "task%ld", number);
    snprintf(task->session, sizeof(task->session), "session%d-%ld", tenant,
             task_counts[tenant]++ / TASKS_PER_SESSION);
    snprintf(task->tenant, sizeof(task->tenant), "t%d", tenant);
    snprintf(task->key, sizeof(task->key), "k_%d", tenant);
    make_random_id(rng, task->main_call);
}

static void write_call(struct tg_db *db, GRand *rng, int64_t seq, const struct task *task,
                       struct tg_ledger_entry entry)
{
    bool is_main = (seq - 1) % CALLS_PER_TASK == 0, small = g_rand_int_range(rng, 0, 4) == 0;
    char call[33];

    make_random_id(rng, call);
    entry.labels = (union tg_labels){.call = is_main ? task->main_call : call,
                                     .tenant = task->tenant,
                                     .key_id = task->key,
                                     .model = small ? "small" : "big",
                                     .type = "chat",
                                     .session = task->session,
                                     .task = task->name,
                                     .parent = is_main ? NULL : task->main_call};
    entry.depth = !is_main;
    entry.tokens = (struct tg_tokens){g_rand_int_range(rng, 10, 4000), 0, g_rand_int_range(rng, 1, 512)};
    entry.weights = (struct tg_weights){TG_RATIO_ONE, TG_RATIO_ONE, small ? TG_RATIO_ONE : 4 * TG_RATIO_ONE,
                                        TG_RATIO_ONE};
    entry.outcome = g_rand_int_range(rng, 0, 200) ? TG_COMPLETED : TG_FAILED;
    entry.cost = tg_compute_cost(&entry.weights, &entry.tokens);
    entry.charged = entry.outcome == TG_FAILED ? 0 : entry.cost;
    tg_ledger_write_entry(db, seq, &entry);
}

int main(int argc, char **argv)
{
    struct tg_schema schema = tg_ledger_schema;
    int64_t entry_count = argc == 3 ? g_ascii_strtoll(argv[2], NULL, 10) : 0,
            start = g_get_real_time() / 1000 - SPAN_MS + 3600000;
    g_autoptr(GRand) rng = g_rand_new_with_seed(1);
    g_autoptr(GTimeZone) utc = g_time_zone_new_utc();
    g_autoptr(tg_db) db = NULL;
    struct tg_ledger_entry entry = {};
    struct task task;
    struct tg_error error;

    schema.version = 1;
    if (entry_count <= 0)
        errx(2, "usage: generate_ledger STATE_DIR ENTRIES");
    if (tg_db_open(argv[1], &schema, true, &db, &error))
        errx(1, "%s", error.text);
    tg_db_run(db, "PRAGMA journal_mode = OFF", "");
    tg_db_begin(db);
    for (int64_t seq = 1; seq <= entry_count; seq++) {
        entry.admitted_at = start + (SPAN_MS - 7200000) * seq / entry_count;
        entry.at = entry.admitted_at + 2000;
        if (entry.admitted_at >= entry.period_end)
            tg_calendar_get_period(&(struct tg_calendar){TG_MONTH_S, 0, utc}, entry.admitted_at,
                                   &entry.period_start, &entry.period_end);
        if ((seq - 1) % CALLS_PER_TASK == 0)
            start_task(rng, (seq - 1) / CALLS_PER_TASK, &task);
        write_call(db, rng, seq, &task, entry);
    }
    tg_index_add_entries(db, 0, entry_count);
    tg_db_run(db,
              "INSERT INTO balances SELECT tenant, period_start, period_end, min(admitted_at), sum(charged), "
              "0 FROM entries GROUP BY 1, 2",
              "");
    tg_db_run(db, "UPDATE ledger SET indexed = ?1, balanced = ?1", "i", entry_count);
    if (tg_db_commit(db, &error))
        errx(1, "%s", error.text);
    tg_db_run(db, "PRAGMA journal_mode = WAL", "");
    return 0;
}
