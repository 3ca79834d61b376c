#include "agent/admission/quota/limiter.h"

static const char *const scope_labels[] = {
    [TG_SCOPE_TENANT] = "tenant", [TG_SCOPE_MODEL] = "model", [TG_SCOPE_GLOBAL] = "host"};

void tg_limiter_init(struct tg_limiter *limiter, enum tg_scope scope, const char *name)
{
    *limiter = (struct tg_limiter){scope, name, TG_TOKEN_BUCKET_INIT, TG_TOKEN_BUCKET_INIT,
                                   .max_in_flight = TG_UNSET};
    if (scope != TG_SCOPE_TENANT)
        limiter->shares = g_new0(struct tg_limiter_shares, 1);
}

void tg_limiter_clear(struct tg_limiter *limiter)
{
    if (!limiter->shares)
        return;
    tg_fair_share_clear(&limiter->shares->requests);
    tg_fair_share_clear(&limiter->shares->tokens);
    tg_fair_share_clear(&limiter->shares->in_flight);
    g_free(limiter->shares);
}

bool tg_limiter_configure(struct tg_limiter *limiter, const struct tg_policy_object *object,
                          const struct tg_policy_object *plan, tg_time now)
{
    limiter->max_in_flight = tg_object_get_effective(object, plan, TG_F_MAX_IN_FLIGHT)->number;
    tg_bucket_configure(&limiter->requests, tg_object_get_effective(object, plan, TG_F_REQUEST_RATE),
                        tg_object_get_effective(object, plan, TG_F_REQUEST_BURST), now);
    return tg_bucket_configure(&limiter->tokens, tg_object_get_effective(object, plan, TG_F_TOKEN_RATE),
                               tg_object_get_effective(object, plan, TG_F_TOKEN_BURST), now);
}

bool tg_limiter_check_nonzero(const struct tg_limiter *limiter, struct tg_refusal *refusal)
{
    enum tg_field zero_field;

    if (tg_bucket_has_zero_limit(&limiter->requests))
        zero_field = limiter->requests.rate ? TG_F_REQUEST_BURST : TG_F_REQUEST_RATE;
    else if (tg_bucket_has_zero_limit(&limiter->tokens))
        zero_field = limiter->tokens.rate ? TG_F_TOKEN_BURST : TG_F_TOKEN_RATE;
    else if (limiter->max_in_flight == 0)
        zero_field = TG_F_MAX_IN_FLIGHT;
    else
        return true;
    tg_refuse(refusal, TG_RATE_LIMITED, limiter->scope, tg_fields[zero_field].name, "the %s's %s is 0",
              scope_labels[limiter->scope], tg_fields[zero_field].name);
    refusal->suggestion = "contact_the_operator";
    return false;
}

static void check_bucket(const struct tg_limiter *limiter, struct tg_token_bucket *bucket,
                         enum tg_field field, int64_t amount, const char *suggestion, tg_time now,
                         struct tg_refusal *refusal)
{
    int64_t wait_ms = tg_bucket_get_wait_ms(bucket, MIN(amount, bucket->burst), now);

    if (wait_ms <= refusal->retry_after_ms)
        return;
    tg_refuse(refusal, TG_RATE_LIMITED, limiter->scope, tg_fields[field].name,
              "the %s's %s is exceeded: requested %ld, available %ld", scope_labels[limiter->scope],
              tg_fields[field].name, amount, MAX(bucket->level, 0));
    refusal->retry_after_ms = wait_ms;
    refusal->suggestion = suggestion;
}

void tg_limiter_check_rates(struct tg_limiter *limiter, int64_t cost, tg_time now, struct tg_refusal *refusal)
{
    check_bucket(limiter, &limiter->requests, TG_F_REQUEST_RATE, 1, "reduce_request_rate", now, refusal);
    check_bucket(limiter, &limiter->tokens, TG_F_TOKEN_RATE, cost, "reduce_concurrency_or_context_length",
                 now, refusal);
}

void tg_limiter_check_in_flight(const struct tg_limiter *limiter, struct tg_refusal *refusal)
{
    if (limiter->max_in_flight == TG_UNSET || limiter->in_flight < limiter->max_in_flight ||
        refusal->retry_after_ms >= TG_DEFAULT_RETRY_MS)
        return;
    tg_refuse(refusal, TG_RATE_LIMITED, limiter->scope, tg_fields[TG_F_MAX_IN_FLIGHT].name,
              "the %s's max_in_flight of %ld calls is reached", scope_labels[limiter->scope],
              limiter->max_in_flight);
    refusal->retry_after_ms = TG_DEFAULT_RETRY_MS;
    refusal->suggestion = "reduce_concurrency";
}

bool tg_limiter_make_checkpoint(struct tg_limiter *limiter, struct tg_now now,
                                struct tg_checkpoint *checkpoint)
{
    struct tg_token_bucket *tokens = &limiter->tokens;
    int64_t level = tg_bucket_get_settled_level(tokens, now.mono);
    int64_t full_ms = tg_bucket_get_wait_ms(tokens, tokens->burst - tokens->held, now.mono);

    if (level >= 0 && full_ms <= 1000 && limiter->checkpoint_expires_at <= now.mono)
        return false;
    limiter->checkpoint_expires_at = now.mono + full_ms * TG_MILLISECOND;
    *checkpoint =
        (struct tg_checkpoint){limiter->scope, now.wall_ms, now.wall_ms + full_ms, .values = {level}};
    g_strlcpy(checkpoint->name, limiter->name, sizeof(checkpoint->name));
    return true;
}

void tg_limiter_restore(struct tg_limiter *limiter, const struct tg_checkpoint *checkpoint, struct tg_now now)
{
    struct tg_token_bucket *tokens = &limiter->tokens;
    int64_t at = MIN(checkpoint->at, now.wall_ms); /* the clock may have been set back */
    int64_t remaining_ms = checkpoint->expires - checkpoint->at - (now.wall_ms - at);

    if (!tg_bucket_is_limited(tokens))
        return;
    tokens->level = remaining_ms > 0 ? MIN(checkpoint->values[0], tokens->burst) : tokens->burst;
    tokens->fraction = 0;
    tokens->refilled_at = now.mono - (now.wall_ms - at) * TG_MILLISECOND;
    limiter->checkpoint_expires_at = now.mono + MAX(remaining_ms, 0) * TG_MILLISECOND;
}
