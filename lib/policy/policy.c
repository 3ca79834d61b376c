#include "lib/policy/policy.h"

#include "lib/base/number.h"
#include "lib/policy/unique_index.h"

#include <errno.h>

struct tg_policy {
    GHashTable *objects[TG_KIND_COUNT];
    struct tg_policy_object *host;
    struct tg_unique_index *unique_index;
    uint32_t max_tenants;
};

static uint32_t get_max_count(enum tg_object_kind kind, uint32_t max_tenants)
{
    return kind == TG_TENANT ? max_tenants + 1 : TG_OBJECTS_MAX;
}

bool tg_policy_is_permanent(const struct tg_policy_object *object)
{
    return object->kind == TG_HOST ||
           (object->kind == TG_TENANT && strcmp(object->name, TG_DEFAULT_TENANT) == 0);
}

static struct tg_policy_object *new_empty_object(enum tg_object_kind kind, const char *name)
{
    struct tg_policy_object *object = NULL;
    struct tg_error err;

    return tg_object_new(kind, name, &object, &err) ? NULL : object;
}

static void clear_edit(void *element)
{
    struct tg_edit *edit = element;

    tg_object_unref(edit->before);
    tg_object_unref(edit->after);
}

struct tg_change *tg_change_new(void)
{
    struct tg_change *change = g_new(struct tg_change, 1);

    change->edits = g_array_new(false, false, sizeof(struct tg_edit));
    g_array_set_clear_func(change->edits, clear_edit);
    for (int kind = 0; kind < TG_KIND_COUNT; kind++)
        change->names[kind] = g_hash_table_new(g_str_hash, g_str_equal);
    return change;
}

void tg_change_free(struct tg_change *change)
{
    g_array_unref(change->edits);
    for (int kind = 0; kind < TG_KIND_COUNT; kind++)
        g_hash_table_unref(change->names[kind]);
    g_free(change);
}

void tg_change_add(struct tg_change *change, struct tg_policy_object *before, struct tg_policy_object *after)
{
    struct tg_policy_object *named = after ?: before;
    struct tg_edit edit = {named->kind, named->name, tg_object_ref(before), tg_object_ref(after)};

    g_hash_table_add(change->names[edit.kind], named->name);
    g_array_append_val(change->edits, edit);
}

int tg_change_put(struct tg_change *change, struct tg_policy_object *object, struct tg_error *err)
{
    uint32_t max_count = get_max_count(object->kind, TG_TENANTS_MAX);

    if (g_hash_table_contains(change->names[object->kind], object->name)) {
        tg_fail(err, -EINVAL, "defined twice");
        return tg_object_prefix_error(object, NULL, err);
    }
    if (g_hash_table_size(change->names[object->kind]) >= max_count)
        return tg_fail(err, -E2BIG, "more than %u %s", max_count, tg_section_names[object->kind]);
    tg_change_add(change, NULL, object);
    return 0;
}

void tg_change_remove(struct tg_change *change, struct tg_policy_object *object)
{
    g_autoptr(tg_policy_object) emptied =
        tg_policy_is_permanent(object) ? new_empty_object(object->kind, object->name) : NULL;

    tg_change_add(change, emptied ? NULL : object, emptied);
}

void tg_change_prune(struct tg_change *change, const struct tg_policy *policy)
{
    for (int kind = 0; kind < TG_KIND_COUNT; kind++) {
        g_autoptr(GPtrArray) objects = tg_policy_list(policy, kind);

        for (guint i = 0; i < objects->len; i++) {
            struct tg_policy_object *object = objects->pdata[i];

            if (!g_hash_table_contains(change->names[kind], object->name))
                tg_change_remove(change, object);
        }
    }
}

/* Store `object` under `name`, or remove the object of that name if `object` is NULL. */
static void store_object(struct tg_policy *policy, enum tg_object_kind kind, const char *name,
                         struct tg_policy_object *object)
{
    if (object)
        g_hash_table_replace(policy->objects[kind], object->name, tg_object_ref(object));
    else
        g_hash_table_remove(policy->objects[kind], name);
    if (kind == TG_HOST)
        policy->host = object;
}

struct tg_policy *tg_policy_new(uint32_t max_tenants)
{
    struct tg_policy *policy = g_new0(struct tg_policy, 1);
    g_autoptr(tg_policy_object) host = new_empty_object(TG_HOST, ""),
                                default_tenant = new_empty_object(TG_TENANT, TG_DEFAULT_TENANT);

    for (int kind = 0; kind < TG_KIND_COUNT; kind++)
        policy->objects[kind] =
            g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)tg_object_unref);
    policy->unique_index = tg_unique_index_new();
    policy->max_tenants = max_tenants;
    store_object(policy, TG_HOST, "", host);
    store_object(policy, TG_TENANT, TG_DEFAULT_TENANT, default_tenant);
    return policy;
}

void tg_policy_free(struct tg_policy *policy)
{
    for (int kind = 0; kind < TG_KIND_COUNT; kind++)
        g_hash_table_unref(policy->objects[kind]);
    tg_unique_index_free(policy->unique_index);
    g_free(policy);
}

static int check_reference(const struct tg_policy *policy, const struct tg_policy_object *object,
                           enum tg_field field, struct tg_error *err)
{
    const char *name = tg_object_get(object, field)->text;
    enum tg_object_kind kind = field == TG_F_PLAN ? TG_PLAN : TG_MODEL;

    if (!name)
        return 0;

    const struct tg_policy_object *target =
        kind == TG_PLAN ? tg_policy_find(policy, kind, name) : tg_policy_find_model(policy, name);

    if (!target)
        tg_fail(err, -EINVAL, "needs a %s named %s", tg_kind_names[kind], name);
    else if (target == object)
        tg_fail(err, -EINVAL, "names the model itself");
    else
        return 0;
    return tg_object_prefix_error(object, tg_fields[field].name, err);
}

static int check_object(const struct tg_policy *policy, const struct tg_policy_object *object,
                        struct tg_error *err)
{
    static const enum tg_field references[] = {TG_F_PLAN, TG_F_FALLBACK, TG_F_LIGHT_MODEL,
                                               TG_F_DEFAULT_MODEL};
    static const enum tg_field identities[] = {TG_F_MATCH, TG_F_PORTS, TG_F_ALLOW_KEYLESS};

    for (size_t i = 0; i < G_N_ELEMENTS(references); i++)
        if (check_reference(policy, object, references[i], err))
            return -EINVAL;
    for (size_t i = 0; i < G_N_ELEMENTS(identities); i++)
        if (tg_object_has(object, identities[i]) && tg_policy_is_permanent(object)) {
            tg_fail(err, -EINVAL,
                    "not allowed on the tenant `default`, which receives all unmatched traffic");
            return tg_object_prefix_error(object, tg_fields[identities[i]].name, err);
        }
    return 0;
}

/* Validate the edited objects, and those that may refer to a removed plan or model. */
static int check_change(const struct tg_policy *policy, const struct tg_change *change, struct tg_error *err)
{
    bool check_all[TG_KIND_COUNT] = {false};

    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);

        if (edit->after && check_object(policy, edit->after, err))
            return -EINVAL;
        check_all[TG_TENANT] |= edit->kind == TG_PLAN && !edit->after;
        check_all[TG_HOST] = check_all[TG_MODEL] |= edit->kind == TG_MODEL;
    }
    for (int kind = 0; kind < TG_KIND_COUNT; kind++) {
        g_autoptr(GPtrArray) objects = check_all[kind] ? tg_policy_list(policy, kind) : NULL;

        if (tg_policy_count(policy, kind) > get_max_count(kind, policy->max_tenants))
            return tg_fail(err, -E2BIG, "more than %u %s%s",
                           kind == TG_TENANT ? policy->max_tenants : TG_OBJECTS_MAX, tg_section_names[kind],
                           kind == TG_TENANT ? " (start tollgated with a higher --max-tenants)" : "");
        for (guint i = 0; objects && i < objects->len; i++)
            if (check_object(policy, objects->pdata[i], err))
                return -EINVAL;
    }
    return 0;
}

/* All old keys are removed before any is added, so that two tenants can swap prefixes in one change. */
static int replace_objects(struct tg_policy *policy, const struct tg_change *change, bool forward,
                           struct tg_error *err)
{
    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);
        const struct tg_policy_object *old = forward ? edit->before : edit->after;

        if (old)
            tg_unique_index_remove(policy->unique_index, old);
        store_object(policy, edit->kind, edit->name, forward ? edit->after : edit->before);
    }
    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);
        struct tg_policy_object *replacement = forward ? edit->after : edit->before;

        if (replacement && tg_unique_index_add(policy->unique_index, replacement, err))
            return -EINVAL;
    }
    return 0;
}

static void remove_noop_edits(const struct tg_policy *policy, struct tg_change *change)
{
    for (guint i = change->edits->len; i-- > 0;) {
        struct tg_edit *edit = tg_change_get_edit(change, i);

        if (!edit->before)
            edit->before = tg_object_ref(tg_policy_find(policy, edit->kind, edit->name));
        if (tg_object_equal(edit->before, edit->after)) {
            g_hash_table_remove(change->names[edit->kind], edit->name);
            g_array_remove_index_fast(change->edits, i);
        }
    }
}

int tg_policy_apply(struct tg_policy *policy, struct tg_change *change, struct tg_error *err)
{
    remove_noop_edits(policy, change);

    int status = replace_objects(policy, change, true, err);

    if (status == 0)
        status = check_change(policy, change, err);
    if (status)
        tg_policy_revert(policy, change);
    return status;
}

void tg_policy_revert(struct tg_policy *policy, const struct tg_change *change)
{
    struct tg_error err;

    replace_objects(policy, change, false, &err);
}

void tg_policy_redo(struct tg_policy *policy, const struct tg_change *change)
{
    struct tg_error err;

    replace_objects(policy, change, true, &err);
}

struct tg_policy_object *tg_policy_find(const struct tg_policy *policy, enum tg_object_kind kind,
                                        const char *name)
{
    return name ? g_hash_table_lookup(policy->objects[kind], name) : NULL;
}

struct tg_policy_object *tg_policy_get_host(const struct tg_policy *policy)
{
    return policy->host;
}

struct tg_policy_object *tg_policy_get_plan(const struct tg_policy *policy,
                                            const struct tg_policy_object *tenant)
{
    return tg_policy_find(policy, TG_PLAN, tg_object_get(tenant, TG_F_PLAN)->text);
}

struct tg_policy_object *tg_policy_find_model(const struct tg_policy *policy, const char *name)
{
    return name ? tg_unique_index_find_model(policy->unique_index, name) : NULL;
}

struct tg_policy_object *tg_policy_match_tenant(const struct tg_policy *policy,
                                                const struct in6_addr *address)
{
    return tg_unique_index_match_tenant(policy->unique_index, address);
}

uint32_t tg_policy_count(const struct tg_policy *policy, enum tg_object_kind kind)
{
    return g_hash_table_size(policy->objects[kind]);
}

GPtrArray *tg_policy_list(const struct tg_policy *policy, enum tg_object_kind kind)
{
    GPtrArray *objects = g_ptr_array_new_full(tg_policy_count(policy, kind), (GDestroyNotify)tg_object_unref);
    GHashTableIter each;
    void *object;

    g_hash_table_iter_init(&each, policy->objects[kind]);
    while (g_hash_table_iter_next(&each, NULL, &object))
        g_ptr_array_add(objects, tg_object_ref(object));
    return objects;
}

static int compare_names(gconstpointer a, gconstpointer b)
{
    return strcmp((*(struct tg_policy_object *const *)a)->name, (*(struct tg_policy_object *const *)b)->name);
}

void tg_policy_sort(GPtrArray *objects)
{
    g_ptr_array_sort(objects, compare_names);
}

GPtrArray *tg_policy_list_all(const struct tg_policy *policy)
{
    GPtrArray *all = tg_policy_list(policy, TG_HOST);

    for (int kind = TG_HOST + 1; kind < TG_KIND_COUNT; kind++) {
        GPtrArray *objects = tg_policy_list(policy, kind);

        tg_policy_sort(objects);
        g_ptr_array_extend_and_steal(all, objects);
    }
    return all;
}

static int compare_addresses(gconstpointer a, gconstpointer b)
{
    uintptr_t first = *(const uintptr_t *)a, second = *(const uintptr_t *)b;

    return TG_COMPARE(first, second);
}

GPtrArray *tg_policy_list_affected_tenants(const struct tg_policy *policy, const struct tg_change *change)
{
    GPtrArray *affected = g_ptr_array_new_with_free_func((GDestroyNotify)tg_object_unref);
    g_autoptr(GPtrArray) all =
        g_hash_table_size(change->names[TG_PLAN]) ? tg_policy_list(policy, TG_TENANT) : NULL;

    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);

        if (edit->kind == TG_TENANT && edit->after)
            g_ptr_array_add(affected, tg_object_ref(edit->after));
    }
    /* Address order approximates creation order, so the caller visits accounts and slots sequentially in
     * memory. */
    if (all)
        g_ptr_array_sort(all, compare_addresses);
    for (guint i = 0; all && i < all->len; i++) {
        struct tg_policy_object *tenant = all->pdata[i];
        const char *plan = tg_object_get(tenant, TG_F_PLAN)->text;

        if (plan && g_hash_table_contains(change->names[TG_PLAN], plan) &&
            !g_hash_table_contains(change->names[TG_TENANT], tenant->name))
            g_ptr_array_add(affected, tg_object_ref(tenant));
    }
    return affected;
}
