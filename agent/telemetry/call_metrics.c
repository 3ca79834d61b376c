#include "agent/telemetry/call_metrics.h"

#include "agent/admission/call.h"

#define TASK_IDLE_TIMEOUT (300 * TG_SECOND)
#define OTHER_TYPE "other"

struct task {
    struct tg_lru_entry lru;
    struct tg_histogram *subcalls;
    int64_t calls;
};

static void on_task_evicted(void *record)
{
    struct task *task = record;

    tg_histogram_add(task->subcalls, &tg_count_bounds, task->calls - 1);
    g_free(task);
}

static void count_in_task(struct tg_call_metrics *metrics, const struct tg_call *call, tg_time now)
{
    struct task *task = tg_lru_table_acquire(&metrics->tasks, call->budgets[TG_TASK_BUDGET].id, now);

    task->subcalls = &metrics->subcalls;
    task->lru.owner = call->account;
    task->calls++;
    tg_lru_table_release(&metrics->tasks, &task->lru, now);
}

struct tg_model_metrics *tg_call_metrics_find_model(const struct tg_call_metrics *metrics,
                                                    const struct tg_model *model)
{
    return g_hash_table_lookup(metrics->models, model);
}

static struct tg_model_metrics *get_or_add_model(struct tg_call_metrics *metrics, const struct tg_call *call)
{
    struct tg_model_metrics *model = tg_call_metrics_find_model(metrics, call->reservation.model);

    if (!model) {
        model = g_new0(struct tg_model_metrics, 1);
        model->types = g_ptr_array_new_with_free_func(g_free);
        g_hash_table_insert(metrics->models, call->reservation.model, model);
    }
    return model;
}

static void free_model(void *model)
{
    g_ptr_array_unref(((struct tg_model_metrics *)model)->types);
    g_free(model);
}

static struct tg_type_metrics *find_type(const struct tg_model_metrics *model, const char *name)
{
    for (guint i = 0; i < model->types->len; i++)
        if (strcmp(((struct tg_type_metrics *)model->types->pdata[i])->name, name) == 0)
            return model->types->pdata[i];
    return NULL;
}

/* Clients choose `name`, so only types known to the policy or the gateway become labels. */
static struct tg_type_metrics *get_or_add_type(const struct tg_policy *policy, struct tg_model_metrics *model,
                                               const char *name)
{
    struct tg_type_metrics *type = find_type(model, name);

    if (type)
        return type;
    if (model->types->len >= TG_TYPES_MAX || (strcmp(name, "chat") != 0 && strcmp(name, "embedding") != 0 &&
                                              !tg_policy_find(policy, TG_TYPE, name)))
        name = OTHER_TYPE;
    type = find_type(model, name);
    if (!type) {
        size_t size = strlen(name) + 1;

        type = g_malloc0(sizeof(*type) + size);
        memcpy(type->name, name, size);
        g_ptr_array_add(model->types, type);
    }
    return type;
}

static void count_queue_wait(struct tg_call_metrics *metrics, const struct tg_call *call, tg_time now)
{
    tg_histogram_add(&get_or_add_model(metrics, call)->queue_wait, &tg_time_bounds,
                     call->queued_at ? now - call->queued_at : 0);
}

/* These are known only for a call that this process admitted. */
static void count_duration_and_estimate(struct tg_model_metrics *model, const struct tg_call_event *event)
{
    const struct tg_call *call = event->call;
    const struct tg_ledger_entry *total = event->total;

    if (!total->provisional)
        tg_histogram_add(&model->duration, &tg_time_bounds, event->now.mono - call->started_at);
    if (call->reserved_input > 0 && total->tokens.input && !total->estimated)
        tg_histogram_add(&model->estimate, &tg_ratio_bounds,
                         call->reserved_input * tg_ratio_bounds.unit / total->tokens.input);
}

static void count_charge(struct tg_call_metrics *metrics, const struct tg_call_event *event)
{
    const struct tg_call *call = event->call;
    const struct tg_ledger_entry *total = event->total;
    struct tg_model_metrics *model = get_or_add_model(metrics, call);
    struct tg_type_metrics *type = get_or_add_type(metrics->policy, model, call->labels.type);

    model->outcomes[total->outcome]++;
    model->estimated += total->estimated;
    tg_histogram_add(&type->input, &tg_token_bounds, total->tokens.input);
    tg_histogram_add(&type->output, &tg_token_bounds, total->tokens.output);
    tg_histogram_add(&type->cost, &tg_token_bounds, total->cost);
    if (call->first_token_ms != TG_UNSET)
        tg_histogram_add(&model->first_token, &tg_time_bounds, call->first_token_ms * TG_MILLISECOND);
    if (call->started_at)
        count_duration_and_estimate(model, event);
    if (call->labels.task || call->depth)
        tg_histogram_add(&metrics->depth, &tg_count_bounds, call->depth);
    if (call->labels.task)
        count_in_task(metrics, call, event->now.mono);
}

static void count_refusal(struct tg_call_metrics *metrics, const struct tg_call_event *event)
{
    const struct tg_call *call = event->call;
    enum tg_code code = event->refusal->code;

    tg_histogram_add(&metrics->refused_cost[code][call->account->observed], &tg_token_bounds,
                     call->reservation.cost);
    if (code == TG_QUEUE_TIMEOUT)
        count_queue_wait(metrics, call, event->now.mono);
}

static void handle_event(void *metrics, const struct tg_call_event *event)
{
    if (event->type == TG_EVENT_CALL_STARTED) {
        count_queue_wait(metrics, event->call, event->now.mono);
    } else if (event->type == TG_EVENT_CALL_REFUSED) {
        count_refusal(metrics, event);
    } else if (event->type == TG_EVENT_CALL_CHARGED) {
        if (!event->total->correction)
            count_charge(metrics, event);
    }
}

struct tg_call_metrics *tg_call_metrics_new(struct tg_admission *admission, const struct tg_policy *policy)
{
    struct tg_call_metrics *metrics = g_new0(struct tg_call_metrics, 1);

    metrics->watcher = (struct tg_call_observer){handle_event, .context = metrics};
    metrics->admission = admission;
    metrics->policy = policy;
    metrics->models = g_hash_table_new_full(NULL, NULL, NULL, free_model);
    tg_lru_table_init(&metrics->tasks, sizeof(struct task), TG_TASKS_MAX, on_task_evicted);
    metrics->tasks.ttl = TASK_IDLE_TIMEOUT;
    tg_admission_add_observer(admission, &metrics->watcher);
    return metrics;
}

void tg_call_metrics_free(struct tg_call_metrics *metrics)
{
    tg_admission_remove_observer(metrics->admission, &metrics->watcher);
    tg_lru_table_clear(&metrics->tasks);
    g_hash_table_unref(metrics->models);
    g_free(metrics);
}

void tg_call_metrics_expire_tasks(struct tg_call_metrics *metrics, tg_time now)
{
    tg_lru_table_expire(&metrics->tasks, now);
}
