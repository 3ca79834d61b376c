#include "lib/policy/object.h"

#include "include/tollgate/protocol.h"

#include <errno.h>

static_assert(TG_FIELD_COUNT <= 64, "tg_object.field_mask has a bit for each field");

static struct tg_policy_object *allocate_object(enum tg_object_kind kind, const char *name)
{
    size_t size = strlen(name) + 1;
    struct tg_policy_object *object = g_malloc0(sizeof(*object) + size);

    object->kind = kind;
    object->ref_count = 1;
    memcpy(object->name, name, size);
    return object;
}

int tg_object_new(enum tg_object_kind kind, const char *name, struct tg_policy_object **object,
                  struct tg_error *err)
{
    if (kind != TG_HOST && tg_name_check(name ?: "", kind <= TG_TENANT ? TG_NAME_MAX : TG_ID_MAX, err)) {
        tg_fail(err, -EINVAL, "%s: %s", tg_section_names[kind], err->text);
        return -EINVAL;
    }
    *object = allocate_object(kind, kind == TG_HOST || !name ? "" : name);
    return 0;
}

struct tg_policy_object *tg_object_ref(struct tg_policy_object *object)
{
    if (object)
        object->ref_count++;
    return object;
}

void tg_object_unref(struct tg_policy_object *object)
{
    if (!object || --object->ref_count)
        return;
    for (int field = 0, index = 0; field < TG_FIELD_COUNT; field++)
        if (tg_object_has(object, field))
            tg_value_clear(field, &object->values[index++]);
    g_free(object->values);
    g_free(object);
}

static int set_field(struct tg_policy_object *object, enum tg_field field, const char *text,
                     struct tg_error *err)
{
    struct tg_value values[TG_FIELD_COUNT], parsed;
    int count = 0;

    if (tg_value_parse(field, text, &parsed, err))
        return -EINVAL;
    for (unsigned each = 0, index = 0; each < TG_FIELD_COUNT; each++) {
        if (each == field && tg_object_has(object, each))
            tg_value_clear(field, &object->values[index++]);
        else if (tg_object_has(object, each))
            values[count++] = object->values[index++];
        if (each == field && parsed.text)
            values[count++] = parsed;
    }
    object->field_mask = (object->field_mask & ~(UINT64_C(1) << field)) | (uint64_t)(parsed.text != NULL)
                                                                              << field;
    g_free(object->values);
    object->values = g_memdup2(values, count * sizeof(*values));
    return 0;
}

struct tg_policy_object *tg_object_copy(const struct tg_policy_object *object)
{
    struct tg_policy_object *copy = allocate_object(object->kind, object->name);
    struct tg_error err;

    for (int field = 0; field < TG_FIELD_COUNT; field++)
        if (tg_object_has(object, field))
            set_field(copy, field, tg_object_get(object, field)->text, &err);
    return copy;
}

int tg_object_prefix_error(const struct tg_policy_object *object, const char *key, struct tg_error *err)
{
    return tg_fail(err, -EINVAL, "%s%s%s%s%.60s: %s", tg_section_names[object->kind],
                   *object->name ? "." : "", object->name, key ? "." : "", key ?: "", err->text);
}

int tg_object_set(struct tg_policy_object *object, const char *key, const char *text, struct tg_error *err)
{
    int field = tg_field_find(object->kind, key, err);

    if (field < 0 || set_field(object, field, text, err))
        return tg_object_prefix_error(object, key, err);
    return field;
}

int tg_object_set_json(struct tg_policy_object *object, json_object *fields, struct tg_error *err)
{
    g_autoptr(GString) text = g_string_new(NULL);

    if (!json_object_is_type(fields, json_type_object)) {
        tg_fail(err, -EINVAL, "its fields are not a JSON object");
        return tg_object_prefix_error(object, NULL, err);
    }
    json_object_object_foreach(fields, key, value)
    {
        bool list = json_object_is_type(value, json_type_array);

        g_string_assign(text, value && !list ? json_object_get_string(value) : "");
        for (size_t i = 0; list && i < json_object_array_length(value); i++) {
            g_string_append(text, i ? "," : "");
            g_string_append(text, json_object_get_string(json_object_array_get_idx(value, i)) ?: "");
        }
        if (tg_object_set(object, key, text->str, err) < 0)
            return -EINVAL;
    }
    return 0;
}

static void write_list(GString *out, const char *key, const char *text)
{
    tg_json_open(out, key, '[');
    for (const char *end = text; *end; text = end + 1) {
        end = strchrnul(text, ',');
        tg_json_bytes(out, NULL, text, end - text);
    }
    tg_json_close(out, ']');
}

void tg_object_write_json(GString *out, const char *key, const struct tg_policy_object *object,
                          const struct tg_policy_object *plan)
{
    if (!object) {
        tg_json_string(out, key, NULL);
        return;
    }
    tg_json_open(out, key, '{');
    for (int field = 0; field < TG_FIELD_COUNT; field++) {
        if (!tg_object_has(object, field) && !tg_object_has(plan, field))
            continue;

        const char *text = tg_object_get_effective(object, plan, field)->text;

        if (tg_field_is_list(field))
            write_list(out, tg_fields[field].name, text);
        else
            tg_json_string(out, tg_fields[field].name, text);
    }
    tg_json_close(out, '}');
}

bool tg_object_equal(const struct tg_policy_object *a, const struct tg_policy_object *b)
{
    if (!a || !b)
        return a == b;
    if (a->field_mask != b->field_mask)
        return false;
    for (int index = 0; index < __builtin_popcountll(a->field_mask); index++)
        if (strcmp(a->values[index].text, b->values[index].text) != 0)
            return false;
    return true;
}
