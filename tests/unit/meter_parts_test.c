/* The repetition detector, stored responses, error responses and stall detector. */
#include "gateway/meter/repetition_detector.h"
#include "gateway/session/error_response.h"
#include "gateway/session/stall_detector.h"
#include "gateway/session/stored_response.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static bool detect_repetition(const char *prefix, const char *unit, size_t bytes)
{
    struct tg_repetition_detector detector = {};

    tg_repetition_detector_feed(&detector, prefix, strlen(prefix));
    for (size_t fed = 0; fed < bytes; fed += strlen(unit))
        tg_repetition_detector_feed(&detector, unit, strlen(unit));
    return detector.detected;
}

static void repeated_prose_is_detected(void **)
{
    g_autoptr(GString) paragraph = g_string_new(NULL);

    assert_true(detect_repetition("Well,", " the", 1400));
    assert_true(detect_repetition("", "I apologise, let me try that again.\\n\\n", 1400));
    assert_true(detect_repetition("", "我不知道。", 1400));
    assert_true(detect_repetition("", "!", 1400));
    assert_true(detect_repetition("{\\\"a\\\":", " \\n", 1400));
    assert_true(detect_repetition("```c\\nint x;\\n```\\n", "And so on. ", 1400));
    for (int i = 0; paragraph->len < 900; i++)
        g_string_append_printf(paragraph, "This is sentence %d. ", i);
    assert_true(detect_repetition("", paragraph->str, 8 * paragraph->len));
    assert_false(detect_repetition("", paragraph->str, 4 * paragraph->len));
    assert_false(detect_repetition("", "la ", 900));
}

static void tables_code_and_json_are_exempt(void **)
{
    assert_false(detect_repetition("", "| none | none |\\n", 50000));
    assert_false(detect_repetition("", "yes,no,yes\\n", 50000));
    assert_false(detect_repetition("", "yes\\tno\\n", 50000));
    assert_false(detect_repetition("", "0 0 0 0\\n", 50000));
    assert_false(detect_repetition("Here:\\n```asm\\n", "    nop\\n", 50000));
    assert_false(detect_repetition("", "x += 1;\\n", 50000));
    assert_false(detect_repetition("\\n[", "null, ", 50000));
    assert_false(detect_repetition("Here: [", "{\\\"ok\\\": true}, ", 50000));
}

static void random_prose_is_not_detected(void **)
{
    static const char *const words[] = {" the", " of", " and"};
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);
    struct tg_repetition_detector detector = {};

    for (int i = 0; i < 200000; i++) {
        const char *word = words[g_rand_int_range(rand, 0, G_N_ELEMENTS(words))];
        tg_repetition_detector_feed(&detector, word, strlen(word));
    }
    assert_false(detector.detected);
}

static void a_stored_response_round_trips_up_to_its_limits(void **)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);
    g_autoptr(GString) bytes = g_string_new(NULL);
    struct tg_stored_response *stored = tg_stored_response_new();

    for (int i = 0; i < 50000; i++) {
        uint32_t word = g_rand_int(rand);
        g_string_append_len(bytes, (char *)&word, sizeof(word));
        assert_int_equal(tg_stored_response_append(stored, &word, sizeof(word)), 0);
    }
    g_autofree char *text = tg_stored_response_encode(stored);
    g_autoptr(GString) decoded = tg_stored_response_decode(text);
    assert_true(g_string_equal(decoded, bytes));
    tg_stored_response_free(stored);
    text[strlen(text) / 2] = '\0';
    assert_null(tg_stored_response_decode(text));
    assert_null(tg_stored_response_decode("someone else's result"));

    stored = tg_stored_response_new();
    for (int i = 0; i < 3; i++)
        assert_int_equal(tg_stored_response_append(stored, bytes->str, bytes->len), 0);
    assert_int_equal(tg_stored_response_append(stored, bytes->str, bytes->len), -E2BIG);
    tg_stored_response_free(stored);
}

static struct tg_error_response write_error(const char *code, int64_t retry_after_ms, uint32_t random)
{
    g_autoptr(json_object) error = tg_api_error_new(code, "wait", retry_after_ms, "refused");
    g_autoptr(GString) body = g_string_new(NULL);

    return tg_error_response_write(TG_API_CHAT, error, random, body);
}

static void jitter_only_adds_and_stays_within_what_an_sdk_waits(void **)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);

    for (int i = 0; i < 5000; i++) {
        int64_t delay_ms = g_rand_int_range(rand, 0, 70000);
        struct tg_error_response response = write_error("rate_limited", delay_ms, g_rand_int(rand));
        assert_in_range(response.retry_after_ms, delay_ms, delay_ms * 11 / 10 + 10);
        assert_int_equal(response.should_retry, delay_ms < TG_RETRY_AFTER_MAX_MS);
        assert_int_equal(response.should_retry, response.retry_after_ms < TG_RETRY_AFTER_MAX_MS);
    }
    assert_false(write_error("budget_exceeded", -1, 0).should_retry);
    assert_int_equal(write_error("a code from a later agent", -1, 0).status, 503);
}

static void a_server_is_hung_only_with_an_earlier_waiting_stream_of_another_tenant(void **)
{
    static struct tg_stall_detector detector;
    struct tg_server_activity *server = tg_stall_detector_find_server(&detector, "a", 1);

    assert_ptr_not_equal(server, tg_stall_detector_find_server(&detector, "b", 1));
    tg_server_record_waiting(server, "first", 100000, 109000);
    tg_server_record_waiting(server, "first", 108000, 109000);
    tg_server_record_waiting(server, "second", 102000, 109000);
    tg_server_record_waiting(server, "third", 103000, 109000);
    assert_true(tg_server_is_hung(server, "second", 102000, 110000));
    assert_true(tg_server_is_hung(server, "first", 102500, 110000));
    assert_false(tg_server_is_hung(server, "first", 101000, 110000));
    assert_false(tg_server_is_hung(server, "second", 99000, 110000));
    assert_false(tg_server_is_hung(server, "second", 106000, 110000));
    assert_false(tg_server_is_hung(server, "second", 102000, 115000));
    server->output_at_ms = 103000;
    assert_false(tg_server_is_hung(server, "second", 102000, 110000));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(repeated_prose_is_detected),
        cmocka_unit_test(tables_code_and_json_are_exempt),
        cmocka_unit_test(random_prose_is_not_detected),
        cmocka_unit_test(a_stored_response_round_trips_up_to_its_limits),
        cmocka_unit_test(jitter_only_adds_and_stays_within_what_an_sdk_waits),
        cmocka_unit_test(a_server_is_hung_only_with_an_earlier_waiting_stream_of_another_tenant),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
