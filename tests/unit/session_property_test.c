/*
 * Drives a gateway session through every order of client, server and agent events up to a length, and through
 * seeded longer ones. Delivered output is never free, a refusal never costs, and nothing stays held.
 */
#include "tests/support/session_fixture.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define MAX_EVENTS 40

enum event : uint8_t {
    BODY_VALID,
    BODY_INVALID,
    AGENT_ACCEPTS,
    AGENT_OBSERVES,
    AGENT_REFUSES,
    AGENT_TIMES_OUT,
    AGENT_STOPS,
    TIMER,
    EVICTION,
    SERVER_STREAM_HEAD,
    SERVER_BODY_HEAD,
    SERVER_400,
    SERVER_500,
    SERVER_TEXT,
    SERVER_HALF_EVENT,
    SERVER_FINAL,
    SERVER_ERROR,
    SERVER_REJECTION,
    SERVER_CLOSES,
    SERVER_BREAKS,
    CLIENT_ABORTS,
    GATEWAY_FAILS,
    EVENT_COUNT,
};

/* The bits of a request's variant. */
enum {
    STREAMED = 1,
    CHUNKED = 2,
    FAIL_OPEN = 4,
    IDEMPOTENT = 8,
    VARIANT_COUNT = 16,
};

/* A session, and what the client, the server and the agent know of it. */
struct run {
    struct session_fixture fixture;
    unsigned variant;
    enum tg_op pending_op; /* TG_OP_COUNT if no reply is awaited */
    bool reading_body, forwarded, refused, observed;
    bool hold_possible, granted; /* a reserve is neither refused, cancelled nor settled; it was granted */
    bool has_head, is_sse, server_done, closed;
    int events_since_grant;
    GString *received; /* by the client */
};

static struct tg_gateway_worker *worker;
static size_t outcome_counts[TG_OUTCOMES];

static bool is_enabled(const struct run *run, enum event event)
{
    const struct tg_session *session = &run->fixture.session;
    bool admitted = session->state == TG_SESSION_ADMITTED;

    if (run->closed)
        return false;
    if (event <= BODY_INVALID)
        return run->reading_body;
    if (event <= AGENT_TIMES_OUT)
        return run->pending_op != TG_OP_COUNT && run->pending_op != TG_OP_PROGRESS;
    if (event == AGENT_STOPS)
        return run->pending_op == TG_OP_PROGRESS;
    if (event == TIMER)
        return admitted;
    if (event == EVICTION)
        return session->memory.bytes > 0;
    if (event <= SERVER_500)
        return admitted && !run->has_head;
    if (event <= SERVER_BREAKS)
        return session->has_response && !run->server_done &&
               (event >= SERVER_CLOSES || !run->fixture.upstream_closed);
    return true;
}

/* Execute the actions of the last event. */
static void execute_actions(struct run *run)
{
    struct tg_actions actions = run->fixture.actions;

    run->fixture.actions = (struct tg_actions){};
    if (actions.send_to_agent) {
        bool is_final = actions.op == TG_OP_SETTLE || actions.op == TG_OP_CANCEL;
        run->pending_op = is_final ? TG_OP_COUNT : actions.op;
        run->hold_possible = !is_final && (run->hold_possible || actions.op == TG_OP_RESERVE);
        assert_int_equal(run->granted, actions.op == TG_OP_SETTLE || actions.op == TG_OP_PROGRESS);
    }
    run->reading_body |= actions.step == TG_STEP_READ_BODY;
    run->refused |= actions.step == TG_STEP_SEND_ERROR;
    run->forwarded |= actions.step == TG_STEP_FORWARD;
    run->fixture.upstream_closed |= actions.step == TG_STEP_END_STREAM;
    g_string_append_len(run->received, worker->output->str, worker->output->len);
    g_string_truncate(worker->output, 0);
    if (actions.step == TG_STEP_ABORT) {
        run->closed = true;
        session_send_close(&run->fixture, true);
        execute_actions(run);
    }
}

static void send_agent_event(struct run *run, enum event event)
{
    static const char *const replies[] = {
        [AGENT_ACCEPTS] = SESSION_GRANT,
        [AGENT_OBSERVES] = "{'ok':true,'tenant':'t','observe':true,'admitted_at':1}",
        [AGENT_REFUSES] = "{'ok':false,'error':{'code':'quota_exceeded'}}",
        [AGENT_STOPS] = "{'op':'progress','ok':true,'stop':true,'code':'quota_exceeded'}",
    };

    if (run->pending_op == TG_OP_RESERVE) {
        run->granted = event == AGENT_ACCEPTS || event == AGENT_OBSERVES;
        run->hold_possible = event != AGENT_REFUSES;
    }
    run->observed |= event == AGENT_OBSERVES;
    run->pending_op = TG_OP_COUNT;
    if (event == AGENT_TIMES_OUT)
        session_send_timeout(&run->fixture, true);
    else
        session_send_reply(&run->fixture, replies[event]);
}

static void send_server_event(struct run *run, enum event event)
{
    static const char *const data[][2] = {
        [SERVER_TEXT] = {"{'choices':[{'message':{'content':' word", SESSION_TOKEN_EVENT},
        [SERVER_HALF_EVENT] = {" word", "data: {'choices':[{'delta':{'content':' wo"},
        [SERVER_FINAL] = {"'}}],'usage':{'prompt_tokens':9,'completion_tokens':2}}", SESSION_FINAL_EVENTS},
        [SERVER_ERROR] = {"{'error':{'code':500}}", "data: {'error':{'code':500,'message':'secret'}}\n\n"},
        [SERVER_REJECTION] = {"{'error':{'code':400}}", "data: {'error':{'code':400}}\n\n"},
    };

    if (event <= SERVER_500) {
        run->has_head = true;
        run->is_sse = event == SERVER_STREAM_HEAD;
        tg_session_release_body(&run->fixture.session);
        session_send_response_head(&run->fixture,
                                   event == SERVER_400   ? 400
                                   : event == SERVER_500 ? 500
                                                         : 200,
                                   run->is_sse ? "text/event-stream" : "application/json");
    } else if (event < SERVER_CLOSES) {
        session_send_data(&run->fixture, data[event][run->is_sse]);
        /* A server sends nothing after its last event, and no other event inside an unfinished one. */
        run->fixture.upstream_closed |= event >= SERVER_FINAL || (run->is_sse && event == SERVER_HALF_EVENT);
    } else {
        run->server_done = true;
        session_send_end(&run->fixture, event == SERVER_BREAKS);
    }
}

static void send_event(struct run *run, enum event event)
{
    struct session_fixture *fixture = &run->fixture;

    run->events_since_grant += run->granted;
    if (event <= BODY_INVALID) {
        const char *body = run->variant & STREAMED ? "{'stream':true,'max_tokens':99}" : "{'max_tokens':99}";
        run->reading_body = false;
        session_send_body(fixture, event == BODY_VALID ? body : "{'n':'2'}");
    } else if (event <= AGENT_STOPS) {
        send_agent_event(run, event);
    } else if (event == TIMER) {
        fixture->now_ms += 16000;
        session_record(fixture, tg_session_on_timer(&fixture->session, false, fixture->now_ms));
    } else if (event == EVICTION) {
        tg_memory_quota_release(&worker->memory, &fixture->session.memory);
        fixture->session.memory.evicted = true;
        session_record(fixture, tg_session_on_evicted(&fixture->session));
    } else if (event <= SERVER_BREAKS) {
        send_server_event(run, event);
    } else {
        run->closed = true;
        session_send_close(fixture, event == CLIENT_ABORTS);
    }
    execute_actions(run);
}

static void start_run(struct run *run, unsigned variant)
{
    *run = (struct run){.variant = variant, .pending_op = TG_OP_COUNT, .received = g_string_new(NULL)};
    session_init(&run->fixture, worker);
    run->fixture.session.options.fail_open = variant & FAIL_OPEN;
    run->fixture.head.headers[TG_HEADER_IDEMPOTENCY_KEY] = variant & IDEMPOTENT ? "once" : NULL;
    session_send_head(&run->fixture, variant & CHUNKED ? TG_UNSET : 100);
    execute_actions(run);
}

/* The first invariant that the closed `run` violates, or NULL. */
static const char *find_violation(const struct run *run)
{
    const struct tg_protocol_request *call = &run->fixture.session.call;
    const char *received = run->received->str;

    if (run->hold_possible || run->fixture.sent_count[TG_OP_SETTLE] != run->granted)
        return "a reserve was not cancelled, or a grant was not settled exactly once";
    if (run->refused && (run->granted || run->forwarded))
        return "a refused call was granted or forwarded";
    if (run->forwarded && !run->granted && !run->observed && !(run->variant & FAIL_OPEN))
        return "a call was forwarded without a grant";
    if (strstr(received, " word") && (tg_outcome_is_free(call->outcome) || call->output_tokens < 1))
        return "delivered output was free";
    if (run->is_sse && !run->observed && strstr(received, "secret"))
        return "the server's error event was forwarded";
    if (call->result && call->outcome != TG_COMPLETED)
        return "an incomplete response was stored";
    if (run->is_sse && run->server_done && !run->observed && !strstr(received, "[DONE]") &&
        !strstr(received, "\ndata: {\"error\"") && !g_str_has_prefix(received, "data: {\"error\""))
        return "a stream ended with neither its last event nor an error event";
    return NULL;
}

static void finish_run(struct run *run, const uint8_t *events, size_t count)
{
    const char *violation = find_violation(run);

    if (violation) {
        g_autoptr(GString) text = g_string_new(NULL);
        for (size_t i = 0; i < count; i++)
            g_string_append_printf(text, " %d", events[i]);
        fail_msg("%s: variant %u, events%s", violation, run->variant, text->str);
    }
    outcome_counts[run->fixture.session.call.outcome] += run->granted;
    tg_session_clear(&run->fixture.session);
    g_string_free(run->received, TRUE);
    assert_int_equal(worker->memory.used_bytes, 0);
    assert_int_equal(worker->anonymous_bytes, 0);
}

/* Replay `events`, then try each event that can follow. After `depth` events from the grant, only a close. */
static void explore_orders(unsigned variant, uint8_t *events, size_t count, int depth)
{
    bool enabled[EVENT_COUNT];
    struct run run;

    start_run(&run, variant);
    for (size_t i = 0; i < count; i++)
        send_event(&run, events[i]);
    for (int event = 0; event < CLIENT_ABORTS; event++)
        enabled[event] = is_enabled(&run, event) && run.events_since_grant < depth;
    enabled[CLIENT_ABORTS] = false;
    enabled[GATEWAY_FAILS] = !run.closed;
    if (!run.closed)
        send_event(&run, CLIENT_ABORTS);
    finish_run(&run, events, count);
    for (int event = 0; event < EVENT_COUNT; event++) {
        events[count] = event;
        if (enabled[event])
            explore_orders(variant, events, count + 1, depth);
    }
}

static void every_short_order_of_events_keeps_the_invariants(void **)
{
    uint8_t events[MAX_EVENTS];

    for (unsigned variant = 0; variant < VARIANT_COUNT; variant++)
        explore_orders(variant, events, 0, variant <= STREAMED ? 5 : 4);
    for (int outcome = 0; outcome < TG_OUTCOMES; outcome++)
        assert_true(outcome_counts[outcome] > 100);
}

static void long_random_orders_keep_the_invariants(void **)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(1);
    /* Three quarters of the draws come from these, which keep a call running. */
    static const uint8_t common[] = {BODY_VALID, AGENT_ACCEPTS, SERVER_STREAM_HEAD, SERVER_TEXT, TIMER};

    for (int round = 0; round < 3000; round++) {
        uint8_t events[MAX_EVENTS];
        size_t count = 0;
        struct run run;

        start_run(&run, g_rand_int_range(rng, 0, VARIANT_COUNT));
        while (!run.closed) {
            enum event event = g_rand_int_range(rng, 0, 4) ? common[g_rand_int_range(rng, 0, sizeof(common))]
                                                           : g_rand_int_range(rng, 0, EVENT_COUNT);
            events[count] = count == MAX_EVENTS - 1 ? CLIENT_ABORTS : event;
            if (is_enabled(&run, events[count]))
                send_event(&run, events[count++]);
        }
        finish_run(&run, events, count);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_short_order_of_events_keeps_the_invariants),
        cmocka_unit_test(long_random_orders_keep_the_invariants),
    };

    worker = session_worker_new();
    int status = cmocka_run_group_tests(tests, NULL, NULL);
    session_worker_free(worker);
    return status;
}
