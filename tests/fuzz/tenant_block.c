/* Fuzzes the decoders of tenant blocks and block summaries, whose input may be a corrupt ledger. */
#include "lib/storage/sqlite/tenant_block.h"

#include "lib/storage/block_summary.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length);

static bool accept_any(const char *, const struct tg_summary_range *, void *)
{
    return true;
}

static GArray *check_group(const struct tg_call_group *group, void *histogram)
{
    if (!tg_entry_is_call(&group->total) || !tg_entry_get_outcome_name(&group->total))
        abort();
    return histogram;
}

static void check_session(const struct tg_session_total *total, void *)
{
    if (strlen(total->session) == 0)
        abort();
}

/* A decoded entry has consumed input, has the outcome of its stored code, and has labels inside that input.
 */
static void check_entry(const struct tg_block_reader *reader, const uint8_t *data, const uint8_t *entry_start)
{
    if (reader->bytes.next <= entry_start || reader->bytes.next > reader->bytes.end ||
        !tg_entry_get_outcome_name(&reader->entry) ||
        (uint64_t)tg_entry_get_outcome_code(&reader->entry) != reader->outcome_code)
        abort();
    for (int i = 0; i < TG_LABEL_COUNT; i++) {
        const char *label = reader->entry.labels.all[i];

        if (label && (label < (const char *)data || strchr(label, 0) >= (const char *)reader->bytes.next))
            abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length)
{
    struct tg_varint_reader summary = {data, .end = data + length};
    struct tg_block_reader reader = {.bytes = summary};
    g_autoptr(GArray) histogram = tg_cost_histogram_new();

    for (const uint8_t *start = data; tg_block_read_next(&reader); start = reader.bytes.next)
        check_entry(&reader, data, start);
    tg_block_summary_visit(&summary, "t",
                           &(struct tg_summary_visitor){accept_any, check_group, check_session}, histogram);
    if (histogram->len > TG_COST_BUCKET_COUNT)
        abort();
    return 0;
}
