#include "agent/admission/model.h"

#define RETRY_MIN_MS 100

struct tg_model *tg_model_new(const char *name)
{
    size_t size = strlen(name) + 1;
    struct tg_model *model = g_malloc0(sizeof(*model) + size);

    tg_limiter_init(&model->limiter, TG_SCOPE_MODEL, memcpy(model->name, name, size));
    tg_fair_queue_init(&model->queue);
    tg_holder_table_init(&model->queued_calls);
    return model;
}

void tg_model_free(struct tg_model *model)
{
    tg_holder_table_clear(&model->queued_calls);
    tg_limiter_clear(&model->limiter);
    tg_fair_queue_clear(&model->queue);
    tg_object_unref(model->object);
    g_free(model);
}

bool tg_model_configure(struct tg_model *model, struct tg_policy_object *object, tg_time now)
{
    tg_object_ref(object);
    tg_object_unref(model->object);
    model->object = object;
    return tg_limiter_configure(&model->limiter, object, NULL, now);
}

bool tg_model_has_capacity(const struct tg_model *model, int64_t context_tokens)
{
    int64_t slots = tg_object_get_number(model->object, TG_F_SLOTS);
    int64_t token_slots = tg_object_get_number(model->object, TG_F_TOKEN_SLOTS);

    /* An idle model accepts any call that passed its checks, since no more capacity can become free. */
    return model->running_count == 0 ||
           ((!model->concurrency.limit || model->running_count < model->concurrency.limit) &&
            (slots == TG_UNSET || model->running_count < slots) &&
            (token_slots == TG_UNSET || model->resident_tokens + context_tokens <= token_slots));
}

void tg_model_record_duration(struct tg_model *model, tg_time duration)
{
    double duration_ms = (double)duration / TG_MILLISECOND;

    model->mean_duration_ms +=
        (duration_ms - model->mean_duration_ms) / (model->mean_duration_ms > 0 ? 8 : 1);
    model->concurrency.call_ended = true;
}

void tg_model_refuse(const struct tg_model *model, enum tg_code code, int64_t position,
                     struct tg_refusal *refusal)
{
    double duration_ms = model->mean_duration_ms > 0 ? model->mean_duration_ms : TG_DEFAULT_RETRY_MS;

    if (code == TG_QUEUE_FULL)
        tg_refuse(refusal, code, TG_SCOPE_MODEL, "queue_depth", "the queue of model %s is full (%ld calls)",
                  model->name, model->queue.length);
    else
        tg_refuse(refusal, code, TG_SCOPE_MODEL, "queue_timeout",
                  "model %s had no free slot within its queue_timeout", model->name);
    refusal->queue_position = position;
    refusal->expected_wait_ms = 1 + duration_ms * position / MAX(model->running_count, 1);
    refusal->retry_after_ms = MAX(refusal->expected_wait_ms, RETRY_MIN_MS);
}
