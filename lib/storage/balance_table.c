#include "lib/storage/balance_table.h"

static guint hash_row(gconstpointer key)
{
    const struct tg_tenant_balance *row = key;

    return g_str_hash(row->tenant) * 31 + row->balance.start / 1000;
}

static gboolean is_same_row(gconstpointer a, gconstpointer b)
{
    const struct tg_tenant_balance *first = a, *second = b;

    return first->balance.start == second->balance.start && strcmp(first->tenant, second->tenant) == 0;
}

GHashTable *tg_balance_table_new(void)
{
    return g_hash_table_new_full(hash_row, is_same_row, g_free, NULL);
}

struct tg_tenant_balance *tg_balance_table_get(GHashTable *table, const char *tenant, int64_t period_start)
{
    struct tg_tenant_balance key = {tenant ?: "", {period_start, .end = INT64_MAX}};
    struct tg_tenant_balance *row = g_hash_table_lookup(table, &key);

    if (!row) {
        size_t size = strlen(key.tenant) + 1;

        row = g_malloc(sizeof(*row) + size);
        *row = (struct tg_tenant_balance){memcpy(row + 1, key.tenant, size), key.balance};
        g_hash_table_add(table, row);
    }
    return row;
}

void tg_balance_table_add(GHashTable *table, const char *tenant, const struct tg_balance *balance)
{
    tg_balance_add(&tg_balance_table_get(table, tenant, balance->start)->balance, balance);
}

static int compare_tenants(gconstpointer a, gconstpointer b)
{
    return strcmp((*(struct tg_tenant_balance *const *)a)->tenant,
                  (*(struct tg_tenant_balance *const *)b)->tenant);
}

GPtrArray *tg_balance_table_get_sorted(GHashTable *table)
{
    GPtrArray *sorted = g_ptr_array_sized_new(g_hash_table_size(table));
    GHashTableIter iter;
    void *row;

    g_hash_table_iter_init(&iter, table);
    while (g_hash_table_iter_next(&iter, &row, NULL))
        g_ptr_array_add(sorted, row);
    g_ptr_array_sort(sorted, compare_tenants);
    return sorted;
}
