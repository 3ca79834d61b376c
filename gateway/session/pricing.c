#include "gateway/session/pricing.h"

struct tg_token_usage tg_pricing_get_observed_usage(const struct tg_session *session)
{
    if (session->has_response)
        return tg_token_usage_compute(&session->response.parser);
    return (struct tg_token_usage){.input = session->input_estimate, .estimated = true};
}

struct tg_token_usage tg_pricing_compute_usage(struct tg_session *session, enum tg_outcome outcome,
                                               int64_t now_ms)
{
    struct tg_call_observation call = {
        .key = session->estimator_key,
        .request = &session->request,
        .response = session->has_response ? &session->response.parser : NULL,
        .clock = &session->response_clock,
        .max_tokens = session->call.max_tokens,
        .outcome = outcome,
        .started_at_ms = session->admitted_at_ms,
        .ended_at_ms = now_ms,
    };

    return tg_call_usage_compute(&session->worker->estimator, &call);
}
