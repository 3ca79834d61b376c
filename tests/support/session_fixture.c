#include "tests/support/session_fixture.h"

#define PATH "/v1/chat/completions"

static char *to_json(const char *text)
{
    return g_strdelimit(g_strdup(text), "'", '"');
}

/* Tests find evictions in session->memory.evicted. */
static void ignore_eviction(void *)
{
}

struct tg_gateway_worker *session_worker_new(void)
{
    struct tg_gateway_worker *worker = g_new0(struct tg_gateway_worker, 1);

    g_assert_cmpint(sodium_init(), >=, 0);
    worker->memory.limit_bytes = 1 << 20;
    worker->memory.on_evicted = ignore_eviction;
    tg_digest_secret_generate(&worker->digest_secret);
    worker->output = g_string_new(NULL);
    return worker;
}

void session_worker_free(struct tg_gateway_worker *worker)
{
    tg_estimator_clear(&worker->estimator);
    g_clear_pointer(&worker->memory.tenants, g_hash_table_unref);
    g_string_free(worker->output, TRUE);
    g_free(worker);
}

void session_init(struct session_fixture *fixture, struct tg_gateway_worker *worker)
{
    *fixture = (struct session_fixture){
        .head = {.path = PATH, .path_length = strlen(PATH), .headers[TG_HEADER_API_KEY] = "key"},
        .now_ms = 1'000'000,
        .worker = worker,
    };
    tg_session_init(&fixture->session, worker, TG_API_CHAT,
                    (struct tg_session_options){.hold_ttl_ms = TG_TTL_DEFAULT_MS});
}

enum tg_http_step session_record(struct session_fixture *fixture, struct tg_actions actions)
{
    fixture->actions = actions;
    if (actions.step == TG_STEP_FORWARD)
        tg_session_on_request_sent(&fixture->session, "server", strlen("server"));
    fixture->sent_count[actions.op] += actions.send_to_agent;
    return actions.step;
}

enum tg_http_step session_send_head(struct session_fixture *fixture, int64_t content_length)
{
    fixture->head.content_length = content_length;
    return session_record(fixture, tg_session_on_head(&fixture->session, &fixture->head));
}

enum tg_http_step session_send_body(struct session_fixture *fixture, const char *json)
{
    g_autofree char *body = to_json(json);

    tg_session_on_body_data(&fixture->session, body, strlen(body));
    return session_record(fixture, tg_session_on_body_end(&fixture->session));
}

enum tg_http_step session_send_reply(struct session_fixture *fixture, const char *json)
{
    g_autofree char *line = to_json(json);
    struct tg_protocol_reply reply;

    g_assert_cmpint(tg_protocol_parse_reply(&reply, line, strlen(line)), ==, 0);
    return session_record(fixture, tg_session_on_agent_reply(&fixture->session, &reply, fixture->now_ms));
}

enum tg_http_step session_send_timeout(struct session_fixture *fixture, bool request_sent)
{
    struct tg_agent_timeout timeout = {.request_sent = request_sent, .wall_ms = 1};

    return session_record(fixture, tg_session_on_agent_timeout(&fixture->session, timeout));
}

enum tg_http_step session_send_response_head(struct session_fixture *fixture, int status, const char *type)
{
    struct tg_response_head head = {
        .status = status, .from_server = true, .content_type = type, .content_type_length = strlen(type)};

    return session_record(fixture, tg_session_on_response_head(&fixture->session, &head, fixture->now_ms));
}

enum tg_http_step session_send_data(struct session_fixture *fixture, const char *text)
{
    g_autofree char *data = to_json(text);

    fixture->upstream_closed |=
        !tg_session_on_response_data(&fixture->session, data, strlen(data), fixture->now_ms);
    return session_record(fixture, tg_session_on_output_sent(&fixture->session, fixture->now_ms));
}

bool session_send_end(struct session_fixture *fixture, bool broken)
{
    bool terminated = tg_session_on_response_end(&fixture->session, broken);

    session_record(fixture, tg_session_on_output_sent(&fixture->session, fixture->now_ms));
    return terminated;
}

enum tg_http_step session_send_close(struct session_fixture *fixture, bool client_aborted)
{
    struct tg_request_close close = {.client_aborted = client_aborted, .agent_request_sent = true};

    return session_record(fixture, tg_session_on_close(&fixture->session, &close, fixture->now_ms));
}
