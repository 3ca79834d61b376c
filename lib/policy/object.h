/* A policy object (the host, a plan, a tenant, a model or a type): a name and the fields that are set. It is
 * immutable once shared. Reference counts are not atomic. */
#pragma once

#include "lib/json/writer.h"
#include "lib/policy/value.h"

struct tg_policy_object {
    enum tg_object_kind kind;
    uint32_t ref_count;
    uint64_t field_mask;     /* bit f: field f is set */
    struct tg_value *values; /* of the set fields only, in field order */
    char name[];             /* "" for the host */
};

/* Create an object with no fields set and one reference. `name` is ignored for TG_HOST. */
[[nodiscard]] int tg_object_new(enum tg_object_kind kind, const char *name, struct tg_policy_object **object,
                                struct tg_error *err);
struct tg_policy_object *tg_object_copy(const struct tg_policy_object *object);

/* Both accept NULL. */
struct tg_policy_object *tg_object_ref(struct tg_policy_object *object);
void tg_object_unref(struct tg_policy_object *object);

typedef struct tg_policy_object tg_policy_object;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_policy_object, tg_object_unref)

/* Set the field `key` from `text`; blank text unsets it. Returns the enum tg_field, or -EINVAL. */
[[nodiscard]] int tg_object_set(struct tg_policy_object *object, const char *key, const char *text,
                                struct tg_error *err);

/* Set each member of a JSON object as a field. */
[[nodiscard]] int tg_object_set_json(struct tg_policy_object *object, json_object *fields,
                                     struct tg_error *err);

/* Write the fields set in `object` or in `plan` (may be NULL): lists as arrays, other values as strings. */
void tg_object_write_json(GString *out, const char *key, const struct tg_policy_object *object,
                          const struct tg_policy_object *plan);

/* Whether `a` and `b` have the same fields with identical text. Either may be NULL. */
bool tg_object_equal(const struct tg_policy_object *a, const struct tg_policy_object *b);

/* Prepend the path "tenants.acme.KEY: " to the message in `err`, and return -EINVAL. `key` may be NULL. */
[[nodiscard]] int tg_object_prefix_error(const struct tg_policy_object *object, const char *key,
                                         struct tg_error *err);

static inline bool tg_object_has(const struct tg_policy_object *object, enum tg_field field)
{
    return object && object->field_mask >> field & 1;
}

/* The field's value, or its default. `object` may be NULL. */
static inline const struct tg_value *tg_object_get(const struct tg_policy_object *object, enum tg_field field)
{
    if (!object || !tg_object_has(object, field))
        return tg_value_get_default(field);
    return &object->values[__builtin_popcountll(object->field_mask & ((UINT64_C(1) << field) - 1))];
}

static inline int64_t tg_object_get_number(const struct tg_policy_object *object, enum tg_field field)
{
    return tg_object_get(object, field)->number;
}

/* The object's own value, else its plan's, else the default. */
static inline const struct tg_value *tg_object_get_effective(const struct tg_policy_object *object,
                                                             const struct tg_policy_object *plan,
                                                             enum tg_field field)
{
    return tg_object_get(tg_object_has(object, field) ? object : plan, field);
}
