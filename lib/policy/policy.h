/*
 * The policy, and changes to it. A change is validated against the whole policy and applied atomically, in
 * time proportional to its size; only an edit of a plan visits every tenant. Not thread-safe.
 */
#pragma once

#include "lib/base/address.h"
#include "lib/policy/object.h"

#define TG_TENANTS_MAX 1000000
#define TG_OBJECTS_MAX 10000 /* plans, models or types */

struct tg_policy;

struct tg_edit {
    enum tg_object_kind kind;
    const char *name;
    struct tg_policy_object *before, *after; /* NULL where the object does not exist */
};

/* At most one edit for each object. */
struct tg_change {
    GArray /* of struct tg_edit */ *edits;
    GHashTable *names[TG_KIND_COUNT];
};

struct tg_change *tg_change_new(void);
void tg_change_free(struct tg_change *change);

typedef struct tg_change tg_change;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_change, tg_change_free)

static inline struct tg_edit *tg_change_get_edit(const struct tg_change *change, guint index)
{
    return &g_array_index(change->edits, struct tg_edit, index);
}

/* Append an edit without validation, taking a reference to each object. At most one of them may be NULL. */
void tg_change_add(struct tg_change *change, struct tg_policy_object *before, struct tg_policy_object *after);

/* Add an edit that creates or replaces `object`. Fails if `change` already names it, or is too large. */
[[nodiscard]] int tg_change_put(struct tg_change *change, struct tg_policy_object *object,
                                struct tg_error *err);

/* Add an edit that removes `object`. The host and the tenant `default` only have their fields unset. */
void tg_change_remove(struct tg_change *change, struct tg_policy_object *object);

/* Add an edit that removes each object of `policy` that `change` does not name. */
void tg_change_prune(struct tg_change *change, const struct tg_policy *policy);

/* Whether `object` is the host or the tenant `default`, which cannot be removed. */
bool tg_policy_is_permanent(const struct tg_policy_object *object);

/* Create a policy with an empty host and the tenant `default`. It accepts `max_tenants` other tenants. */
struct tg_policy *tg_policy_new(uint32_t max_tenants);
void tg_policy_free(struct tg_policy *policy);

/* Apply `change`; on failure `policy` is unchanged. Sets each edit's `before`, and removes no-op edits. */
[[nodiscard]] int tg_policy_apply(struct tg_policy *policy, struct tg_change *change, struct tg_error *err);

/* Undo `change`, which must be the last one applied. */
void tg_policy_revert(struct tg_policy *policy, const struct tg_change *change);

/* Reapply `change`, without validation, after tg_policy_revert(). */
void tg_policy_redo(struct tg_policy *policy, const struct tg_change *change);

/* Lookups return a borrowed reference, or NULL if there is no such object. */
struct tg_policy_object *tg_policy_find(const struct tg_policy *policy, enum tg_object_kind kind,
                                        const char *name);
struct tg_policy_object *tg_policy_get_host(const struct tg_policy *policy);
struct tg_policy_object *tg_policy_get_plan(const struct tg_policy *policy,
                                            const struct tg_policy_object *tenant);

/* The model with this name or alias. */
struct tg_policy_object *tg_policy_find_model(const struct tg_policy *policy, const char *name);

/* The tenant with the longest prefix that contains `address`. */
struct tg_policy_object *tg_policy_match_tenant(const struct tg_policy *policy,
                                                const struct in6_addr *address);

uint32_t tg_policy_count(const struct tg_policy *policy, enum tg_object_kind kind);

/* Each list function returns an array that owns references; the caller frees it. This one is unordered. */
GPtrArray *tg_policy_list(const struct tg_policy *policy, enum tg_object_kind kind);

/* Sort `objects` by name. */
void tg_policy_sort(GPtrArray *objects);

/* All objects, sorted by kind and then by name. */
GPtrArray *tg_policy_list_all(const struct tg_policy *policy);

/* The tenants that the applied `change` created or modified, directly or through their plans. */
GPtrArray *tg_policy_list_affected_tenants(const struct tg_policy *policy, const struct tg_change *change);
