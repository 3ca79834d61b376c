#include "lib/storage/sqlite/tenant_block.h"

#include "lib/storage/block_summary.h"
#include "lib/storage/sqlite/entry_index.h"

#define SEGMENT_SIZE (INT64_C(1) << TG_SEGMENT_BITS)
#define ENTRIES_PER_STEP 512
#define PAUSE_FACTOR 9 /* while commits arrive, pause this many times the duration of a step */
#define NUMBER_COUNT (1 + TG_ENTRY_NUMBER_COUNT) /* the outcome code is the first */
#define SUMMARY_MIN_ENTRIES 256

/* Building stops during a burst of BURST_ENTRIES per RATE_INTERVAL, unless the backlog reaches BACKLOG_MAX.
 */
#define RATE_INTERVAL (100 * TG_MILLISECOND)
#define BURST_ENTRIES 2000
#define BACKLOG_MAX (256 * SEGMENT_SIZE)

/* A block being encoded. `seq`, `numbers` and `label_offsets` describe its last entry. */
struct encoder {
    GString *bytes;
    int64_t seq;
    uint64_t numbers[NUMBER_COUNT];
    uint32_t label_offsets[TG_LABEL_COUNT]; /* into `bytes`; 0 if the label has not occurred */
    int entry_count;
    struct tg_block_summary *summary; /* NULL below SUMMARY_MIN_ENTRIES, as is `unsummarized` */
    struct encoder *unsummarized;
};

struct tg_block_builder {
    struct tg_db *db;
    GTree *encoders;     /* by tenant */
    int64_t encoded_seq; /* the last entry that is in an encoder or a stored block */
    int64_t first_at, last_at;
    tg_time rate_sampled_at, paused_until;
    int64_t rate_sampled_seq;
    bool in_burst;
    int64_t previous_written_seq; /* at the last step */
};

static void encode_entry(struct encoder *encoder, int64_t seq, struct tg_ledger_entry *entry)
{
    char header[2 * TG_VARINT_MAX], deltas[NUMBER_COUNT * TG_VARINT_MAX], *end = deltas;
    GString *bytes = encoder->bytes;
    uint64_t mask = 0;

    for (int i = 0; i < TG_LABEL_COUNT; i++)
        if (strcmp(entry->labels.all[i] ?: "",
                   encoder->label_offsets[i] ? bytes->str + encoder->label_offsets[i] : "") != 0)
            mask |= UINT64_C(1) << i;
    for (int i = 0; i < NUMBER_COUNT; i++) {
        uint64_t delta = (uint64_t)(i ? TG_ENTRY_NUMBER(entry, i - 1) : tg_entry_get_outcome_code(entry)) -
                         encoder->numbers[i];

        if (!delta)
            continue;
        mask |= UINT64_C(1) << (TG_LABEL_COUNT + i);
        end = tg_write_varint(end, delta << 1 ^ -(delta >> 63));
        encoder->numbers[i] += delta;
    }
    g_string_append_len(bytes, header,
                        tg_write_varint(tg_write_varint(header, seq - encoder->seq), mask) - header);
    for (int i = 0; i < TG_LABEL_COUNT; i++)
        if (mask >> i & 1) {
            encoder->label_offsets[i] = bytes->len;
            tg_write_label(bytes, entry->labels.all[i]);
        }
    g_string_append_len(bytes, deltas, end - deltas);
    encoder->seq = seq;
}

bool tg_block_read_next(struct tg_block_reader *reader)
{
    struct tg_varint_reader *bytes = &reader->bytes;

    if (bytes->next == bytes->end)
        return false;
    reader->seq = (int64_t)(reader->seq + tg_read_varint(bytes));
    for (uint64_t mask = tg_read_varint(bytes); mask; mask &= mask - 1) {
        int bit = __builtin_ctzll(mask);

        if (bit < TG_LABEL_COUNT) {
            reader->entry.labels.all[bit] = tg_read_label(bytes);
        } else if (bit < TG_LABEL_COUNT + NUMBER_COUNT) {
            uint64_t delta = tg_read_varint(bytes);

            delta = delta >> 1 ^ -(delta & 1);
            if (bit == TG_LABEL_COUNT)
                tg_entry_set_outcome_code(&reader->entry, (int64_t)(reader->outcome_code += delta));
            else
                *(uint64_t *)&TG_ENTRY_NUMBER(&reader->entry, bit - TG_LABEL_COUNT - 1) += delta;
        } else {
            bytes->corrupt = true;
        }
    }
    bytes->corrupt |= reader->entry.kind == TG_ENTRY_UNKNOWN;
    return !bytes->corrupt;
}

static struct encoder *new_encoder(void)
{
    return g_memdup2(&(struct encoder){.bytes = g_string_new(NULL)}, sizeof(struct encoder));
}

static void free_encoder(void *data)
{
    for (struct encoder *encoder = data, *next; encoder; encoder = next) {
        next = encoder->unsummarized;
        g_clear_pointer(&encoder->summary, tg_block_summary_free);
        g_string_free(encoder->bytes, true);
        g_free(encoder);
    }
}

static void add_to_summary(struct encoder *encoder, int64_t seq, struct tg_ledger_entry *entry)
{
    if (tg_block_summary_accepts(entry))
        tg_block_summary_add(encoder->summary, entry);
    else
        encode_entry(encoder->unsummarized, seq, entry);
}

static void add_entry(struct encoder *encoder, int64_t seq, struct tg_ledger_entry *entry)
{
    encode_entry(encoder, seq, entry);
    if (encoder->summary) {
        add_to_summary(encoder, seq, entry);
    } else if (++encoder->entry_count == SUMMARY_MIN_ENTRIES) {
        const uint8_t *bytes = (const uint8_t *)encoder->bytes->str;
        struct tg_block_reader reader = {.bytes = {bytes, .end = bytes + encoder->bytes->len}};

        encoder->summary = tg_block_summary_new();
        encoder->unsummarized = new_encoder();
        while (tg_block_read_next(&reader))
            add_to_summary(encoder, reader.seq, &reader.entry);
    }
}

static int compare_names(gconstpointer a, gconstpointer b, gpointer)
{
    return strcmp(a, b);
}

static void start_segment(struct tg_block_builder *builder)
{
    g_tree_remove_all(builder->encoders);
    builder->encoded_seq = tg_db_run(builder->db, "SELECT max(folded, rolled_up) FROM ledger", "");
    builder->first_at = INT64_MAX;
    builder->last_at = 0;
}

struct tg_block_builder *tg_block_builder_new(struct tg_db *db)
{
    struct tg_block_builder *builder = g_new(struct tg_block_builder, 1);

    *builder =
        (struct tg_block_builder){db, .encoders = g_tree_new_full(compare_names, NULL, g_free, free_encoder)};
    start_segment(builder);
    return builder;
}

void tg_block_builder_free(struct tg_block_builder *builder)
{
    g_tree_unref(builder->encoders);
    g_free(builder);
}

static void strip_entry(struct tg_ledger_entry *entry)
{
    entry->labels.tenant = NULL;
    if (tg_entry_is_linked(entry))
        return;
    entry->labels.call = entry->labels.parent = entry->labels.trace = NULL;
    tg_entry_clear_details(entry);
}

static void encode_entries(struct tg_block_builder *builder, int64_t last_seq)
{
    sqlite3_stmt *row = tg_db_query(
        builder->db, "SELECT " TG_ENTRY_COLUMNS " FROM entries WHERE seq > ? AND seq <= ? ORDER BY seq", "ii",
        builder->encoded_seq, last_seq);
    struct tg_ledger_entry entry;

    while (tg_db_next_row(builder->db, row)) {
        int64_t seq = tg_ledger_read_entry(row, &entry);
        const char *tenant = entry.labels.tenant ?: "";
        struct encoder *encoder = g_tree_lookup(builder->encoders, tenant);

        if (!encoder)
            g_tree_insert(builder->encoders, g_strdup(tenant), encoder = new_encoder());
        builder->first_at = MIN(builder->first_at, entry.admitted_at);
        builder->last_at = MAX(builder->last_at, tg_entry_get_latest_time(&entry));
        strip_entry(&entry);
        add_entry(encoder, seq, &entry);
    }
    builder->encoded_seq = last_seq;
}

static gboolean write_block(void *tenant, void *value, void *context)
{
    const struct tg_block_builder *builder = context;
    const struct encoder *encoder = value;
    g_autoptr(GString) summary = encoder->summary ? g_string_new(NULL) : NULL;
    const GString *blobs[] = {summary, summary ? encoder->unsummarized->bytes : NULL, encoder->bytes};
    sqlite3_stmt *insert = tg_db_query(builder->db, "INSERT INTO folios VALUES (?, ?, ?, ?, ?, ?)", "iti",
                                       builder->encoded_seq >> TG_SEGMENT_BITS, tenant,
                                       summary ? tg_block_summary_encode(encoder->summary, summary) : 0);

    for (size_t i = 0; i < G_N_ELEMENTS(blobs); i++)
        sqlite3_bind_blob(insert, 4 + i, blobs[i] ? blobs[i]->str : NULL, blobs[i] ? blobs[i]->len : 0,
                          SQLITE_STATIC);
    tg_db_finish(builder->db, insert);
    return false;
}

static int write_segment(struct tg_block_builder *builder, struct tg_error *err)
{
    tg_db_begin(builder->db);
    g_tree_foreach(builder->encoders, write_block, builder);
    tg_db_run(builder->db, "INSERT INTO folded_segments VALUES (?, ?, ?)", "iii",
              builder->encoded_seq >> TG_SEGMENT_BITS, builder->first_at, builder->last_at);
    tg_db_run(builder->db, "UPDATE ledger SET folded = ?", "i", builder->encoded_seq);
    return tg_db_commit(builder->db, err);
}

int tg_block_builder_run(struct tg_block_builder *builder, int64_t written_seq, tg_time now,
                         struct tg_error *err)
{
    int64_t segment_end = (builder->encoded_seq + 1) | (SEGMENT_SIZE - 1);

    if (now - builder->rate_sampled_at >= RATE_INTERVAL) {
        builder->in_burst =
            (written_seq - builder->rate_sampled_seq) / ((now - builder->rate_sampled_at) / RATE_INTERVAL) >
                BURST_ENTRIES &&
            builder->rate_sampled_at;
        builder->rate_sampled_at = now;
        builder->rate_sampled_seq = written_seq;
    }
    if (written_seq < segment_end || ((builder->in_burst || now < builder->paused_until) &&
                                      written_seq - builder->encoded_seq < BACKLOG_MAX))
        return 0;

    tg_time started_at = tg_read_clock(CLOCK_MONOTONIC);

    encode_entries(builder, MIN(builder->encoded_seq + ENTRIES_PER_STEP, segment_end));

    int status =
        builder->encoded_seq == segment_end ? write_segment(builder, err) : tg_db_check(builder->db, err);

    if (status || builder->encoded_seq == segment_end)
        start_segment(builder);
    /* Without a pause, each commit would wait for a step until the backlog is gone. */
    if (builder->previous_written_seq && written_seq != builder->previous_written_seq)
        builder->paused_until = now + (1 + PAUSE_FACTOR) * (tg_read_clock(CLOCK_MONOTONIC) - started_at);
    builder->previous_written_seq = written_seq;
    return status ?: 1;
}
