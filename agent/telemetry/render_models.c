/* The metric families of each model and its replicas. */
#include "agent/telemetry/render.h"

#include <math.h>

/* `model` is NULL for the calls that the policy has no model for. */
struct model_source {
    struct tg_exposition *out;
    const char *name;
    const struct tg_model *model;
    const struct tg_model_metrics *metrics;
    const struct tg_backend *backend;
};

struct family {
    const char *name, *help;
    void (*write)(const struct model_source *source, const struct family *family);
    size_t selector; /* an index or a struct offset, depending on `write` */
    const struct tg_histogram_bounds *bounds;
};

static double to_sample(int64_t number)
{
    return number == TG_UNSET ? NAN : (double)number;
}

enum {
    RUNNING,
    QUEUED,
    RESIDENT,
    SLOTS,
    TOKEN_SLOTS,
    CEILING,
    SATURATED
};

static void write_gauge(const struct model_source *source, const struct family *family)
{
    const struct tg_model *model = source->model;

    if (!model)
        return;

    const double values[] = {
        [RUNNING] = model->running_count,
        [QUEUED] = model->queue.length,
        [RESIDENT] = model->resident_tokens,
        [SLOTS] = to_sample(tg_object_get_number(model->object, TG_F_SLOTS)),
        [TOKEN_SLOTS] = to_sample(tg_object_get_number(model->object, TG_F_TOKEN_SLOTS)),
        [CEILING] = to_sample(model->concurrency.limit ?: TG_UNSET),
        [SATURATED] = source->backend ? (double)model->concurrency.saturated : NAN,
    };

    tg_expose(source->out, values[family->selector], "model", source->name);
}

static void write_outcomes(const struct model_source *source, const struct family *)
{
    for (int i = 0; (source->model || source->metrics) && i < TG_OUTCOMES; i++)
        tg_expose(source->out, source->metrics ? source->metrics->outcomes[i] : 0, "model", source->name,
                  "outcome", tg_outcome_names[i]);
}

static void write_estimated(const struct model_source *source, const struct family *)
{
    if (source->model || source->metrics)
        tg_expose(source->out, source->metrics ? source->metrics->estimated : 0, "model", source->name);
}

static void write_histogram(const struct model_source *source, const struct family *family)
{
    if (source->metrics)
        tg_expose_histogram(source->out, G_STRUCT_MEMBER_P(source->metrics, family->selector), family->bounds,
                            TG_METRIC_LABELS("model", source->name));
}

static void write_types(const struct model_source *source, const struct family *family)
{
    for (guint i = 0; source->metrics && i < source->metrics->types->len; i++) {
        const struct tg_type_metrics *type = source->metrics->types->pdata[i];

        tg_expose_histogram(source->out, G_STRUCT_MEMBER_P(type, family->selector), family->bounds,
                            TG_METRIC_LABELS("model", source->name, "type", type->name));
    }
}

/* Those after FAILURES are scraped from the replica, and are omitted while it is down. */
enum {
    UP,
    FAILURES,
    BATCH,
    WAITING,
    CACHE,
    MEMORY
};

static void write_replicas(const struct model_source *source, const struct family *family)
{
    for (int i = 0; source->backend && i < source->backend->replica_count; i++) {
        const struct tg_replica *replica = &source->backend->replicas[i];
        const double values[] = {
            [UP] = replica->up,
            [FAILURES] = replica->failed_scrapes,
            [BATCH] = replica->metrics.load.running,
            [WAITING] = replica->metrics.load.waiting,
            [CACHE] = replica->metrics.cache_usage,
            [MEMORY] = replica->metrics.memory_bytes,
        };

        if (replica->up || family->selector <= FAILURES)
            tg_expose(source->out, values[family->selector], "model", source->name, "replica",
                      tg_http_client_get_name(replica->client));
    }
}

#define GAUGE(index) write_gauge, index, NULL
#define HISTOGRAM(member, bounds) write_histogram, offsetof(struct tg_model_metrics, member), &(bounds)
#define BY_TYPE(member) write_types, offsetof(struct tg_type_metrics, member), &tg_token_bounds
#define REPLICAS(index) write_replicas, index, NULL

static const struct family families[] = {
    {"model_running_calls", "Slots in use.", GAUGE(RUNNING)},
    {"model_queued_calls", "Calls in the model's queue.", GAUGE(QUEUED)},
    {"model_resident_tokens", "Context tokens of the calls running.", GAUGE(RESIDENT)},
    {"model_slots", "The model's slots.", GAUGE(SLOTS)},
    {"model_token_slots", "The model's token_slots.", GAUGE(TOKEN_SLOTS)},
    {"model_ceiling_calls", "The adaptive concurrency limit.", GAUGE(CEILING)},
    {"model_saturated", "1 while every replica reports a queue or a full KV cache.", GAUGE(SATURATED)},
    {"model_calls_total", "Calls entered in the ledger.", .write = write_outcomes},
    {"model_estimated_calls_total", "Calls charged on an estimate.", .write = write_estimated},
    {"queue_wait_seconds", "Time in the queue, of calls admitted or timed out.",
     HISTOGRAM(queue_wait, tg_time_bounds)},
    {"call_duration_seconds", "From a call's admission to its settle.", HISTOGRAM(duration, tg_time_bounds)},
    {"first_token_seconds", "From a call's admission to its first output.",
     HISTOGRAM(first_token, tg_time_bounds)},
    {"input_estimate_ratio", "Input tokens reserved, divided by those reported.",
     HISTOGRAM(estimate, tg_ratio_bounds)},
    {"call_input_tokens", "The input of a call.", BY_TYPE(input)},
    {"call_output_tokens", "The output of a call.", BY_TYPE(output)},
    {"call_cost_tokens", "The weighted tokens of a call.", BY_TYPE(cost)},
    {"backend_up", "1 while the replica's metrics are readable and current.", REPLICAS(UP)},
    {"backend_failed_scrapes_total", "Failed scrapes of the replica.", REPLICAS(FAILURES)},
    {"backend_running_calls", "The replica's batch.", REPLICAS(BATCH)},
    {"backend_queued_calls", "The replica's own queue.", REPLICAS(WAITING)},
    {"backend_kv_cache_ratio", "The fraction of the replica's KV cache in use.", REPLICAS(CACHE)},
    {"backend_memory_bytes", "The resident memory of the replica's process.", REPLICAS(MEMORY)},
};

/* Render one model a step. The last step of a family is for calls whose model the policy does not define. */
enum tg_render_next tg_render_models(struct tg_renderer *renderer)
{
    if (renderer->family == G_N_ELEMENTS(families))
        return TG_RENDER_NEXT_SECTION;

    const struct family *family = &families[renderer->family];
    const struct tg_telemetry *telemetry = renderer->telemetry;
    const struct tg_policy_object *object =
        renderer->item < renderer->models->len ? renderer->models->pdata[renderer->item] : NULL;
    const struct tg_model *model =
        object ? tg_admission_find_model(telemetry->sources.admission, object->name) : NULL;

    if (renderer->item++ == 0)
        tg_expose_family(&renderer->out, family->name, family->help, family->bounds);
    family->write(&(struct model_source){&renderer->out, model ? model->name : "", model,
                                         tg_call_metrics_find_model(telemetry->calls, model),
                                         tg_scraper_find_backend(telemetry->sources.scraper, model)},
                  family);
    return object ? TG_RENDER_SAME_FAMILY : TG_RENDER_NEXT_FAMILY;
}
