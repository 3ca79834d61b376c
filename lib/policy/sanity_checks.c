#include "lib/policy/sanity_checks.h"

#include <errno.h>

static bool is_field_changed(const struct tg_edit *edit, enum tg_field field)
{
    const char *text = tg_object_get(edit->after, field)->text;

    return text && (!edit->before || g_strcmp0(text, tg_object_get(edit->before, field)->text) != 0);
}

static int check_models(const struct tg_policy *policy, const struct tg_policy_object *object,
                        struct tg_error *err)
{
    const struct tg_value *allowed = tg_object_get(object, TG_F_MODELS);

    for (uint32_t i = 0; tg_policy_count(policy, TG_MODEL) && i < allowed->count; i++)
        if (!tg_policy_find_model(policy, allowed->names[i])) {
            tg_fail(err, -EINVAL, "needs a model named %s", allowed->names[i]);
            return tg_object_prefix_error(object, tg_fields[TG_F_MODELS].name, err);
        }
    return 0;
}

static int check_retention(const struct tg_policy_object *host, struct tg_error *err)
{
    const char *text = tg_object_get(host, TG_F_RETENTION)->text;

    if (g_ascii_tolower(text[strlen(text) - 1]) != 'm')
        return 0;
    tg_fail(err, -EINVAL, "'%.60s': m may mean minutes or months; write min, or days as in 180d", text);
    return tg_object_prefix_error(host, tg_fields[TG_F_RETENTION].name, err);
}

int tg_policy_check_sanity(const struct tg_policy *policy, const struct tg_change *change,
                           struct tg_error *err)
{
    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);

        if (edit->after && ((is_field_changed(edit, TG_F_MODELS) && check_models(policy, edit->after, err)) ||
                            (is_field_changed(edit, TG_F_RETENTION) && check_retention(edit->after, err))))
            return -EINVAL;
    }
    return 0;
}
