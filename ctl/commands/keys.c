/* tollctl key. */
#include "ctl/output.h"
#include "include/tollgate/protocol.h"

#include <errno.h>
#include <stdio.h>

/* Send the request and print only the member `key` of its result, for use in scripts. */
static int send_and_print_member(struct tg_ctl_context *ctl, const char *key)
{
    int status = tg_ctl_send_request(ctl, NULL, NULL);

    if (status == 0 && ctl->json)
        tg_print_json(ctl->result);
    else if (status == 0)
        puts(tg_json_get_string(ctl->result, key));
    return status;
}

static int run_key_add(struct tg_ctl_context *ctl)
{
    tg_json_string(tg_ctl_begin_request(ctl, "key_add"), "tenant", ctl->args[0]);
    return send_and_print_member(ctl, "key");
}

static int run_key_import(struct tg_ctl_context *ctl)
{
    char text[2 * TG_KEY_MAX] = "";
    size_t length = fread(text, 1, sizeof(text) - 1, stdin);
    GString *request = tg_ctl_begin_request(ctl, "key_add");

    if (strlen(text) != length)
        return tg_fail(&ctl->err, -EINVAL, "standard input is not ASCII or UTF-8 text");
    tg_json_string(request, "tenant", ctl->args[0]);
    tg_json_string(request, "key",
                   g_strstrip(text + (g_str_has_prefix(text, "\ufeff") ? strlen("\ufeff") : 0)));
    return send_and_print_member(ctl, "id");
}

static int run_key_list(struct tg_ctl_context *ctl)
{
    static const struct tg_json_column columns[] = {
        {"ID", "/id"}, {"TENANT", "/tenant"}, {"CREATED", "/created_at"}, {"ACTIVE", "/active"}, {}};

    tg_ctl_begin_request(ctl, "key_list");
    return tg_ctl_send_and_print_rows(ctl, columns);
}

static int run_key_remove(struct tg_ctl_context *ctl)
{
    tg_json_string(tg_ctl_begin_request(ctl, "key_remove"), "id", ctl->args[0]);
    return send_and_print_member(ctl, "id");
}

const struct tg_ctl_command tg_ctl_key_commands[] = {
    {"key", "add", run_key_add, 1, 1, "TENANT", "Generate an API key and print it; it cannot be shown again",
     NULL},
    {"key", "import", run_key_import, 1, 1, "TENANT < KEY_FILE", "Import an existing API key", NULL},
    {"key", "list", run_key_list, 0, 0, "", "List the keys by id", NULL},
    {"key", "rm", run_key_remove, 1, 1, "ID", "Revoke a key", NULL},
    {},
};
