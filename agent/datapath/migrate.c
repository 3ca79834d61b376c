#include "agent/datapath/migrate.h"

#include "agent/datapath/flow_snapshot.h"
#include "lib/base/fd.h"
#include "lib/bpf/pins.h"

#include <bpf/bpf.h>

#define GRACE_PERIOD_US 5000 /* for packets that the old programs were processing when they were replaced */

/* Layout 1 had only the verified sources' limiters, and then one limiter for each slot. */
#define LAYOUT1_FIRST_SLOT_LIMITER 65536

struct tg_migration {
    const struct tg_bpf_object *bpf;
    struct tg_slots *slots;
    char *old_dir;
    int old_control_fd, old_flows_fd;
    uint32_t old_version, old_slot_count;
    uint32_t *new_slots; /* indexed by old slot */
    GHashTable *copied_flows;
    int target_fd; /* the map that copy_map is filling */
};

static void copy_map(struct tg_migration *migration, const char *name,
                     bool (*copy)(const void *key, const void *value, void *migration))
{
    TG_AUTO_CLOSE int old_fd = tg_pin_open(migration->old_dir, name);

    migration->target_fd = tg_bpf_get_map_fd(migration->bpf, name);
    tg_map_for_each(old_fd, copy, migration);
}

static bool map_slot(const void *key, const void *value, void *context)
{
    struct tg_migration *migration = context;
    const struct tg_tenant_view *view = value;
    uint32_t slot = *(const uint32_t *)key;

    if (slot < migration->old_slot_count)
        migration->new_slots[slot] =
            slot < TG_SLOT_FIRST_TENANT ? slot : tg_slots_find(migration->slots, view->name);
    return true;
}

/* The new index of the old `limiter`, or -1 if its tenant was removed. */
static int64_t map_limiter(const struct tg_migration *migration, uint32_t limiter)
{
    if (migration->old_version == 1 && limiter >= LAYOUT1_FIRST_SLOT_LIMITER)
        limiter = TG_SLOT_LIMITER(limiter - LAYOUT1_FIRST_SLOT_LIMITER);

    uint32_t slot = tg_limiter_get_slot(limiter);

    if (limiter < TG_FIRST_SLOT_LIMITER)
        return limiter;
    if (slot >= migration->old_slot_count || !migration->new_slots[slot])
        return -1;
    return TG_SLOT_LIMITER(migration->new_slots[slot]) + tg_limiter_get_class(limiter);
}

static bool copy_element(const void *key, const void *value, void *migration)
{
    bpf_map_update_elem(((struct tg_migration *)migration)->target_fd, key, value, BPF_ANY);
    return true;
}

static bool copy_scaling(const void *key, const void *limits, void *context)
{
    struct tg_migration *migration = context;
    uint32_t slot = migration->new_slots[*(const uint32_t *)key / 2];
    struct tg_rate_scaling scaling = tg_kernel_limits_get_scaling(limits);

    if (slot && scaling.expires_at)
        tg_slots_scale_rates(migration->slots, slot, &scaling);
    return true;
}

static bool copy_limiter(const void *key, const void *value, void *migration)
{
    struct tg_limiter_state state = *(const struct tg_limiter_state *)value;
    int64_t limiter = map_limiter(migration, *(const uint32_t *)key);

    state.connection_count = 0; /* copying the flows counts them again */
    return limiter < 0 || !state.busy_until_ns || copy_element(&(uint32_t){limiter}, &state, migration);
}

/* A slot's bucket in layout 1 becomes both its verified and its unverified one, so that neither starts full.
 */
static bool copy_bucket(const void *key, const void *bucket, void *context)
{
    struct tg_migration *migration = context;
    uint32_t index = *(const uint32_t *)key;
    int64_t limiter = map_limiter(migration, index / TG_RATE_COUNT);
    int class_count = migration->old_version == 1 && limiter >= TG_FIRST_SLOT_LIMITER ? 2 : 1;

    if (limiter < 0 || !((const struct tg_kernel_bucket *)bucket)->refilled_at_ns)
        return true;
    for (int i = 0; i < class_count; i++)
        copy_element(&(uint32_t){(limiter + i) * TG_RATE_COUNT + index % TG_RATE_COUNT}, bucket, migration);
    return true;
}

/* Send `op` for each flow of `flows` that `other_flows` lacks, or has in another state. */
static void send_differences(const struct tg_migration *migration, enum tg_kernel_op op, GHashTable *flows,
                             GHashTable *other_flows)
{
    const struct tg_flow_entry *entry;
    GHashTableIter iter;

    for (g_hash_table_iter_init(&iter, flows); g_hash_table_iter_next(&iter, (void **)&entry, NULL);) {
        const struct tg_flow_entry *other = g_hash_table_lookup(other_flows, entry);
        union tg_flow_state state = entry->flow.state;
        int64_t limiter = state.flags & TG_FLOW_BOUND ? map_limiter(migration, state.limiter) : -1;
        uint32_t slot = limiter < 0 ? TG_SLOT_NONE : tg_limiter_get_slot(limiter);

        if (!other || other->flow.state.word != state.word)
            tg_bpf_send_request(migration->bpf->control_fd,
                                (struct tg_kernel_request){.op = op, slot, entry->tuple, entry->flow});
    }
}

/* Apply the changes in the old flow table since the previous call to the new one. */
static void copy_flows(struct tg_migration *migration)
{
    GHashTable *current = tg_flow_snapshot_new(migration->old_flows_fd);

    if (!current)
        return;
    send_differences(migration, TG_KERNEL_DELETE_FLOW, migration->copied_flows, current);
    send_differences(migration, TG_KERNEL_ADOPT_FLOW, current, migration->copied_flows);
    g_hash_table_unref(migration->copied_flows);
    migration->copied_flows = current;
}

struct tg_migration *tg_migration_begin(const char *old_dir, const struct tg_bpf_object *bpf,
                                        struct tg_slots *slots)
{
    struct tg_layout old_layout;

    if (!tg_pins_read_layout(old_dir, &old_layout))
        return NULL;

    struct tg_migration *migration = g_new(struct tg_migration, 1);

    *migration = (struct tg_migration){
        .bpf = bpf,
        .slots = slots,
        .old_dir = g_strdup(old_dir),
        .old_control_fd = tg_pin_open(old_dir, "control"),
        .old_flows_fd = tg_pin_open(old_dir, "flows"),
        .old_version = old_layout.version,
        .old_slot_count = old_layout.slot_count,
        .new_slots = g_new0(uint32_t, old_layout.slot_count),
        .copied_flows = tg_tuple_table_new(),
    };
    copy_map(migration, "tenants", map_slot);
    copy_map(migration, "limits", copy_scaling);
    copy_map(migration, "shared_sources", copy_element);
    copy_map(migration, "servers", copy_element);
    copy_map(migration, "translations", copy_element); /* layout 1 lacks this map and the next */
    copy_map(migration, "nat_ports", copy_element);
    copy_map(migration, "accounts", copy_limiter);
    copy_flows(migration);
    copy_map(migration, "buckets", copy_bucket); /* the tenants' are last in the map, so the least stale */
    copy_flows(migration);
    return migration;
}

/* Add, since the new programs have been counting since they were attached. Layouts only append counters. */
static void import_global_counters(const struct tg_migration *migration)
{
    TG_AUTO_CLOSE int old_fd = tg_pin_open(migration->old_dir, "totals");
    int new_fd = tg_bpf_get_map_fd(migration->bpf, "totals");
    size_t cpu_count = migration->bpf->layout.cpu_count,
           new_count = sizeof(struct tg_global_counters) / sizeof(uint64_t);
    g_autofree uint64_t *old_values = g_new(uint64_t, cpu_count *new_count);
    g_autofree uint64_t *new_values = g_new(uint64_t, cpu_count *new_count);
    struct bpf_map_info info;
    uint32_t key = 0;

    if (!tg_map_get_info(old_fd, &info) || info.value_size > sizeof(struct tg_global_counters) ||
        bpf_map_lookup_elem(old_fd, &key, old_values) || bpf_map_lookup_elem(new_fd, &key, new_values))
        return;

    size_t old_count = info.value_size / sizeof(uint64_t);

    for (size_t i = 0; i < cpu_count * old_count; i++)
        new_values[i / old_count * new_count + i % old_count] += old_values[i];
    bpf_map_update_elem(new_fd, &key, new_values, BPF_ANY);
}

/*
 * Every layout's control program reads `op` and `slot` at the same offsets, and its view is a prefix of the
 * current one. The offset of the reply differs, so the view is read from the map.
 */
static void import_slot_counters(const struct tg_migration *migration)
{
    TG_AUTO_CLOSE int old_views_fd = tg_pin_open(migration->old_dir, "tenants");

    for (uint32_t old_slot = 0; old_slot < migration->old_slot_count; old_slot++) {
        uint32_t slot = migration->new_slots[old_slot];
        struct tg_kernel_message message = {.request = {.op = TG_KERNEL_IMPORT_COUNTERS, .slot = slot}};

        if (!slot)
            continue;
        tg_bpf_refresh_view(migration->old_control_fd, old_slot,
                            NULL); /* on failure, the view is only stale */
        if (!bpf_map_lookup_elem(old_views_fd, &old_slot, &message.view)) {
            tg_bpf_exchange_message(migration->bpf->control_fd, &message);
            tg_bpf_refresh_view(migration->bpf->control_fd, slot, NULL);
        }
    }
}

void tg_migration_finish(struct tg_migration *migration)
{
    copy_flows(migration);
    g_usleep(GRACE_PERIOD_US);
    import_slot_counters(migration);
    import_global_counters(migration);
}

void tg_migration_free(struct tg_migration *migration)
{
    tg_close(&migration->old_control_fd);
    tg_close(&migration->old_flows_fd);
    g_hash_table_unref(migration->copied_flows);
    g_free(migration->new_slots);
    g_free(migration->old_dir);
    g_free(migration);
}
