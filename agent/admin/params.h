/* Parameters that several admin operations share. */
#pragma once

#include "agent/admin/admin.h"
#include "lib/policy/policy.h"

/* Returns the enum tg_object_kind that params.kind names, or -EINVAL. */
int tg_admin_parse_kind(json_object *params, struct tg_error *err);

/* Find the object of `kind` that parameter `key` names. Returns NULL with request->err set. */
struct tg_policy_object *tg_admin_find_object(struct tg_admin_request *request,
                                              const struct tg_policy *policy, enum tg_object_kind kind,
                                              const char *key);
