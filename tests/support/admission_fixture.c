#include "tests/support/admission_fixture.h"

#include "agent/metering/request_parser.h"

struct fixture fixture;

static void index_entry(struct tg_ledger_entry *entry)
{
    GPtrArray *call_entries = g_hash_table_lookup(fixture.by_call, entry->labels.call);

    if (!call_entries)
        g_hash_table_insert(fixture.by_call, (void *)entry->labels.call, call_entries = g_ptr_array_new());
    g_ptr_array_add(call_entries, entry);
}

static void on_event(void *, const struct tg_call_event *event)
{
    if (event->type == TG_EVENT_LEDGER_ENTRY) {
        struct tg_ledger_entry *copy = tg_copy_with_labels(&event->entry->labels, sizeof(*copy));

        g_ptr_array_add(fixture.entries, copy);
        index_entry(copy);
    } else if (event->type == TG_EVENT_CHECKPOINT) {
        g_array_append_vals(fixture.checkpoints, event->checkpoint, 1);
    } else if (event->type == TG_EVENT_REFUSAL_COUNT) {
        assert_non_null(event->refusal_count->dimension);
    } else if (event->type == TG_EVENT_RATE_SCALE) {
        assert_true(event->rate_scale->factor > 0 && event->rate_scale->factor < 1);
    }
}

struct queued_result {
    union tg_labels labels;
    struct tg_admission_result result;
};

static void on_queued_result(struct tg_waiter *, const struct tg_admission_result *result)
{
    struct queued_result *queued_result =
        tg_copy_with_labels(&(struct queued_result){result->labels, *result}.labels, sizeof(*queued_result));

    queued_result->result.labels = queued_result->labels;
    assert_true(
        g_hash_table_replace(fixture.queued_results, (void *)queued_result->labels.call, queued_result));
}

const struct tg_admission_result *get_queued_result(const char *call)
{
    const struct queued_result *queued_result = g_hash_table_lookup(fixture.queued_results, call);

    return queued_result ? &queued_result->result : NULL;
}

static void start_admission(void)
{
    static struct tg_call_observer observer = {.handle_event = on_event};

    fixture.admission = tg_admission_new(fixture.policy, (const uint8_t *)"0123456789abcdef",
                                         fixture.dedup_capacity, fixture.now);
    tg_admission_add_observer(fixture.admission, &observer);
}

int fixture_setup(void **)
{
    fixture = (struct fixture){
        .policy = tg_policy_new(TG_TENANTS_MAX),
        .now = {1000 * TG_SECOND, parse_time_ms("2026-01-15T12:00:00Z")},
        .dedup_capacity = 1024,
        .entries = g_ptr_array_new_with_free_func(g_free),
        .by_call = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)g_ptr_array_unref),
        .checkpoints = g_array_new(false, false, sizeof(struct tg_checkpoint)),
        .waiter.send_result = on_queued_result,
        .queued_results = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free),
    };
    start_admission();
    set_policy("tenant t");
    return 0;
}

int fixture_teardown(void **)
{
    tg_admission_free(fixture.admission);
    tg_policy_free(fixture.policy);
    g_hash_table_unref(fixture.by_call);
    g_ptr_array_unref(fixture.entries);
    g_array_unref(fixture.checkpoints);
    g_hash_table_unref(fixture.queued_results);
    return 0;
}

#define SPLIT_FORMATTED(format)                                                                              \
    va_list args;                                                                                            \
    va_start(args, format);                                                                                  \
    g_autofree char *line = g_strdup_vprintf(format, args);                                                  \
    va_end(args);                                                                                            \
    g_auto(GStrv) words = g_strsplit(line, " ", -1)

static const char *split_value(char *word)
{
    char *equals = strchr(word, '=');

    *equals = '\0';
    return equals + 1;
}

void set_policy(const char *format, ...)
{
    SPLIT_FORMATTED(format);
    bool removing = words[0][0] == '-';
    enum tg_object_kind kind = TG_HOST;
    g_autoptr(tg_change) change = tg_change_new();
    g_autoptr(tg_policy_object) object = NULL;
    struct tg_error err;

    while (strcmp(tg_kind_names[kind], words[0] + removing) != 0)
        kind++;

    const char *name = kind == TG_HOST ? "" : words[1];
    struct tg_policy_object *old = tg_policy_find(fixture.policy, kind, name);

    if (old)
        object = tg_object_copy(old);
    else
        assert_int_equal(tg_object_new(kind, name, &object, &err), 0);
    for (char **word = words + (kind == TG_HOST ? 1 : 2); *word; word++)
        if (tg_object_set(object, *word, split_value(*word), &err) < 0)
            fail_msg("%s", err.text);
    if (removing && old)
        tg_change_remove(change, old);
    else if (!removing)
        assert_int_equal(tg_change_put(change, object, &err), 0);
    if (tg_policy_apply(fixture.policy, change, &err))
        fail_msg("%s", err.text);
    tg_admission_configure(fixture.admission, change, fixture.now);
}

void advance_clock(int64_t ms)
{
    fixture.now.mono += ms * TG_MILLISECOND;
    fixture.now.wall_ms += ms;
}

void advance_and_expire(int64_t ms)
{
    advance_clock(ms);
    tg_admission_expire(fixture.admission, fixture.now);
}

int64_t parse_time_ms(const char *rfc3339)
{
    g_autoptr(GDateTime) time = g_date_time_new_from_iso8601(rfc3339, NULL);

    return g_date_time_to_unix(time) * 1000;
}

void commit_ledger(void)
{
    fixture.durable_entries = fixture.entries->len;
    fixture.durable_checkpoints = fixture.checkpoints->len;
}

void crash_and_restart(void)
{
    int64_t omitted_until = 0;

    tg_admission_free(fixture.admission);
    g_hash_table_remove_all(fixture.by_call);
    g_ptr_array_set_size(fixture.entries, fixture.durable_entries);
    g_array_set_size(fixture.checkpoints, fixture.durable_checkpoints);
    start_admission();
    for (guint i = 0; i < fixture.checkpoints->len; i++)
        tg_admission_restore_checkpoint(
            fixture.admission, &g_array_index(fixture.checkpoints, struct tg_checkpoint, i), fixture.now);
    for (guint i = 0; i < fixture.entries->len; i++) {
        struct tg_ledger_entry *entry = fixture.entries->pdata[i];
        struct tg_balance balance = tg_entry_to_balance(entry);

        index_entry(entry);
        tg_admission_restore_balance(fixture.admission, entry->labels.tenant, &balance);
        if (i + fixture.dedup_capacity >= fixture.entries->len)
            tg_admission_restore_entry(fixture.admission, entry, fixture.now);
        else
            omitted_until = MAX(omitted_until, tg_entry_get_latest_time(entry));
    }
    tg_admission_finish_restore(fixture.admission, omitted_until, fixture.now);
}

static enum tg_admission_status send_once(enum fixture_op op, const struct tg_request *request)
{
    tg_admission_result_init(&fixture.result, request->labels.call);
    if (op == RESERVE)
        return tg_admission_reserve(fixture.admission, request, &fixture.waiter, fixture.now,
                                    &fixture.result);
    return (op == PROGRESS ? tg_admission_report_progress
            : op == SETTLE ? tg_admission_settle
                           : tg_admission_cancel)(fixture.admission, request, fixture.now, &fixture.result);
}

const struct tg_admission_result *send_request(enum fixture_op op, struct tg_request *request)
{
    fixture.status = send_once(op, request);
    if (fixture.status != TG_NEEDS_LEDGER_LOOKUP)
        return &fixture.result;

    const GPtrArray *found = g_hash_table_lookup(fixture.by_call, request->labels.call);

    if (found)
        tg_admission_restore_call(fixture.admission, found);
    fixture.ledger_lookups++;
    request->ledger_searched = true;
    fixture.status = send_once(op, request);
    request->ledger_searched = false;
    return &fixture.result;
}

const struct tg_admission_result *send_formatted(enum fixture_op op, const char *format, ...)
{
    SPLIT_FORMATTED(format);
    g_autoptr(json_object) json = json_object_new_object();
    struct tg_parsed_request decoded;
    struct tg_refusal refusal;

    json_object_object_add(json, "call", json_object_new_string(words[0]));
    for (char **word = words + 1; *word; word++) {
        const char *text = split_value(*word);
        bool literal = text[strspn(text, "0123456789")] == '\0' || *text == '{' || strcmp(text, "true") == 0;

        json_object_object_add(json, *word,
                               literal ? json_tokener_parse(text) : json_object_new_string(text));
    }
    size_t length;
    const char *text = json_object_to_json_string_length(json, 0, &length);

    if (!tg_parse_request(text, length, &decoded, &refusal))
        fail_msg("%s", refusal.message);
    if (decoded.client.port)
        decoded.request.client = &decoded.client;
    else if (!decoded.request.labels.tenant)
        decoded.request.labels.tenant = "t";
    return send_request(op, &decoded.request);
}

struct tg_account *get_account(const char *tenant)
{
    return tg_admission_find_account(fixture.admission, tenant);
}

struct tg_period *get_period(const char *tenant)
{
    return tg_account_get_period(get_account(tenant), fixture.now.wall_ms);
}

const struct tg_ledger_entry *get_last_entry(void)
{
    return fixture.entries->pdata[fixture.entries->len - 1];
}

const char *format_refusal(const struct tg_admission_result *result)
{
    static char text[100];

    if (!result || result->refusal.code == TG_OK)
        return result ? "ok" : "no result";
    assert_true(*result->refusal.suggestion && *result->refusal.message);
    g_snprintf(text, sizeof(text), "%s %s %s", tg_code_names[result->refusal.code],
               tg_scope_names[result->refusal.scope], result->refusal.dimension);
    return text;
}
