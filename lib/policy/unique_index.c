#include "lib/policy/unique_index.h"

#include <errno.h>

/* The tables' keys point into the objects that own them. */
struct tg_unique_index {
    GHashTable *prefixes, *models;
    struct tg_policy_object *ports[UINT16_MAX + 1];
};

static guint hash_prefix(gconstpointer key)
{
    const struct tg_prefix *prefix = key;
    uint64_t hash = prefix->length;

    for (int i = 0; i < 4; i++)
        hash = (hash ^ prefix->address.s6_addr32[i]) * UINT64_C(0x9e3779b97f4a7c15) ^ hash >> 32;
    return hash >> 32;
}

static gboolean are_prefixes_equal(gconstpointer a, gconstpointer b)
{
    const struct tg_prefix *first = a, *second = b;

    return first->length == second->length && IN6_ARE_ADDR_EQUAL(&first->address, &second->address);
}

struct tg_unique_index *tg_unique_index_new(void)
{
    struct tg_unique_index *index = g_new0(struct tg_unique_index, 1);

    index->prefixes = g_hash_table_new(hash_prefix, are_prefixes_equal);
    index->models = g_hash_table_new(g_str_hash, g_str_equal);
    return index;
}

void tg_unique_index_free(struct tg_unique_index *index)
{
    g_hash_table_unref(index->prefixes);
    g_hash_table_unref(index->models);
    g_free(index);
}

static void remove_key(GHashTable *table, const void *key, const struct tg_policy_object *object)
{
    if (g_hash_table_lookup(table, key) == object)
        g_hash_table_remove(table, key);
}

static int report_conflict(const struct tg_policy_object *object, const char *field, const char *key_text,
                           const struct tg_policy_object *owner, struct tg_error *err)
{
    tg_fail(err, -EEXIST, "%s already belongs to %s %s", key_text, tg_kind_names[owner->kind], owner->name);
    return tg_object_prefix_error(object, field, err);
}

/* Insert `key` for `object`. Returns false if another object owns it. */
static bool insert_key(GHashTable *table, void *key, struct tg_policy_object *object)
{
    struct tg_policy_object *owner = g_hash_table_lookup(table, key);

    return owner ? owner == object : g_hash_table_insert(table, key, object);
}

int tg_unique_index_add(struct tg_unique_index *index, struct tg_policy_object *object, struct tg_error *err)
{
    const struct tg_value *match = tg_object_get(object, TG_F_MATCH),
                          *ports = tg_object_get(object, TG_F_PORTS);
    const struct tg_value *aliases = tg_object_get(object, TG_F_ALIASES);
    char text[TG_ADDRESS_TEXT_SIZE];

    for (uint32_t i = 0; i < match->count; i++)
        if (!insert_key(index->prefixes, &match->prefixes[i], object))
            return report_conflict(object, "match", tg_prefix_format(&match->prefixes[i], text),
                                   g_hash_table_lookup(index->prefixes, &match->prefixes[i]), err);
    for (uint32_t i = 0; i < ports->count; i++)
        for (int port = ports->ports[i].first; port <= ports->ports[i].last; port++) {
            if (index->ports[port]) {
                g_snprintf(text, sizeof(text), "port %d", port);
                return report_conflict(object, "ports", text, index->ports[port], err);
            }
            index->ports[port] = object;
        }
    if (object->kind == TG_MODEL && !insert_key(index->models, object->name, object))
        return report_conflict(object, NULL, "the name", tg_unique_index_find_model(index, object->name),
                               err);
    for (uint32_t i = 0; i < aliases->count; i++)
        if (!insert_key(index->models, aliases->names[i], object))
            return report_conflict(object, "aliases", aliases->names[i],
                                   tg_unique_index_find_model(index, aliases->names[i]), err);
    return 0;
}

void tg_unique_index_remove(struct tg_unique_index *index, const struct tg_policy_object *object)
{
    const struct tg_value *match = tg_object_get(object, TG_F_MATCH),
                          *ports = tg_object_get(object, TG_F_PORTS);
    const struct tg_value *aliases = tg_object_get(object, TG_F_ALIASES);

    for (uint32_t i = 0; i < match->count; i++)
        remove_key(index->prefixes, &match->prefixes[i], object);
    for (uint32_t i = 0; i < ports->count; i++)
        for (int port = ports->ports[i].first; port <= ports->ports[i].last && index->ports[port] == object;
             port++)
            index->ports[port] = NULL;
    remove_key(index->models, object->name, object);
    for (uint32_t i = 0; i < aliases->count; i++)
        remove_key(index->models, aliases->names[i], object);
}

struct tg_policy_object *tg_unique_index_find_model(const struct tg_unique_index *index, const char *name)
{
    return g_hash_table_lookup(index->models, name);
}

struct tg_policy_object *tg_unique_index_match_tenant(const struct tg_unique_index *index,
                                                      const struct in6_addr *address)
{
    uint32_t shortest = IN6_IS_ADDR_V4MAPPED(address) ? TG_V4_OFFSET : 0;

    for (struct tg_prefix prefix = {*address, 128};;) {
        struct tg_policy_object *tenant = g_hash_table_lookup(index->prefixes, &prefix);

        if (tenant || prefix.length == shortest)
            return tenant;
        prefix.length--;
        prefix.address.s6_addr[prefix.length / 8] &= ~(0x80 >> prefix.length % 8);
    }
}
