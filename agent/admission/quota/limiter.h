/* The request rate, token rate and concurrency limit of one scope: a tenant, a model or the host. */
#pragma once

#include "agent/admission/quota/fair_share.h"
#include "agent/admission/quota/token_bucket.h"
#include "agent/admission/request.h"
#include "lib/policy/object.h"

struct tg_limiter_shares {
    struct tg_fair_share requests, tokens, in_flight;
};

struct tg_limiter {
    enum tg_scope scope;
    const char *name;
    struct tg_token_bucket requests, tokens;
    int64_t in_flight, max_in_flight;
    tg_time checkpoint_expires_at;    /* of the last checkpoint of `tokens` */
    struct tg_limiter_shares *shares; /* NULL for a tenant */
};

void tg_limiter_init(struct tg_limiter *limiter, enum tg_scope scope, const char *name);
void tg_limiter_clear(struct tg_limiter *limiter);

/* Load the limits of `object` and `plan` (either may be NULL). Returns whether those of `tokens` changed. */
bool tg_limiter_configure(struct tg_limiter *limiter, const struct tg_policy_object *object,
                          const struct tg_policy_object *plan, tg_time now);

/* Returns false, with `refusal`, if a limit is zero. */
bool tg_limiter_check_nonzero(const struct tg_limiter *limiter, struct tg_refusal *refusal);

/* These overwrite `refusal` if this limiter's wait is longer than the one that it has. */
void tg_limiter_check_rates(struct tg_limiter *limiter, int64_t cost, tg_time now,
                            struct tg_refusal *refusal);
void tg_limiter_check_in_flight(const struct tg_limiter *limiter, struct tg_refusal *refusal);

/* Fill `checkpoint` with the token bucket's level. Returns false if the bucket is full within a second,
 * and so needs none. */
bool tg_limiter_make_checkpoint(struct tg_limiter *limiter, struct tg_now now,
                                struct tg_checkpoint *checkpoint);
void tg_limiter_restore(struct tg_limiter *limiter, const struct tg_checkpoint *checkpoint,
                        struct tg_now now);
