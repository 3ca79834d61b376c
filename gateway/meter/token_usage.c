#include "gateway/meter/token_usage.h"

#include "gateway/meter/token_estimator.h"

/*
 * Every choice's report repeats its prompt's tokens. A prompt of a batch that no report covers is estimated,
 * unless the server rejected it.
 */
static void compute_input(const struct tg_response_parser *parser, struct tg_token_usage *usage)
{
    const int64_t *counts = parser->usage;
    const struct tg_request_params *params = &parser->params;
    int64_t report_count = parser->partial_report_count;
    int64_t repeat_count = CLAMP(report_count, 1, params->choice_count / params->prompt_count);

    usage->input = counts[TG_USAGE_INPUT];
    if (params->api == TG_API_MESSAGES)
        usage->input += counts[TG_USAGE_CACHE_READ] + counts[TG_USAGE_CACHE_WRITE];
    usage->input /= repeat_count;
    usage->estimated = !parser->has_input ||
                       (params->prompt_count > 1 && report_count > 0 && report_count < params->choice_count);
    if (usage->estimated && !(parser->has_input && tg_api_is_rejection(parser->error_status)))
        usage->input = MAX(usage->input, params->input_estimate);
    usage->cached =
        MIN(MAX(counts[TG_USAGE_CACHED], counts[TG_USAGE_CACHE_READ]) / repeat_count, usage->input);
}

struct tg_token_usage tg_token_usage_compute(const struct tg_response_parser *parser)
{
    const struct tg_request_params *params = &parser->params;
    bool reports_pending = parser->has_events && !parser->has_running_usage &&
                           parser->partial_report_count > 0 &&
                           parser->partial_report_count < params->choice_count;
    struct tg_token_usage usage = {};

    compute_input(parser, &usage);
    if (params->api == TG_API_EMBEDDINGS)
        return usage;
    usage.output = MAX(parser->usage[TG_USAGE_OUTPUT], parser->running_output);
    usage.estimated |= !parser->has_output;
    if (!parser->has_unreported_text && !reports_pending)
        return usage;
    int64_t estimate = tg_estimate_output_from_text(parser->text_bytes, parser->text_event_count);
    if (params->max_tokens != TG_UNSET)
        estimate = MIN(estimate, MIN(params->max_tokens, TG_USAGE_MAX_TOKENS) * params->choice_count);
    usage.output = MAX(usage.output, estimate);
    usage.estimated = true;
    return usage;
}
