/*
 * Rejects values that are valid but probably mistakes that would lock a tenant out or discard its history.
 * Only new edits are checked, so a stored policy always loads and can be rolled back to.
 */
#pragma once

#include "lib/policy/policy.h"

/* Check `change`, which has just been applied to `policy`. Returns -EINVAL if it introduces such a value. */
[[nodiscard]] int tg_policy_check_sanity(const struct tg_policy *policy, const struct tg_change *change,
                                         struct tg_error *err);
