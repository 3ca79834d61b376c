/* The request parser and rewriter. */
#include "tests/support/meter_oracle.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* Replace ' with ", which keeps test input readable. */
static char *to_json(const char *text)
{
    return g_strdelimit(g_strdup(text), "'", '"');
}

static struct tg_request_parser parse_valid(enum tg_api api, const char *text)
{
    g_autofree char *body = to_json(text);
    struct tg_request_parser request;
    struct tg_error err;

    if (oracle_parse_request(&request, api, body, strlen(body), SIZE_MAX, &err))
        fail_msg("%s: %s", body, err.text);
    assert_true(oracle_check_request(api, body, strlen(body), 1));
    return request;
}

static void assert_invalid(enum tg_api api, const char *text, const char *expected_error)
{
    g_autofree char *body = to_json(text);
    struct tg_request_parser request;
    struct tg_error err = {};

    if (oracle_parse_request(&request, api, body, strlen(body), SIZE_MAX, &err) == 0 ||
        !strstr(err.text, expected_error))
        fail_msg("%s: expected \"%s\", got \"%s\"", body, expected_error, err.text);
    assert_false(oracle_check_request(api, body, strlen(body), 1));
}

static void assert_rewritten(enum tg_api api, const char *text, const char *model, int64_t max_tokens,
                             const char *expected_text)
{
    g_autofree char *body = to_json(text), *expected = to_json(expected_text);
    struct tg_request_parser request = parse_valid(api, text);
    g_autoptr(GString) got =
        oracle_rewrite_request(&request, body, &(struct tg_request_grant){model, .max_tokens = max_tokens});

    assert_string_equal(got->str, expected);
}

static void paths_map_to_apis(void **)
{
    static const struct {
        const char *path;
        enum tg_api api;
        bool free;
    } cases[] = {
        {"/v1/chat/completions", TG_API_CHAT, false},      {"/llm/v1/messages", TG_API_MESSAGES, false},
        {"/v1/completions", TG_API_COMPLETIONS, false},    {"/completions", TG_API_NONE, false},
        {"/v1/messages/count_tokens", TG_API_NONE, false}, {"/v1/chat/completions/", TG_API_NONE, false},
        {"/health_generate", TG_API_NONE, false},          {"/v1/models", TG_API_NONE, true},
        {"/v1/models/org/name", TG_API_NONE, true},        {"/health", TG_API_NONE, true},
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        assert_int_equal(tg_api_from_path(cases[i].path, strlen(cases[i].path)), cases[i].api);
        assert_int_equal(tg_api_is_free_path(cases[i].path, strlen(cases[i].path)), cases[i].free);
    }
}

static void the_output_limit_is_the_minimum_of_its_fields(void **)
{
    assert_int_equal(parse_valid(TG_API_CHAT, "{'max_tokens':3,'n_predict':20}").max_tokens, 3);
    assert_int_equal(parse_valid(TG_API_CHAT, "{'max_tokens':30,'max_completion_tokens':2e1}").max_tokens,
                     20);
    assert_int_equal(parse_valid(TG_API_CHAT, "{'max_t\\u006fkens':5}").max_tokens, 5);
    assert_int_equal(parse_valid(TG_API_CHAT, "{'n_predict':-1,'max_tokens':null}").max_tokens, TG_UNSET);
    assert_int_equal(
        parse_valid(TG_API_CHAT, "{'metadata':{'max_tokens':1},'max_tokens\\u0000':1}").max_tokens, TG_UNSET);
    assert_int_equal(parse_valid(TG_API_CHAT, "{'max_tokens':0}").max_tokens, 1);
    assert_int_equal(parse_valid(TG_API_CHAT, "{'max_tokens':4294967295}").max_tokens, INT32_MAX);
}

static void every_choice_of_every_prompt_counts(void **)
{
    assert_int_equal(parse_valid(TG_API_CHAT, "{'n':2,'n_cmpl':3}").choice_count, 3);
    assert_int_equal(parse_valid(TG_API_COMPLETIONS, "{'prompt':['a','b',[1,2]],'best_of':2}").choice_count,
                     6);
    assert_int_equal(parse_valid(TG_API_COMPLETIONS, "{'prompt':[1,2,3]}").choice_count, 1);
    assert_invalid(TG_API_RESPONSES, "{'n':2}", "`n` must be 1");
    assert_invalid(TG_API_COMPLETIONS, "{'n':2000,'prompt':['a','b']}", "at most 2048 choices");
}

static void text_token_ids_and_media_are_measured_separately(void **)
{
    struct tg_input_size ids = parse_valid(TG_API_EMBEDDINGS, "{'input':[[1,2],[3]]}").input;
    struct tg_input_size image =
        parse_valid(TG_API_CHAT, "{'messages':[{'image_url':{'url':'data:image/png;base64,AAAA'}}]}").input;
    struct tg_input_size document =
        parse_valid(TG_API_MESSAGES, "{'messages':[{'source':{'data':'plain text'}}]}").input;

    assert_int_equal(
        parse_valid(TG_API_COMPLETIONS, "{'model':'m','prompt':'a\\nb\\u4e2d'}").input.text_bytes, 6);
    assert_true(ids.token_id_count == 3 && ids.text_bytes == 0);
    assert_true(image.media_count == 1 && image.text_bytes == strlen("image_urlurl"));
    assert_true(document.media_count == 0 && document.text_bytes == strlen("sourcedataplain text"));
    assert_int_equal(parse_valid(TG_API_CHAT, "{'tools':[{'source':{'data':'hidden'}}]}").input.media_count,
                     0);
    assert_true(parse_valid(TG_API_RESPONSES, "{'previous_response_id':'r'}").input.has_stored_context);
}

static void ambiguous_fields_are_rejected(void **)
{
    assert_invalid(TG_API_CHAT, "{'max_tokens':1,'max_tokens':99}", "`max_tokens` is given twice");
    assert_invalid(TG_API_CHAT, "{'MAX_TOKENS':99}", "lower case");
    assert_invalid(TG_API_CHAT, "{'max_to\u212Aen\u017F':99}", "lower case");
    assert_invalid(TG_API_CHAT, "{'max_tokens':'99'}", "`max_tokens` must be an integer");
    assert_invalid(TG_API_CHAT, "{'n':1.5}", "`n` must be an integer");
    assert_invalid(TG_API_CHAT, "{'stream':1}", "true or false");
    assert_invalid(TG_API_CHAT, "{'stream_options':[]}", "an object");
    assert_invalid(TG_API_CHAT, "{'model':'a\\r\\nb'}", "`model` must be a name");
    assert_invalid(TG_API_RESPONSES, "{'background':true}", "cannot be metered");
}

static void errors_name_the_byte_offset(void **)
{
    static const char *const bodies[] = {
        "{'a':01}", "{'a':1.}", "{'a':-}",  "{'a':NaN}", "{'a':'\\x'}", "{'a':'\n'}",     "{'a':[1,]}",
        "{'a':1,}", "{'a' 1}",  "{'a':[}}", "{}{}",      "{a:1}",       "{'a':'\\u12g4'}"};

    for (size_t i = 0; i < G_N_ELEMENTS(bodies); i++)
        assert_invalid(TG_API_CHAT, bodies[i], "not JSON at byte");
    assert_invalid(TG_API_CHAT, "", "is empty");
    assert_invalid(TG_API_CHAT, "{'a':'b", "truncated JSON");
    assert_invalid(TG_API_CHAT, "[]", "must be a JSON object");
    assert_invalid(TG_API_CHAT, "{'a':'\xe4\xb8'}", "not UTF-8 at byte 6");
}

static void nesting_has_a_limit(void **)
{
    for (int depth = TG_JSON_MAX_DEPTH - 1; depth <= TG_JSON_MAX_DEPTH; depth++) {
        g_autofree char *open = g_strnfill(depth, '['), *close = g_strnfill(depth, ']');
        g_autofree char *body = g_strconcat("{'a':", open, close, "}", NULL);
        if (depth < TG_JSON_MAX_DEPTH)
            parse_valid(TG_API_CHAT, body);
        else
            assert_invalid(TG_API_CHAT, body, "nested more than 128 deep");
    }
}

static void the_field_count_has_a_limit(void **)
{
    g_autoptr(GString) body = g_string_new("{'a':0}");

    for (int i = 1; i < TG_BODY_MAX_FIELDS; i++)
        g_string_insert(body, 1, "'a':0,");
    parse_valid(TG_API_CHAT, body->str);
    assert_invalid(TG_API_CHAT, g_string_insert(body, 1, "'a':0,")->str, "more than 512 members");
}

static void a_rewrite_changes_only_granted_fields(void **)
{
    assert_rewritten(TG_API_CHAT, "{ 'model':'m', 'max_tokens':5, 'top_p':1.0E0 }", "m", 5,
                     "{ 'model':'m', 'max_tokens':5, 'top_p':1.0E0 }");
    assert_rewritten(TG_API_CHAT, "{'n_predict':-1,'model':'a'}", "b", 3,
                     "{'max_tokens':3,'n_predict':3,'model':'b'}");
    assert_rewritten(TG_API_RESPONSES, "{}", "m", 3, "{'max_output_tokens':3,'model':'m'}");
    assert_rewritten(TG_API_EMBEDDINGS, "{'input':'a'}", NULL, 0, "{'input':'a'}");
    assert_rewritten(TG_API_MESSAGES, "{'stream':true}", NULL, TG_UNSET, "{'stream':true}");
    assert_rewritten(TG_API_CHAT, "{'stream':true,'stream_options':{'x':1}}", NULL, TG_UNSET,
                     "{'stream':true,'stream_options':{'include_usage':true,'x':1}}");
}

#define PICK(rand, words) (words)[g_rand_int_range(rand, 0, G_N_ELEMENTS(words))]

static void append_random_value(GRand *rand, GString *out, int depth)
{
    static const char *const scalars[] = {
        "0", "-1.5e+3", "true", "null", "\"\"", "\"é\\\"\\ud83d\\ude00 text of some length\\\\\""};
    static const char *const keys[] = {"\"model\"", "\"max_tokens\"", "\"image_url\"",
                                       "\"url\"",   "\"\\u0061\"",    "\"\""};
    static const char *const spaces[] = {"", "", " ", "\r\n\t"};
    int kind = depth ? g_rand_int_range(rand, 0, 3) : 0;

    g_string_append(out, PICK(rand, spaces));
    g_string_append(out, kind == 0 ? PICK(rand, scalars) : kind == 1 ? "[" : "{");
    for (int left = kind ? g_rand_int_range(rand, 0, 4) : 0; left > 0; left--) {
        if (kind == 2)
            g_string_append_printf(out, "%s%s:", PICK(rand, keys), PICK(rand, spaces));
        append_random_value(rand, out, depth - 1);
        g_string_append(out, left > 1 ? "," : "");
    }
    g_string_append(out, kind == 0 ? PICK(rand, spaces) : kind == 1 ? "]" : "}");
}

static void random_bodies_agree_with_json_c(void **)
{
    static const char *const members[] = {
        "\"model\":\"m\",", "\"max_tokens\":7,",      "\"n_predict\":null,", "\"max_completion_tokens\":99,",
        "\"stream\":true,", "\"stream_options\":{},",
    };
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);

    for (int round = 0; round < 3000; round++) {
        g_autoptr(GString) body = g_string_new("{");
        enum tg_api api = g_rand_int_range(rand, TG_API_CHAT, TG_API_MESSAGES + 1);
        for (size_t i = 0; i < G_N_ELEMENTS(members); i++)
            g_string_append(body, g_rand_boolean(rand) ? members[i] : "");
        g_string_append(body, "\"messages\":");
        append_random_value(rand, body, 4);
        g_string_append(body, "}");
        assert_true(oracle_check_request(api, body->str, body->len, g_rand_int_range(rand, 1, 20)));
        body->str[g_rand_int_range(rand, 0, body->len)] = (char)g_rand_int(rand);
        oracle_check_request(api, body->str, body->len, g_rand_int_range(rand, 1, 20));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paths_map_to_apis),
        cmocka_unit_test(the_output_limit_is_the_minimum_of_its_fields),
        cmocka_unit_test(every_choice_of_every_prompt_counts),
        cmocka_unit_test(text_token_ids_and_media_are_measured_separately),
        cmocka_unit_test(ambiguous_fields_are_rejected),
        cmocka_unit_test(errors_name_the_byte_offset),
        cmocka_unit_test(nesting_has_a_limit),
        cmocka_unit_test(the_field_count_has_a_limit),
        cmocka_unit_test(a_rewrite_changes_only_granted_fields),
        cmocka_unit_test(random_bodies_agree_with_json_c),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
