/* The records that admission writes to the ledger and restores from it. Times are milliseconds since 1970. */
#pragma once

#include "include/tollgate/protocol.h"
#include "lib/policy/cost.h"

#include <stddef.h>
#include <stdint.h>

/* The identifiers of a call. Any but `call` and `tenant` may be NULL. */
#define TG_LABEL_COUNT 10
union tg_labels {
    struct {
        const char *call, *tenant, *key_id, *model, *requested_model, *type, *session, *task, *parent, *trace;
    };
    const char *all[TG_LABEL_COUNT];
};

/* Copy a struct of `size` bytes that starts with `labels`, and its strings, into one allocation for g_free.
 */
void *tg_copy_with_labels(const union tg_labels *labels, size_t size);

enum tg_entry_kind : int64_t {
    TG_ENTRY_CHARGE,     /* the usage of a call */
    TG_ENTRY_GRANT,      /* tokens from the compensation whose id is `labels.call` */
    TG_ENTRY_REFUND,     /* the same, for a refund */
    TG_ENTRY_PERIOD_END, /* no amounts: records the `period_end` of a truncated period */
    TG_ENTRY_UNKNOWN,    /* only read: the row is corrupt, or from a newer build */
};

#define TG_PERIOD_END_CALL "(calendar)" /* `labels.call` of a TG_ENTRY_PERIOD_END */

struct tg_ledger_entry {
    union tg_labels labels;
    int64_t at, admitted_at, period_start, period_end;
    struct tg_tokens tokens;
    struct tg_weights weights;
    int64_t cost;    /* weighted tokens, debited from the token rates */
    int64_t charged; /* debited from the quota */
    int64_t granted; /* credited to the quota */
    enum tg_entry_kind kind;
    int64_t outcome;     /* enum tg_outcome, for a TG_ENTRY_CHARGE */
    int64_t correction;  /* 1 if the tokens and amounts are differences from earlier entries of `call` */
    int64_t provisional; /* 1 if a later settle may correct it */
    int64_t estimated, lowered, depth;
    int64_t attempt_group, digest; /* hashes of the idempotency key and of the request; 0 if none */
    int64_t attempt;               /* from 1 within `attempt_group`; 0 if none */
    int64_t origin;                /* read from a fleet: a nonzero id of the host; otherwise 0 */
};

static inline bool tg_entry_is_call(const struct tg_ledger_entry *entry)
{
    return entry->kind == TG_ENTRY_CHARGE;
}

/* Whether `entry` may be related to other entries: as a correction, a sub-call or a retry. */
static inline bool tg_entry_is_linked(const struct tg_ledger_entry *entry)
{
    return entry->provisional || entry->correction || entry->labels.parent ||
           entry->attempt > (entry->outcome == TG_COMPLETED);
}

/* `at`, or `admitted_at` if the clock was set back in between. */
static inline int64_t tg_entry_get_latest_time(const struct tg_ledger_entry *entry)
{
    return entry->at > entry->admitted_at ? entry->at : entry->admitted_at;
}

/* Add `sign` times the tokens, `cost` and `charged` of `other` to `entry`. */
void tg_entry_add(struct tg_ledger_entry *entry, const struct tg_ledger_entry *other, int sign);

/* A tenant's usage in one quota period. */
struct tg_balance {
    int64_t start, end;
    int64_t first_at; /* the earliest `admitted_at` of its entries; 0 if it has none */
    int64_t used, granted;
};

/* Add `other`, which has the same `start`, to `balance`. The earlier `end` is kept. */
void tg_balance_add(struct tg_balance *balance, const struct tg_balance *other);

static inline struct tg_balance tg_entry_to_balance(const struct tg_ledger_entry *entry)
{
    return (struct tg_balance){entry->period_start, entry->period_end, entry->admitted_at, entry->charged,
                               entry->granted};
}

/* The values are stored in the table `marks`. */
enum tg_checkpoint_kind {
    TG_CHECKPOINT_TENANT = TG_SCOPE_TENANT, /* the level of a token bucket, as are the next two */
    TG_CHECKPOINT_MODEL = TG_SCOPE_MODEL,
    TG_CHECKPOINT_HOST = TG_SCOPE_GLOBAL,
    TG_CHECKPOINT_BUDGET, /* the usage and limits of a session or a task */
    TG_CHECKPOINT_RETRY_GROUP,
};

/* Limiter state that must survive a crash. It supersedes earlier checkpoints with the same kind and name. */
#define TG_CHECKPOINT_VALUE_COUNT 5
struct tg_checkpoint {
    int64_t kind;
    int64_t at, expires;
    int64_t values[TG_CHECKPOINT_VALUE_COUNT];
    char name[TG_ID_MAX + 1];
};

#define TG_DROPPED_CODE "dropped" /* the stored `code` of packets that the kernel dropped */

/* Refusals to add to the per-minute counts. */
struct tg_refusal_count {
    const char *tenant, *model; /* NULL if not in the policy */
    enum tg_code code;          /* TG_OK for packets that the kernel dropped */
    enum tg_scope scope;
    const char *dimension;
    bool observed;
    int64_t at, cost;
    int64_t extra_count; /* the number of refusals, minus 1 */
};
