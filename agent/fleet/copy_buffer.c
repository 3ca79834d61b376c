#include "agent/fleet/copy_buffer.h"

#define CHUNK_SIZE 65536
#define CHUNKS_MAX 256
#define FIELD_COUNT (3 + TG_LABEL_COUNT + TG_ENTRY_NUMBER_COUNT)

/* The rows of the entries with `after_seq` < seq <= `last_seq`. */
struct chunk {
    int64_t after_seq, last_seq;
    GString *rows;
};

struct tg_copy_buffer {
    GMutex lock;
    int32_t host; /* 0 until the first upload */
    GQueue chunks;
};

struct tg_copy_buffer *tg_copy_buffer_new(void)
{
    struct tg_copy_buffer *buffer = g_new0(struct tg_copy_buffer, 1);

    g_mutex_init(&buffer->lock);
    return buffer;
}

static void free_chunk(void *chunk)
{
    g_string_free(((struct chunk *)chunk)->rows, true);
    g_free(chunk);
}

void tg_copy_buffer_free(struct tg_copy_buffer *buffer)
{
    g_queue_clear_full(&buffer->chunks, free_chunk);
    g_mutex_clear(&buffer->lock);
    g_free(buffer);
}

static inline char *write_field(char *out, const void *bytes, int32_t size)
{
    out = mempcpy(out, &(int32_t){GINT32_TO_BE(bytes ? size : -1)}, sizeof(size));
    return bytes ? mempcpy(out, bytes, size) : out;
}

static inline char *write_number(char *out, int64_t number)
{
    return write_field(out, &(int64_t){GINT64_TO_BE(number)}, sizeof(number));
}

/* Append a COPY row: `host`, then TG_ENTRY_COLUMNS. */
static void write_row(GString *rows, int32_t host, int64_t seq, const struct tg_ledger_entry *entry)
{
    const char *texts[TG_LABEL_COUNT + 1];
    size_t sizes[TG_LABEL_COUNT + 1], start = rows->len,
                                      max_size = FIELD_COUNT * (sizeof(int32_t) + sizeof(int64_t));

    memcpy(texts, entry->labels.all, sizeof(entry->labels.all));
    texts[TG_LABEL_COUNT] = tg_entry_get_outcome_name(entry);
    for (int i = 0; i <= TG_LABEL_COUNT; i++)
        max_size += sizes[i] = texts[i] ? strlen(texts[i]) : 0;

    char *out = g_string_set_size(rows, start + max_size)->str + start;

    out = mempcpy(out, &(int16_t){GINT16_TO_BE(FIELD_COUNT)}, sizeof(int16_t));
    out = write_field(out, &(int32_t){GINT32_TO_BE(host)}, sizeof(host));
    out = write_number(out, seq);
    for (int i = 0; i <= TG_LABEL_COUNT; i++)
        out = write_field(out, texts[i], sizes[i]);
    for (int i = 0; i < TG_ENTRY_NUMBER_COUNT; i++)
        out = write_number(out, TG_ENTRY_NUMBER(entry, i));
    g_string_truncate(rows, out - rows->str);
}

/* The chunk to append entry `seq` to, or NULL if the buffer is full. */
static struct chunk *get_writable_chunk(struct tg_copy_buffer *buffer, int64_t seq)
{
    struct chunk *chunk = g_queue_peek_tail(&buffer->chunks);

    if (chunk && chunk->last_seq == seq - 1 && chunk->rows->len < CHUNK_SIZE * 15 / 16)
        return chunk;
    if (!buffer->host || buffer->chunks.length >= CHUNKS_MAX)
        return NULL;
    chunk = g_new(struct chunk, 1);
    *chunk = (struct chunk){seq - 1, .rows = g_string_sized_new(CHUNK_SIZE - 1)};
    g_queue_push_tail(&buffer->chunks, chunk);
    return chunk;
}

void tg_copy_buffer_add(void *context, const struct tg_batch *batch)
{
    struct tg_copy_buffer *buffer = context;
    int64_t seq = batch->last_seq - batch->entries->len;
    struct chunk *chunk;

    g_mutex_lock(&buffer->lock);
    for (guint i = 0; i < batch->entries->len && (chunk = get_writable_chunk(buffer, ++seq)); i++) {
        write_row(chunk->rows, buffer->host, seq, batch->entries->pdata[i]);
        chunk->last_seq = seq;
    }
    g_mutex_unlock(&buffer->lock);
}

/*
 * Pop the chunk that follows `after_seq` and ends by `*last_seq`. Otherwise return NULL, with `*last_seq`
 * lowered to the start of the next buffered chunk.
 */
static struct chunk *pop_chunk(struct tg_copy_buffer *buffer, int32_t host, int64_t after_seq,
                               int64_t *last_seq)
{
    struct chunk *chunk;

    g_mutex_lock(&buffer->lock);
    while ((chunk = g_queue_peek_head(&buffer->chunks)) &&
           (chunk->after_seq < after_seq || buffer->host != host))
        free_chunk(g_queue_pop_head(&buffer->chunks));
    buffer->host = host;
    if (chunk && chunk->after_seq > after_seq)
        *last_seq = MIN(*last_seq, chunk->after_seq);
    chunk = chunk && chunk->last_seq <= *last_seq ? g_queue_pop_head(&buffer->chunks) : NULL;
    g_mutex_unlock(&buffer->lock);
    return chunk;
}

static void send_from_ledger(struct tg_db *ledger, int32_t host, int64_t after_seq, int64_t last_seq,
                             struct tg_pg *pg)
{
    sqlite3_stmt *row =
        tg_db_query(ledger, "SELECT " TG_ENTRY_COLUMNS " FROM entries WHERE seq > ? AND seq <= ?", "ii",
                    after_seq, last_seq);
    g_autoptr(GString) rows = g_string_new(NULL);
    struct tg_ledger_entry entry;

    while (tg_db_next_row(ledger, row)) {
        write_row(rows, host, tg_ledger_read_entry(row, &entry), &entry);
        if (rows->len >= CHUNK_SIZE) {
            tg_pg_copy_write(pg, rows);
            g_string_truncate(rows, 0);
        }
    }
    tg_pg_copy_write(pg, rows);
}

void tg_copy_buffer_send(struct tg_copy_buffer *buffer, struct tg_db *ledger, int32_t host, int64_t after_seq,
                         int64_t last_seq, struct tg_pg *pg)
{
    /* The COPY signature, zero flags and an empty header extension. */
    static const char header[19] = "PGCOPY\n\377\r\n";
    g_autoptr(GString) frame = g_string_new_len(header, sizeof(header));

    tg_pg_copy_begin(pg, "COPY tollgate.entries (host, " TG_ENTRY_COLUMNS ") FROM STDIN (FORMAT binary)");
    tg_pg_copy_write(pg, frame);
    while (after_seq < last_seq) {
        int64_t chunk_end_seq = last_seq;
        struct chunk *chunk = pop_chunk(buffer, host, after_seq, &chunk_end_seq);

        if (chunk) {
            tg_pg_copy_write(pg, chunk->rows);
            chunk_end_seq = chunk->last_seq;
            free_chunk(chunk);
        } else {
            send_from_ledger(ledger, host, after_seq, chunk_end_seq, pg);
        }
        after_seq = chunk_end_seq;
    }
    tg_pg_copy_write(pg, g_string_assign(frame, "\377\377"));
    tg_pg_copy_end(pg);
}
