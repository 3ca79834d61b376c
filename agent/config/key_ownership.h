/*
 * Keeps API keys with the tenant that they were issued to when its name is reused. Recreating a removed
 * tenant *retires* the old keys, and rolling back past that restores them and retires the newer ones.
 *
 * A retired key is a revoked key whose `revoked_at` is the negated time of the policy version that retired
 * it, so every build refuses it and the fleet replicates it. A revocation cannot be undone in the fleet, so a
 * restored key is a new row, created at the time of the rollback. These functions block.
 */
#pragma once

#include "agent/config/api_keys.h"

/* After writing a version at `at_ms`: retire the keys of the removed tenants that it recreates. Returns their
 * number. */
int64_t tg_keys_retire_for_reused_names(struct tg_db *store, int64_t at_ms);

/* The keys that a rollback to `version` would retire (`revoked_at` is 0) or restore, of the stored tenants.
 */
GPtrArray *tg_keys_list_for_rollback(struct tg_db *store, int64_t version);

/* After writing a rollback to `version` at `at_ms`: retire and restore those keys. Returns their number. */
int64_t tg_keys_roll_back(struct tg_db *store, int64_t version, int64_t at_ms);
