/*
 * Builds the kernel's longest-prefix-match structure: a binary search on prefix lengths, with one hash table
 * for each length. A prefix adds a marker to each shorter table on its search path.
 */
#pragma once

#include "include/tollgate/maps.h"
#include "lib/base/address.h"

#include <stddef.h>

struct tg_lpm_rule {
    struct tg_prefix prefix;
    uint32_t slot;
};

/*
 * Fill `tables` and `entries`. Returns false if more than `capacity` entries are needed. Rules for
 * TG_SLOT_SHARED must be last, and apply only where no tenant's prefix covers them.
 */
[[nodiscard]] bool tg_lpm_build(const struct tg_lpm_rule *rules, size_t rule_count,
                                struct tg_length_table tables[TG_LENGTH_TABLE_COUNT], uint64_t *entries,
                                uint32_t capacity);
