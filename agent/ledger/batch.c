#include "agent/ledger/batch.h"

#include "lib/policy/fields.h"

#define MINUTE_MS 60000
#define REFUSAL_COST_MAX INT64_C(1000000000000000)

struct refusal_sum {
    struct tg_refusal_count refusal; /* the first one added, with the total `cost` */
    int64_t count, last_at;
};

struct tg_batch *tg_batch_new(int64_t number, int64_t last_seq)
{
    struct tg_batch *batch = g_new(struct tg_batch, 1);

    *batch =
        (struct tg_batch){number, last_seq, INT64_MAX, .entries = g_ptr_array_new_with_free_func(g_free)};
    return batch;
}

void tg_batch_free(struct tg_batch *batch)
{
    g_ptr_array_unref(batch->entries);
    g_clear_pointer(&batch->checkpoints, g_hash_table_unref);
    g_clear_pointer(&batch->refusal_counts, g_hash_table_unref);
    for (struct tg_commit_task *task; (task = g_queue_pop_head(&batch->commit_tasks)); g_free(task))
        if (task->free)
            task->free(task->data);
    g_free(batch);
}

void tg_batch_add_entry(struct tg_batch *batch, const struct tg_ledger_entry *entry)
{
    g_ptr_array_add(batch->entries, tg_copy_with_labels(&entry->labels, sizeof(*entry)));
    batch->last_seq++;
    batch->earliest_period_end = MIN(batch->earliest_period_end, entry->period_end);
}

static guint hash_checkpoint(gconstpointer checkpoint)
{
    return g_str_hash(((const struct tg_checkpoint *)checkpoint)->name);
}

static gboolean is_same_checkpoint(gconstpointer a, gconstpointer b)
{
    const struct tg_checkpoint *first = a, *second = b;

    return first->kind == second->kind && strcmp(first->name, second->name) == 0;
}

void tg_batch_add_checkpoint(struct tg_batch *batch, const struct tg_checkpoint *checkpoint)
{
    if (!batch->checkpoints)
        batch->checkpoints = g_hash_table_new_full(hash_checkpoint, is_same_checkpoint, g_free, NULL);
    g_hash_table_add(batch->checkpoints, g_memdup2(checkpoint, sizeof(*checkpoint)));
}

static guint hash_refusal(gconstpointer key)
{
    const struct tg_refusal_count *refusal = key;

    return g_direct_hash(refusal->tenant) + 31 * g_direct_hash(refusal->dimension) +
           g_direct_hash(refusal->model);
}

static gboolean is_same_refusal(gconstpointer a, gconstpointer b)
{
    const struct tg_refusal_count *first = a, *second = b;

    return first->tenant == second->tenant && first->model == second->model &&
           first->dimension == second->dimension && first->code == second->code &&
           first->scope == second->scope && first->observed == second->observed &&
           first->at / MINUTE_MS == second->at / MINUTE_MS;
}

void tg_refusal_counts_add(GHashTable **counts, const struct tg_refusal_count *refusal)
{
    if (!*counts)
        *counts = g_hash_table_new_full(hash_refusal, is_same_refusal, g_free, NULL);

    struct refusal_sum *sum = g_hash_table_lookup(*counts, refusal);

    if (sum) {
        sum->count += 1 + refusal->extra_count;
        sum->last_at = MAX(sum->last_at, refusal->at);
        sum->refusal.cost = MIN(sum->refusal.cost + refusal->cost, REFUSAL_COST_MAX);
    } else {
        g_hash_table_add(
            *counts,
            g_memdup2(&(struct refusal_sum){*refusal, 1 + refusal->extra_count, refusal->at}, sizeof(*sum)));
    }
}

static void write_checkpoint(void *key, void *, void *db)
{
    const struct tg_checkpoint *checkpoint = key;
    const int64_t *values = checkpoint->values;

    tg_db_run(db, "INSERT INTO marks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", "itiiiiiii", checkpoint->kind,
              checkpoint->name, checkpoint->at, checkpoint->expires, values[0], values[1], values[2],
              values[3], values[4]);
}

/* A row gets a new `seq` on each update, so that fleet replication can find the changed rows. */
static void write_refusal_counts(struct tg_db *db, GHashTable *counts)
{
    int64_t seq = tg_db_run(db, "SELECT refusals_seq FROM ledger", "");
    GHashTableIter iter;
    void *key;

    g_hash_table_iter_init(&iter, counts);
    while (g_hash_table_iter_next(&iter, &key, NULL)) {
        const struct refusal_sum *sum = key;
        const struct tg_refusal_count *refusal = &sum->refusal;

        tg_db_run(db,
                  "INSERT INTO refusals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
                  "ON CONFLICT DO UPDATE SET count = count + excluded.count, cost = cost + excluded.cost,"
                  "  first_at = min(first_at, excluded.first_at), last_at = max(last_at, excluded.last_at),"
                  "  seq = excluded.seq",
                  "ittttttiiiii", refusal->at / MINUTE_MS * MINUTE_MS, refusal->tenant ?: "",
                  refusal->model ?: "", refusal->code ? tg_code_names[refusal->code] : TG_DROPPED_CODE,
                  tg_scope_names[refusal->scope], refusal->dimension,
                  tg_mode_names[refusal->observed ? TG_OBSERVE : TG_ENFORCE], sum->count, refusal->cost,
                  refusal->at, sum->last_at, ++seq);
    }
    tg_db_run(db, "UPDATE ledger SET refusals_seq = ?", "i", seq);
}

void tg_batch_write(struct tg_db *db, const struct tg_batch *batch)
{
    int64_t seq = batch->last_seq - batch->entries->len;

    for (guint i = 0; i < batch->entries->len; i++)
        tg_ledger_write_entry(db, ++seq, batch->entries->pdata[i]);
    if (batch->checkpoints)
        g_hash_table_foreach(batch->checkpoints, write_checkpoint, db);
    if (batch->refusal_counts)
        write_refusal_counts(db, batch->refusal_counts);
    for (GList *link = batch->commit_tasks.head; link; link = link->next) {
        const struct tg_commit_task *task = link->data;

        task->write(db, task->data);
    }
}
