#include "gateway/meter/token_estimator.h"

#include "lib/base/number.h"

#include <glib.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define DECAY 0.875F           /* the weight of earlier samples after each new one */
#define LARGE_PROMPT_BYTES 512 /* from here on a prompt measures the tokenizer, not the template */
#define MAX_TEMPLATE_TOKENS 2048.0
#define MIN_TOKENS_PER_BYTE 0.125
#define MAX_TOKENS_PER_BYTE 1.0 /* a byte-level tokenizer's worst case */
#define DENSE_TO_PROSE 2.5      /* the ratio of their tokens per byte, until learned */
#define MAX_BYTES_PER_EVENT 6   /* on average, from a server that sends one token in each */
#define MODELS_PER_CALLER 4
#define CALLERS_PER_MEDIAN 5
#define PROMPTS_PER_CALLER 8
#define PREFIX_CACHE_TTL_MS (5 * 60 * 1000) /* how long a server is assumed to keep a prefix */

struct statistics {
    uint64_t caller;
    float numerators[TG_STAT_COUNT], denominators[TG_STAT_COUNT]; /* a denominator is 0 until learned */
};

struct counted_prompt {
    struct tg_prompt_profile profile;
    int64_t tokens, used_at_ms;
    bool has_cached; /* the server stated a cached count */
};

struct tg_caller_stats {
    uint64_t model;
    struct statistics statistics;
    struct counted_prompt prompts[PROMPTS_PER_CALLER];
};

struct tg_shared_stats {
    uint64_t key;
    enum tg_server_kind server_kind;
    unsigned next_index;
    struct statistics callers[CALLERS_PER_MEDIAN]; /* copies, replaced in round-robin order */
};

void tg_estimator_clear(struct tg_estimator *estimator)
{
    for (size_t i = 0; estimator->callers && i < TG_ESTIMATOR_CALLER_SLOTS; i++)
        g_free(estimator->callers[i]);
    g_free(estimator->callers);
    g_free(estimator->models);
    g_free(estimator->routes);
    *estimator = (struct tg_estimator){};
}

static uint64_t hash_text(uint64_t seed, const char *text)
{
    uint64_t key[crypto_shorthash_KEYBYTES / sizeof(uint64_t)] = {seed}, hash;

    crypto_shorthash((uint8_t *)&hash, (const uint8_t *)text, strlen(text), (uint8_t *)key);
    return hash;
}

struct tg_estimator_key tg_estimator_make_key(uint64_t route, const char *model, const char *caller)
{
    return (struct tg_estimator_key){hash_text(route, ""), hash_text(route, model), hash_text(0, caller)};
}

/* A caller reaches only MODELS_PER_CALLER slots, so it cannot evict other callers by inventing model names.
 */
static size_t get_caller_index(struct tg_estimator_key key)
{
    return (key.caller + key.model % MODELS_PER_CALLER) % TG_ESTIMATOR_CALLER_SLOTS;
}

static struct tg_caller_stats *find_caller(const struct tg_estimator *estimator, struct tg_estimator_key key)
{
    struct tg_caller_stats *stats = estimator->callers ? estimator->callers[get_caller_index(key)] : NULL;

    return stats && stats->model == key.model && stats->statistics.caller == key.caller ? stats : NULL;
}

static struct tg_caller_stats *ensure_caller(struct tg_estimator *estimator, struct tg_estimator_key key)
{
    if (!estimator->callers)
        estimator->callers = g_new0(struct tg_caller_stats *, TG_ESTIMATOR_CALLER_SLOTS);

    struct tg_caller_stats **slot = &estimator->callers[get_caller_index(key)];

    if (!find_caller(estimator, key)) {
        *slot = *slot ?: g_new(struct tg_caller_stats, 1);
        **slot = (struct tg_caller_stats){.model = key.model, .statistics.caller = key.caller};
    }
    return *slot;
}

static const struct tg_shared_stats *find_shared(const struct tg_shared_stats *table, uint64_t key)
{
    return table && table[key % TG_ESTIMATOR_SHARED_SLOTS].key == key
               ? &table[key % TG_ESTIMATOR_SHARED_SLOTS]
               : NULL;
}

static struct tg_shared_stats *ensure_shared(struct tg_shared_stats **table, uint64_t key)
{
    if (!*table)
        *table = g_new0(struct tg_shared_stats, TG_ESTIMATOR_SHARED_SLOTS);

    struct tg_shared_stats *stats = &(*table)[key % TG_ESTIMATOR_SHARED_SLOTS];

    if (stats->key != key)
        *stats = (struct tg_shared_stats){.key = key};
    return stats;
}

static double get_ratio(const struct statistics *statistics, enum tg_statistic statistic, double fallback)
{
    return statistics->denominators[statistic] > 0
               ? statistics->numerators[statistic] / statistics->denominators[statistic]
               : fallback;
}

static int compare_doubles(const void *a, const void *b)
{
    return TG_COMPARE(*(const double *)a, *(const double *)b);
}

static double get_lower_median(const struct tg_shared_stats *stats, enum tg_statistic statistic,
                               double fallback)
{
    double values[CALLERS_PER_MEDIAN];
    size_t count = 0;

    for (size_t i = 0; stats && i < CALLERS_PER_MEDIAN; i++)
        if (stats->callers[i].denominators[statistic] > 0)
            values[count++] = get_ratio(&stats->callers[i], statistic, 0);
    if (!count)
        return fallback;
    qsort(values, count, sizeof(*values), compare_doubles);
    return values[(count - 1) / 2];
}

static double get_own(const struct tg_estimator *estimator, struct tg_estimator_key key,
                      enum tg_statistic statistic, double fallback)
{
    const struct tg_caller_stats *stats = find_caller(estimator, key);

    return stats ? get_ratio(&stats->statistics, statistic, fallback) : fallback;
}

double tg_estimator_get(const struct tg_estimator *estimator, struct tg_estimator_key key,
                        enum tg_statistic statistic, double fallback)
{
    double own = get_own(estimator, key, statistic, TG_UNSET);

    if (own >= 0)
        return own;
    fallback = get_lower_median(find_shared(estimator->routes, key.route), statistic, fallback);
    return get_lower_median(find_shared(estimator->models, key.model), statistic, fallback);
}

static void share_statistics(struct tg_shared_stats *shared, const struct statistics *statistics)
{
    size_t index = 0;

    while (index < CALLERS_PER_MEDIAN && shared->callers[index].caller != statistics->caller)
        index++;
    if (index == CALLERS_PER_MEDIAN)
        index = shared->next_index++ % CALLERS_PER_MEDIAN;
    shared->callers[index] = *statistics;
}

void tg_estimator_add_sample(struct tg_estimator *estimator, struct tg_estimator_key key,
                             enum tg_statistic statistic, double numerator, double denominator)
{
    if (denominator <= 0)
        return;

    struct statistics *own = &ensure_caller(estimator, key)->statistics;

    own->numerators[statistic] = own->numerators[statistic] * DECAY + (float)numerator;
    own->denominators[statistic] = own->denominators[statistic] * DECAY + (float)denominator;
    share_statistics(ensure_shared(&estimator->models, key.model), own);
    share_statistics(ensure_shared(&estimator->routes, key.route), own);
}

enum tg_server_kind tg_estimator_get_server_kind(const struct tg_estimator *estimator,
                                                 struct tg_estimator_key key)
{
    const struct tg_shared_stats *stats =
        find_shared(estimator->models, key.model) ?: find_shared(estimator->routes, key.route);

    return stats ? stats->server_kind : TG_SERVER_UNKNOWN;
}

void tg_estimator_set_server_kind(struct tg_estimator *estimator, struct tg_estimator_key key,
                                  enum tg_server_kind kind)
{
    ensure_shared(&estimator->models, key.model)->server_kind = kind;
    ensure_shared(&estimator->routes, key.route)->server_kind = kind;
}

/* A linear model of a tokenizer and a chat template, applied to one prompt. */
struct text_model {
    double prose_bytes, dense_bytes;
    double prose_rate, dense_rate; /* tokens per byte */
    double template_tokens;
};

static struct text_model build_text_model(typeof(get_own) *get, const struct tg_estimator *estimator,
                                          struct tg_estimator_key key, const struct tg_input_size *input)
{
    size_t profiled_bytes = tg_prompt_profile_get_bytes(&input->profile);
    double dense_bytes =
        profiled_bytes ? (double)input->text_bytes * input->profile.dense_bytes / profiled_bytes : 0;
    double prose_rate = get(estimator, key, TG_STAT_PROSE_TOKENS_PER_BYTE, 1.0 / TG_DEFAULT_BYTES_PER_TOKEN);

    return (struct text_model){
        .prose_bytes = input->text_bytes - dense_bytes,
        .dense_bytes = dense_bytes,
        .prose_rate = prose_rate,
        .dense_rate = get(estimator, key, TG_STAT_DENSE_TOKENS_PER_BYTE,
                          MIN(prose_rate * DENSE_TO_PROSE, MAX_TOKENS_PER_BYTE)),
        .template_tokens = input->text_bytes ? get(estimator, key, TG_STAT_TEMPLATE_TOKENS, 0) : 0,
    };
}

static double count_text_tokens(const struct text_model *model)
{
    return model->prose_bytes * model->prose_rate + model->dense_bytes * model->dense_rate;
}

static int64_t add_non_text_tokens(const struct tg_input_size *input, double text_tokens)
{
    return MAX((int64_t)(text_tokens + 0.5) + input->token_id_count + input->media_count * TG_MEDIA_TOKENS,
               1);
}

int64_t tg_estimate_input(const struct tg_estimator *estimator, struct tg_estimator_key key,
                          const struct tg_input_size *input)
{
    struct text_model model = build_text_model(get_own, estimator, key, input);

    return add_non_text_tokens(input, count_text_tokens(&model) + model.template_tokens);
}

static bool is_only_text(const struct tg_input_size *input)
{
    return !input->media_count && !input->token_id_count && !input->has_stored_context;
}

struct prefix_match {
    struct counted_prompt *prompt; /* NULL if none matches */
    size_t bytes;
    double tokens;
};

/* Of two equally long matches, it returns the more recent. */
static struct prefix_match find_longest_prefix(struct tg_caller_stats *stats,
                                               const struct tg_prompt_profile *profile)
{
    struct prefix_match best = {};

    for (size_t i = 0; i < PROMPTS_PER_CALLER; i++) {
        struct counted_prompt *prompt = &stats->prompts[i];
        size_t bytes = prompt->tokens ? tg_prompt_profile_match(&prompt->profile, profile) : 0;

        if (bytes > best.bytes ||
            (best.prompt && bytes == best.bytes && prompt->used_at_ms > best.prompt->used_at_ms))
            best = (struct prefix_match){prompt, bytes,
                                         (double)prompt->tokens * bytes /
                                             tg_prompt_profile_get_bytes(&prompt->profile)};
    }
    return best;
}

static bool is_recent(const struct prefix_match *match, int64_t now_ms)
{
    return match->prompt && now_ms - match->prompt->used_at_ms < PREFIX_CACHE_TTL_MS;
}

struct tg_input_estimate tg_estimate_charged_input(const struct tg_estimator *estimator,
                                                   struct tg_estimator_key key,
                                                   const struct tg_input_size *input, int64_t now_ms)
{
    struct text_model model = build_text_model(tg_estimator_get, estimator, key, input);
    struct tg_caller_stats *stats = find_caller(estimator, key);
    struct prefix_match match = stats ? find_longest_prefix(stats, &input->profile) : (struct prefix_match){};
    double tokens = count_text_tokens(&model) + model.template_tokens, cached = 0;

    if (match.prompt)
        tokens =
            match.tokens + tokens * (1 - (double)match.bytes / tg_prompt_profile_get_bytes(&input->profile));
    if (is_recent(&match, now_ms))
        cached = match.tokens *
                 tg_estimator_get(estimator, key, TG_STAT_CACHE_HIT_RATIO, match.prompt->has_cached);
    return (struct tg_input_estimate){add_non_text_tokens(input, tokens), (int64_t)MIN(cached, tokens)};
}

/* Scale both rates until they explain `tokens`. Iterate, because one of them may reach a bound. */
static void learn_rates(struct tg_estimator *estimator, struct tg_estimator_key key, struct text_model *model,
                        double tokens)
{
    for (int i = 0; i < 4; i++) {
        double scale = tokens / count_text_tokens(model);

        model->prose_rate = CLAMP(model->prose_rate * scale, MIN_TOKENS_PER_BYTE, MAX_TOKENS_PER_BYTE);
        model->dense_rate = CLAMP(model->dense_rate * scale, MIN_TOKENS_PER_BYTE, MAX_TOKENS_PER_BYTE);
    }
    /* A prompt says little about a class of text that it hardly contains. */
    if (model->prose_bytes * 16 > model->dense_bytes)
        tg_estimator_add_sample(estimator, key, TG_STAT_PROSE_TOKENS_PER_BYTE,
                                model->prose_bytes * model->prose_rate, model->prose_bytes);
    if (model->dense_bytes * 16 > model->prose_bytes)
        tg_estimator_add_sample(estimator, key, TG_STAT_DENSE_TOKENS_PER_BYTE,
                                model->dense_bytes * model->dense_rate, model->dense_bytes);
}

/* A prompt replaces the one that it repeats or extends, or else the least recently used. */
static struct counted_prompt *choose_prompt_slot(struct tg_caller_stats *stats,
                                                 const struct prefix_match *match)
{
    struct counted_prompt *oldest = stats->prompts;

    if (match->prompt && match->bytes >= tg_prompt_profile_get_bytes(&match->prompt->profile) * 0.95)
        return match->prompt;
    for (size_t i = 1; i < PROMPTS_PER_CALLER && oldest->tokens; i++)
        if (!stats->prompts[i].tokens || stats->prompts[i].used_at_ms < oldest->used_at_ms)
            oldest = &stats->prompts[i];
    return oldest;
}

void tg_estimator_learn_input(struct tg_estimator *estimator, struct tg_estimator_key key,
                              const struct tg_input_size *input, struct tg_input_estimate counted,
                              int64_t now_ms)
{
    if (!is_only_text(input))
        return;

    struct text_model model = build_text_model(get_own, estimator, key, input);

    if (input->text_bytes < LARGE_PROMPT_BYTES) {
        double template_tokens = counted.tokens - count_text_tokens(&model);

        tg_estimator_add_sample(estimator, key, TG_STAT_TEMPLATE_TOKENS,
                                CLAMP(template_tokens, 0, MAX_TEMPLATE_TOKENS), 1);
        return;
    }
    learn_rates(estimator, key, &model, counted.tokens - model.template_tokens);

    struct tg_caller_stats *stats = ensure_caller(estimator, key);
    struct prefix_match match = find_longest_prefix(stats, &input->profile);

    if (is_recent(&match, now_ms) && match.bytes >= LARGE_PROMPT_BYTES && counted.cached != TG_UNSET)
        tg_estimator_add_sample(estimator, key, TG_STAT_CACHE_HIT_RATIO, MIN(counted.cached, match.tokens),
                                match.tokens);
    *choose_prompt_slot(stats, &match) =
        (struct counted_prompt){input->profile, counted.tokens, now_ms, counted.cached != TG_UNSET};
}

int64_t tg_estimate_output_from_text(size_t bytes, int64_t events)
{
    if (bytes <= (size_t)(MAX_BYTES_PER_EVENT * events))
        return events;
    return (int64_t)((bytes + TG_DEFAULT_BYTES_PER_TOKEN - 1) / TG_DEFAULT_BYTES_PER_TOKEN);
}
