#include "agent/admission/precheck.h"

#include "agent/admission/internal.h"
#include "agent/admission/lease/lease_check.h"
#include "agent/admission/routing.h"

struct tg_account *tg_admission_find_tenant(struct tg_admission *admission, const struct tg_request *request)
{
    const char *name = request->labels.tenant;
    const struct tg_policy_object *matched =
        !name && request->client ? tg_policy_match_tenant(admission->policy, &request->client->address)
                                 : NULL;
    struct tg_account *account = tg_admission_find_account(admission, matched ? matched->name : name);

    if (!account || !account->tenant ||
        (matched && !tg_account_get_field(account, TG_F_ALLOW_KEYLESS)->number))
        return NULL;
    return account;
}

void tg_admission_record_connection_refusal(struct tg_admission *admission, struct tg_account *account,
                                            const struct tg_refusal *refusal, struct tg_now now)
{
    admission->stats.refused[refusal->code]++;
    if (tg_retry_storm_record_refusal(&account->retry_storm, refusal->retry_after_ms, now.mono))
        tg_admission_notify_rate_scale(admission, account, now);
}

static bool check_quota(struct tg_admission *admission, const struct tg_call *call, struct tg_now now,
                        struct tg_refusal *refusal)
{
    const struct tg_period *period = tg_account_get_period(call->account, now.wall_ms);
    int64_t quota = tg_account_get_effective_quota(call->account, period);

    /* A repeat of a known idempotency key may be served from its stored response. */
    if (quota == TG_UNSET || period->balance.used < quota ||
        (call->group_id && tg_lru_table_find(&admission->idempotency.groups, call->group_id, now.mono)))
        return true;
    tg_refuse(refusal, TG_QUOTA_EXCEEDED, TG_SCOPE_TENANT, "quota",
              "the tenant's quota has 0 tokens left, too few for this call");
    if (tg_account_get_field(call->account, TG_F_QUOTA)->number > 0)
        refusal->retry_after_ms = period->balance.end - now.wall_ms;
    /* Another host may have granted more. Only a reserve can wait for the fleet's reply. */
    return admission->leases &&
           tg_lease_check_call(admission->leases, call, now, refusal) != TG_LEASE_REFUSED;
}

void tg_admission_precheck(struct tg_admission *admission, struct tg_account *account,
                           const struct tg_request *request, struct tg_now now,
                           struct tg_admission_result *result)
{
    if (account->observed)
        return;

    struct tg_call *call = tg_call_new(admission, account, &(struct tg_call_id){}, request);
    struct tg_refusal refusal = {};

    if (!tg_check_tenant_active(admission, account, &refusal) ||
        !tg_limiter_check_nonzero(&account->limiter, &refusal) ||
        !tg_limiter_check_nonzero(&admission->host, &refusal) ||
        !check_quota(admission, call, now, &refusal)) {
        result->refusal = refusal;
        tg_admission_count_refusal(admission, account, NULL, &refusal, 0, now);
        tg_admission_notify(admission,
                            (struct tg_call_event){TG_EVENT_CALL_REFUSED, call, now, .refusal = &refusal});
        tg_call_fill_result(admission, call, now.mono, result);
    }
    tg_call_free(admission, call);
}
