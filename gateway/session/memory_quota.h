/*
 * Limits a worker's memory for request bodies, replays and unsent output. A tenant may use half of it, or all
 * of it for one call. When it is full, the tenant that uses the most loses its largest reservation.
 */
#pragma once

#include "lib/json/writer.h"

/* Set `limit_bytes` and `on_evicted`, and zero the rest. */
struct tg_memory_quota {
    size_t limit_bytes, used_bytes;
    void (*on_evicted)(void *owner); /* must only schedule the release of the owner's memory */
    GHashTable *tenants;
};

/* One call's part of the quota. Set `link.data` to its owner, and zero the rest. */
struct tg_memory_reservation {
    GList link;
    struct tg_tenant_memory *tenant; /* NULL while `bytes` is 0 */
    size_t bytes;
    bool evicted; /* until it is resized to 0 */
};

/* Returns NULL, or the error to refuse the call with. Shrinking always succeeds, unless it was evicted. */
[[nodiscard]] json_object *tg_memory_quota_resize(struct tg_memory_quota *quota,
                                                  struct tg_memory_reservation *reservation,
                                                  const char *tenant, size_t bytes);

void tg_memory_quota_release(struct tg_memory_quota *quota, struct tg_memory_reservation *reservation);

/* The error for a call that was evicted, or for which nothing could be evicted. */
json_object *tg_memory_quota_new_full_error(const struct tg_memory_quota *quota);
