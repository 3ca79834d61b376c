#include "ctl/top/state.h"

#include "lib/base/number.h"

#define AVERAGED_SAMPLES 5 /* a tenant's calls end at irregular intervals */

const char *const tg_top_order_names[TG_TOP_ORDER_COUNT] = {"load",  "tokens", "calls",
                                                            "drops", "quota",  "name"};

/* A `total` that has decreased means that the agent restarted, and gives a rate of 0. */
static void update_counter(struct tg_rate_counter *counter, int64_t total, const struct tg_top_row *row,
                           double interval_s)
{
    double rate = row->sample_count && total > counter->total ? (total - counter->total) / interval_s : 0;
    int count = CLAMP(row->sample_count, 1, AVERAGED_SAMPLES);

    counter->total = total;
    counter->rate = 0;
    if (!counter->history && rate == 0)
        return;
    counter->history = counter->history ?: g_new0(float, TG_TOP_HISTORY_LENGTH);
    memmove(counter->history + 1, counter->history, (TG_TOP_HISTORY_LENGTH - 1) * sizeof(float));
    counter->history[0] = rate;
    for (int i = 0; i < count; i++)
        counter->rate += (double)counter->history[i] / count;
}

static void clear_drop(void *drop)
{
    g_free(((struct tg_top_drop *)drop)->counter.history);
}

static void add_drop_counter(struct tg_top_row *row, const char *limit)
{
    if (!row->drops) {
        row->drops = g_array_new(false, false, sizeof(struct tg_top_drop));
        g_array_set_clear_func(row->drops, clear_drop);
    }
    for (guint i = 0; i < row->drops->len; i++)
        if (g_array_index(row->drops, struct tg_top_drop, i).limit == limit)
            return;
    g_array_append_vals(row->drops, &(struct tg_top_drop){.limit = limit}, 1);
}

static int compare_descending(double a, double b)
{
    return TG_COMPARE(b, a);
}

static int compare_drops(gconstpointer a, gconstpointer b)
{
    return compare_descending(((const struct tg_top_drop *)a)->counter.rate,
                              ((const struct tg_top_drop *)b)->counter.rate);
}

static void update_drops(struct tg_top_row *row, json_object *drops, double interval_s)
{
    json_object_iter each;

    if (json_object_is_type(drops, json_type_object))
        json_object_object_foreachC(drops, each) add_drop_counter(row, g_intern_string(each.key));
    row->drop_rate = 0;
    if (!row->drops)
        return;
    for (guint i = 0; i < row->drops->len; i++) {
        struct tg_top_drop *drop = &g_array_index(row->drops, struct tg_top_drop, i);

        update_counter(&drop->counter, tg_json_get_int(drops, drop->limit), row, interval_s);
        row->drop_rate += drop->counter.rate;
    }
    g_array_sort(row->drops, compare_drops);
}

static int64_t get_limit(json_object *sample, const char *key)
{
    return json_object_object_get(sample, key) ? tg_json_get_int(sample, key) : TG_UNSET;
}

static void update_row(const struct tg_top_state *state, struct tg_top_row *row, json_object *sample)
{
    json_object *share = json_object_object_get(sample, "share");

    row->in_flight = tg_json_get_int(sample, "in_flight");
    row->queued = tg_json_get_int(sample, "queued");
    row->call_ms = tg_json_get_int(sample, "call_ms");
    row->server_queue = tg_json_get_int(sample, "server_queue");
    row->used = tg_json_get_int(sample, "used");
    row->held = tg_json_get_int(sample, "held");
    row->connections = tg_json_get_int(sample, "connections");
    row->slots = get_limit(sample, "slots");
    row->ceiling = get_limit(sample, "ceiling");
    row->quota = get_limit(sample, "quota");
    row->share = share ? json_object_get_double(share) : 1;
    row->server = g_intern_string(tg_json_get_string(sample, "server"));
    update_counter(&row->calls, tg_json_get_int(sample, "calls"), row, state->interval_s);
    update_counter(&row->tokens, tg_json_get_int(sample, "tokens"), row, state->interval_s);
    update_counter(&row->packets, tg_json_get_int(sample, "packets"), row, state->interval_s);
    update_counter(&row->refused, tg_json_get_int(sample, "refused"), row, state->interval_s);
    update_counter(&row->failed, tg_json_get_int(sample, "failed"), row, state->interval_s);
    update_drops(row, json_object_object_get(sample, "drops"), state->interval_s);
    row->sample_count += row->sample_count < TG_TOP_HISTORY_LENGTH;
    row->sample_id = state->sample_id;
}

static void update_named_row(const struct tg_top_state *state, GHashTable *rows, json_object *sample)
{
    const char *name = tg_json_get_string(sample, "name") ?: "";
    struct tg_top_row *row = g_hash_table_lookup(rows, name);

    if (!row) {
        row = g_new0(struct tg_top_row, 1);
        g_hash_table_insert(rows, row->name = g_strdup(name), row);
    }
    update_row(state, row, sample);
}

static void update_tenant(json_object *sample, void *state)
{
    update_named_row(state, ((struct tg_top_state *)state)->tenants, sample);
}

static gboolean is_stale(void *, void *row, void *state)
{
    return ((struct tg_top_row *)row)->sample_id != ((struct tg_top_state *)state)->sample_id;
}

static void compute_totals(struct tg_top_state *state)
{
    g_autoptr(GList) rows = g_hash_table_get_values(state->tenants);

    state->call_rate = state->token_rate = state->drop_rate = 0;
    for (GList *link = rows; link; link = link->next) {
        const struct tg_top_row *row = link->data;

        state->call_rate += row->calls.rate;
        state->token_rate += row->tokens.rate;
        state->drop_rate += row->drop_rate;
    }
    for (GList *link = rows; link; link = link->next) {
        struct tg_top_row *row = link->data;

        row->load = row->tokens.rate / MAX(state->token_rate, 1) + row->drop_rate / MAX(state->drop_rate, 1);
    }
}

int tg_top_state_sample(struct tg_top_state *state, struct tg_ctl_context *ctl)
{
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);

    state->interval_s = (double)(now - state->sampled_at) / TG_SECOND;
    state->sample_id++;
    tg_ctl_begin_request(ctl, "top");

    int status = tg_ctl_send_request(ctl, update_tenant, state);

    if (status)
        return status;

    json_object *models = json_object_object_get(ctl->result, "models");

    for (size_t i = 0; models && i < json_object_array_length(models); i++)
        update_named_row(state, state->models, json_object_array_get_idx(models, i));
    update_row(state, &state->host, ctl->result);
    state->sampled_at = now;
    state->has_kernel = tg_json_get_int(ctl->result, "kernel");
    state->ledger_up = tg_json_get_int(ctl->result, "ledger_up");
    g_hash_table_foreach_remove(state->tenants, is_stale, state);
    g_hash_table_foreach_remove(state->models, is_stale, state);
    compute_totals(state);
    return 0;
}

double tg_top_get_quota_fraction(const struct tg_top_row *row)
{
    return row->quota < 0 ? -1 : row->quota == 0 ? 1 : (double)MAX(row->used, 0) / row->quota;
}

static double get_sort_key(const struct tg_top_row *row, enum tg_top_order order)
{
    const double keys[] = {
        row->load, row->tokens.rate, row->calls.rate, row->drop_rate, tg_top_get_quota_fraction(row), 0};

    return keys[order];
}

/* On a tie, rows with drops or open calls sort before idle rows. */
static int compare_rows(gconstpointer a, gconstpointer b, gpointer context)
{
    const struct tg_top_row *first = *(void *const *)a, *second = *(void *const *)b;
    enum tg_top_order order = *(enum tg_top_order *)context;
    int by_activity = compare_descending(get_sort_key(first, order), get_sort_key(second, order))
                          ?: compare_descending(first->drop_rate, second->drop_rate)
                          ?: compare_descending(first->in_flight, second->in_flight);

    return by_activity && order != TG_TOP_BY_NAME ? by_activity : strcmp(first->name, second->name);
}

GPtrArray *tg_top_list_rows(GHashTable *rows, const char *filter, enum tg_top_order order)
{
    GPtrArray *list = g_ptr_array_new();
    struct tg_top_row *row;
    GHashTableIter each;

    g_hash_table_iter_init(&each, rows);
    while (g_hash_table_iter_next(&each, NULL, (void **)&row))
        if (strcasestr(row->name, filter))
            g_ptr_array_add(list, row);
    g_ptr_array_sort_with_data(list, compare_rows, &order);
    return list;
}

static void clear_row(struct tg_top_row *row)
{
    g_free(row->name);
    g_free(row->calls.history);
    g_free(row->tokens.history);
    g_free(row->packets.history);
    g_free(row->refused.history);
    g_free(row->failed.history);
    g_clear_pointer(&row->drops, g_array_unref);
}

static void free_row(void *row)
{
    clear_row(row);
    g_free(row);
}

void tg_top_state_init(struct tg_top_state *state)
{
    *state = (struct tg_top_state){
        .tenants = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, free_row),
        .models = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, free_row),
    };
}

void tg_top_state_clear(struct tg_top_state *state)
{
    g_hash_table_unref(state->tenants);
    g_hash_table_unref(state->models);
    clear_row(&state->host);
}
