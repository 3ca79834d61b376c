#include "agent/metering/account_json.h"

static void write_bucket(GString *out, const char *key, struct tg_token_bucket *bucket, tg_time now)
{
    if (!tg_bucket_is_limited(bucket)) {
        tg_json_string(out, key, NULL);
        return;
    }
    tg_json_open(out, key, '{');
    tg_json_int(out, "burst", bucket->burst);
    tg_json_int(out, "available", tg_bucket_refill(bucket, now));
    tg_json_close(out, '}');
}

void tg_limiter_write_json(GString *out, struct tg_limiter *limiter, tg_time now)
{
    tg_json_int(out, "in_flight", limiter->in_flight);
    write_bucket(out, "requests", &limiter->requests, now);
    write_bucket(out, "tokens", &limiter->tokens, now);
}

static void write_quota(GString *out, struct tg_account *account, int64_t wall_ms, bool stale)
{
    const struct tg_period *period = tg_account_get_period(account, wall_ms);
    int64_t quota = tg_account_get_effective_quota(account, period),
            held = period->held + period->remote.held;

    tg_json_open(out, "quota", '{');
    tg_json_limit(out, "limit", tg_account_get_field(account, TG_F_QUOTA)->number);
    tg_json_int(out, "granted", tg_account_get_granted(account, period));
    tg_json_int(out, "used", period->balance.used - period->remote.unreported);
    tg_json_int(out, "held", held);
    if (period->remote.unreported)
        tg_json_int(out, "unreported", period->remote.unreported);
    tg_json_limit(out, "remaining",
                  quota == TG_UNSET ? TG_UNSET : MAX(quota - period->balance.used - held, 0));
    tg_json_flag_if(out, "stale", stale);
    tg_json_int(out, "started_at", period->balance.start);
    tg_json_int(out, "resets_at", period->balance.end);
    tg_json_close(out, '}');
}

void tg_account_write_json(GString *out, struct tg_admission *admission, const struct tg_fleet *fleet,
                           struct tg_account *account)
{
    struct tg_now now = tg_now();
    struct tg_rate_scale scale = tg_admission_get_rate_scale(admission, account, now);

    tg_json_string(out, "name", account->name);
    tg_json_string(out, "mode",
                   account->observed ? tg_mode_names[TG_OBSERVE]
                                     : tg_account_get_field(account, TG_F_MODE)->text);
    tg_json_double(out, "share", scale.factor);
    tg_json_string(out, "share_reason", scale.reason);
    tg_json_int(out, "debt", scale.debt);
    tg_limiter_write_json(out, &account->limiter, now.mono);
    write_quota(out, account, now.wall_ms, fleet && !tg_fleet_status(fleet).connected);
}
