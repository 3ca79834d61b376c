#include "agent/datapath/lpm_builder.h"

#include <glib.h>
#include <sodium.h>
#include <string.h>

#define LENGTH_COUNT 129
#define SMALL_TABLE_SIZE 2048 /* fits in the CPU cache even at a low load factor, which saves probes */

struct builder {
    struct tg_length_table *tables;
    GHashTable *values[TG_LENGTH_TABLE_COUNT]; /* network hash -> next table and slot */
    uint8_t table_by_length[2][LENGTH_COUNT];  /* by family; 0 for an unused length */
    uint8_t length_by_table[TG_LENGTH_TABLE_COUNT];
    uint8_t table_count;
};

/* 0 for IPv4, 1 for IPv6. */
static int get_family(const struct tg_prefix *prefix)
{
    return !IN6_IS_ADDR_V4MAPPED(&prefix->address);
}

/* Build a tree of the sorted `lengths`, and return its table, or 0 if it is empty. A family's `root` holds
 * the shortest length. With `root` 0, a table is allocated and the tree is balanced. */
static uint8_t build_tree(struct builder *builder, int family, const uint8_t *lengths, int count,
                          uint8_t root)
{
    if (!count)
        return 0;

    int middle = root ? 0 : count / 2, length = lengths[middle];
    uint8_t index = root ?: builder->table_count++, mask[16] = {};
    struct tg_length_table *table = &builder->tables[index];

    memset(mask, 0xff, length / 8);
    if (length % 8)
        mask[length / 8] = 0xff00 >> length % 8;
    memcpy(&table->mask, mask, sizeof(mask));
    builder->table_by_length[family][length] = index;
    builder->length_by_table[index] = length;
    table->salt = randombytes_random();
    table->shorter = build_tree(builder, family, lengths, middle, 0);
    table->longer = build_tree(builder, family, lengths + middle + 1, count - middle - 1, 0);
    return index;
}

static void create_tables(struct builder *builder, const struct tg_lpm_rule *rules, size_t rule_count)
{
    bool in_use[2][LENGTH_COUNT] = {};

    for (size_t i = 0; i < rule_count; i++)
        in_use[get_family(&rules[i].prefix)][rules[i].prefix.length] = true;
    for (int family = 0; family < 2; family++) {
        uint8_t lengths[LENGTH_COUNT];
        int count = 0;

        for (int length = 0; length < LENGTH_COUNT; length++)
            if (in_use[family][length])
                lengths[count++] = length;
        build_tree(builder, family, lengths, count, TG_LENGTH_TABLE_IPV4_ROOT + family);
    }
    for (int index = TG_LENGTH_TABLE_IPV4_ROOT; index < builder->table_count; index++)
        builder->values[index] = g_hash_table_new(NULL, NULL);
}

static void *get_key(const struct builder *builder, const struct tg_prefix *prefix, uint8_t index)
{
    struct tg_address address;

    memcpy(&address, &prefix->address, sizeof(address));
    return GSIZE_TO_POINTER(tg_lpm_hash_address(&builder->tables[index], &address));
}

static void set_value(struct builder *builder, const struct tg_prefix *prefix, uint8_t index, uint32_t value)
{
    g_hash_table_insert(builder->values[index], get_key(builder, prefix, index), GUINT_TO_POINTER(value));
}

/* The slot of the longest entry of at most `length` bits that contains `prefix`, or 0. */
static uint32_t find_longest_match(const struct builder *builder, const struct tg_prefix *prefix, int length)
{
    void *value = NULL;

    for (; !value && length >= 0; length--) {
        uint8_t index = builder->table_by_length[get_family(prefix)][length];

        if (index)
            value = g_hash_table_lookup(builder->values[index], get_key(builder, prefix, index));
    }
    return GPOINTER_TO_UINT(value) & TG_SLOT_MASK;
}

static void add_rule(struct builder *builder, const struct tg_lpm_rule *rule)
{
    const struct tg_prefix *prefix = &rule->prefix;

    if (rule->slot != TG_SLOT_SHARED || !find_longest_match(builder, prefix, prefix->length))
        set_value(builder, prefix, builder->table_by_length[get_family(prefix)][prefix->length], rule->slot);
}

/* Make the entry for `prefix` in table `index` lead to the smallest subtree that has the length of `prefix`,
 * and the lengths that it led to before. */
static void add_marker(struct builder *builder, const struct tg_prefix *prefix, uint8_t index)
{
    void *value = g_hash_table_lookup(builder->values[index], get_key(builder, prefix, index));
    uint8_t previous = GPOINTER_TO_UINT(value) >> TG_SLOT_BITS, next = builder->tables[index].longer;
    uint32_t other_length = previous ? builder->length_by_table[previous] : prefix->length;

    for (;;) {
        if (builder->length_by_table[next] < MIN(prefix->length, other_length))
            next = builder->tables[next].longer;
        else if (builder->length_by_table[next] > MAX(prefix->length, other_length))
            next = builder->tables[next].shorter;
        else
            break;
    }
    set_value(builder, prefix, index,
              next << TG_SLOT_BITS | find_longest_match(builder, prefix, builder->length_by_table[index]));
}

static void add_markers(struct builder *builder, const struct tg_prefix *prefix)
{
    uint8_t index = TG_LENGTH_TABLE_IPV4_ROOT + get_family(prefix);

    for (uint32_t length; (length = builder->length_by_table[index]) != prefix->length;) {
        if (length < prefix->length)
            add_marker(builder, prefix, index);
        index = length < prefix->length ? builder->tables[index].longer : builder->tables[index].shorter;
    }
}

struct hashed_entry {
    uint64_t word;
    uint32_t bucket;
};

/* Robin Hood insertion. Returns false if an entry would be TG_LPM_MAX_PROBES or more from its bucket. */
static bool insert_entry(struct hashed_entry *array, struct hashed_entry entry)
{
    for (uint32_t i = entry.bucket; i - entry.bucket < TG_LPM_MAX_PROBES; i++) {
        struct hashed_entry existing = array[i];

        if (!existing.word || existing.bucket > entry.bucket) {
            array[i] = entry;
            entry = existing;
        }
        if (!existing.word)
            return true;
    }
    return false;
}

static bool write_table(const struct tg_length_table *table, GHashTable *values, uint64_t *entries)
{
    g_autofree struct hashed_entry *array =
        g_new0(struct hashed_entry, table->bucket_count + TG_LPM_MAX_PROBES);
    GHashTableIter iter;
    void *key, *value;

    for (g_hash_table_iter_init(&iter, values); g_hash_table_iter_next(&iter, &key, &value);) {
        uint64_t hash = GPOINTER_TO_SIZE(key);

        if (!insert_entry(array, (struct hashed_entry){hash << TG_LPM_VALUE_BITS | GPOINTER_TO_UINT(value),
                                                       tg_lpm_get_bucket(table, hash)}))
            return false;
    }
    for (uint32_t i = 0; i < table->bucket_count + TG_LPM_MAX_PROBES; i++)
        entries[table->first_entry + i] = array[i].word;
    return true;
}

/* Lay the tables out in `entries`, growing each until all its insertions succeed. */
static bool write_tables(struct builder *builder, uint64_t *entries, uint32_t capacity)
{
    size_t used = 0, total_size = 0;

    for (int index = TG_LENGTH_TABLE_IPV4_ROOT; index < builder->table_count; index++)
        total_size += g_hash_table_size(builder->values[index]);
    for (int index = TG_LENGTH_TABLE_IPV4_ROOT; index < builder->table_count; index++) {
        struct tg_length_table *table = &builder->tables[index];
        size_t size = g_hash_table_size(builder->values[index]);

        table->first_entry = used;
        table->bucket_count = size * (size <= SMALL_TABLE_SIZE && total_size <= capacity / 16 ? 8 : 2);
        for (;; table->bucket_count += size / 8 + 1) {
            if (used + table->bucket_count + TG_LPM_MAX_PROBES > capacity)
                return false;
            if (write_table(table, builder->values[index], entries))
                break;
        }
        used += table->bucket_count + TG_LPM_MAX_PROBES;
    }
    return true;
}

bool tg_lpm_build(const struct tg_lpm_rule *rules, size_t rule_count,
                  struct tg_length_table tables[TG_LENGTH_TABLE_COUNT], uint64_t *entries, uint32_t capacity)
{
    struct builder builder = {.tables = tables, .table_count = TG_LENGTH_TABLE_IPV4_ROOT + 2};

    memset(tables, 0, TG_LENGTH_TABLE_COUNT * sizeof(*tables));
    create_tables(&builder, rules, rule_count);
    for (size_t i = 0; i < rule_count; i++)
        add_rule(&builder, &rules[i]);
    for (size_t i = 0; i < rule_count; i++)
        add_markers(&builder, &rules[i].prefix);

    bool fits = write_tables(&builder, entries, capacity);

    for (int index = TG_LENGTH_TABLE_IPV4_ROOT; index < builder.table_count; index++)
        g_hash_table_unref(builder.values[index]);
    return fits;
}
