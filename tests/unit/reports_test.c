/* Compares reports with direct sums of the same entries, on a ledger with tenant blocks and a tail. */
#include "lib/base/number.h"
#include "lib/report/compensations.h"
#include "lib/report/refusal_intervals.h"
#include "lib/report/usage.h"
#include "lib/storage/sqlite/entry_index.h"
#include "lib/storage/sqlite/tenant_block.h"
#include "tests/support/admission_fixture.h"

#include <glib/gstdio.h>

#define ENTRY_COUNT ((1 << TG_SEGMENT_BITS) + 3000)
#define TENANT_COUNT 7
#define START_MS INT64_C(1600000000000)

static char *directory;
static struct tg_db *db;
static struct tg_error err;
static GPtrArray *written;

static const char *pick_label(GRand *rng, const char *prefix, int count, bool may_be_null)
{
    int number = g_rand_int_range(rng, -may_be_null, count);
    g_autofree char *name = g_strdup_printf("%s%d", prefix, number);

    return number < 0 ? NULL : g_intern_string(name);
}

/* Some are admitted long before they end, and some costs are huge. */
static struct tg_ledger_entry make_random_entry(GRand *rng, int64_t seq, const char *call)
{
    struct tg_ledger_entry entry = {
        .labels = {.call = call,
                   .tenant = pick_label(rng, "t", TENANT_COUNT, false),
                   .key_id = pick_label(rng, "k", 2, true),
                   .model = pick_label(rng, "m", 3, true),
                   .session = pick_label(rng, "s", 40, true),
                   .parent = pick_label(rng, "p", 1, true),
                   .task = pick_label(rng, "x", 9, true)},
        .at = START_MS + seq * 1000,
        .admitted_at = START_MS + seq * 1000 - (g_rand_int(rng) % 50 ? 5 : g_rand_int(rng) % 9000000),
        .period_end = INT64_MAX,
        .tokens = {g_rand_int(rng), 0, g_rand_int(rng) % 100},
        .cost = g_rand_int(rng) % 99 ? g_rand_int(rng) % 300 : INT64_C(1) << 43,
        .outcome = g_rand_int(rng) % TG_OUTCOMES,
        .provisional = seq % 97 == 0,
        .estimated = seq % 5 == 0,
        .digest = (int64_t)((uint64_t)g_rand_int(rng) << 32),
    };

    entry.charged = tg_outcome_is_free(entry.outcome) ? 0 : entry.cost;
    return entry;
}

static int fill_ledger(void **)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(6);

    directory = g_dir_make_tmp(NULL, NULL);
    written = g_ptr_array_new_with_free_func(g_free);
    assert_int_equal(tg_db_open(directory, &tg_ledger_schema, true, &db, &err), 0);
    tg_db_begin(db);
    for (int64_t seq = 1; seq <= ENTRY_COUNT; seq++) {
        g_autofree char *call = g_strdup_printf("c%ld", seq);
        struct tg_ledger_entry entry = make_random_entry(rng, seq, call);

        tg_ledger_write_entry(db, seq, &entry);
        g_ptr_array_add(written, tg_copy_with_labels(&entry.labels, sizeof(entry)));
    }
    assert_int_equal(tg_db_commit(db, &err), 0);

    struct tg_block_builder *builder = tg_block_builder_new(db);

    while (tg_block_builder_run(builder, ENTRY_COUNT, TG_SECOND, &err) > 0)
        ;
    tg_block_builder_free(builder);
    assert_int_equal(tg_db_run(db, "SELECT count(*) FROM folios", ""), TENANT_COUNT);
    return 0;
}

static int remove_ledger(void **)
{
    g_autofree char *path = g_build_filename(directory, "ledger.db", NULL);

    tg_db_close(db);
    g_ptr_array_unref(written);
    g_unlink(path);
    g_rmdir(directory);
    g_free(directory);
    return 0;
}

static int compare_costs(gconstpointer a, gconstpointer b)
{
    return TG_COMPARE(*(const int64_t *)a, *(const int64_t *)b);
}

static void check_row(const struct tg_usage_request *request, const struct tg_usage_row *row,
                      bool approximate)
{
    g_autoptr(GArray) costs = g_array_new(false, false, sizeof(int64_t));
    int64_t charged = 0, input = 0, interrupted_count = 0;

    for (guint i = 0; i < written->len; i++) {
        const struct tg_ledger_entry *entry = written->pdata[i];

        if (entry->admitted_at >= request->from && entry->admitted_at < request->to &&
            (!request->tenant || strcmp(request->tenant, entry->labels.tenant) == 0) &&
            g_strcmp0(entry->labels.model, row->names[TG_BY_MODEL]) == 0) {
            g_array_append_val(costs, entry->cost);
            charged += entry->charged;
            interrupted_count += entry->outcome == TG_INTERRUPTED;
            input += entry->tokens.input;
        }
    }
    g_array_sort(costs, compare_costs);
    assert_int_equal(row->call_count, costs->len);
    assert_int_equal(row->charged, charged);
    assert_int_equal(row->interrupted_count, interrupted_count);
    assert_int_equal(row->tokens.input, input);

    int64_t p50 = g_array_index(costs, int64_t, (costs->len - 1) / 2),
            p99 = g_array_index(costs, int64_t, costs->len - 1 - costs->len / 100);

    assert_in_range(llabs(row->percentiles.p50 - p50), 0, approximate * p50 / 100);
    assert_in_range(llabs(row->percentiles.p99 - p99), 0, approximate * p99 / 100);
    assert_int_equal(row->percentiles.max, g_array_index(costs, int64_t, costs->len - 1));
}

static void test_usage_matches_direct_sums(void **)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(7);
    g_autoptr(tg_ledger_reader) reader = NULL;

    assert_int_equal(tg_sqlite_reader_open(directory, &reader, &err), 0);
    for (int round = 0; round < 12; round++) {
        int64_t from = START_MS + g_rand_int_range(rng, 0, ENTRY_COUNT - 100) * INT64_C(1000);
        struct tg_usage_request request = {pick_label(rng, "t", 2, true),
                                           NULL,
                                           from,
                                           from + (INT64_C(100000) << round),
                                           1 << TG_BY_MODEL,
                                           NULL};
        g_auto(tg_usage) usage = {};

        assert_int_equal(tg_usage_read(reader, &request, &usage, &err), 0);
        assert_true(usage.rows->len > 0);
        for (guint i = 0; i < usage.rows->len; i++)
            check_row(&request, usage.rows->pdata[i], usage.approximate);
        assert_false(usage.approximate && request.tenant);
    }
}

/* Grouping by task bypasses the summaries, and must give the same totals. */
static void test_block_summaries_match_entries(void **)
{
    static const int64_t starts[] = {0, START_MS - 1000000};
    g_autoptr(tg_ledger_reader) reader = NULL;

    assert_int_equal(tg_sqlite_reader_open(directory, &reader, &err), 0);
    for (size_t round = 0; round < G_N_ELEMENTS(starts); round++) {
        struct tg_usage_request request = {
            .from = starts[round], .to = INT64_MAX, .grouping_mask = 1 << TG_BY_MODEL};
        g_auto(tg_usage) summed = {}, counted = {};

        assert_int_equal(tg_usage_read(reader, &request, &summed, &err), 0);
        for (guint i = 0; i < summed.rows->len; i++)
            check_row(&request, summed.rows->pdata[i], summed.approximate);
        request.grouping_mask = 1 << TG_BY_TASK;
        assert_int_equal(tg_usage_read(reader, &request, &counted, &err), 0);
        assert_true((summed.approximate || round) && !counted.approximate);
        assert_memory_equal(&summed.total, &counted.total, offsetof(struct tg_usage_row, percentiles));
        for (guint i = 0; i < TG_TOP_SESSION_COUNT; i++) {
            const struct tg_session_total *sum = summed.sessions->pdata[i],
                                          *count = counted.sessions->pdata[i];

            assert_string_equal(sum->tenant, count->tenant);
            assert_string_equal(sum->session, count->session);
            assert_memory_equal(&sum->call_count, &count->call_count, 4 * sizeof(int64_t));
        }
    }
}

static void test_bucket_midpoint_is_within_one_percent(void **)
{
    for (int64_t cost = 0; cost < INT64_MAX - cost / 300 - 1; cost += cost / 300 + 1) {
        assert_in_range(tg_cost_to_bucket(cost), 0, TG_COST_BUCKET_COUNT - 1);
        assert_in_range(llabs(tg_cost_bucket_get_midpoint(tg_cost_to_bucket(cost)) - cost), 0, cost / 100);
    }
}

static void test_block_keeps_linked_entries_and_detects_truncation(void **)
{
    sqlite3_stmt *row = tg_db_query(db, "SELECT entries FROM folios", "");
    int64_t count = 0;

    while (tg_db_next_row(db, row)) {
        const uint8_t *bytes = sqlite3_column_blob(row, 0);
        struct tg_block_reader reader = {.bytes = {bytes, .end = bytes + sqlite3_column_bytes(row, 0)}},
                               truncated = {.bytes = {bytes, .end = reader.bytes.end - 1}};

        for (; tg_block_read_next(&reader); count++) {
            const struct tg_ledger_entry *original = written->pdata[reader.seq - 1];

            assert_int_equal(g_strcmp0(reader.entry.labels.session, original->labels.session), 0);
            assert_int_equal(g_strcmp0(reader.entry.labels.call,
                                       tg_entry_is_linked(original) ? original->labels.call : NULL),
                             0);
            if (tg_entry_is_linked(original))
                assert_memory_equal(&reader.entry.at, &original->at,
                                    sizeof(*original) - offsetof(struct tg_ledger_entry, at));
        }
        while (tg_block_read_next(&truncated))
            ;
        assert_true(!reader.bytes.corrupt && truncated.bytes.corrupt);
    }
    assert_int_equal(count, (1 << TG_SEGMENT_BITS) - 1);
}

static void test_refusal_interval_splits_after_one_minute(void **)
{
    static const int64_t times[] = {50000, 110000, 170001, 600000};
    g_autoptr(GPtrArray) intervals = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(tg_ledger_reader) reader = NULL;

    for (size_t i = 0; i < G_N_ELEMENTS(times); i++)
        tg_db_run(db,
                  "INSERT INTO refusals VALUES (?1 / 60000 * 60000, 't0', '', 'rate_limited', 'tenant', "
                  "'token_rate', 'enforce', 2, 5, ?1, ?1, NULL)",
                  "i", times[i]);
    assert_int_equal(tg_sqlite_reader_open(directory, &reader, &err), 0);
    assert_int_equal(tg_refusal_intervals_read(reader,
                                               &(struct tg_ledger_query){"t0", .from = 50000, .to = 600000},
                                               intervals, &err),
                     0);
    assert_int_equal(intervals->len, 2);

    const struct tg_refusal_summary *first = intervals->pdata[0];

    assert_true(first->first_at == 50000 && first->last_at == 110000 && first->count == 4 &&
                first->cost == 10);
}

static void test_top_up_and_reset_reach_target_balance(void **)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(8);

    for (int round = 0; round < 10000; round++) {
        int64_t size = g_rand_int_range(rng, 0, 50), remaining = g_rand_int_range(rng, -50, 100);
        struct tg_compensation_spec spec = {g_rand_boolean(rng) ? TG_TOP_UP : TG_RESET, -1, size,
                                            .confirmed = g_rand_boolean(rng)};
        int64_t after = MAX(remaining + tg_spec_get_amount(&spec, 1000, remaining), 0);

        assert_int_equal(after, spec.mode == TG_RESET && spec.confirmed ? size : MAX(size, remaining));
    }
    assert_int_equal(
        tg_spec_get_amount(&(struct tg_compensation_spec){TG_ADD, 1000 * INT64_C(1000000), .amount = -1},
                           INT64_C(1000000000000000), 0),
        INT64_C(10000000000000000));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_usage_matches_direct_sums),
        cmocka_unit_test(test_block_summaries_match_entries),
        cmocka_unit_test(test_bucket_midpoint_is_within_one_percent),
        cmocka_unit_test(test_block_keeps_linked_entries_and_detects_truncation),
        cmocka_unit_test(test_refusal_interval_splits_after_one_minute),
        cmocka_unit_test(test_top_up_and_reset_reach_target_balance),
    };

    return cmocka_run_group_tests(tests, fill_ledger, remove_ledger);
}
