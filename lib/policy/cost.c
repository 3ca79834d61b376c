#include "lib/policy/cost.h"

#include "lib/policy/units.h"

struct tg_weights tg_get_model_weights(const struct tg_policy_object *model, int64_t input_tokens)
{
    int64_t long_above = tg_object_get_number(model, TG_F_LONG_CONTEXT_ABOVE);
    bool is_long = long_above != TG_UNSET && input_tokens > long_above;

    return (struct tg_weights){
        .input = tg_object_get_number(model, TG_F_INPUT_WEIGHT),
        .cached = tg_object_get_number(model, tg_object_has(model, TG_F_CACHED_WEIGHT) ? TG_F_CACHED_WEIGHT
                                                                                       : TG_F_INPUT_WEIGHT),
        .output = tg_object_get_number(model, TG_F_OUTPUT_WEIGHT),
        .context = is_long ? tg_object_get_number(model, TG_F_LONG_CONTEXT_WEIGHT) : TG_RATIO_ONE,
    };
}

/* The cost in units of 10^-12 tokens. */
static __int128 exact_cost(const struct tg_weights *weights, const struct tg_tokens *tokens)
{
    return ((__int128)(tokens->input - tokens->cached) * weights->input +
            (__int128)tokens->cached * weights->cached + (__int128)tokens->output * weights->output) *
           weights->context;
}

int64_t tg_compute_cost(const struct tg_weights *weights, const struct tg_tokens *tokens)
{
    __int128 cost =
        (exact_cost(weights, tokens) + TG_RATIO_ONE * TG_RATIO_ONE - 1) / (TG_RATIO_ONE * TG_RATIO_ONE);

    return MIN(cost, TG_COST_MAX);
}

int64_t tg_compute_max_output(const struct tg_weights *weights, const struct tg_tokens *tokens,
                              int64_t amount)
{
    __int128 over = exact_cost(weights, tokens) - (__int128)amount * TG_RATIO_ONE * TG_RATIO_ONE;
    __int128 each = (__int128)weights->output * weights->context;

    if (over <= 0)
        return tokens->output;
    if (over > each * tokens->output)
        return -1;
    return tokens->output - (over + each - 1) / each;
}
