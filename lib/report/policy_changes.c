#include "lib/report/policy_changes.h"

#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/json/writer.h"
#include "lib/policy/fields.h"

#define ITEMS_MAX 50

struct listing {
    enum tg_visibility visibility;
    const char *tenant;
    const char *plan; /* the tenant's */
    GString *out;
    int64_t item_count;
};

/* The columns of the query below. */
enum {
    AT,
    KIND,
    NAME,
    BEFORE,
    AFTER,
    WHO,
    WHAT
};

void tg_markdown_append_text(GString *out, const char *text)
{
    for (const char *c = text; *c; c++) {
        bool is_inside_word = c > text && g_ascii_isalnum(c[-1]) && g_ascii_isalnum(c[1]);

        if (strchr("\\`*[]<>|&~#", *c) || (*c == '_' && !is_inside_word))
            g_string_append_c(out, '\\');
        g_string_append_c(out, g_ascii_iscntrl(*c) ? ' ' : *c);
    }
}

/* These fields contain addresses, or other customers' names. */
static bool is_internal_field(const char *field)
{
    static const char *const fields[] = {"match",     "ports", "shared_sources", "metrics_url", "aliases",
                                         "retention", "plan"};

    return tg_text_find(fields, G_N_ELEMENTS(fields), field) >= 0;
}

static void write_value(GString *out, json_object *value)
{
    if (!json_object_is_type(value, json_type_array))
        tg_markdown_append_text(out, value ? json_object_get_string(value) : "not set");
    for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_object_array_length(value);
         i++)
        tg_markdown_append_text(g_string_append(out, i ? ", " : ""),
                                json_object_get_string(json_object_array_get_idx(value, i)) ?: "");
}

static void write_differences(const struct listing *listing, sqlite3_stmt *row, GString *out)
{
    g_autoptr(json_object) before = json_tokener_parse(tg_db_get_text(row, BEFORE) ?: "{}"),
                           after = json_tokener_parse(tg_db_get_text(row, AFTER) ?: "{}");

    for (int field = 0; field < TG_FIELD_COUNT; field++) {
        const char *key = tg_fields[field].name;
        json_object *old = json_object_object_get(before, key), *new = json_object_object_get(after, key);

        if (json_object_equal(old, new) ||
            (listing->visibility != TG_VISIBILITY_INTERNAL && is_internal_field(key)))
            continue;
        g_string_append_printf(out, "%s`%s` ", out->len ? "; " : "", key);
        /* The URL may contain a password. */
        if (field == TG_F_METRICS_URL) {
            g_string_append(out, "was changed");
            continue;
        }
        write_value(g_string_append(out, "is now "), new);
        if (old) {
            write_value(g_string_append(out, " (was "), old);
            g_string_append_c(out, ')');
        }
    }
}

/* Returns Markdown for g_free, or NULL if the object is hidden at this visibility. */
static char *describe_object(const struct listing *listing, const char *kind, const char *name)
{
    bool is_tenant = strcmp(kind, tg_kind_names[TG_TENANT]) == 0,
         is_plan = strcmp(kind, tg_kind_names[TG_PLAN]) == 0;

    if (listing->visibility != TG_VISIBILITY_INTERNAL && (is_tenant || is_plan))
        return g_strcmp0(name, is_tenant ? listing->tenant : listing->plan) == 0
                   ? g_strdup(is_tenant ? "your account" : "your plan")
                   : NULL;
    if (!*name)
        return g_strdup("the service as a whole");

    GString *text = g_string_append_c(g_string_new(kind), ' ');

    tg_markdown_append_text(text, name);
    return g_string_free(text, false);
}

/* Returns false if the object is hidden at this visibility. */
static bool write_change(struct listing *listing, sqlite3_stmt *row)
{
    g_autofree char *object = describe_object(listing, tg_db_get_text(row, KIND), tg_db_get_text(row, NAME));
    g_autoptr(GString) differences = g_string_new(tg_db_get_text(row, AFTER) ? "" : "removed");
    GString *out = listing->out;

    if (!object)
        return false;
    if (tg_db_get_text(row, AFTER))
        write_differences(listing, row, differences);
    if ((!differences->len && tg_db_get_text(row, BEFORE)) || listing->item_count++ >= ITEMS_MAX)
        return true;
    g_string_append_printf(out, "- %s UTC, %s: %s", TG_FORMAT_TIME(sqlite3_column_int64(row, AT)), object,
                           differences->len ? differences->str : "added");
    if (listing->visibility == TG_VISIBILITY_INTERNAL) {
        tg_markdown_append_text(g_string_append(out, ". By "), tg_db_get_text(row, WHO) ?: "");
        tg_markdown_append_text(g_string_append(out, ", with "), tg_db_get_text(row, WHAT) ?: "");
    }
    g_string_append(out, ".\n");
    return true;
}

int tg_policy_changes_write(struct tg_db *store, int64_t since_ms, enum tg_visibility visibility,
                            const char *tenant, GString *out, struct tg_error *err)
{
    g_autoptr(GHashTable) hidden_objects = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autofree char *plan = tg_db_run_text(
        store, "SELECT fields ->> 'plan' FROM objects WHERE kind = 'tenant' AND name = ?", "t", tenant);

    struct listing listing = {visibility, tenant, plan, .out = out};
    sqlite3_stmt *row = tg_db_query(
        store,
        "SELECT at, kind, name, before, after, who, what FROM versions CROSS JOIN changes USING (version)"
        "  WHERE at >= ? ORDER BY version",
        "i", since_ms);
    while (tg_db_next_row(store, row))
        if (!write_change(&listing, row) && tg_db_get_text(row, BEFORE) && tg_db_get_text(row, AFTER))
            g_hash_table_add(hidden_objects,
                             g_strjoin(" ", tg_db_get_text(row, KIND), tg_db_get_text(row, NAME), NULL));
    if (listing.item_count > ITEMS_MAX)
        g_string_append_printf(out, "- And %s more.\n", TG_FORMAT_NUMBER(listing.item_count - ITEMS_MAX));
    if (visibility == TG_VISIBILITY_PUBLIC && g_hash_table_size(hidden_objects))
        g_string_append_printf(out, "- The settings of %s %s were changed.\n",
                               TG_FORMAT_NUMBER(g_hash_table_size(hidden_objects)),
                               g_hash_table_size(hidden_objects) == 1 ? "account or plan"
                                                                      : "accounts or plans");
    return tg_db_check(store, err);
}
