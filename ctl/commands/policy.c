/* tollctl apply, export and policy. */
#include "ctl/output.h"
#include "lib/base/text.h"
#include "lib/policy/yaml_file.h"

#include <errno.h>

static gboolean prune;

static const GOptionEntry apply_options[] = {
    {"prune", 0, 0, G_OPTION_ARG_NONE, &prune, "Remove the objects that the file does not name", NULL},
    {},
};

static const GOptionEntry rollback_options[] = {
    {"prune", 0, 0, G_OPTION_ARG_NONE, &prune, "Confirm removing the objects created since that version",
     NULL},
    {},
};

static int run_apply(struct tg_ctl_context *ctl)
{
    g_autoptr(tg_change) change = tg_change_new();
    int status = tg_yaml_read(ctl->args[0], change, &ctl->err);

    for (guint i = 0; status == 0 && i < change->edits->len; i++) {
        const struct tg_policy_object *object = tg_change_get_edit(change, i)->after;
        GString *request = tg_ctl_begin_request(ctl, "stage");

        tg_json_string(request, "kind", tg_kind_names[object->kind]);
        tg_json_string(request, "name", object->name);
        tg_json_open(request, "fields", '{');
        for (int field = 0; field < TG_FIELD_COUNT; field++)
            if (tg_object_has(object, field))
                tg_json_string(request, tg_fields[field].name, tg_object_get(object, field)->text);
        tg_json_close(request, '}');
        status = tg_ctl_queue_request(ctl);
    }
    if (status)
        return status;

    GString *request = tg_ctl_begin_request(ctl, "apply");

    tg_json_int(request, "count", change->edits->len);
    tg_json_bool(request, "prune", prune);
    tg_json_bool(request, "dry_run", ctl->dry_run);
    return tg_ctl_send_and_print_change(ctl);
}

struct object_collector {
    GPtrArray *objects;
    int status;
    struct tg_error *err;
};

static void collect_object(json_object *row, void *context)
{
    struct object_collector *collector = context;
    int kind = tg_text_find(tg_kind_names, TG_KIND_COUNT, tg_json_get_string(row, "kind"));
    struct tg_policy_object *object;

    if (kind < 0)
        collector->status = tg_fail(collector->err, -EPROTO, "the agent is newer than this tollctl");
    if (collector->status == 0)
        collector->status = tg_object_new(kind, tg_json_get_string(row, "name"), &object, collector->err);
    if (collector->status)
        return;
    g_ptr_array_add(collector->objects, object);
    collector->status = tg_object_set_json(object, json_object_object_get(row, "fields"), collector->err);
}

/* The JSON has the structure of the YAML file, so `apply` accepts it too. */
static void print_policy_json(const GPtrArray *objects)
{
    g_autoptr(GString) out = g_string_new("{");
    guint next = 1;

    tg_object_write_json(out, "host", objects->pdata[0], NULL);
    for (int kind = TG_HOST + 1; kind < TG_KIND_COUNT; kind++) {
        tg_json_open(out, tg_section_names[kind], '{');
        for (; next < objects->len && (int)((struct tg_policy_object *)objects->pdata[next])->kind == kind;
             next++) {
            tg_json_string(out, NULL, ((struct tg_policy_object *)objects->pdata[next])->name);
            g_string_append(out, ":\n");
            tg_object_write_json(out, NULL, objects->pdata[next], NULL);
        }
        tg_json_close(out, '}');
    }
    tg_json_end_line(out);
    fputs(out->str, stdout);
}

static int run_export(struct tg_ctl_context *ctl)
{
    g_autoptr(GPtrArray) objects = g_ptr_array_new_with_free_func((GDestroyNotify)tg_object_unref);
    struct object_collector collector = {objects, .err = &ctl->err};

    tg_ctl_begin_request(ctl, "export");

    int status = tg_ctl_send_request(ctl, collect_object, &collector);

    if (status || collector.status)
        return status ? status : collector.status;
    if (!ctl->json)
        return tg_yaml_write(stdout, objects, &ctl->err);
    print_policy_json(objects);
    return 0;
}

static int run_version_op(struct tg_ctl_context *ctl, const char *op)
{
    GString *request = tg_ctl_begin_request(ctl, op);
    guint64 version;

    if (!g_ascii_string_to_unsigned(ctl->args[0], 10, 0, INT64_MAX, &version, NULL))
        return tg_fail(&ctl->err, TG_USAGE_ERROR,
                       "'%.60s' is not a version (`tollctl policy history` lists them)", ctl->args[0]);
    tg_json_int(request, "version", version);
    tg_json_bool(request, "prune", prune);
    tg_json_bool(request, "dry_run", ctl->dry_run);
    return tg_ctl_send_and_print_change(ctl);
}

static int run_history(struct tg_ctl_context *ctl)
{
    static const struct tg_json_column columns[] = {{"VERSION", "/version"}, {"AT", "/at"},
                                                    {"WHO", "/who"},         {"CHANGES", "/changes"},
                                                    {"WHAT", "/what"},       {}};

    if (ctl->args[0])
        return run_version_op(ctl, "history");
    tg_ctl_begin_request(ctl, "history");
    return tg_ctl_send_and_print_rows(ctl, columns);
}

static int run_rollback(struct tg_ctl_context *ctl)
{
    return run_version_op(ctl, "rollback");
}

const struct tg_ctl_command tg_ctl_policy_commands[] = {
    {"apply", NULL, run_apply, 1, 1, "FILE [--dry-run] [--prune]", "Apply a YAML policy file atomically",
     apply_options},
    {"export", NULL, run_export, 0, 0, "", "Print the policy as YAML", NULL},
    {"policy", "history", run_history, 0, 1, "[VERSION]", "List the versions, or show what one changed",
     NULL},
    {"policy", "rollback", run_rollback, 1, 1, "VERSION [--dry-run] [--prune]", "Restore an earlier version",
     rollback_options},
    {},
};
