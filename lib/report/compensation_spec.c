#include "lib/report/compensation_spec.h"

#include "lib/base/number.h"
#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/policy/units.h"

#include <errno.h>

#define LISTED_NAMES_MAX 5

const char *const tg_compensation_mode_names[TG_COMPENSATION_MODE_COUNT] = {"add", "top-up", "reset",
                                                                            "refund"};

static GHashTable *read_set(json_object *json, const char *key)
{
    json_object *list = json_object_object_get(json, key);
    size_t count = json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
    GHashTable *set = count ? g_hash_table_new(g_str_hash, g_str_equal) : NULL;

    for (size_t i = 0; i < count; i++)
        g_hash_table_add(set, (void *)(json_object_get_string(json_object_array_get_idx(list, i)) ?: ""));
    return set;
}

static int parse_amount(struct tg_compensation_spec *spec, struct tg_error *err)
{
    const char *percent = tg_json_get_string(spec->json, "percent"),
               *amount = tg_json_get_string(spec->json, "amount");

    if (spec->mode == TG_REFUND ? percent || amount : !percent == !amount)
        return tg_fail(err, -EINVAL, "give either --percent or --amount");
    if (percent && tg_ratio_parse(percent, &spec->percent, err))
        return tg_fail(err, -EINVAL, "--percent: %s", err->text);
    if (amount && tg_amount_parse(amount, false, &spec->amount, err))
        return tg_fail(err, -EINVAL, "--amount: %s", err->text);
    if (spec->percent > TG_PERCENT_MAX * TG_RATIO_ONE)
        return tg_fail(err, -EINVAL, "--percent must be at most %d", TG_PERCENT_MAX);
    if (spec->mode == TG_ADD && (!spec->percent || !spec->amount))
        return tg_fail(err, -EINVAL, "--mode add needs an amount above 0");
    return 0;
}

static int check_refund(const struct tg_compensation_spec *spec, struct tg_error *err)
{
    const struct tg_impact_filter *window = &spec->window;
    bool has_filter = window->model || window->causes;

    if (!!spec->call + !!spec->task + has_filter != 1)
        return tg_fail(err, -EINVAL, "give one of --call, --task, and --model or --cause");
    if (has_filter != !!window->to)
        return tg_fail(err, -EINVAL,
                       "--model and --cause require --window, and --window requires one of them");
    if (window->causes && (g_hash_table_size(window->causes) > 1 ||
                           !g_hash_table_contains(window->causes, TG_CAUSE_INTERRUPTED)))
        return tg_fail(err, -EINVAL,
                       "--cause must be " TG_CAUSE_INTERRUPTED
                       " in a refund; failed and refused calls are free");
    return spec->at ? tg_fail(err, -EINVAL, "a refund cannot have --at") : 0;
}

static int check_recipients(const struct tg_compensation_spec *spec, struct tg_error *err)
{
    const struct tg_impact_filter *window = &spec->window;

    if (window->to && (window->from < 0 || window->from >= window->to))
        return tg_fail(err, -EINVAL, "the window must end after it starts");
    if (spec->mode == TG_REFUND)
        return check_refund(spec, err);
    if (spec->all + !!spec->tenants + !!window->to != 1)
        return tg_fail(err, -EINVAL, "give one of --all, --tenant and --affected");
    if ((window->model || window->causes) && !window->to)
        return tg_fail(err, -EINVAL, "--model and --cause require --affected");

    g_autoptr(GList) causes = window->causes ? g_hash_table_get_keys(window->causes) : NULL;

    for (GList *cause = causes; cause; cause = cause->next)
        if (tg_impact_check_cause(cause->data, err))
            return -EINVAL;
    return 0;
}

int tg_spec_parse(const char *text, struct tg_compensation_spec **spec, struct tg_error *err)
{
    json_object *json = json_tokener_parse(text ?: "");
    int mode = tg_text_find(tg_compensation_mode_names, TG_COMPENSATION_MODE_COUNT,
                            tg_json_get_string(json, "mode"));
    g_autoptr(tg_compensation_spec) parsed = g_new(struct tg_compensation_spec, 1);

    *parsed = (struct tg_compensation_spec){
        .mode = MAX(mode, 0),
        .percent = TG_UNSET,
        .amount = TG_UNSET,
        .all = tg_json_get_int(json, "all"),
        .tenants = read_set(json, "tenants"),
        .excluded = read_set(json, "exclude"),
        .window = {NULL, tg_json_get_string(json, "model"), tg_json_get_int(json, "from"),
                   tg_json_get_int(json, "to"), read_set(json, "causes")},
        .call = tg_json_get_string(json, "call"),
        .task = tg_json_get_string(json, "task"),
        .at = tg_json_get_int(json, "at"),
        .confirmed = tg_json_get_int(json, "confirmed"),
        .time_arguments = tg_json_get_string(json, "typed"),
        .json = json,
    };
    if (tg_json_get_int(json, "format") != TG_SPEC_FORMAT)
        return tg_fail(err, -EINVAL, "the compensation has a format that this build does not support");
    if (mode < 0)
        return tg_fail(err, -EINVAL, "--mode must be add, top-up or reset");
    if (parse_amount(parsed, err) || check_recipients(parsed, err))
        return -EINVAL;
    *spec = g_steal_pointer(&parsed);
    return 0;
}

void tg_spec_free(struct tg_compensation_spec *spec)
{
    g_clear_pointer(&spec->tenants, g_hash_table_unref);
    g_clear_pointer(&spec->excluded, g_hash_table_unref);
    g_clear_pointer(&spec->window.causes, g_hash_table_unref);
    json_object_put(spec->json);
    g_free(spec);
}

int tg_compensation_check_id(const char *id, const char *reason, struct tg_error *err)
{
    if (!id || !g_ascii_isalnum(*id) || strlen(id) > TG_COMPENSATION_ID_MAX ||
        id[strspn(id, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "._-")])
        return tg_fail(
            err, -EINVAL,
            "an id is up to %d letters, digits, '.', '_' and '-', and starts with a letter or a digit",
            TG_COMPENSATION_ID_MAX);
    if (reason && (strlen(reason) > TG_REASON_MAX || !tg_text_is_printable(reason, strlen(reason))))
        return tg_fail(err, -EINVAL, "--reason must be one line of UTF-8, of at most %d bytes",
                       TG_REASON_MAX);
    return 0;
}

static gboolean is_missing_from(void *name, void *, void *set)
{
    return !g_hash_table_contains(set, name);
}

static bool are_sets_equal(GHashTable *a, GHashTable *b)
{
    if (!a || !b)
        return a == b;
    return g_hash_table_size(a) == g_hash_table_size(b) && !g_hash_table_find(a, is_missing_from, b);
}

bool tg_spec_equal(const struct tg_compensation_spec *a, const struct tg_compensation_spec *b)
{
    bool same_times = (a->window.from == b->window.from && a->window.to == b->window.to && a->at == b->at) ||
                      (a->time_arguments && g_strcmp0(a->time_arguments, b->time_arguments) == 0);

    return same_times && a->mode == b->mode && a->percent == b->percent && a->amount == b->amount &&
           a->all == b->all && are_sets_equal(a->tenants, b->tenants) &&
           are_sets_equal(a->excluded, b->excluded) && are_sets_equal(a->window.causes, b->window.causes) &&
           g_strcmp0(a->window.model, b->window.model) == 0 && g_strcmp0(a->call, b->call) == 0 &&
           g_strcmp0(a->task, b->task) == 0;
}

int tg_spec_check_repeat(const struct tg_compensation_spec *original,
                         const struct tg_compensation_spec *repeat, const char *id, struct tg_error *err)
{
    if (tg_spec_equal(original, repeat))
        return 0;

    g_autoptr(GString) description = g_string_new(NULL);

    tg_spec_format_amount(original, description);
    tg_spec_format_recipients(original, g_string_append(description, ", for "));
    if (original->at)
        g_string_append_printf(description, ", at %s UTC", TG_FORMAT_TIME(original->at));
    return tg_fail(err, -EEXIST, "the id %s has been given with other terms (%.300s); use another id", id,
                   description->str);
}

bool tg_spec_includes_tenant(const struct tg_compensation_spec *spec, const char *tenant)
{
    return (!spec->tenants || g_hash_table_contains(spec->tenants, tenant)) &&
           !(spec->excluded && g_hash_table_contains(spec->excluded, tenant));
}

bool tg_spec_refunds_entry(const struct tg_compensation_spec *spec, const struct tg_ledger_entry *entry)
{
    const union tg_labels *labels = &entry->labels;
    const struct tg_impact_filter *window = &spec->window;

    if (spec->mode != TG_REFUND || !tg_entry_is_call(entry) || !tg_spec_includes_tenant(spec, labels->tenant))
        return false;
    if (spec->call || spec->task)
        return g_strcmp0(spec->call ?: spec->task, spec->call ? labels->call : labels->task) == 0;
    return (!window->model || g_strcmp0(window->model, labels->model) == 0) &&
           entry->admitted_at >= window->from && entry->admitted_at < window->to;
}

int64_t tg_spec_get_amount(const struct tg_compensation_spec *spec, int64_t quota, int64_t remaining)
{
    const int64_t hundred_percent = 100 * TG_RATIO_ONE;
    int64_t amount =
        spec->amount >= 0
            ? spec->amount
            : (int64_t)(((__int128)quota * spec->percent + hundred_percent - 1) / hundred_percent);

    if (spec->mode == TG_ADD)
        return amount;
    /* A target of 0 does not cover an overspend. */
    if (amount == 0 && remaining < 0)
        return 0;
    return tg_spec_may_debit(spec) ? amount - remaining : MAX(amount - remaining, 0);
}

void tg_spec_format_amount(const struct tg_compensation_spec *spec, GString *out)
{
    static const char *const verbs[] = {"add", "raise what remains to", "set what remains to", "refund"};

    g_string_append(out, verbs[spec->mode]);
    if (spec->percent >= 0)
        g_string_append_printf(out, " %s%% of the quota", TG_FORMAT_DECIMAL(spec->percent));
    else if (spec->amount >= 0)
        g_string_append_printf(out, " %s token%s", TG_FORMAT_COUNT(spec->amount));
    else if (spec->window.to)
        g_string_append_printf(out, " the charges%s%s from %s to %s UTC", spec->window.model ? " for " : "",
                               spec->window.model ?: "", TG_FORMAT_TIME(spec->window.from),
                               TG_FORMAT_TIME(spec->window.to));
    else
        g_string_append_printf(out, " %s %s", spec->call ? "call" : "task", spec->call ?: spec->task);
}

static void format_set(GString *out, const char *prefix, GHashTable *set)
{
    if (!set)
        return;

    g_autoptr(GList) names = g_list_sort(g_hash_table_get_keys(set), (GCompareFunc)strcmp);
    guint count = 0;

    for (GList *name = names; name && count < LISTED_NAMES_MAX; name = name->next)
        g_string_append_printf(out, "%s%s", count++ ? ", " : prefix, (char *)name->data);
    if (count < g_hash_table_size(set))
        g_string_append_printf(out, " and %s more", TG_FORMAT_NUMBER(g_hash_table_size(set) - count));
}

void tg_spec_format_recipients(const struct tg_compensation_spec *spec, GString *out)
{
    const struct tg_impact_filter *window = &spec->window;

    if (spec->tenants)
        format_set(out, "", spec->tenants);
    else if (tg_spec_is_for_affected(spec))
        g_string_append_printf(out, "those affected%s%s from %s to %s UTC", window->model ? " on " : "",
                               window->model ?: "", TG_FORMAT_TIME(window->from), TG_FORMAT_TIME(window->to));
    else
        g_string_append(out, spec->all ? "all tenants" : "whoever paid");
    format_set(out, " (cause: ", window->causes);
    g_string_append(out, window->causes ? ")" : "");
    format_set(out, ", except ", spec->excluded);
}

void tg_spec_write_amount_json(const struct tg_compensation_spec *spec, GString *out)
{
    tg_json_string(out, "mode", tg_compensation_mode_names[spec->mode]);
    tg_json_raw(out, "percent", spec->percent < 0 ? "null" : TG_FORMAT_DECIMAL(spec->percent));
    tg_json_limit(out, "amount", spec->amount);
}
