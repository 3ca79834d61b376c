#include "lib/report/compensations.h"

#include "lib/base/number.h"
#include "lib/base/text.h"

const char *const tg_compensation_state_names[TG_COMPENSATION_STATE_COUNT] = {
    "scheduled", "handed_over", "running", "done", "revoking", "revoked"};

struct journal_scan {
    GHashTable *by_id;
    GPtrArray *found;
    int status;
    struct tg_error *err;
};

static void free_compensation(void *data)
{
    struct tg_compensation *compensation = data;

    g_clear_pointer(&compensation->spec, tg_spec_free);
    g_clear_pointer(&compensation->duplicate, free_compensation);
    json_object_put(compensation->last_charge_at);
    g_free(compensation->id);
    g_free(compensation->user);
    g_free(compensation->reason);
    g_free(compensation->revoked_by);
    g_free(compensation->revoke_reason);
    g_free(compensation);
}

/* Find or append the list element for host `origin`. The head also holds the totals of all hosts. */
static struct tg_compensation *get_host_part(struct tg_compensation *compensation, int64_t origin)
{
    while (compensation->spec && compensation->origin != origin) {
        if (!compensation->duplicate)
            compensation->duplicate = g_new0(struct tg_compensation, 1);
        compensation = compensation->duplicate;
    }
    compensation->origin = origin;
    return compensation;
}

static void read_spec(struct journal_scan *scan, struct tg_compensation *part,
                      const struct tg_journal_record *record)
{
    if (part->created_at)
        return;
    part->created_at = record->at;
    part->user = g_strdup(record->who);
    part->reason = g_strdup(record->why);
    if (!scan->status && tg_spec_parse(record->detail, &part->spec, scan->err))
        scan->status = tg_fail(scan->err, -EINVAL, "compensation %s: %s", record->name, scan->err->text);
}

static void read_start(struct tg_compensation *compensation, const struct tg_journal_record *record)
{
    g_autoptr(json_object) detail = json_tokener_parse(record->detail ?: "");
    struct tg_compensation *part = get_host_part(compensation, record->origin);

    compensation->started_at = record->at;
    part->until = tg_json_get_int(detail, "until");
    part->settled_until = tg_json_get_int(detail, "settled_until");
    json_object_put(part->last_charge_at);
    part->last_charge_at = json_object_get(json_object_object_get(detail, "seen"));
    compensation->tenant_count += tg_json_get_int(detail, "tenants");
    compensation->skipped_count += tg_json_get_int(detail, "skipped");
    compensation->total = tg_add_saturating(compensation->total, tg_json_get_int(detail, "total"));
}

/* Records from two hosts may arrive in either order. */
static void read_record(const struct tg_journal_record *record, void *context)
{
    struct journal_scan *scan = context;
    struct tg_compensation *compensation = g_hash_table_lookup(scan->by_id, record->name);
    int state = tg_text_find(tg_compensation_state_names, TG_COMPENSATION_STATE_COUNT, record->action);

    if (!compensation) {
        compensation = g_new0(struct tg_compensation, 1);
        g_hash_table_insert(scan->by_id, compensation->id = g_strdup(record->name), compensation);
        g_ptr_array_add(scan->found, compensation);
    }
    if (state == TG_HANDED_OVER && record->origin)
        return;
    /* A host may schedule again what it has handed over. */
    compensation->state = MAX(compensation->state == TG_HANDED_OVER ? 0 : (int)compensation->state, state);
    if (state == TG_SCHEDULED) {
        read_spec(scan, get_host_part(compensation, record->origin), record);
    } else if (state == TG_RUNNING) {
        read_start(compensation, record);
    } else if (state == TG_DONE) {
        compensation->done_at = record->at;
    } else if (state >= TG_REVOKING && !compensation->revoked_at) {
        compensation->revoked_at = record->at;
        compensation->revoked_by = g_strdup(record->who);
        compensation->revoke_reason = g_strdup(record->why);
    }
}

/* Free the elements that fail `predicate`, and keep the order of the rest. */
static void filter_compensations(GPtrArray *compensations,
                                 bool (*predicate)(const struct tg_compensation *compensation))
{
    for (guint i = compensations->len; i-- > 0;)
        if (!predicate(compensations->pdata[i]))
            g_ptr_array_remove_index(compensations, i);
}

/* A host's journal may have only the revocation of another host's compensation. */
static bool has_spec(const struct tg_compensation *compensation)
{
    return compensation->spec;
}

int tg_compensations_read(struct tg_ledger_reader *reader, const char *id, GPtrArray **found,
                          struct tg_error *err)
{
    g_autoptr(GHashTable) by_id = g_hash_table_new(g_str_hash, g_str_equal);
    struct journal_scan scan = {by_id, *found = g_ptr_array_new_with_free_func(free_compensation), 0, err};
    int status = reader->read_journal(reader, TG_JOURNAL_COMPENSATION, id, read_record, &scan, err);

    filter_compensations(*found, has_spec);
    return status ? status : scan.status;
}

static bool is_started_refund(const struct tg_compensation *compensation)
{
    return compensation->spec->mode == TG_REFUND && compensation->started_at;
}

static int compare_starts(gconstpointer a, gconstpointer b)
{
    const struct tg_compensation *first = *(void *const *)a, *second = *(void *const *)b;

    return TG_COMPARE(first->started_at, second->started_at);
}

void tg_compensations_keep_refunds(GPtrArray *compensations)
{
    filter_compensations(compensations, is_started_refund);
    g_ptr_array_sort(compensations, compare_starts);
}

/* A host may replicate charges after the refund that are older than it, so compare by origin. */
static bool includes_charge(const struct tg_compensation *part, const struct tg_ledger_entry *total)
{
    if (!part->spec || total->at >= (total->provisional ? part->settled_until : part->until) ||
        !tg_spec_refunds_entry(part->spec, total) || !tg_spec_refunds_outcome(part->spec, total))
        return false;
    return total->origin && part->last_charge_at
               ? total->at <= tg_json_get_int(part->last_charge_at, TG_ORIGIN_KEY(total->origin))
               : total->origin == part->origin;
}

/*
 * Refunded calls are not stored: a refund covers the matching charges that it saw and that no other refund
 * covered at the time.
 */
const struct tg_compensation *tg_refunds_find(const GPtrArray *refunds, const struct tg_ledger_entry *total)
{
    const struct tg_compensation *holder = NULL;

    for (guint i = 0; i < refunds->len; i++) {
        const struct tg_compensation *refund = refunds->pdata[i];
        bool is_unrefunded = !holder || (holder->revoked_at && holder->revoked_at < refund->until);

        for (const struct tg_compensation *part = refund; is_unrefunded && part; part = part->duplicate)
            if (includes_charge(part, total))
                holder = refund;
    }
    return holder && !holder->revoked_at ? holder : NULL;
}

static void add_grant(const struct tg_compensation_grant *grant, void *sum)
{
    int64_t before = ((struct tg_compensation_grant *)sum)->amount;

    *(struct tg_compensation_grant *)sum =
        (struct tg_compensation_grant){NULL, before + grant->amount, grant->period_start, grant->period_end};
}

int tg_compensation_read_grant(struct tg_ledger_reader *reader, const struct tg_compensation *compensation,
                               const char *tenant, struct tg_compensation_grant *grant, struct tg_error *err)
{
    *grant = (struct tg_compensation_grant){};
    return compensation->started_at
               ? reader->read_grants(reader, compensation->id, tenant, add_grant, grant, err)
               : 0;
}

static void set_found(const struct tg_impact *, void *found)
{
    *(bool *)found = true;
}

int tg_compensation_check_recipient(struct tg_ledger_reader *reader,
                                    const struct tg_compensation *compensation, const char *tenant,
                                    bool *is_recipient, struct tg_error *err)
{
    const struct tg_compensation_spec *spec = compensation->spec;
    struct tg_impact_filter filter = spec->window;

    *is_recipient = tg_compensation_is_pending(compensation) && spec->mode != TG_REFUND &&
                    tg_spec_includes_tenant(spec, tenant);
    if (!*is_recipient || !tg_spec_is_for_affected(spec))
        return 0;
    *is_recipient = false;
    filter.tenant = tenant;
    return tg_impact_read(reader, &filter, set_found, is_recipient, err);
}
