/* Cost arithmetic. Amounts are whole weighted tokens, rounded up once per call. */
#pragma once

#include "lib/policy/object.h"

#define TG_COST_MAX INT64_C(10000000000000) /* per call, so that no sum of holds overflows */

/* In millionths. `context` is the long-context weight if it applies, and otherwise one. */
struct tg_weights {
    int64_t input, cached, output, context;
};

struct tg_tokens {
    int64_t input, cached, output; /* `cached` is a part of `input` */
};

/* The weights of `model` for a call with `input_tokens`. All are 1 if `model` is NULL. */
struct tg_weights tg_get_model_weights(const struct tg_policy_object *model, int64_t input_tokens);

int64_t tg_compute_cost(const struct tg_weights *weights, const struct tg_tokens *tokens);

/* The largest output, up to tokens->output, that costs at most `amount`; -1 if the input costs more. */
int64_t tg_compute_max_output(const struct tg_weights *weights, const struct tg_tokens *tokens,
                              int64_t amount);
