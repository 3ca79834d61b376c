#include "agent/admin/params.h"

#include "lib/base/text.h"

#include <errno.h>

int tg_admin_parse_kind(json_object *params, struct tg_error *err)
{
    const char *name = tg_json_get_string(params, "kind") ?: "";
    int kind = tg_text_find(tg_kind_names, TG_KIND_COUNT, name);

    if (kind < 0)
        tg_fail(err, -EINVAL, "kind must be host, plan, tenant, model or type, not '%.60s'", name);
    return kind < 0 ? -EINVAL : kind;
}

struct tg_policy_object *tg_admin_find_object(struct tg_admin_request *request,
                                              const struct tg_policy *policy, enum tg_object_kind kind,
                                              const char *key)
{
    const char *name = kind == TG_HOST ? "" : tg_json_get_string(request->params, key) ?: "";
    struct tg_policy_object *object = tg_policy_find(policy, kind, name);

    if (!object)
        tg_fail(&request->err, -ENOENT, "there is no %s named %s", tg_kind_names[kind], name);
    return object;
}
