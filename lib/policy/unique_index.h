/* An index of the keys that only one object may own: a tenant's prefixes and ports, a model's name and
 * aliases. */
#pragma once

#include "lib/base/address.h"
#include "lib/policy/object.h"

struct tg_unique_index;

struct tg_unique_index *tg_unique_index_new(void);
void tg_unique_index_free(struct tg_unique_index *index);

/* Add the keys of `object`. Fails if another object owns one; tg_unique_index_remove() then removes those
 * added. */
[[nodiscard]] int tg_unique_index_add(struct tg_unique_index *index, struct tg_policy_object *object,
                                      struct tg_error *err);
void tg_unique_index_remove(struct tg_unique_index *index, const struct tg_policy_object *object);

struct tg_policy_object *tg_unique_index_find_model(const struct tg_unique_index *index, const char *name);
struct tg_policy_object *tg_unique_index_match_tenant(const struct tg_unique_index *index,
                                                      const struct in6_addr *address);
