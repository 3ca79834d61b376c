#include "agent/admission/call_events.h"

#include "agent/admission/internal.h"
#include "agent/admission/registry.h"

void tg_admission_add_observer(struct tg_admission *admission, struct tg_call_observer *observer)
{
    observer->next = admission->observers;
    admission->observers = observer;
}

void tg_admission_remove_observer(struct tg_admission *admission, struct tg_call_observer *observer)
{
    struct tg_call_observer **link = &admission->observers;

    while (*link != observer)
        link = &(*link)->next;
    *link = observer->next;
}

void tg_admission_notify(const struct tg_admission *admission, struct tg_call_event event)
{
    for (const struct tg_call_observer *observer = admission->observers; observer; observer = observer->next)
        observer->handle_event(observer->context, &event);
}

void tg_admission_checkpoint_limiter(struct tg_admission *admission, struct tg_limiter *limiter,
                                     struct tg_now now)
{
    struct tg_checkpoint checkpoint;

    if (tg_limiter_make_checkpoint(limiter, now, &checkpoint))
        tg_admission_notify(admission,
                            (struct tg_call_event){TG_EVENT_CHECKPOINT, .checkpoint = &checkpoint});
}

void tg_admission_notify_rate_scale(struct tg_admission *admission, struct tg_account *account,
                                    struct tg_now now)
{
    struct tg_rate_scale rate_scale = tg_admission_get_rate_scale(admission, account, now);

    if (rate_scale.reason)
        tg_admission_notify(admission, (struct tg_call_event){TG_EVENT_RATE_SCALE, .account = account,
                                                              .rate_scale = &rate_scale});
}

void tg_admission_count_refusal(struct tg_admission *admission, struct tg_account *account,
                                const struct tg_model *model, const struct tg_refusal *refusal, int64_t cost,
                                struct tg_now now)
{
    struct tg_refusal_count refusal_count = {
        .tenant = account ? account->name : NULL,
        .model = model ? model->name : NULL,
        .code = refusal->code,
        .scope = refusal->scope,
        .dimension = refusal->dimension,
        .observed = account && account->observed,
        .at = now.wall_ms,
        .cost = cost,
    };
    bool storm_exempt = refusal->code == TG_UNAVAILABLE || refusal->code == TG_DUPLICATE_COMPLETED;

    tg_admission_notify(admission,
                        (struct tg_call_event){TG_EVENT_REFUSAL_COUNT, .refusal_count = &refusal_count});
    admission->stats.refused[refusal->code] += !refusal_count.observed;
    if (!account)
        return;
    tg_account_count_limit_hit(account, refusal);
    if (!refusal_count.observed && !storm_exempt &&
        tg_retry_storm_record_refusal(&account->retry_storm, refusal->retry_after_ms, now.mono))
        tg_admission_notify_rate_scale(admission, account, now);
}
