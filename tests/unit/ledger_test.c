/* ledger.db on real SQLite: migrations, the index, maintenance and restoring after a restart. */
#include "agent/ledger/batch.h"
#include "agent/ledger/maintenance.h"
#include "agent/ledger/restore.h"
#include "lib/report/verify.h"
#include "lib/storage/sqlite/entry_index.h"
#include "tests/support/admission_fixture.h"

#include <glib/gstdio.h>

#define CENTURY_MS (INT64_C(36500) * DAY_MS)

static char *directory;
static struct tg_db *db;
static struct tg_bloom_cache filters;
static struct tg_error err;

static int open_ledger(void **state)
{
    directory = g_dir_make_tmp(NULL, NULL);
    fixture_setup(state);
    /* Retention runs on the real clock, so the entries are made well before it. */
    fixture.now.wall_ms = parse_time_ms("2020-01-15T12:00:00Z");
    return tg_db_open(directory, &tg_ledger_schema, true, &db, &err);
}

static int close_ledger(void **state)
{
    g_clear_pointer(&db, tg_db_close);
    tg_bloom_cache_clear(&filters);

    g_autoptr(GDir) files = g_dir_open(directory, 0, NULL);

    for (const char *name; (name = g_dir_read_name(files));) {
        g_autofree char *path = g_build_filename(directory, name, NULL);

        g_unlink(path);
    }
    g_rmdir(directory);
    g_free(directory);
    return fixture_teardown(state);
}

#define ledger_test(function) cmocka_unit_test_setup_teardown(function, open_ledger, close_ledger)

/* Move the fixture's entries and checkpoints into the file. */
static void commit_entries(void)
{
    struct tg_batch *batch = tg_batch_new(1, tg_ledger_get_last_seq(db));

    for (guint i = 0; i < fixture.entries->len; i++)
        tg_batch_add_entry(batch, fixture.entries->pdata[i]);
    for (guint i = 0; i < fixture.checkpoints->len; i++)
        tg_batch_add_checkpoint(batch, &g_array_index(fixture.checkpoints, struct tg_checkpoint, i));
    tg_db_begin(db);
    tg_batch_write(db, batch);
    assert_int_equal(tg_db_commit(db, &err), 0);
    tg_batch_free(batch);
    g_hash_table_remove_all(fixture.by_call);
    g_ptr_array_set_size(fixture.entries, 0);
    g_array_set_size(fixture.checkpoints, 0);
}

static void run_maintenance(int64_t retention_ms)
{
    struct tg_maintenance maintenance;
    int status;

    tg_maintenance_load(db, &maintenance);
    maintenance.balanced_at = maintenance.indexed_at = maintenance.retention_checked_at = -3600 * TG_SECOND;
    while ((status = tg_maintenance_run(db, &maintenance, tg_ledger_get_last_seq(db),
                                        &(struct tg_retention){retention_ms, INT64_MAX}, &err)) > 0)
        ;
    assert_int_equal(status, 0);
}

static void restart_admission(void)
{
    crash_and_restart();
    assert_int_equal(tg_restore_admission(db, fixture.admission, fixture.dedup_capacity, fixture.now, &err),
                     0);
}

static struct tg_verification verify_ledger(void)
{
    g_autoptr(GArray) live_balances = g_array_new(false, false, sizeof(struct tg_live_balance));
    struct tg_verification found;

    g_array_append_vals(
        live_balances,
        &(struct tg_live_balance){"t", get_period("t")->balance.start, get_period("t")->balance.used}, 1);
    assert_int_equal(tg_ledger_verify(db, live_balances, tg_ledger_get_last_seq(db), &found, &err), 0);
    g_strlcpy(err.text, found.problems->len ? found.problems->pdata[0] : "", sizeof(err.text));
    g_ptr_array_unref(found.problems);
    return found;
}

static void test_entry_round_trip(void **)
{
    set_policy("model m input_weight=2 cached_weight=0.5 output_weight=3 long_context_above=1 "
               "long_context_weight=1.5");
    settle("a model=m key_id=k type=code session=s task=x parent=p trace=r input_tokens=9 cached_tokens=4 "
           "output_tokens=7 "
           "outcome=aborted estimated=true idempotency_key=i digest=d admitted_at=%ld",
           fixture.now.wall_ms - 5);

    g_autofree struct tg_ledger_entry *written =
        tg_copy_with_labels(&get_last_entry()->labels, sizeof(*written));

    commit_entries();
    run_maintenance(CENTURY_MS);

    g_autoptr(GPtrArray) found = tg_index_find_call(db, &filters, "t", "a", 0);
    const struct tg_ledger_entry *read = found->pdata[0];

    for (int i = 0; i < TG_LABEL_COUNT; i++)
        assert_int_equal(g_strcmp0(read->labels.all[i], written->labels.all[i]), 0);
    assert_memory_equal(&read->at, &written->at, sizeof(*read) - offsetof(struct tg_ledger_entry, at));
    assert_int_equal(
        tg_db_run(db, "SELECT cached_weight * cached_tokens + depth FROM entries WHERE task = 'x'", ""),
        2000001);
}

static void test_restore_adds_entries_after_stored_balances(void **)
{
    set_policy("tenant t quota=1M/day token_rate=100/h task_max_calls=50");
    for (int day = 0; day < 12; day++) {
        advance_and_expire(DAY_MS);
        settle("c%d input_tokens=%d", day, 100 + day);
    }
    commit_entries();
    run_maintenance(CENTURY_MS);
    settle("tail task=x input_tokens=1000");
    commit_entries();
    restart_admission();
    assert_int_equal(get_period("t")->balance.used, 1111);
    assert_int_equal(tg_admission_get_rate_scale(fixture.admission, get_account("t"), fixture.now).debt,
                     1011);
    assert_int_equal(reserve("next task=x")->task.calls, 49);
    assert_true(settle("c11 input_tokens=5")->repeated);
    assert_int_equal(verify_ledger().problem_count, 0);
}

static void test_index_spans_segments_and_retention_keeps_totals(void **)
{
    const int entry_count = (1 << TG_SEGMENT_BITS) + 5000;

    set_policy("tenant t task_max_calls=1M");
    fixture.dedup_capacity = 64;
    for (int i = 1; i <= entry_count; i++) {
        struct tg_request request = TG_REQUEST_INIT;
        g_autofree char *call = g_strdup_printf("c%d", i);

        request.labels = (union tg_labels){.call = call, .tenant = "t", .task = call};
        request.tokens.input = 3;
        send_request(SETTLE, &request);
        advance_clock(1);
    }
    commit_entries();
    run_maintenance(CENTURY_MS);
    for (int i = 1; i <= entry_count; i += i < 65530 || i > 65540 ? 23 : 1) {
        g_autofree char *call = g_strdup_printf("c%d", i);
        g_autoptr(GPtrArray) own =
            tg_index_find_call(db, &filters, "t", call, fixture.now.wall_ms - entry_count + i - 1),
                             others = tg_index_find_call(db, &filters, "u", call, 0);

        assert_int_equal(own->len, 1);
        assert_int_equal(others->len, 0);
    }
    assert_true(filters.filters[0].words &&
                !filters.filters[1].words); /* only the full segment has a filter */
    assert_int_equal(tg_db_run(db, "SELECT count(*) FROM marks", ""), 0); /* long expired */
    restart_admission();
    settle("c1 input_tokens=3");
    assert_true(fixture.ledger_lookups > 0);

    crash_and_restart();
    run_maintenance(DAY_MS);
    restart_admission();
    assert_int_equal(tg_db_run(db, "SELECT count(*) FROM entries", ""), 0);
    assert_int_equal(tg_db_run(db, "SELECT min(segment) FROM entry_ids", ""), 1);
    assert_int_equal(tg_ledger_get_last_seq(db), entry_count);
    assert_int_equal(get_period("t")->balance.used, 3 * entry_count);
    assert_int_equal(verify_ledger().charged, 3 * entry_count);
    assert_string_equal(err.text, "");
}

static void test_verify_detects_corruption(void **)
{
    static const struct {
        const char *corrupt_sql, *repair_sql, *problem;
    } cases[] = {
        {"UPDATE entries SET seq = 9 WHERE seq = 3", "UPDATE entries SET seq = 3 WHERE seq = 9",
         "entries 3 to 8 are missing"},
        {"UPDATE entries SET output_tokens = 1", "UPDATE entries SET output_tokens = 0",
         "entry 1 costs 5, but its tokens and weights give 6"},
        {"UPDATE entries SET charged = 4", "UPDATE entries SET charged = 5",
         "entry 1 charges 4 for a cost of 5"},
        {"UPDATE balances SET used = 14", "UPDATE balances SET used = 15",
         "tenant t: a balance is 14, but its entries add up to 15"},
        {"UPDATE balances SET granted = 1", "UPDATE balances SET granted = 0",
         "tenant t: a balance has 1 granted, but its entries add up to 0"},
    };

    for (int i = 0; i < 3; i++)
        settle("c%d input_tokens=5", i);
    commit_entries();
    run_maintenance(CENTURY_MS);
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        assert_int_equal(verify_ledger().problem_count, 0);
        tg_db_run(db, cases[i].corrupt_sql, "");
        verify_ledger();
        assert_string_equal(err.text, cases[i].problem);
        tg_db_run(db, cases[i].repair_sql, "");
    }
    settle("unstored input_tokens=1");
    verify_ledger();
    assert_string_equal(err.text, "tenant t: the agent counts 16, but its entries add up to 15");
}

static void test_migration_is_atomic_and_newer_format_is_refused(void **)
{
    const char *migrations[] = {"CREATE TABLE a (x); INSERT INTO a VALUES (7)",
                                "ALTER TABLE a ADD y DEFAULT 1", "not SQL"};
    struct tg_schema schema = {"trial", 1, migrations, 1};
    struct tg_db *test_db;

    assert_int_equal(tg_db_open(directory, &schema, true, &test_db, &err), 0);
    tg_db_close(test_db);
    schema.version = 3;
    assert_int_not_equal(tg_db_open(directory, &schema, true, &test_db, &err), 0);
    schema.version = 2;
    assert_int_equal(tg_db_open(directory, &schema, true, &test_db, &err), 0);
    assert_int_equal(tg_db_run(test_db, "SELECT x + y FROM a", ""), 8);
    tg_db_close(test_db);
    schema.version = 1;
    assert_int_not_equal(tg_db_open(directory, &schema, true, &test_db, &err), 0);
    assert_non_null(strstr(err.text, "newer Tollgate"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ledger_test(test_entry_round_trip),
        ledger_test(test_restore_adds_entries_after_stored_balances),
        ledger_test(test_index_spans_segments_and_retention_keeps_totals),
        ledger_test(test_verify_detects_corruption),
        ledger_test(test_migration_is_atomic_and_newer_format_is_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
