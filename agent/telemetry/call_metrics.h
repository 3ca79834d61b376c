/* Histograms and counters of calls, fed by admission's events: latency, tokens, task depth and refusals. */
#pragma once

#include "agent/admission/admission.h"
#include "agent/admission/call_events.h"
#include "agent/runtime/lru_table.h"
#include "agent/telemetry/histogram.h"

#define TG_TYPES_MAX 16 /* distinct `type` labels for each model; further types are "other" */
#define TG_TASKS_MAX 32768

struct tg_type_metrics {
    struct tg_histogram input, output, cost;
    char name[];
};

struct tg_model_metrics {
    struct tg_histogram queue_wait, duration, first_token, estimate;
    uint64_t outcomes[TG_OUTCOMES];
    uint64_t estimated;
    GPtrArray *types; /* of struct tg_type_metrics */
};

struct tg_call_metrics {
    struct tg_call_observer watcher;
    struct tg_admission *admission;
    const struct tg_policy *policy;
    GHashTable *models;
    struct tg_lru_table tasks;
    struct tg_histogram subcalls, depth;
    struct tg_histogram refused_cost[TG_CODES][2]; /* the second index is 1 in observe mode */
};

/* Observes `admission` until freed. */
struct tg_call_metrics *tg_call_metrics_new(struct tg_admission *admission, const struct tg_policy *policy);
void tg_call_metrics_free(struct tg_call_metrics *metrics);

/* NULL if `model` has had no call. A NULL `model` selects the calls whose model the policy does not define.
 */
struct tg_model_metrics *tg_call_metrics_find_model(const struct tg_call_metrics *metrics,
                                                    const struct tg_model *model);

/* Add the tasks that have been idle for five minutes to `subcalls`, and evict them. */
void tg_call_metrics_expire_tasks(struct tg_call_metrics *metrics, tg_time now);
