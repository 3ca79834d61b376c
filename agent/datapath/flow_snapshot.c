#include "agent/datapath/flow_snapshot.h"

#include "lib/bpf/pins.h"

struct copy {
    GHashTable *snapshot;
    size_t flow_size; /* an earlier layout's struct tg_flow is a prefix of the current one */
};

static bool copy_flow(const void *tuple, const void *flow, void *context)
{
    const struct copy *copy = context;
    struct tg_flow_entry entry = {.tuple = *(const struct tg_tuple *)tuple};

    memcpy(&entry.flow, flow, copy->flow_size);
    if (entry.flow.state.phase != TG_FLOW_DELETED)
        g_hash_table_add(copy->snapshot, g_memdup2(&entry, sizeof(entry)));
    return true;
}

GHashTable *tg_flow_snapshot_new(int flows_fd)
{
    g_autoptr(GHashTable) snapshot = tg_tuple_table_new();
    struct bpf_map_info info;

    if (!tg_map_get_info(flows_fd, &info) ||
        tg_map_for_each(flows_fd, copy_flow,
                        &(struct copy){snapshot, MIN(info.value_size, sizeof(struct tg_flow))}))
        return NULL;
    return g_steal_pointer(&snapshot);
}
