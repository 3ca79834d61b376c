/* The observer list, through which admission publishes everything that must be stored, sent or measured. */
#pragma once

#include "agent/admission/model.h"
#include "agent/admission/quota/account.h"

struct tg_admission;
struct tg_call;

enum tg_call_event_type {
    TG_EVENT_CALL_STARTED,   /* admitted, immediately or from the queue */
    TG_EVENT_CALL_REFUSED,   /* in observe mode the call starts anyway */
    TG_EVENT_CALL_CHARGED,   /* by a settle, or provisionally; a settle may then charge it again */
    TG_EVENT_CALL_CANCELLED, /* its hold or queue position was released at no charge */
    TG_EVENT_LEDGER_ENTRY,
    TG_EVENT_CHECKPOINT,
    TG_EVENT_REFUSAL_COUNT, /* also for a refusal that creates no call, as of an unknown key */
    TG_EVENT_RATE_SCALE,    /* the account's factor is below 1 */
};

/* Valid only during `handle_event`. */
struct tg_call_event {
    enum tg_call_event_type type;
    const struct tg_call *call; /* NULL unless the type is TG_EVENT_CALL_* */
    struct tg_now now;          /* likewise, else 0 */
    union {
        const struct tg_refusal *refusal;    /* TG_EVENT_CALL_REFUSED */
        const struct tg_ledger_entry *total; /* TG_EVENT_CALL_CHARGED: the sum of the call's entries */
        const struct tg_ledger_entry *entry;
        const struct tg_checkpoint *checkpoint;
        const struct tg_refusal_count *refusal_count;
        struct {
            const struct tg_account *account;
            const struct tg_rate_scale *rate_scale;
        };
    };
};

/* `handle_event` receives events of every type, and must not modify admission. */
struct tg_call_observer {
    void (*handle_event)(void *context, const struct tg_call_event *event);
    void *context;
    struct tg_call_observer *next; /* private */
};

/* `observer` must stay valid until it is removed or admission is freed. */
void tg_admission_add_observer(struct tg_admission *admission, struct tg_call_observer *observer);
void tg_admission_remove_observer(struct tg_admission *admission, struct tg_call_observer *observer);

void tg_admission_notify(const struct tg_admission *admission, struct tg_call_event event);

/* Each publishes its event only if there is something to report. */
void tg_admission_checkpoint_limiter(struct tg_admission *admission, struct tg_limiter *limiter,
                                     struct tg_now now);
void tg_admission_notify_rate_scale(struct tg_admission *admission, struct tg_account *account,
                                    struct tg_now now);

/* Count a refusal, including one that observe mode overrides. `account` and `model` may be NULL. */
void tg_admission_count_refusal(struct tg_admission *admission, struct tg_account *account,
                                const struct tg_model *model, const struct tg_refusal *refusal, int64_t cost,
                                struct tg_now now);
