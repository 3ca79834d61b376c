/* tollctl tenant, plan, model, type and host. */
#include "ctl/output.h"
#include "lib/base/log.h"
#include "lib/policy/object.h"

#include <errno.h>

static GString *begin_object_request(struct tg_ctl_context *ctl, const char *op, const char *name)
{
    GString *request = tg_ctl_begin_request(ctl, op);

    tg_json_string(request, "kind", tg_kind_names[ctl->kind]);
    tg_json_string(request, "name", name);
    tg_json_bool(request, "dry_run", ctl->dry_run);
    return request;
}

static int run_show(struct tg_ctl_context *ctl)
{
    begin_object_request(ctl, "show", ctl->args[0]);
    return tg_ctl_send_and_print_result(ctl);
}

/* JSON output marks each stale quota. The table has no column for that, so log a warning. */
static int warn_if_stale(struct tg_ctl_context *ctl)
{
    json_object *connected;

    tg_ctl_begin_request(ctl, "status");
    if (tg_ctl_send_request(ctl, NULL, NULL))
        return -EREMOTEIO;
    if (json_pointer_get(ctl->result, "/fleet/connected", &connected) == 0 &&
        !json_object_get_boolean(connected))
        tg_log(LOG_WARNING,
               "this host is disconnected from its fleet, so USED may lack what the others have charged");
    return 0;
}

static int run_list(struct tg_ctl_context *ctl)
{
    static const struct tg_json_column tenant_columns[] = {{"NAME", "/name"},
                                                           {"PLAN", "/policy/plan"},
                                                           {"MODE", "/mode"},
                                                           {"SHARE", "/share"},
                                                           {"CONNECTIONS", "/connections"},
                                                           {"IN_FLIGHT", "/in_flight"},
                                                           {"USED", "/quota/used"},
                                                           {"QUOTA", "/effective/quota"},
                                                           {"MATCH", "/policy/match"},
                                                           {}};
    static const struct tg_json_column model_columns[] = {
        {"NAME", "/name"}, {"RUNNING", "/running"}, {"QUEUED", "/queued"}, {"FIELDS", "/policy"}, {}};
    static const struct tg_json_column other_columns[] = {{"NAME", "/name"}, {"FIELDS", "/policy"}, {}};

    begin_object_request(ctl, "list", NULL);
    if (ctl->kind != TG_TENANT)
        return tg_ctl_send_and_print_rows(ctl, ctl->kind == TG_MODEL ? model_columns : other_columns);

    int status = tg_ctl_send_and_print_rows(ctl, tenant_columns);

    return status || ctl->json ? status : warn_if_stale(ctl);
}

static int run_set(struct tg_ctl_context *ctl)
{
    const char *name = ctl->kind == TG_HOST ? "" : *ctl->args++;
    g_autoptr(tg_policy_object) validated = NULL;
    uint64_t seen_mask = 0;

    /* `tenant set quota=1M/day` would otherwise create a tenant named "quota=1M/day". */
    if (strchr(name, '=') && !ctl->args[0])
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "name the %s before '%.60s'", tg_kind_names[ctl->kind],
                       name);
    if (tg_object_new(ctl->kind, name, &validated, &ctl->err))
        return -EINVAL;

    GString *request = begin_object_request(ctl, "set", name);

    tg_json_open(request, "fields", '{');
    for (char **key = ctl->args; *key; key++) {
        const char *value = tg_ctl_split_key_value(ctl, *key);
        int field = value ? tg_object_set(validated, *key, value, &ctl->err) : TG_USAGE_ERROR;

        if (field < 0)
            return field;
        if (seen_mask >> field & 1)
            return tg_fail(&ctl->err, -EINVAL, "%s is set twice (a list is separated by commas)",
                           tg_fields[field].name);
        seen_mask |= UINT64_C(1) << field;
        tg_json_string(request, tg_fields[field].name, value);
    }
    tg_json_close(request, '}');
    return tg_ctl_send_and_print_change(ctl);
}

static int run_remove(struct tg_ctl_context *ctl)
{
    begin_object_request(ctl, "remove", ctl->args[0]);
    return tg_ctl_send_and_print_change(ctl);
}

static int run_fields(struct tg_ctl_context *ctl)
{
    static const struct tg_json_column columns[] = {
        {"FIELD", "/name"}, {"EXAMPLE", "/example"}, {"UNSET", "/unset"}, {"MEANING", "/help"}, {}};
    struct tg_row_printer printer;

    tg_row_printer_begin(&printer, ctl, columns);
    for (const struct tg_field_spec *spec = tg_fields; spec < tg_fields + TG_FIELD_COUNT; spec++) {
        g_autoptr(json_object) row = json_object_new_object();

        json_object_object_add(row, "name", json_object_new_string(spec->name));
        json_object_object_add(
            row, "example", json_object_new_string(spec->default_text ?: tg_syntax_examples[spec->syntax]));
        json_object_object_add(row, "unset",
                               spec->default_text ? json_object_new_string(spec->default_text) : NULL);
        json_object_object_add(row, "help", json_object_new_string(spec->help));
        if (spec->kind_mask & 1 << ctl->kind)
            tg_row_printer_add(row, &printer);
    }
    tg_row_printer_end(&printer, true);
    return 0;
}

#define NAMED_KINDS "tenant|plan|model|type"

const struct tg_ctl_command tg_ctl_object_commands[] = {
    {NAMED_KINDS, "set", run_set, 1, TG_UNLIMITED_ARGS, "NAME [key=value]... [--dry-run]",
     "Create or update an object; key= unsets a field", NULL},
    {NAMED_KINDS, "show", run_show, 1, 1, "NAME", "Show an object's fields and state", NULL},
    {NAMED_KINDS, "list", run_list, 0, 0, "", "List the objects of that kind", NULL},
    {NAMED_KINDS, "rm", run_remove, 1, 1, "NAME [--dry-run]", "Remove an object; its ledger history is kept",
     NULL},
    {"host", "set", run_set, 1, TG_UNLIMITED_ARGS, "key=value... [--dry-run]",
     "Change the settings and limits of the host", NULL},
    {"host", "show", run_show, 0, 0, "", "Show the fields and the state of the host", NULL},
    {NAMED_KINDS "|host", "fields", run_fields, 0, 0, "", "List the fields that can be set", NULL},
    {},
};
