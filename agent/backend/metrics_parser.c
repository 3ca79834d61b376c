#include "agent/backend/metrics_parser.h"

#include <errno.h>
#include <glib.h>
#include <math.h>

#define CACHE_FULL_RATIO 0.95
#define BLANKS " \t"

enum metric {
    RUNNING,
    WAITING,
    CACHE,
    CACHE_RETAINED, /* includes cache retained from finished calls, so it does not indicate load */
    MEMORY,
    METRIC_COUNT,
};

#define SOURCE(name, metric) {name, sizeof(name) - 1, metric}

static const struct source {
    const char *name;
    size_t length;
    enum metric metric;
} sources[] = {
    SOURCE("vllm:num_requests_running", RUNNING),
    SOURCE("vllm:num_requests_waiting", WAITING),
    SOURCE("vllm:num_requests_swapped", WAITING),
    SOURCE("vllm:kv_cache_usage_perc", CACHE),
    SOURCE("vllm:gpu_cache_usage_perc", CACHE),
    SOURCE("sglang:num_running_reqs", RUNNING),
    SOURCE("sglang:num_queue_reqs", WAITING),
    SOURCE("sglang:token_usage", CACHE),
    SOURCE("llamacpp:requests_processing", RUNNING),
    SOURCE("llamacpp:requests_deferred", WAITING),
    SOURCE("llamacpp:kv_cache_usage_ratio", CACHE_RETAINED),
    SOURCE("process_resident_memory_bytes", MEMORY),
};

/* A server with several engines has a sample for each. */
struct totals {
    double sums[METRIC_COUNT];
    int counts[METRIC_COUNT];
};

/* Find the metric `name`. '_' matches ':', because some proxies rewrite "vllm:" to "vllm_". */
static const struct source *find_source(const char *name, size_t length)
{
    for (const struct source *source = sources; source < sources + G_N_ELEMENTS(sources); source++) {
        size_t matched = 0;

        while (source->length == length && matched < length &&
               (name[matched] == source->name[matched] ||
                (name[matched] == '_' && source->name[matched] == ':')))
            matched++;
        if (matched == source->length)
            return source;
    }
    return NULL;
}

/* Returns the end of the label set, or NULL if it does not end on this line. Sets `*is_subtotal` for a
 * nonempty `priority` label, under which SGLang repeats calls that its totals already count. */
static const char *skip_labels(const char *next, bool *is_subtotal)
{
    bool quoted = false;

    for (; *next && *next != '\n'; next++) {
        if (quoted && *next == '\\' && next[1] && next[1] != '\n')
            next++;
        else if (*next == '"')
            quoted = !quoted;
        else if (!quoted && *next == '}')
            return next + 1;
        else if (!quoted && strchr("{, ", *next) && g_str_has_prefix(next + 1, "priority=\""))
            *is_subtotal = next[1 + strlen("priority=\"")] != '"';
    }
    return NULL;
}

static int parse_line(const char *line, struct totals *totals, struct tg_error *err)
{
    size_t length = strcspn(line, BLANKS "{\n");
    const struct source *source = find_source(line, length);
    bool is_subtotal = false;
    char *end = NULL;
    double value = NAN;

    if (!source)
        return 0;

    const char *next = line + length + strspn(line + length, BLANKS);

    if (*next == '{')
        next = skip_labels(next, &is_subtotal);
    if (next)
        next += strspn(next, BLANKS);
    if (next && !g_ascii_isspace(*next))
        value = g_ascii_strtod(next, &end);

    bool valid = end && end != next && (!*end || g_ascii_isspace(*end)) && isfinite(value) && value >= 0;

    if (source->metric <= WAITING && (!valid || value > TG_BACKEND_CALLS_MAX))
        return tg_fail(err, -EINVAL, "%s is not a count of calls", source->name);
    if (valid && !is_subtotal) {
        totals->sums[source->metric] += value;
        totals->counts[source->metric]++;
    }
    return 0;
}

int tg_backend_metrics_parse(const char *text, struct tg_backend_metrics *metrics, struct tg_error *err)
{
    struct totals totals = {};

    for (const char *line = text; *(line += strspn(line, BLANKS "\n")); line = strchrnul(line, '\n'))
        if (parse_line(line, &totals, err))
            return -EINVAL;
    if (!totals.counts[RUNNING] || !totals.counts[WAITING])
        return tg_fail(err, -EINVAL, "the response has no queue metrics of vLLM, SGLang or llama.cpp");

    enum metric cache = totals.counts[CACHE] ? CACHE : CACHE_RETAINED;
    double usage = totals.counts[cache] ? MIN(totals.sums[cache] / totals.counts[cache], 1) : NAN;

    *metrics = (struct tg_backend_metrics){
        .load = {MIN(totals.sums[RUNNING], TG_BACKEND_CALLS_MAX),
                 MIN(totals.sums[WAITING], TG_BACKEND_CALLS_MAX),
                 cache == CACHE && usage >= CACHE_FULL_RATIO},
        .cache_usage = usage,
        .memory_bytes = totals.counts[MEMORY] && isfinite(totals.sums[MEMORY]) ? totals.sums[MEMORY] : NAN,
    };
    return 0;
}
