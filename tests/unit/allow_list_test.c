/* What the gateway removes from a request or changes in it, and what it names in Tollgate-Changed. */
#include "gateway/meter/allow_list.h"
#include "tests/support/meter_oracle.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define PICK(rng, words) (words)[g_rand_int_range(rng, 0, G_N_ELEMENTS(words))]

/* Test input writes ' for ". */
struct rewrite_case {
    enum tg_api api;
    const char *body, *expected_body, *expected_changes;
    int64_t max_tokens; /* 0 grants what the request asks for */
    bool observe;
    enum tg_server_kind server;
    const char *const *pass_fields;
};

static char *to_json(const char *text)
{
    return g_strdelimit(g_strdup(text), "'", '"');
}

static int parse_request(struct tg_request_parser *request, enum tg_api api, const char *text,
                         const char *const *pass_fields, struct tg_error *err)
{
    g_autofree char *body = to_json(text);

    tg_request_parser_init(request, api, pass_fields);
    return tg_request_parser_feed(request, body, strlen(body), err) ? err->code
                                                                    : tg_request_parser_finish(request, err);
}

#define assert_rewrite(...) check_rewrite(&(struct rewrite_case){.api = __VA_ARGS__})

static void check_rewrite(const struct rewrite_case *test)
{
    g_autofree char *body = to_json(test->body), *expected = to_json(test->expected_body ?: test->body);
    struct tg_request_parser request;
    struct tg_change_list changes;
    struct tg_error err;

    if (parse_request(&request, test->api, test->body, test->pass_fields, &err))
        fail_msg("%s: %s", body, err.text);

    struct tg_request_grant grant = {NULL, test->max_tokens ?: request.max_tokens, test->observe,
                                     test->server};
    g_autoptr(GString) actual = oracle_rewrite_request(&request, body, &grant);

    tg_request_list_changes(&request, &grant, &changes);
    assert_string_equal(actual->str, expected);
    assert_string_equal(changes.text, test->expected_changes);
    assert_true(oracle_check_request(test->api, body, strlen(body), 1));
}

static struct tg_input_size measure_input(enum tg_api api, const char *before, size_t length,
                                          const char *after)
{
    g_autofree char *data = g_strnfill(length, 'A'), *body = g_strconcat(before, data, after, NULL);
    struct tg_request_parser request;
    struct tg_error err;

    assert_int_equal(parse_request(&request, api, body, NULL, &err), 0);
    return request.input;
}

static void test_removes_fields_that_steer_a_server(void **)
{
    static const char *const names[] = {
        "rid",
        "request_id",
        "priority",
        "kv_transfer_params",
        "lora_path",
        "lora",
        "id_slot",
        "keep_alive",
        "vllm_xargs",
        "session_id",
        "session_params",
        "chat_template",
        "extra_body",
        "input_ids",
        "options",
        "use_beam_search",
        "response_fields",
        "bootstrap_host",
        "mcp_servers",
        "custom_params",
        "fallbacks",
        "data_parallel_rank",
        "Messages",
        "Keep_Alive",
    };

    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        g_autofree char *body = g_strdup_printf("{'seed':1,'%s':{'a':[{'b':1}],'n':9},'top_k':2}", names[i]);

        assert_rewrite(TG_API_CHAT, body, "{'seed':1,'top_k':2}", names[i]);
    }
    assert_rewrite(TG_API_CHAT, "{'r\\u0069d':1}", "{}", "rid");
    assert_rewrite(TG_API_CHAT, "{ 'a':[] , 'b':1 , 'seed':1 , 'a':2 }", "{ 'seed':1 }", "a, b");
    assert_rewrite(TG_API_CHAT, "{'rid':1}", "{'max_tokens':5}", "max_tokens, rid", 5);
}

static void test_removes_nested_fields_that_steer_a_server(void **)
{
    assert_rewrite(TG_API_CHAT,
                   "{'chat_template_kwargs':{'padding':'max_length','enable_thinking':false,'tools':[]}}",
                   "{'chat_template_kwargs':{'enable_thinking':false}}",
                   "chat_template_kwargs.padding, chat_template_kwargs.tools");
    assert_rewrite(TG_API_CHAT,
                   "{'messages':[{'content':[{'image_url':null,'\\u0075uid':'a'},{'uuid':'b'}]}]}",
                   "{'messages':[{'content':[{'image_url':null},{}]}]}", "uuid");
    assert_rewrite(TG_API_MESSAGES,
                   "{'messages':[{'content':[{'type':'tool_use','input':{'uuid':1,'rid':2}}]}]}", NULL, "");
}

static void test_removes_tools_that_the_server_would_run(void **)
{
    assert_rewrite(
        TG_API_RESPONSES,
        "{'tools':[{'type':'web_search'}, {'type':'mcp'}, {'type':'function','parameters':{'type':'object'}},"
        "{'T\\u0079pe':'code_interpreter'}]}",
        "{'tools':[{'type':'function','parameters':{'type':'object'}}]}",
        "tools.web_search, tools.mcp, tools.code_interpreter");
    assert_rewrite(TG_API_MESSAGES,
                   "{'tools':[{'name':'a'},{'type':'web_search_20250305'},{'type':'bash_20250124'}]}",
                   "{'tools':[{'name':'a'},{'type':'bash_20250124'}]}", "tools.web_search_20250305");
}

static void test_operator_extends_the_allow_list(void **)
{
    static const char *const extra[] = {"priority", "chat_template_kwargs.persona", "tools.web_search*",
                                        "X-Team-*", NULL};

    assert_rewrite(
        TG_API_MESSAGES,
        "{'priority':1,'rid':2,'chat_template_kwargs':{'persona':3},'tools':[{'type':'web_search_1'}]}",
        "{'priority':1,'chat_template_kwargs':{'persona':3},'tools':[{'type':'web_search_1'}]}", "rid",
        .pass_fields = extra);
    assert_true(tg_is_header_allowed("x-team-name", strlen("x-team-name"), extra));
    assert_false(tg_is_header_allowed("x-team", strlen("x-team"), extra));
}

static void test_observe_mode_removes_nothing(void **)
{
    assert_rewrite(TG_API_CHAT, "{'rid':1,'max_tokens':0,'min_tokens':9}", NULL, "", 5, .observe = true);
}

static void test_dependent_fields_follow_a_lowered_limit(void **)
{
    const char *body = "{'max_tokens':32000,'thinking':{'type':'enabled','budget_tokens':16000}}";

    assert_rewrite(TG_API_MESSAGES, body,
                   "{'max_tokens':16001,'thinking':{'type':'enabled','budget_tokens':16000}}", "max_tokens",
                   16001);
    assert_rewrite(TG_API_MESSAGES, body,
                   "{'max_tokens':8192,'thinking':{'type':'enabled','budget_tokens':4096}}",
                   "max_tokens, thinking", 8192);
    assert_rewrite(TG_API_MESSAGES, body,
                   "{'max_tokens':1025,'thinking':{'type':'enabled','budget_tokens':1024}}",
                   "max_tokens, thinking", 1025);
    assert_rewrite(TG_API_MESSAGES, body, "{'max_tokens':1024,'thinking':{'type':'disabled'}}",
                   "max_tokens, thinking", 1024);
    assert_rewrite(TG_API_CHAT, "{'max_tokens':90,'min_tokens':50}", "{'max_tokens':20,'min_tokens':20}",
                   "max_tokens, min_tokens", 20);
    assert_rewrite(TG_API_CHAT, "{'max_tokens':9,'min_tokens':50}", NULL, "");
    assert_rewrite(TG_API_COMPLETIONS, "{'max_tokens':0,'echo':true}", "{'max_tokens':1,'echo':true}",
                   "max_tokens");
}

static void test_requests_running_usage_from_a_known_server(void **)
{
    assert_rewrite(TG_API_CHAT, "{'stream':true,'stream_options':{}}",
                   "{'stream':true,'stream_options':{'include_usage':true,'continuous_usage_stats':true}}",
                   "", .server = TG_SERVER_VLLM);
    assert_rewrite(TG_API_CHAT, "{'stream':true,'timings_per_token':false,'stream_options':null}",
                   "{'return_progress':true,'stream':true,'timings_per_token':true,'stream_options':{'"
                   "include_usage':true}}",
                   "", .server = TG_SERVER_LLAMA_CPP);
    assert_rewrite(TG_API_CHAT, "{'stream':false}", NULL, "", .server = TG_SERVER_LLAMA_CPP);
}

static void test_only_prompt_text_counts_as_text(void **)
{
    struct tg_input_size embeds =
        measure_input(TG_API_COMPLETIONS, "{'prompt_embeds':['", 400000, "','AA']}");
    struct tg_request_parser request;
    struct tg_error err;

    assert_true(embeds.text_bytes == 0 && embeds.media_count == 2);
    assert_in_range(
        measure_input(TG_API_RESPONSES, "{'input':[{'encrypted_content':'", 400000, "'}]}").text_bytes, 1,
        26000);
    assert_in_range(
        measure_input(TG_API_MESSAGES, "{'messages':[{'content':[{'signature':'", 1600, "'}]}]}").text_bytes,
        1, 150);
    assert_int_equal(measure_input(TG_API_CHAT, "{'metadata':{'a':'", 1000, "'},'rid':'text'}").text_bytes,
                     0);
    assert_true(
        measure_input(TG_API_MESSAGES, "{'messages':[{'content':[{'input':{'image_url':'", 9000, "'}}]}]}")
            .text_bytes > 9000);
    assert_true(
        measure_input(TG_API_RESPONSES, "{'input':[{'encrypted_content':'", 300, " then some plain text'}]}")
            .text_bytes > 300);
    assert_int_equal(parse_request(&request, TG_API_COMPLETIONS,
                                   "{'prompt':'a','prompt_embeds':['A','B'],'n':2}", NULL, &err),
                     0);
    assert_int_equal(request.choice_count, 6);
}

static void test_removals_and_their_names_are_bounded(void **)
{
    g_autoptr(GString) body = g_string_new("{'a: b\\u00e9':1}");
    struct tg_request_parser request;
    struct tg_error err;

    assert_rewrite(TG_API_CHAT, body->str, "{}", "a??b??");
    assert_rewrite(TG_API_CHAT, "{'a\\r\\nb':1}", "{}", "?");
    for (int i = 1; i <= TG_BODY_MAX_REMOVALS; i++) {
        g_autofree char *fields = g_strdup_printf("'unknown_field_%d':1,'seed':1,", i);

        assert_int_equal(parse_request(&request, TG_API_CHAT, body->str, NULL, &err), 0);
        g_string_insert(body, 1, fields);
    }
    assert_non_null(strstr(request.removed_names.text, ", ..."));
    assert_int_not_equal(parse_request(&request, TG_API_CHAT, body->str, NULL, &err), 0);
    assert_non_null(strstr(err.text, "more than 64 fields"));
}

static void append_members(GRand *rng, GString *out, const char *const *members, int count)
{
    static const char *const spaces[] = {"", "", " ", "\r\n\t"};

    for (int left = g_rand_int_range(rng, 0, 5); left > 0; left--)
        g_string_append_printf(out, "%s%s%s%s", PICK(rng, spaces), members[g_rand_int_range(rng, 0, count)],
                               PICK(rng, spaces), left > 1 ? "," : "");
}

static void test_random_removals_agree_with_json_c(void **)
{
    static const char *const fields[] = {"'rid':[[]]", "'lora':[{'id':{}}]", "'seed':1",
                                         "'x':'},'",   "'uuid':{}",          "'thinking_mode':1"};
    static const char *const tools[] = {
        "{'type':'mcp'}", "{'name':'a','type':'web_search'}", "{'type':'function'}", "{}", "3", "[]"};
    static const char *const containers[][2] = {{"{", "}"},
                                                {"{'chat_template_kwargs':{", "},'rid':1}"},
                                                {"{'rid':1,'input':[{'content':[{", "}]}]}"},
                                                {"{'tools':[", "],'rid':1}"}};
    g_autoptr(GRand) rng = g_rand_new_with_seed(1);

    for (int round = 0; round < 4000; round++) {
        g_autoptr(GString) body = g_string_new(containers[round % 4][0]);

        append_members(rng, body, round % 4 == 3 ? tools : fields, G_N_ELEMENTS(fields));
        g_strdelimit(g_string_append(body, containers[round % 4][1])->str, "'", '"');
        assert_true(
            oracle_check_request(TG_API_RESPONSES, body->str, body->len, g_rand_int_range(rng, 1, 20)));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_removes_fields_that_steer_a_server),
        cmocka_unit_test(test_removes_nested_fields_that_steer_a_server),
        cmocka_unit_test(test_removes_tools_that_the_server_would_run),
        cmocka_unit_test(test_operator_extends_the_allow_list),
        cmocka_unit_test(test_observe_mode_removes_nothing),
        cmocka_unit_test(test_dependent_fields_follow_a_lowered_limit),
        cmocka_unit_test(test_requests_running_usage_from_a_known_server),
        cmocka_unit_test(test_only_prompt_text_counts_as_text),
        cmocka_unit_test(test_removals_and_their_names_are_bounded),
        cmocka_unit_test(test_random_removals_agree_with_json_c),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
