/*
 * Estimates token counts that the server has not reported, and learns from those that it has. Each API key
 * has its own statistics for each model. Those of other keys never size a hold; they price an abort only
 * while the key has none, and then as a median, which one tenant cannot raise.
 */
#pragma once

#include "gateway/meter/request_parser.h"
#include "gateway/meter/server_kind.h"

#define TG_DEFAULT_BYTES_PER_TOKEN 4 /* of prose, until learned */
#define TG_MEDIA_TOKENS 1000         /* for an image, a sound or a file */
#define TG_ESTIMATOR_CALLER_SLOTS 8192
#define TG_ESTIMATOR_SHARED_SLOTS 256

/* Each is a ratio of two exponentially decaying sums. */
enum tg_statistic {
    TG_STAT_PROSE_TOKENS_PER_BYTE,
    TG_STAT_DENSE_TOKENS_PER_BYTE,
    TG_STAT_TEMPLATE_TOKENS,
    TG_STAT_CACHE_HIT_RATIO, /* cached tokens per token of a recently used prefix */
    TG_STAT_PREFILL_TOKENS_PER_MS,
    TG_STAT_PREFILL_BATCH_TOKENS,
    TG_STAT_OUTPUT_TOKENS_PER_MS,
    TG_STAT_OUTPUT_TOKENS_PER_EVENT,
    TG_STAT_OUTPUT_TOKENS_PER_BYTE,
    TG_STAT_COUNT,
};

/* Zero-initialise it. The slots are direct-mapped caches, allocated on first use: at most 25 MB in all. */
struct tg_estimator {
    struct tg_caller_stats **callers;
    struct tg_shared_stats *models, *routes;
};

void tg_estimator_clear(struct tg_estimator *estimator);

/* Hashes. `model` includes the route, and `caller` does not. */
struct tg_estimator_key {
    uint64_t route, model, caller;
};

/* `route` identifies the upstream, such as by its nginx location. `caller` is the API key or the tenant. */
struct tg_estimator_key tg_estimator_make_key(uint64_t route, const char *model, const char *caller);

/* The input tokens for a hold, from the caller's own statistics only. At least 1. */
int64_t tg_estimate_input(const struct tg_estimator *estimator, struct tg_estimator_key key,
                          const struct tg_input_size *input);

struct tg_input_estimate {
    int64_t tokens, cached; /* `cached` is part of `tokens` */
};

/* The input for a charge. It also uses the server's count of the longest prefix that the caller has sent. */
struct tg_input_estimate tg_estimate_charged_input(const struct tg_estimator *estimator,
                                                   struct tg_estimator_key key,
                                                   const struct tg_input_size *input, int64_t now_ms);

/* Learn from the server's count of `input`. counted.cached is TG_UNSET if the server did not state it. */
void tg_estimator_learn_input(struct tg_estimator *estimator, struct tg_estimator_key key,
                              const struct tg_input_size *input, struct tg_input_estimate counted,
                              int64_t now_ms);

/* The caller's value; else the lower median of the model's, or the route's, last callers; else `fallback`. */
double tg_estimator_get(const struct tg_estimator *estimator, struct tg_estimator_key key,
                        enum tg_statistic statistic, double fallback);
void tg_estimator_add_sample(struct tg_estimator *estimator, struct tg_estimator_key key,
                             enum tg_statistic statistic, double numerator, double denominator);

/* The kind of server that last responded for the model, or else for any model of the route. */
enum tg_server_kind tg_estimator_get_server_kind(const struct tg_estimator *estimator,
                                                 struct tg_estimator_key key);
void tg_estimator_set_server_kind(struct tg_estimator *estimator, struct tg_estimator_key key,
                                  enum tg_server_kind kind);

/* The tokens in `bytes` of generated text that arrived in `events` events (0 if it was not streamed). */
int64_t tg_estimate_output_from_text(size_t bytes, int64_t events);
