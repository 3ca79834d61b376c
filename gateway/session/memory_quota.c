#include "gateway/session/memory_quota.h"

#include "gateway/session/error_response.h"

#define RETRY_MS 1000

struct tg_tenant_memory {
    size_t bytes;
    GQueue reservations;
    char name[];
};

static struct tg_memory_reservation *get_reservation(GList *link)
{
    static_assert(offsetof(struct tg_memory_reservation, link) == 0);
    return (struct tg_memory_reservation *)link;
}

static void attach_reservation(struct tg_memory_quota *quota, struct tg_memory_reservation *reservation,
                               const char *name)
{
    if (!quota->tenants)
        quota->tenants = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free);
    struct tg_tenant_memory *tenant = g_hash_table_lookup(quota->tenants, name);
    if (!tenant) {
        tenant = g_malloc0(sizeof(*tenant) + strlen(name) + 1);
        memcpy(tenant->name, name, strlen(name) + 1);
        g_hash_table_insert(quota->tenants, tenant->name, tenant);
    }
    g_queue_push_tail_link(&tenant->reservations, &reservation->link);
    reservation->tenant = tenant;
}

static void set_bytes(struct tg_memory_quota *quota, struct tg_memory_reservation *reservation, size_t bytes)
{
    quota->used_bytes += bytes - reservation->bytes;
    reservation->tenant->bytes += bytes - reservation->bytes;
    reservation->bytes = bytes;
}

void tg_memory_quota_release(struct tg_memory_quota *quota, struct tg_memory_reservation *reservation)
{
    struct tg_tenant_memory *tenant = reservation->tenant;

    reservation->evicted = false;
    if (!tenant)
        return;
    set_bytes(quota, reservation, 0);
    reservation->tenant = NULL;
    g_queue_unlink(&tenant->reservations, &reservation->link);
    if (g_queue_is_empty(&tenant->reservations))
        g_hash_table_remove(quota->tenants, tenant->name);
}

/* Evict the largest reservation of the largest tenant, if that tenant has more than `min_bytes`. */
static bool evict_largest(struct tg_memory_quota *quota, size_t min_bytes)
{
    struct tg_tenant_memory *largest = NULL, *tenant;
    GHashTableIter iter;

    g_hash_table_iter_init(&iter, quota->tenants);
    while (g_hash_table_iter_next(&iter, NULL, (void **)&tenant))
        if (tenant->bytes > (largest ? largest->bytes : min_bytes))
            largest = tenant;
    if (!largest)
        return false;
    struct tg_memory_reservation *victim = get_reservation(largest->reservations.head);
    for (GList *link = victim->link.next; link; link = link->next)
        if (get_reservation(link)->bytes > victim->bytes)
            victim = get_reservation(link);
    tg_memory_quota_release(quota, victim);
    victim->evicted = true;
    quota->on_evicted(victim->link.data);
    return true;
}

json_object *tg_memory_quota_new_full_error(const struct tg_memory_quota *quota)
{
    return tg_api_error_new("unavailable", "reduce_concurrency_or_context_length", RETRY_MS,
                            "the gateway's memory for large calls (%zu bytes) is full", quota->limit_bytes);
}

/* Make room for `reservation` to grow by `extra_bytes`. Returns NULL or an error. */
static json_object *make_room(struct tg_memory_quota *quota, const struct tg_memory_reservation *reservation,
                              size_t extra_bytes)
{
    size_t tenant_bytes = reservation->tenant->bytes + extra_bytes;

    if (reservation->tenant->bytes > reservation->bytes && tenant_bytes > quota->limit_bytes / 2)
        return tg_api_error_new("rate_limited", "reduce_concurrency_or_context_length", RETRY_MS,
                                "your large requests in progress exceed the limit of %zu bytes",
                                quota->limit_bytes / 2);
    while (quota->used_bytes + extra_bytes > quota->limit_bytes)
        if (!evict_largest(quota, tenant_bytes))
            return tg_memory_quota_new_full_error(quota);
    return NULL;
}

json_object *tg_memory_quota_resize(struct tg_memory_quota *quota, struct tg_memory_reservation *reservation,
                                    const char *tenant, size_t bytes)
{
    if (bytes == 0) {
        tg_memory_quota_release(quota, reservation);
        return NULL;
    }
    if (reservation->evicted)
        return tg_memory_quota_new_full_error(quota);
    if (!reservation->tenant)
        attach_reservation(quota, reservation, tenant);
    json_object *error =
        bytes > reservation->bytes ? make_room(quota, reservation, bytes - reservation->bytes) : NULL;
    if (!error)
        set_bytes(quota, reservation, bytes);
    else if (reservation->bytes == 0)
        tg_memory_quota_release(quota, reservation);
    return error;
}
