#include "lib/policy/yaml_file.h"

#include <errno.h>
#include <yaml.h>

struct writer {
    yaml_emitter_t emitter;
    yaml_event_t event;
    bool failed;
};

/* Emit writer->event, if its initializer succeeded. */
static void emit_event(struct writer *writer, int initialized)
{
    if (initialized && writer->failed)
        yaml_event_delete(&writer->event);
    else if (!initialized || !yaml_emitter_emit(&writer->emitter, &writer->event))
        writer->failed = true;
}

static void write_scalar(struct writer *writer, const char *text)
{
    bool reads_as_null = g_ascii_strcasecmp(text, "null") == 0 || strcmp(text, "~") == 0;

    emit_event(writer, yaml_scalar_event_initialize(
                           &writer->event, NULL, NULL, (const yaml_char_t *)text, -1, true, true,
                           reads_as_null ? YAML_SINGLE_QUOTED_SCALAR_STYLE : YAML_ANY_SCALAR_STYLE));
}

static void open_mapping(struct writer *writer, const char *key)
{
    if (key)
        write_scalar(writer, key);
    emit_event(writer, yaml_mapping_start_event_initialize(&writer->event, NULL, NULL, true,
                                                           YAML_BLOCK_MAPPING_STYLE));
}

static void close_mapping(struct writer *writer)
{
    emit_event(writer, yaml_mapping_end_event_initialize(&writer->event));
}

static void write_list(struct writer *writer, const char *text)
{
    g_auto(GStrv) items = g_strsplit(text, ",", -1);

    emit_event(writer, yaml_sequence_start_event_initialize(&writer->event, NULL, NULL, true,
                                                            YAML_FLOW_SEQUENCE_STYLE));
    for (char **item = items; *item; item++)
        write_scalar(writer, *item);
    emit_event(writer, yaml_sequence_end_event_initialize(&writer->event));
}

static void write_object(struct writer *writer, const struct tg_policy_object *object)
{
    open_mapping(writer, object->kind == TG_HOST ? tg_section_names[TG_HOST] : object->name);
    for (int field = 0; field < TG_FIELD_COUNT; field++) {
        if (!tg_object_has(object, field))
            continue;
        write_scalar(writer, tg_fields[field].name);
        (tg_field_is_list(field) ? write_list : write_scalar)(writer, tg_object_get(object, field)->text);
    }
    close_mapping(writer);
}

int tg_yaml_write(FILE *file, const GPtrArray *objects, struct tg_error *err)
{
    struct writer writer = {};
    enum tg_object_kind section = TG_HOST;

    yaml_emitter_initialize(&writer.emitter);
    yaml_emitter_set_output_file(&writer.emitter, file);
    yaml_emitter_set_unicode(&writer.emitter, true);
    emit_event(&writer, yaml_stream_start_event_initialize(&writer.event, YAML_UTF8_ENCODING));
    emit_event(&writer, yaml_document_start_event_initialize(&writer.event, NULL, NULL, NULL, true));
    open_mapping(&writer, NULL);
    for (guint i = 0; i < objects->len; i++) {
        const struct tg_policy_object *object = objects->pdata[i];

        if (object->kind != section && section != TG_HOST)
            close_mapping(&writer);
        if (object->kind != section)
            open_mapping(&writer, tg_section_names[section = object->kind]);
        write_object(&writer, object);
    }
    if (section != TG_HOST)
        close_mapping(&writer);
    close_mapping(&writer);
    emit_event(&writer, yaml_document_end_event_initialize(&writer.event, true));
    emit_event(&writer, yaml_stream_end_event_initialize(&writer.event));
    yaml_emitter_delete(&writer.emitter);
    return writer.failed ? tg_fail_errno(err, -(errno ?: EIO), "cannot write the policy") : 0;
}
