/* One model's limits, queue and counters. It outlives the model's removal from the policy. */
#pragma once

#include "agent/admission/adaptive_concurrency.h"
#include "agent/admission/fair_queue.h"
#include "agent/admission/quota/limiter.h"
#include "agent/runtime/holder_table.h"

struct tg_model {
    struct tg_policy_object *object; /* NULL once it is removed */
    struct tg_limiter limiter;
    struct tg_fair_queue queue;
    struct tg_holder_table queued_calls; /* by account */
    struct tg_adaptive_concurrency concurrency;
    int64_t running_count, resident_tokens;
    uint64_t settled_calls, settled_cost, refused_calls; /* since the agent started */
    uint64_t failed_calls;                               /* likewise, with those interrupted */
    double mean_duration_ms;                             /* exponential moving average */
    char name[];
};

struct tg_model *tg_model_new(const char *name);
void tg_model_free(struct tg_model *model);

/* Reference `object` (NULL if removed). Returns whether the token bucket's limits changed. */
bool tg_model_configure(struct tg_model *model, struct tg_policy_object *object, tg_time now);

/* Whether a call of `context_tokens` could start now, ignoring the queue. */
bool tg_model_has_capacity(const struct tg_model *model, int64_t context_tokens);

void tg_model_record_duration(struct tg_model *model, tg_time duration);

/* Fill `refusal` with TG_QUEUE_FULL or TG_QUEUE_TIMEOUT for a call at `position` in the queue. */
void tg_model_refuse(const struct tg_model *model, enum tg_code code, int64_t position,
                     struct tg_refusal *refusal);
