#include "lib/report/top_sessions.h"

#include "lib/base/number.h"

struct tg_session_totals {
    GHashTable *totals;
    GStringChunk *tenants;         /* interned, so compared by address */
    struct tg_session_total *last; /* a one-entry cache */
};

static guint hash_total(gconstpointer key)
{
    const struct tg_session_total *total = key;

    return g_str_hash(total->session) * 31 + g_direct_hash(total->tenant);
}

static gboolean is_same_session(gconstpointer a, gconstpointer b)
{
    const struct tg_session_total *first = a, *second = b;

    return first->tenant == second->tenant && strcmp(first->session, second->session) == 0;
}

struct tg_session_totals *tg_session_totals_new(void)
{
    struct tg_session_totals sessions = {g_hash_table_new_full(hash_total, is_same_session, g_free, NULL),
                                         .tenants = g_string_chunk_new(4096)};

    return g_memdup2(&sessions, sizeof(sessions));
}

void tg_session_totals_free(struct tg_session_totals *sessions)
{
    g_hash_table_unref(sessions->totals);
    g_string_chunk_free(sessions->tenants);
    g_free(sessions);
}

static struct tg_session_total *get_total(struct tg_session_totals *sessions, const char *tenant,
                                          const char *session)
{
    struct tg_session_total *total = sessions->last;
    struct tg_session_total key = {total && strcmp(total->tenant, tenant) == 0
                                       ? total->tenant
                                       : g_string_chunk_insert_const(sessions->tenants, tenant),
                                   .session = session};

    if (!total || !is_same_session(total, &key))
        total = g_hash_table_lookup(sessions->totals, &key);
    if (!total) {
        size_t size = strlen(session) + 1;

        total = g_malloc(sizeof(*total) + size);
        *total = (struct tg_session_total){key.tenant, .session = memcpy(total + 1, session, size)};
        g_hash_table_add(sessions->totals, total);
    }
    return sessions->last = total;
}

void tg_session_totals_add(struct tg_session_totals *sessions, const struct tg_session_total *other)
{
    struct tg_session_total *total = get_total(sessions, other->tenant, other->session);

    total->call_count += other->call_count;
    total->input += other->input;
    total->output += other->output;
    total->charged = tg_add_saturating(total->charged, other->charged);
}

static int compare_totals(const struct tg_session_total *first, const struct tg_session_total *second)
{
    return TG_COMPARE(second->charged, first->charged)
               ?: strcmp(first->tenant, second->tenant) ?: strcmp(first->session, second->session);
}

GPtrArray *tg_session_totals_get_top(struct tg_session_totals *sessions, guint count)
{
    GPtrArray *top = g_ptr_array_new();
    GHashTableIter iter;
    void *total;

    g_hash_table_iter_init(&iter, sessions->totals);
    while (g_hash_table_iter_next(&iter, &total, NULL)) {
        guint index = top->len;

        while (index > 0 && compare_totals(total, top->pdata[index - 1]) < 0)
            index--;
        if (index < count) {
            g_ptr_array_insert(top, index, total);
            g_ptr_array_set_size(top, MIN(top->len, count));
        }
    }
    return top;
}
