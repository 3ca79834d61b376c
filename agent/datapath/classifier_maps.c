#include "agent/datapath/classifier_maps.h"

#include "agent/datapath/lpm_builder.h"

#include <errno.h>
#include <sys/mman.h>

#define PORT_COUNT 65536

/* The tables are mapped only while they are written, to keep them out of the agent's resident memory. */
struct mapping {
    void *memory;
    size_t size;
};

static void unmap_buffer(struct mapping *mapping)
{
    if (mapping->memory != MAP_FAILED)
        munmap(mapping->memory, mapping->size);
}

static struct mapping map_buffer(const struct tg_bpf_object *bpf, const char *name, int index, size_t size)
{
    return (struct mapping){
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, tg_bpf_get_map_fd(bpf, name), index * size),
        size};
}

/* The host's ports, written first, map to `default`. A tenant's port applies only if it is one of those. */
static void write_ports(struct tg_port *ports, int buffer_index, const struct tg_match_rules *rules,
                        uint32_t slot)
{
    for (uint32_t i = 0; i < rules->port_count; i++)
        for (uint32_t port = rules->ports[i].first; port <= rules->ports[i].last; port++)
            if (slot == TG_SLOT_HOST || ports[port].slot[buffer_index])
                ports[port].slot[buffer_index] = slot == TG_SLOT_HOST ? TG_SLOT_DEFAULT : slot;
}

static void append_prefixes(GArray *lpm_rules, const struct tg_match_rules *rules, uint32_t slot)
{
    for (uint32_t i = 0; i < rules->prefix_count; i++)
        g_array_append_vals(lpm_rules, &(struct tg_lpm_rule){rules->prefixes[i], slot}, 1);
}

int tg_classifier_maps_write(const struct tg_bpf_object *bpf, int buffer_index,
                             const struct tg_match_rules *rules, uint32_t slot_count, struct tg_error *err)
{
    uint32_t capacity = bpf->layout.prefix_entry_count;
    [[gnu::cleanup(unmap_buffer)]] struct mapping ports =
        map_buffer(bpf, "ports", 0, PORT_COUNT * sizeof(struct tg_port));
    [[gnu::cleanup(unmap_buffer)]] struct mapping entries =
        map_buffer(bpf, "prefixes", buffer_index, capacity * sizeof(uint64_t));
    g_autoptr(GArray) lpm_rules = g_array_new(false, false, sizeof(struct tg_lpm_rule));
    struct tg_length_table tables[TG_LENGTH_TABLE_COUNT];

    if (ports.memory == MAP_FAILED || entries.memory == MAP_FAILED)
        return tg_fail_errno(err, -errno, "cannot mmap the BPF maps ports and prefixes");
    for (int port = 0; port < PORT_COUNT; port++)
        ((struct tg_port *)ports.memory)[port].slot[buffer_index] = TG_SLOT_NONE;
    write_ports(ports.memory, buffer_index, &rules[TG_SLOT_HOST], TG_SLOT_HOST);
    for (uint32_t slot = TG_SLOT_FIRST_TENANT; slot < slot_count; slot++) {
        write_ports(ports.memory, buffer_index, &rules[slot], slot);
        append_prefixes(lpm_rules, &rules[slot], slot);
    }
    append_prefixes(lpm_rules, &rules[TG_SLOT_HOST], TG_SLOT_SHARED);
    if (!tg_lpm_build((struct tg_lpm_rule *)lpm_rules->data, lpm_rules->len, tables, entries.memory,
                      capacity))
        return tg_fail(err, -ENOSPC,
                       "%u prefixes do not fit in the kernel's table of %u entries: raise --max-tenants",
                       lpm_rules->len, capacity);
    for (int index = 0; index < TG_LENGTH_TABLE_COUNT; index++) {
        tables[index].first_entry += buffer_index * capacity;
        bpf->settings->length_tables[index][buffer_index] = tables[index];
    }
    for (int family = 0; family < 2; family++) {
        int index = TG_LENGTH_TABLE_IPV4_ROOT + family;

        while (tables[index].longer)
            index = tables[index].longer;
        bpf->settings->longest_mask[family][buffer_index] = tables[index].mask;
    }
    return 0;
}
