#include "agent/config/config.h"

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/policy/sanity_checks.h"
#include "lib/policy/yaml_file.h"
#include "lib/storage/sqlite/policy_store.h"

#include <errno.h>

static int apply_seed_file(struct tg_config *config, const char *path, struct tg_change *seed,
                           struct tg_error *err)
{
    if (config->policy_version) {
        tg_log(LOG_INFO, "%s is not read: the store has a policy (`tollctl apply` changes it)", path);
        return 0;
    }
    if (tg_yaml_read(path, seed, err))
        return -EINVAL;
    if (tg_policy_apply(config->policy, seed, err) || tg_policy_check_sanity(config->policy, seed, err))
        return tg_fail(err, -EINVAL, "%s: %s", path, err->text);
    return 0;
}

int tg_config_load(struct tg_config *config, struct tg_db *store, uint32_t max_tenants, const char *seed_file,
                   struct tg_change *seed, struct tg_error *err)
{
    g_autoptr(tg_change) stored = tg_change_new();
    g_autoptr(GPtrArray) keys = tg_api_keys_read(store, 0);

    *config =
        (struct tg_config){tg_policy_new(max_tenants), tg_store_get_policy_version(store), tg_api_keys_new()};
    tg_api_keys_update(config->keys, keys, true);

    int status = tg_store_load(store, stored, err);

    if (status == 0)
        status = tg_policy_apply(config->policy, stored, err);
    if (status == 0 && seed_file)
        status = apply_seed_file(config, seed_file, seed, err);
    return status;
}

int tg_config_store_seed(struct tg_config *config, struct tg_db *store, const struct tg_change *seed,
                         struct tg_error *err)
{
    if (!seed->edits->len)
        return 0;
    tg_db_begin(store);
    tg_store_write(store, seed, &(struct tg_change_metadata){tg_now().wall_ms, "tollgated", "--policy"});
    config->policy_version++;
    return tg_db_commit(store, err);
}

void tg_config_clear(struct tg_config *config)
{
    g_clear_pointer(&config->keys, tg_api_keys_free);
    g_clear_pointer(&config->policy, tg_policy_free);
}
