#include "agent/admission/call_lookup.h"

#include "agent/admission/hold.h"
#include "agent/admission/internal.h"
#include "agent/admission/reserve.h"
#include "agent/admission/routing.h"

#define ORPHAN_ACCOUNTS_MAX 65536 /* created by settles for removed tenants that had no usage */

static void find_call(struct tg_admission *admission, struct tg_account *account, const char *call,
                      struct tg_call_lookup *lookup)
{
    lookup->account = account;
    lookup->id = tg_admission_hash_name(admission, account->name, TG_HASH_CALL, call);
    lookup->call = tg_call_find(admission, &lookup->id);
    lookup->charged = lookup->call ? NULL : tg_dedup_cache_find(&admission->dedup_cache, &lookup->id);
}

bool tg_call_lookup_init(struct tg_admission *admission, const struct tg_request *request, struct tg_now now,
                         struct tg_call_lookup *lookup, struct tg_admission_result *result)
{
    const char *name = request->labels.tenant;
    struct tg_account *account = tg_admission_find_account(admission, name);
    bool admitted = request->admitted_at != TG_UNSET;

    if (!account && name && admitted &&
        g_hash_table_size(admission->accounts) <
            tg_policy_count(admission->policy, TG_TENANT) + ORPHAN_ACCOUNTS_MAX)
        account = tg_admission_ensure_account(admission, name);
    if (account) {
        find_call(admission, account, request->labels.call, lookup);
        if (account->tenant || admitted || lookup->call || lookup->charged)
            return true;
    }
    account = tg_admission_identify(admission, request, now, result);
    if (!account)
        return false;
    find_call(admission, account, request->labels.call, lookup);
    return true;
}

/* Recreate a call from its provisional entries. */
static struct tg_call *reopen_call(struct tg_admission *admission, const struct tg_call_lookup *lookup,
                                   const struct tg_request *request)
{
    const struct tg_ledger_entry *previous = lookup->charged->provisional;
    struct tg_request repeated = *request;

    repeated.labels = previous->labels;

    struct tg_call *call = tg_call_new(admission, lookup->account, &lookup->id, &repeated);

    call->previous = tg_copy_with_labels(&previous->labels, sizeof(*previous));
    call->tokens = previous->tokens;
    call->depth = previous->depth;
    call->admitted_at = previous->admitted_at;
    call->group_id = previous->attempt_group;
    call->attempt = previous->attempt;
    call->digest = previous->digest;
    call->paid = previous->cost;
    tg_call_price_as_requested(call, tg_admission_find_model(admission, previous->labels.model));
    call->reservation.weights = previous->weights;
    return call;
}

/* Create a call from `request` alone: a cost hint, or a call whose hold was lost in a restart. */
static struct tg_call *create_unknown_call(struct tg_admission *admission,
                                           const struct tg_call_lookup *lookup,
                                           const struct tg_request *request, struct tg_now now,
                                           struct tg_refusal *refusal)
{
    struct tg_model *model = tg_admission_resolve_model(admission, request->labels.model);
    bool admitted = request->admitted_at != TG_UNSET;
    struct tg_admission_result ignored;

    if (!model && request->labels.model && tg_policy_count(admission->policy, TG_MODEL) && !admitted &&
        !lookup->account->observed) {
        tg_refuse_unknown_model(refusal, request->labels.model);
        return NULL;
    }

    struct tg_call *call = tg_call_new(admission, lookup->account, &lookup->id, request);

    call->admitted_at = admitted && request->admitted_at < now.wall_ms + admission->dedup_window_ms
                            ? request->admitted_at
                            : now.wall_ms;
    if (call->admitted_at < now.wall_ms - admission->dedup_window_ms) {
        admission->stats.late_settles++;
        /* Reports may have declared the call's own period final, so the current one pays. */
        if (call->admitted_at < tg_account_get_period(call->account, now.wall_ms)->balance.start)
            call->admitted_at = now.wall_ms;
    }
    tg_call_join_retry_group(admission, call, now.mono, &ignored);
    tg_call_price_as_requested(call, model);
    return call;
}

struct tg_call *tg_call_restore_hold(struct tg_admission *admission, const struct tg_call_lookup *lookup,
                                     const struct tg_request *request, struct tg_now now,
                                     struct tg_refusal *refusal)
{
    struct tg_call *call = lookup->charged ? reopen_call(admission, lookup, request)
                                           : create_unknown_call(admission, lookup, request, now, refusal);

    if (call) {
        call->reservation.cost = 0;
        tg_call_acquire_hold(admission, call, now);
        tg_call_set_running(call, 0);
    }
    return call;
}

bool tg_call_needs_ledger_lookup(const struct tg_admission *admission, const struct tg_call_lookup *lookup,
                                 const struct tg_request *request, struct tg_now now,
                                 struct tg_admission_result *result)
{
    int64_t earliest =
        request->admitted_at == TG_UNSET ? now.wall_ms - admission->dedup_window_ms : request->admitted_at;

    result->labels.tenant = lookup->account->name;
    result->lookup_since = MIN(earliest, now.wall_ms);
    return !lookup->call && !lookup->charged && !request->ledger_searched &&
           (result->lookup_since < now.wall_ms - admission->dedup_window_ms ||
            (admission->dedup_cache.evicted_until &&
             admission->dedup_cache.evicted_until >= result->lookup_since));
}
