/* tollctl hint: charges a call that was never reserved. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "ctl/output.h"
#include "include/tollgate/protocol.h"
#include "lib/base/text.h"
#include "lib/policy/units.h"

static int add_hint_field(struct tg_ctl_context *ctl, const char *key, const char *value)
{
    static const char *const count_keys[] = {"input_tokens", "output_tokens", "cached_tokens"};
    static const char *const text_keys[] = {"call", "model", "type", "session", "task", "trace", "outcome"};
    int64_t count;

    if (tg_text_find(text_keys, G_N_ELEMENTS(text_keys), key) >= 0) {
        tg_json_string(ctl->request, key, value);
        return 0;
    }
    if (tg_text_find(count_keys, G_N_ELEMENTS(count_keys), key) < 0)
        return tg_fail(&ctl->err, TG_USAGE_ERROR,
                       "%.60s: unknown field (use input_tokens, output_tokens, cached_tokens, call, model, "
                       "type, session, task, trace or outcome)",
                       key);
    if (tg_amount_parse(value, false, &count, &ctl->err))
        return tg_fail(&ctl->err, -EINVAL, "%s: %s", key, ctl->err.text);
    tg_json_int(ctl->request, key, count);
    return 0;
}

static int run_hint(struct tg_ctl_context *ctl)
{
    g_autofree char *generated_id = g_uuid_string_random();
    GString *request = tg_ctl_begin_request(ctl, "settle");
    const char *call = generated_id;
    int status = 0;

    tg_json_string(request, "tenant", ctl->args[0]);
    for (char **key = ctl->args + 1; status == 0 && *key; key++) {
        const char *value = tg_ctl_split_key_value(ctl, *key);

        status = value ? add_hint_field(ctl, *key, value) : TG_USAGE_ERROR;
        call = strcmp(*key, "call") == 0 ? value : call;
    }
    if (status)
        return status;
    if (call == generated_id)
        tg_json_string(request, "call", generated_id);
    status = tg_ctl_send_request(ctl, NULL, NULL);
    if (status) {
        const char *code = tg_json_get_string(json_object_object_get(ctl->reply, "error"), "code");
        bool may_be_charged = ctl->client && (!code || strcmp(code, tg_code_names[TG_UNAVAILABLE]) == 0);

        return may_be_charged ? tg_fail(&ctl->err, status, "%s (call=%s)", ctl->err.text, call) : status;
    }
    if (ctl->json)
        tg_print_json(ctl->result);
    else
        printf("charged %ld\n", tg_json_get_int(ctl->result, "charged"));
    return 0;
}

const struct tg_ctl_command tg_ctl_hint_commands[] = {
    {"hint", NULL, run_hint, 2, TG_UNLIMITED_ARGS, "TENANT input_tokens=N output_tokens=N [key=value]...",
     "Charge a call", NULL},
    {},
};
