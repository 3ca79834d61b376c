/* The active configuration. Only the event loop uses it, and only the config updater changes it. */
#pragma once

#include "agent/config/api_keys.h"
#include "lib/policy/policy.h"

struct tg_config {
    struct tg_policy *policy; /* edited in place, so the pointer may be kept */
    int64_t policy_version;
    struct tg_api_keys *keys;
};

/*
 * Fill `config` from `store`. If the store is empty and `seed_file` is not NULL, apply that YAML file, and
 * add its objects to `seed` for tg_config_store_seed(). Clear `config` even after a failure.
 */
[[nodiscard]] int tg_config_load(struct tg_config *config, struct tg_db *store, uint32_t max_tenants,
                                 const char *seed_file, struct tg_change *seed, struct tg_error *err);

/* Commit `seed` as version 1, unless it is empty. */
[[nodiscard]] int tg_config_store_seed(struct tg_config *config, struct tg_db *store,
                                       const struct tg_change *seed, struct tg_error *err);

void tg_config_clear(struct tg_config *config);
