#include "lib/storage/ledger_entry.h"

#include <glib.h>

void *tg_copy_with_labels(const union tg_labels *labels, size_t size)
{
    size_t sizes[TG_LABEL_COUNT], total_size = size;

    for (int i = 0; i < TG_LABEL_COUNT; i++)
        total_size += sizes[i] = labels->all[i] ? strlen(labels->all[i]) + 1 : 0;

    union tg_labels *copy = memcpy(g_malloc(total_size), labels, size);
    char *strings = (char *)copy + size;

    for (int i = 0; i < TG_LABEL_COUNT; i++)
        if (labels->all[i]) {
            copy->all[i] = memcpy(strings, labels->all[i], sizes[i]);
            strings += sizes[i];
        }
    return copy;
}

void tg_entry_add(struct tg_ledger_entry *entry, const struct tg_ledger_entry *other, int sign)
{
    entry->tokens.input += sign * other->tokens.input;
    entry->tokens.cached += sign * other->tokens.cached;
    entry->tokens.output += sign * other->tokens.output;
    entry->cost += sign * other->cost;
    entry->charged += sign * other->charged;
}

void tg_balance_add(struct tg_balance *balance, const struct tg_balance *other)
{
    balance->end = MIN(balance->end, other->end);
    balance->first_at = MIN(balance->first_at ?: INT64_MAX, other->first_at);
    balance->used += other->used;
    balance->granted += other->granted;
}
