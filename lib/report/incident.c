#include "lib/report/incident.h"

#include "lib/base/number.h"

#include <errno.h>

/* Each struct tg_impact_total is in both containers. */
struct table {
    GPtrArray *totals;
    GHashTable *by_name;
};

struct tables {
    struct tg_impact_total *total;
    struct table causes, tenants, models;
};

static void free_total(void *data)
{
    struct tg_impact_total *total = data;

    g_hash_table_unref(total->names);
    g_free(total->name);
    g_free(total);
}

static struct tg_impact_total *add_to_table(struct table *table, const char *name,
                                            const struct tg_impact *impact)
{
    struct tg_impact_total *total = g_hash_table_lookup(table->by_name, name);

    if (!total) {
        total = g_memdup2(&(struct tg_impact_total){g_strdup(name), .names = g_hash_table_new(NULL, NULL)},
                          sizeof(*total));
        g_hash_table_insert(table->by_name, total->name, total);
        g_ptr_array_add(table->totals, total);
    }
    total->call_count += impact->call_count;
    total->cost = tg_add_saturating(total->cost, impact->cost);
    return total;
}

static void add_impact(const struct tg_impact *impact, void *context)
{
    struct tables *tables = context;
    struct tg_impact_total *tenant = add_to_table(&tables->tenants, impact->tenant, impact),
                           *cause = add_to_table(&tables->causes, impact->cause, impact),
                           *model = add_to_table(&tables->models, impact->model, impact);

    tables->total->call_count += impact->call_count;
    tables->total->cost = tg_add_saturating(tables->total->cost, impact->cost);
    g_hash_table_add(tenant->names, cause->name);
    cause->tenant_count += g_hash_table_add(cause->names, tenant->name);
    model->tenant_count += g_hash_table_add(model->names, tenant->name);
}

static int compare_totals(gconstpointer a, gconstpointer b)
{
    const struct tg_impact_total *first = *(void *const *)a, *second = *(void *const *)b;

    return TG_COMPARE(second->call_count, first->call_count) ?: strcmp(first->name, second->name);
}

static int read_totals(struct tg_ledger_reader *reader, const struct tg_impact_filter *filter,
                       struct tg_incident *incident, struct tg_error *err)
{
    g_autoptr(GHashTable) causes = g_hash_table_new(g_str_hash, g_str_equal),
                          tenants = g_hash_table_new(g_str_hash, g_str_equal),
                          models = g_hash_table_new(g_str_hash, g_str_equal);
    struct tables tables = {&incident->total,
                            {incident->causes, causes},
                            {incident->tenants, tenants},
                            {incident->models, models}};
    int status = tg_impact_read(reader, filter, add_impact, &tables, err);

    incident->total.tenant_count = incident->tenants->len;
    g_ptr_array_sort(incident->causes, compare_totals);
    g_ptr_array_sort(incident->tenants, compare_totals);
    g_ptr_array_sort(incident->models, compare_totals);
    return status;
}

static bool matches_incident(const struct tg_compensation *compensation,
                             const struct tg_impact_filter *filter, bool is_public,
                             const struct tg_incident *incident)
{
    const struct tg_compensation_spec *spec = compensation->spec;
    const struct tg_impact_filter *window = &spec->window;

    if (window->to)
        return window->from < filter->to && window->to > filter->from &&
               (!window->model || !filter->model || strcmp(window->model, filter->model) == 0);
    if (compensation->created_at < filter->from ||
        compensation->created_at >= filter->to + TG_INCIDENT_COMPENSATION_WINDOW_MS)
        return false;
    if (!spec->tenants && spec->mode != TG_REFUND) /* it is for every tenant */
        return true;
    for (guint i = 0; !is_public && i < incident->tenants->len; i++)
        if (tg_spec_includes_tenant(spec,
                                    ((const struct tg_impact_total *)incident->tenants->pdata[i])->name))
            return true;
    return false;
}

static int add_compensation(struct tg_ledger_reader *reader, const struct tg_compensation *compensation,
                            const char *tenant, struct tg_incident *incident, struct tg_error *err)
{
    struct tg_incident_compensation related = {compensation, {}};
    bool is_recipient = tg_compensation_is_pending(compensation) || compensation->tenant_count;

    if (tenant) {
        int status = tg_compensation_read_grant(reader, compensation, tenant, &related.grant, err);

        if (status == 0)
            status = tg_compensation_check_recipient(reader, compensation, tenant, &is_recipient, err);
        if (status)
            return status;
    }
    if (is_recipient || related.grant.amount)
        g_array_append_val(incident->related_compensations, related);
    return 0;
}

static gboolean has_id(gconstpointer compensation, gconstpointer id)
{
    return strcmp(((const struct tg_compensation *)compensation)->id, id) == 0;
}

int tg_incident_read(struct tg_ledger_reader *reader, const struct tg_impact_filter *filter, char *const *ids,
                     bool is_public, struct tg_incident *incident, struct tg_error *err)
{
    *incident = (struct tg_incident){
        .causes = g_ptr_array_new_with_free_func(free_total),
        .tenants = g_ptr_array_new_with_free_func(free_total),
        .models = g_ptr_array_new_with_free_func(free_total),
        .related_compensations = g_array_new(false, false, sizeof(struct tg_incident_compensation)),
    };

    int status = read_totals(reader, filter, incident, err);

    if (status == 0)
        status = tg_compensations_read(reader, NULL, &incident->all_compensations, err);

    for (char *const *id = ids; status == 0 && id && *id; id++)
        if (!g_ptr_array_find_with_equal_func(incident->all_compensations, *id, has_id, NULL))
            return tg_fail(err, -ENOENT, "there is no compensation with the id %.80s", *id);
    for (guint i = 0; status == 0 && i < incident->all_compensations->len; i++) {
        const struct tg_compensation *compensation = incident->all_compensations->pdata[i];

        if (!compensation->revoked_at && (ids ? g_strv_contains((const char *const *)ids, compensation->id)
                                              : matches_incident(compensation, filter, is_public, incident)))
            status = add_compensation(reader, compensation, filter->tenant, incident, err);
    }
    return status;
}

void tg_incident_clear(struct tg_incident *incident)
{
    g_clear_pointer(&incident->causes, g_ptr_array_unref);
    g_clear_pointer(&incident->tenants, g_ptr_array_unref);
    g_clear_pointer(&incident->models, g_ptr_array_unref);
    g_clear_pointer(&incident->related_compensations, g_array_unref);
    g_clear_pointer(&incident->all_compensations, g_ptr_array_unref);
}
