#include "gateway/meter/call_usage.h"

#include "lib/base/number.h"

#define DEFAULT_OUTPUT_TOKENS_PER_MS 0.02
#define MIN_SILENCE_MS 1000 /* shorter gaps in a stream are jitter */
#define MIN_OUTPUT_SAMPLE_TOKENS 16
#define MIN_PREFILL_SAMPLE_TOKENS 512
#define MULTI_TOKEN_EVENT_RATIO 1.05 /* tokens per event, above which events are not counted as tokens */

/* llama-server notices a closed connection when it has something to send, or after an idle second. */
#define LLAMA_POLL_INTERVAL_MS 1000
#define LLAMA_DEFAULT_BATCH_TOKENS 2048

void tg_response_clock_update(struct tg_response_clock *clock, const struct tg_response_parser *parser,
                              int64_t now_ms)
{
    /* Comments that keep a stream alive are not documents, so they do not end a silence. */
    if (parser->has_events && parser->document_count == clock->document_count)
        return;
    if (!clock->first_at_ms)
        clock->first_at_ms = now_ms;
    else if (now_ms - clock->last_at_ms >= MIN_SILENCE_MS)
        clock->silent_ms += now_ms - clock->last_at_ms;
    if (!clock->first_text_at_ms && parser->text_event_count)
        clock->first_text_at_ms = now_ms;
    clock->last_at_ms = now_ms;
    clock->document_count = parser->document_count;
}

static double get_prefill_ms(const struct tg_estimator *estimator, struct tg_estimator_key key,
                             const struct tg_token_usage *usage)
{
    double tokens_per_ms = tg_estimator_get(estimator, key, TG_STAT_PREFILL_TOKENS_PER_MS, 0);

    return tokens_per_ms > 0 ? (usage->input - usage->cached) / tokens_per_ms : 0;
}

/* The time in which one choice may have generated output that the response does not account for. */
static double get_hidden_ms(const struct tg_estimator *estimator, const struct tg_call_observation *call,
                            const struct tg_token_usage *usage)
{
    const struct tg_response_clock *clock = call->clock;
    const struct tg_response_parser *response = call->response;
    bool is_llama = tg_estimator_get_server_kind(estimator, call->key) == TG_SERVER_LLAMA_CPP;
    double prefill_ms = get_prefill_ms(estimator, call->key, usage);

    if (!call->request->stream) {
        /* The body is sent only after generation has ended. */
        int64_t elapsed_ms = (clock->first_at_ms ?: call->ended_at_ms) - call->started_at_ms;

        if (is_llama && !response && call->outcome == TG_ABORTED)
            elapsed_ms += LLAMA_POLL_INTERVAL_MS - elapsed_ms % LLAMA_POLL_INTERVAL_MS;
        return call->outcome == TG_COMPLETED ? 0 : elapsed_ms - prefill_ms;
    }
    /* llama.cpp streams everything that it generates. Other servers send an event when they begin. */
    if (is_llama || !response || !clock->first_at_ms)
        return 0;

    /* A silence before a failure is not generation. */
    int64_t trailing_ms = call->outcome == TG_ABORTED ? call->ended_at_ms - clock->last_at_ms : 0;
    double hidden_ms = (response->has_running_usage ? 0 : clock->silent_ms) +
                       (trailing_ms >= MIN_SILENCE_MS ? trailing_ms : 0);

    /* A Responses stream begins before the prefill. */
    return call->request->api == TG_API_RESPONSES ? hidden_ms - prefill_ms : hidden_ms;
}

/* The tokens of the text that was seen, if the server is known to send several in an event; otherwise 0. */
static double count_multi_token_events(const struct tg_estimator *estimator,
                                       const struct tg_call_observation *call)
{
    const struct tg_response_parser *response = call->response;

    if (!response || !response->has_unreported_text ||
        tg_estimator_get(estimator, call->key, TG_STAT_OUTPUT_TOKENS_PER_EVENT, 1) < MULTI_TOKEN_EVENT_RATIO)
        return 0;
    return response->text_bytes * tg_estimator_get(estimator, call->key, TG_STAT_OUTPUT_TOKENS_PER_BYTE, 0);
}

static void estimate_output(const struct tg_estimator *estimator, const struct tg_call_observation *call,
                            struct tg_token_usage *usage)
{
    const struct tg_response_parser *response = call->response;
    bool is_generating =
        !response || !(response->ended ||
                       (response->has_finish_reason && !response->open_choice_count && response->has_events));
    int64_t choice_count = call->request->choice_count;
    double limit =
        call->max_tokens == TG_UNSET ? TG_USAGE_MAX_TOKENS : (double)call->max_tokens * choice_count;
    double seen = MAX(usage->output, count_multi_token_events(estimator, call)), hidden = 0;

    if (is_generating || !response->has_output)
        hidden = MAX(get_hidden_ms(estimator, call, usage), 0) * choice_count *
                 tg_estimator_get(estimator, call->key, TG_STAT_OUTPUT_TOKENS_PER_MS,
                                  DEFAULT_OUTPUT_TOKENS_PER_MS);

    int64_t output = (int64_t)MIN(call->request->stream ? seen + hidden : MAX(seen, hidden), limit);

    if (output > usage->output) {
        usage->output = output;
        usage->estimated = true;
    }
}

static void estimate_input(const struct tg_estimator *estimator, const struct tg_call_observation *call,
                           struct tg_token_usage *usage)
{
    const struct tg_response_parser *response = call->response;
    bool has_input = response && response->has_input;

    if (!has_input && response && response->prefill.total && call->request->prompt_count == 1) {
        /* The server processes one more batch after its last report, and drops the rest of the prompt. */
        double batch = response->prefill.step
                           ?: tg_estimator_get(estimator, call->key, TG_STAT_PREFILL_BATCH_TOKENS,
                                               LLAMA_DEFAULT_BATCH_TOKENS);

        usage->input = MIN(response->prefill.total, response->prefill.processed + (int64_t)batch);
        usage->cached = MIN(response->prefill.cached, usage->input);
        return;
    }
    if (has_input && (response->ended || response->has_cached))
        return;

    struct tg_input_estimate estimate =
        tg_estimate_charged_input(estimator, call->key, &call->request->input, call->ended_at_ms);

    if (!has_input)
        usage->input = estimate.tokens;
    /* Running usage may lack the cached count. A complete response without one had no discount. */
    if (estimate.cached && !(response && response->ended)) {
        usage->cached = MIN(estimate.cached, usage->input);
        usage->estimated = true;
    }
}

static void learn_speeds(struct tg_estimator *estimator, const struct tg_call_observation *call,
                         const struct tg_token_usage *usage)
{
    const struct tg_response_clock *clock = call->clock;
    const struct tg_response_parser *response = call->response;
    bool has_long_output = usage->output >= MIN_OUTPUT_SAMPLE_TOKENS;
    int64_t uncached = usage->input - usage->cached;
    double total_ms = MAX(clock->last_at_ms - call->started_at_ms, 1);
    /* In a stream without silences the first text ends the prefill. Otherwise only the total is known. */
    bool is_split = response->has_events && clock->first_text_at_ms && !clock->silent_ms;
    double prefill_ms = is_split          ? clock->first_text_at_ms - call->started_at_ms
                        : has_long_output ? MIN(get_prefill_ms(estimator, call->key, usage), total_ms * 0.75)
                                          : total_ms;

    if (uncached >= MIN_PREFILL_SAMPLE_TOKENS && (is_split || !has_long_output))
        tg_estimator_add_sample(estimator, call->key, TG_STAT_PREFILL_TOKENS_PER_MS, uncached,
                                MAX(prefill_ms, 1));
    if (!has_long_output)
        return;
    tg_estimator_add_sample(estimator, call->key, TG_STAT_OUTPUT_TOKENS_PER_MS, usage->output,
                            total_ms - prefill_ms);
    if (!is_split)
        return;
    tg_estimator_add_sample(estimator, call->key, TG_STAT_OUTPUT_TOKENS_PER_EVENT, usage->output,
                            response->text_event_count);
    tg_estimator_add_sample(estimator, call->key, TG_STAT_OUTPUT_TOKENS_PER_BYTE, usage->output,
                            response->text_bytes);
}

static void learn_server_kind(struct tg_estimator *estimator, const struct tg_call_observation *call)
{
    const struct tg_response_parser *response = call->response;
    enum tg_server_kind kind = tg_estimator_get_server_kind(estimator, call->key);

    if (response->has_timings)
        kind = TG_SERVER_LLAMA_CPP;
    else if (response->has_vllm_fields)
        kind = TG_SERVER_VLLM;
    else if (response->ended && response->has_output && tg_api_has_choices(call->request->api))
        kind = TG_SERVER_UNKNOWN;
    tg_estimator_set_server_kind(estimator, call->key, kind);
}

/* `reported` is the usage before any estimate of this file. */
static void learn_from_call(struct tg_estimator *estimator, const struct tg_call_observation *call,
                            const struct tg_token_usage *reported)
{
    const struct tg_response_parser *response = call->response;

    learn_server_kind(estimator, call);
    if (call->request->choice_count > 1 || !response->has_input)
        return;
    tg_estimator_learn_input(
        estimator, call->key, &call->request->input,
        (struct tg_input_estimate){reported->input, response->has_cached ? reported->cached : TG_UNSET},
        call->ended_at_ms);
    if (response->prefill.total - response->prefill.cached > response->prefill.step && response->prefill.step)
        tg_estimator_add_sample(estimator, call->key, TG_STAT_PREFILL_BATCH_TOKENS, response->prefill.step,
                                1);
    if (!reported->estimated && !response->failed)
        learn_speeds(estimator, call, reported);
}

struct tg_token_usage tg_call_usage_compute(struct tg_estimator *estimator,
                                            const struct tg_call_observation *call)
{
    struct tg_token_usage reported =
        call->response ? tg_token_usage_compute(call->response) : (struct tg_token_usage){.estimated = true};
    struct tg_token_usage usage = reported;

    if (reported.estimated || !call->response->ended) {
        estimate_input(estimator, call, &usage);
        if (call->request->api != TG_API_EMBEDDINGS)
            estimate_output(estimator, call, &usage);
    }
    if (call->response)
        learn_from_call(estimator, call, &reported);
    return usage;
}
