#include "agent/fleet/join.h"

#include "lib/base/clock.h"
#include "lib/base/log.h"

#include <errno.h>

#define BACKUP_FILE "policy.before-fleet.db"

typedef struct tg_policy tg_policy;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_policy, tg_policy_free)

/* A call type, or the fleet's first model, would change how every other host routes calls. */
static bool should_add(const struct tg_policy *fleet, const struct tg_policy_object *object)
{
    if (object->kind == TG_MODEL)
        return tg_policy_count(fleet, TG_MODEL) && !tg_policy_find_model(fleet, object->name);
    return object->kind != TG_TYPE && !tg_policy_find(fleet, object->kind, object->name);
}

/* Returns the number of `local` objects that are dropped and differ from the fleet's. */
static int select_additions(const struct tg_policy *fleet, const struct tg_change *local,
                            struct tg_change *added)
{
    int conflict_count = 0;

    for (guint i = 0; i < local->edits->len; i++) {
        struct tg_policy_object *object = tg_change_get_edit(local, i)->after;

        if (should_add(fleet, object))
            tg_change_add(added, NULL, object);
        else
            conflict_count += !tg_object_equal(object, tg_policy_find(fleet, object->kind, object->name));
    }
    return conflict_count;
}

static int add_local_objects(struct tg_pg *pg, struct tg_db *store, const struct tg_fleet_options *options,
                             struct tg_policy *fleet, const struct tg_change *local, struct tg_error *err)
{
    g_autoptr(tg_change) added = tg_change_new();
    g_autofree char *description = g_strdup_printf("host %s joins", options->host_name);
    struct tg_config_version since = tg_store_get_version(store);
    int conflict_count = select_additions(fleet, local, added);

    if (tg_policy_apply(fleet, added, err))
        return tg_fail(err, -EINVAL, "this host's policy cannot be added to the fleet's: %s", err->text);
    if (tg_config_sync_back_up(store, BACKUP_FILE, err))
        return err->code;
    tg_log(LOG_INFO,
           "joining: %u objects of the local policy are added, and %d are replaced by the fleet's; "
           "the old policy is saved as " BACKUP_FILE,
           added->edits->len, conflict_count);
    if (added->edits->len == 0)
        return 0;
    tg_store_write(store, added, &(struct tg_change_metadata){tg_now().wall_ms, "tollgated", description});
    return tg_config_sync_publish(pg, store, since, err);
}

int tg_fleet_merge_policy(struct tg_pg *pg, struct tg_db *store, const struct tg_fleet_options *options,
                          bool joining, struct tg_error *err)
{
    g_autoptr(tg_change) local = tg_change_new(), shared = tg_change_new();
    g_autoptr(tg_policy) policy = tg_policy_new(options->max_tenants);
    struct tg_config_version since;

    if ((joining && tg_store_load(store, local, err)) ||
        tg_config_sync_fetch(pg, store, joining ? TG_FETCH_TO_JOIN : TG_FETCH_ALL, &since, err))
        return err->code;
    if (since.version == tg_store_get_policy_version(store))
        return 0;
    if (tg_store_load(store, shared, err) || tg_policy_apply(policy, shared, err))
        return tg_fail(err, -EINVAL, "this host cannot run the fleet's policy: %s", err->text);
    return local->edits->len && since.version == 0 ? add_local_objects(pg, store, options, policy, local, err)
                                                   : 0;
}
