/* Units, fields, YAML files and atomic policy changes. */
#include "lib/policy/units.h"
#include "lib/policy/yaml_file.h"
#include "tests/support/admission_fixture.h"
#include "tests/support/prefix.h"

#include <unistd.h>

static struct tg_error err;

#define assert_contains(text, part)                                                                          \
    do {                                                                                                     \
        if (!strstr(text, part))                                                                             \
            fail_msg("\"%s\" lacks \"%s\"", text, part);                                                     \
    } while (0)

static void test_parses_values_with_units(void **)
{
    static const struct {
        enum tg_field field;
        int32_t period_s;
        const char *text;
        int64_t number;
    } cases[] = {
        {TG_F_TOKEN_RATE, 60, "1.5k/min", 1500},
        {TG_F_TOKEN_RATE, 3600, " 2 M / Hour ", 2000000},
        {TG_F_TOKEN_RATE, 1, "0", 0},
        {TG_F_BYTE_RATE, 1, "400Gbit/s", 50000000000},
        {TG_F_BYTE_RATE, 1, "1.5MiB/s", 1572864},
        {TG_F_BYTE_BURST, 0, "64KB", 64000},
        {TG_F_MAX_IN_FLIGHT, 0, "1_000", 1000},
        {TG_F_MAX_IN_FLIGHT, 0, "010", 10},
        {TG_F_QUOTA, TG_MONTH_S, "5m/Month", 5000000},
        {TG_F_INPUT_WEIGHT, 0, ".125", 125000},
        {TG_F_RETENTION, 0, "400 days", INT64_C(400) * TG_DAY_S * TG_SECOND},
        {TG_F_QUEUE_TIMEOUT, 0, "0.5s", TG_SECOND / 2},
        {TG_F_QUOTA_ANCHOR, 0, "1970/1/2 1:00", 25 * 3600},
        {TG_F_ALLOW_FALLBACK, 0, "Yes", 1},
        {TG_F_MODE, 0, "OBSERVE", TG_OBSERVE},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        struct tg_value value;

        if (tg_value_parse(cases[i].field, cases[i].text, &value, &err))
            fail_msg("%s", err.text);
        assert_int_equal(value.number, cases[i].number);
        assert_int_equal(value.period_s, cases[i].period_s);
        tg_value_clear(cases[i].field, &value);
    }
}

static void test_invalid_value_error_names_the_cause(void **)
{
    static const struct {
        enum tg_field field;
        const char *text, *cause;
    } cases[] = {
        {TG_F_TOKEN_RATE, "100", "N/s, N/min or N/h"},
        {TG_F_TOKEN_RATE, "100/day", "N/s, N/min or N/h"},
        {TG_F_TOKEN_RATE, "0.5/s", "whole number"},
        {TG_F_TOKEN_RATE, "1,500/s", "comma"},
        {TG_F_TOKEN_RATE, "1.000/s", "thousands"},
        {TG_F_TOKEN_RATE, "-1/s", "negative"},
        {TG_F_TOKEN_RATE, "5MB/s", "unknown unit"},
        {TG_F_TOKEN_RATE, "9999999999G/s", "too large"},
        {TG_F_TOKEN_RATE, "99999999999999999999/s", "too many digits"},
        {TG_F_BYTE_RATE, "10Mb/s", "bits or bytes"},
        {TG_F_QUOTA, "5M/m", "N/day"},
        {TG_F_QUEUE_TIMEOUT, "30", "unit of time"},
        {TG_F_INPUT_WEIGHT, "0.0000001", "decimal places"},
        {TG_F_WEIGHT, "0", "below the minimum"},
        {TG_F_SHARE_FLOOR, "5", "above the maximum"},
        {TG_F_QUOTA_ANCHOR, "01/02/2026", "year first"},
        {TG_F_QUOTA_ANCHOR, "2026-02-30", "not in the calendar"},
        {TG_F_TIMEZONE, "UTC+2", "not a time zone"},
        {TG_F_TIMEZONE, "/etc/localtime", "not a time zone"},
        {TG_F_TIMEZONE, "Mars/Olympus", "not a time zone"},
        {TG_F_MATCH, "10.0.0.0/8, 10.0.0.1/8", "bits set"},
        {TG_F_PLAN, "a\x1b[2Jb", "control character"},
        {TG_F_METRICS_URL, "https://a/metrics,ftp://b/metrics", "not an http:// or https:// URL"},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        assert_int_not_equal(tg_value_parse(cases[i].field, cases[i].text, &(struct tg_value){}, &err), 0);
        assert_contains(err.text, cases[i].cause);
    }
}

static void test_examples_and_defaults_parse(void **)
{
    for (int field = 0; field < TG_FIELD_COUNT; field++) {
        struct tg_value value;

        assert_int_equal(tg_value_parse(field, tg_syntax_examples[tg_fields[field].syntax], &value, &err), 0);
        tg_value_clear(field, &value);
        assert_int_equal(tg_value_get_default(field)->text != NULL, tg_fields[field].default_text != NULL);
    }
}

static int read_yaml(const char *text, struct tg_change *change)
{
    g_autofree char *path = NULL;

    close(g_file_open_tmp(NULL, &path, NULL));
    assert_true(g_file_set_contents_full(path, text, -1, G_FILE_SET_CONTENTS_NONE, 0600, NULL));

    int status = tg_yaml_read(path, change, &err);

    unlink(path);
    return status;
}

static int apply_yaml(struct tg_policy *policy, const char *text, bool prune)
{
    g_autoptr(tg_change) change = tg_change_new();
    int status = read_yaml(text, change);

    if (prune)
        tg_change_prune(change, policy);
    return status ?: tg_policy_apply(policy, change, &err);
}

static char *export_yaml(const struct tg_policy *policy)
{
    g_autoptr(GPtrArray) all = tg_policy_list_all(policy);
    char *text;
    size_t length;
    FILE *file = open_memstream(&text, &length);

    assert_int_equal(tg_yaml_write(file, all, &err), 0);
    fclose(file);
    return text;
}

static void test_invalid_file_reports_line_and_changes_nothing(void **)
{
    static const struct {
        const char *text, *cause;
    } cases[] = {
        {"tenants:\n  b:\n    packet_rat: 1/s\n",
         ":3: tenants.b.packet_rat: unknown field (did you mean packet_rate?)"},
        {"plans: {p: {match: 10.0.0.0/8}}", "not a field of a plan"},
        {"tenant: {}", ":1: tenant: unknown section"},
        {"tenants:\n  b: {}\n  b: {}\n", ":3: tenants.b: defined twice"},
        {"tenants: {b: {weight: 1, Weight: 2}}", "set twice"},
        {"tenants:\n  a:\n    quota:\n", ":3: tenants.a.quota: has no value"},
        {"tenants: {a: {quota: ' '}}", "has no value"},
        {"tenants: [b]", "expected tenants"},
        {"tenants: {b: {quota: [[[[[[1]]]]]]}}", "expected one value"},
        {"tenants: {b: {models: []}}", "all or none"},
        {"tenants: {b: &x {}, c: *x}", "aliases"},
        {"tenants:\n\tb: {}\n", ":2: not YAML: found character that cannot start any token (a tab"},
        {"host:\n  mode:\u00a0observe\n", ":2: a no-break space"},
        {"tenants: {b\xe9: {}}", "not UTF-8"},
        {"tenants: {\"b\\0c\": {}}", "NUL"},
        {"# nothing\n", "holds no policy"},
        {"host: {}\n---\nhost: {}\n", "second document"},
        {"tenants: {b: {match: [10.0.0.0/8]}}", "tenants.b.match: 10.0.0.0/8 already belongs to tenant a"},
        {"tenants: {b: {ports: 7000-8000}}", "port 8000 already belongs to tenant a"},
        {"tenants: {b: {plan: gold}}", "needs a plan named gold"},
        {"tenants: {default: {match: 11.0.0.0/8}}", "unmatched traffic"},
        {"tenants: {b: {}, c: {}, d: {}}", "more than 3 tenants"},
        {"models: {m: {fallback: m}}", "itself"},
        {"models: {m: {aliases: n}, n: {}}", "already belongs to model"},
    };
    struct tg_policy *policy = tg_policy_new(3);

    assert_int_equal(
        apply_yaml(policy,
                   "\xef\xbb\xbf"
                   "Tenants:\r\n  a:\r\n    match: 10.0.0.0/8\r\n    ports: [8000]\r\n    quota: null\r\n",
                   false),
        0);

    g_autofree char *before = export_yaml(policy);

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        assert_int_not_equal(apply_yaml(policy, cases[i].text, false), 0);
        assert_contains(err.text, cases[i].cause);

        g_autofree char *after = export_yaml(policy);

        assert_string_equal(after, before);
    }
    tg_policy_free(policy);
}

static char *generate_policy(GRand *rng)
{
    static const char *const names[] = {"a", "null", "~", "1.0", "x: y", "#", "é \"q\"", "- [", "\\"};
    GString *text =
        g_string_new(g_rand_boolean(rng) ? "plans: {p: {quota: 1k/day}}\ntenants:\n" : "tenants:\n");

    for (size_t i = 0; i < G_N_ELEMENTS(names); i++)
        if (g_rand_int_range(rng, 0, 3) == 0)
            g_string_append_printf(
                text, "  '%s': {match: ['10.%d.0.0/%d', '2001:db8:%d::/48'], models: ['%s'], plan: %s}\n",
                names[i], g_rand_int_range(rng, 0, 8), g_rand_int_range(rng, 16, 19),
                g_rand_int_range(rng, 0, 99), names[i], g_rand_int_range(rng, 0, 4) ? "~" : "p");
    return g_string_free(text, false);
}

/* The reference for tg_policy_match_tenant(). */
static const struct tg_policy_object *match_by_linear_search(const struct tg_policy *policy,
                                                             const struct in6_addr *address)
{
    g_autoptr(GPtrArray) tenants = tg_policy_list(policy, TG_TENANT);
    const struct tg_policy_object *best = NULL;
    uint32_t longest = 0;

    for (guint i = 0; i < tenants->len; i++) {
        const struct tg_value *match = tg_object_get(tenants->pdata[i], TG_F_MATCH);

        for (uint32_t k = 0; k < match->count; k++)
            if (prefix_contains(&match->prefixes[k], address) && match->prefixes[k].length > longest) {
                longest = match->prefixes[k].length;
                best = tenants->pdata[i];
            }
    }
    return best;
}

static void test_random_changes_are_atomic_and_survive_export(void **)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(2);
    struct tg_policy *policy = tg_policy_new(100);
    int failures = 0;

    for (int round = 0; round < 1000; round++) {
        g_autofree char *text = generate_policy(rng), *before = export_yaml(policy);
        bool failed = apply_yaml(policy, text, g_rand_boolean(rng));
        g_autofree char *after = export_yaml(policy);
        g_autoptr(tg_change) exported = tg_change_new();

        failures += failed;
        if (failed)
            assert_string_equal(after, before);
        assert_int_equal(read_yaml(after, exported), 0);
        tg_change_prune(exported, policy);
        assert_int_equal(tg_policy_apply(policy, exported, &err), 0);
        assert_int_equal(exported->edits->len, 0);
        for (uint32_t i = 0; i < 32; i++) {
            struct in6_addr address = {.s6_addr32 = {0, 0, htonl(0xffff), htonl(10 << 24 | i << 14)}};

            assert_ptr_equal(tg_policy_match_tenant(policy, &address),
                             match_by_linear_search(policy, &address));
        }
    }
    assert_in_range(failures, 100, 900);
    tg_policy_free(policy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_parses_values_with_units),
        cmocka_unit_test(test_invalid_value_error_names_the_cause),
        cmocka_unit_test(test_examples_and_defaults_parse),
        cmocka_unit_test(test_invalid_file_reports_line_and_changes_nothing),
        cmocka_unit_test(test_random_changes_are_atomic_and_survive_export),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
