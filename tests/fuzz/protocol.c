/*
 * Fuzzes lines of the control protocol, through admission and back out. Each reply must be JSON, a refusal
 * must be free, and in the end nothing is held and the accounts equal the entries.
 */
#include "agent/metering/reply_writer.h"
#include "agent/metering/request_parser.h"
#include "lib/base/text.h"
#include "tests/support/admission_fixture.h"

int LLVMFuzzerTestOneInput(const char *data, size_t length);

static void check_reply(const GString *reply)
{
    json_tokener *tokener = json_tokener_new();

    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);

    g_autoptr(json_object) json = json_tokener_parse_ex(tokener, reply->str, reply->len);

    g_assert(json && strchr(reply->str, '\n') == reply->str + reply->len - 1);
    json_tokener_free(tokener);
}

static void handle_line(const char *line, size_t length)
{
    static const char *const ops[] = {"reserve", "progress", "settle", "cancel"};
    static tg_reply_body_writer *const body_writers[] = {tg_reply_write_reservation, tg_reply_write_progress,
                                                         tg_reply_write_charge, tg_reply_write_charge};
    g_autoptr(GString) reply = g_string_new(NULL);
    g_autofree char *copy = g_memdup2(line, length);
    struct tg_period before = *get_period("t");
    struct tg_refusal refusal = {};
    struct tg_parsed_request parsed;
    bool valid = tg_parse_request(copy ?: "", length, &parsed, &refusal);
    int op = tg_text_find(ops, G_N_ELEMENTS(ops), parsed.op);

    if (!valid) {
        tg_reply_write_refusal(reply, parsed.op, parsed.request.labels.call, &refusal);
        check_reply(reply);
    }
    if (!valid || op < 0 || !parsed.request.labels.call)
        return;
    g_hash_table_remove_all(fixture.queued_results);
    send_request(op, &parsed.request);
    if (fixture.status != TG_ADMISSION_DONE)
        return;
    tg_reply_write_result(reply, parsed.op, &fixture.result, body_writers[op]);
    check_reply(reply);
    g_assert(!fixture.result.refusal.code ||
             (get_period("t")->balance.used == before.balance.used && get_period("t")->held == before.held));
}

int LLVMFuzzerTestOneInput(const char *data, size_t length)
{
    int64_t charged = 0;

    fixture_setup(NULL);
    set_policy("model small output_weight=0.5");
    set_policy(
        "model big aliases=b output_weight=4 cached_weight=0.1 slots=1 queue_depth=2 context_length=9000 "
        "long_context_above=2000 long_context_weight=2 fallback=small");
    set_policy("host default_model=big");
    set_policy("tenant t quota=20k/month token_rate=9k/min max_in_flight=4 task_max_calls=3 task_max_depth=2 "
               "session_max_tokens=8k allow_fallback=true");
    set_policy("tenant u mode=observe quota=10/day");

    const struct tg_period first = *get_period("t");

    for (const char *line = data, *end; line < data + length; line = end + 1) {
        end = memchr(line, '\n', data + length - line) ?: data + length;
        handle_line(line, end - line);
        g_hash_table_remove_all(fixture.queued_results);
        advance_and_expire(end == line ? 20000 : 1);
    }
    for (int round = 0; round < 3; round++)
        advance_and_expire(2 * DAY_MS);
    for (guint i = 0; i < fixture.entries->len; i++) {
        const struct tg_ledger_entry *entry = fixture.entries->pdata[i];

        if (strcmp(entry->labels.tenant, "t") == 0 && entry->period_start == first.balance.start)
            charged += entry->charged;
    }
    g_assert(get_period("t")->held == 0 && get_period("t")->balance.used == charged);
    g_assert(tg_admission_get_stats(fixture.admission).in_flight == 0);
    return fixture_teardown(NULL);
}
