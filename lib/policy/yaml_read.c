#include "lib/policy/yaml_file.h"

#include "lib/base/text.h"

#include <errno.h>
#include <yaml.h>

#define EVENT_BYTES_MAX (32 << 20) /* input between two events, which libyaml may buffer */

/* A streaming reader: no tree is built, and the policy's grammar bounds the nesting depth. */
struct reader {
    yaml_parser_t parser;
    yaml_event_t event;
    FILE *file;
    size_t line;
    size_t event_end; /* the offset at which the last event was complete */
    struct tg_change *change;
    struct tg_error *err;
};

static const char *get_scalar(const struct reader *reader)
{
    return reader->event.type == YAML_SCALAR_EVENT ? (const char *)reader->event.data.scalar.value : NULL;
}

static bool is_null(const struct reader *reader)
{
    static const char *const nulls[] = {"", "~", "null", "Null", "NULL"};

    return tg_text_find(nulls, G_N_ELEMENTS(nulls), get_scalar(reader)) >= 0 &&
           reader->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static int read_event(struct reader *reader)
{
    yaml_parser_t *parser = &reader->parser;

    yaml_event_delete(&reader->event);
    if (!yaml_parser_parse(parser, &reader->event)) {
        reader->line = parser->problem_mark.line + 1;
        if (ferror(reader->file))
            return tg_fail_errno(reader->err, -errno, "cannot read it");
        if (parser->offset > TG_POLICY_FILE_MAX)
            return tg_fail(reader->err, -E2BIG, "larger than %d MiB", TG_POLICY_FILE_MAX >> 20);
        if (parser->offset - reader->event_end > EVENT_BYTES_MAX) {
            reader->line = parser->mark.line + 1;
            return tg_fail(reader->err, -E2BIG, "a value or a comment of over %d MiB", EVENT_BYTES_MAX >> 20);
        }
        if (parser->error == YAML_READER_ERROR)
            return tg_fail(reader->err, -EINVAL, "not UTF-8 or UTF-16 text: %s at byte %zu", parser->problem,
                           parser->problem_offset);
        return tg_fail(reader->err, -EINVAL, "not YAML: %s%s", parser->problem,
                       *parser->buffer.pointer == '\t' ? " (a tab: indent with spaces)" : "");
    }
    reader->line = reader->event.start_mark.line + 1;
    reader->event_end = parser->offset;
    if (reader->event.type == YAML_ALIAS_EVENT)
        return tg_fail(reader->err, -EINVAL, "YAML aliases are not supported: share fields through a plan");
    if (get_scalar(reader) && strlen(get_scalar(reader)) != reader->event.data.scalar.length)
        return tg_fail(reader->err, -EINVAL, "a value holds a NUL character");
    if (get_scalar(reader) && strstr(get_scalar(reader), "\u00a0"))
        return tg_fail(reader->err, -EINVAL,
                       "a no-break space (U+00A0), which YAML does not take for a space");
    return 0;
}

/* Read the next value as a mapping, and call `read_member` on each key. Null is an empty one. */
static int read_mapping(struct reader *reader, const char *expected, void *context,
                        int (*read_member)(struct reader *reader, const char *key, void *context))
{
    if (read_event(reader))
        return -EINVAL;
    if (is_null(reader))
        return 0;
    if (reader->event.type != YAML_MAPPING_START_EVENT)
        return tg_fail(reader->err, -EINVAL, "expected %s, each as `name: ...`", expected);
    while (read_event(reader) == 0) {
        g_autofree char *key = g_strdup(get_scalar(reader));

        if (reader->event.type == YAML_MAPPING_END_EVENT)
            return 0;
        if (!key)
            return tg_fail(reader->err, -EINVAL, "a key must be plain text");
        if (read_member(reader, key, context))
            break;
    }
    return -EINVAL;
}

/* Read a field's value; a sequence is joined by commas. */
static int read_text(struct reader *reader, enum tg_field field, GString *text)
{
    if (read_event(reader))
        return -EINVAL;
    if (get_scalar(reader)) {
        /* A blank is more often an unexpanded variable or an unfinished edit than a wish to lift the limit.
         */
        if (!get_scalar(reader)[strspn(get_scalar(reader), " ")])
            return tg_fail(reader->err, -EINVAL, "has no value; to unset it, delete the line or write null");
        g_string_append(text, is_null(reader) ? "" : get_scalar(reader));
        return 0;
    }
    if (reader->event.type != YAML_SEQUENCE_START_EVENT || !tg_field_is_list(field))
        return tg_fail(reader->err, -EINVAL, "expected %s", tg_field_is_list(field) ? "a list" : "one value");
    while (read_event(reader) == 0) {
        if (reader->event.type == YAML_SEQUENCE_END_EVENT && text->len == 0 && field == TG_F_MODELS)
            return tg_fail(reader->err, -EINVAL,
                           "an empty list may mean all or none: leave it out, or set mode: suspended");
        if (reader->event.type == YAML_SEQUENCE_END_EVENT)
            return 0;
        if (!get_scalar(reader))
            return tg_fail(reader->err, -EINVAL,
                           "expected a list of plain values (quote an address that ends in ::)");
        g_string_append(g_string_append(text, text->len ? "," : ""), get_scalar(reader));
        if (text->len > TG_VALUE_MAX)
            return tg_fail(reader->err, -E2BIG, "longer than %d bytes", TG_VALUE_MAX);
    }
    return -EINVAL;
}

struct object_builder {
    struct tg_policy_object *object;
    uint64_t seen_mask;
};

static int read_field(struct reader *reader, const char *key, void *context)
{
    struct object_builder *builder = context;
    g_autoptr(GString) text = g_string_new(NULL);
    int field = tg_field_find(builder->object->kind, key, reader->err);

    if (field >= 0 && builder->seen_mask >> field & 1)
        field = tg_fail(reader->err, -EINVAL, "set twice");
    if (field < 0 || read_text(reader, field, text))
        return tg_object_prefix_error(builder->object, key, reader->err);
    builder->seen_mask |= UINT64_C(1) << field;
    return tg_object_set(builder->object, key, text->str, reader->err) < 0 ? -EINVAL : 0;
}

static int read_object(struct reader *reader, const char *name, void *kind)
{
    g_autoptr(tg_policy_object) object = NULL;

    if (tg_object_new(*(int *)kind, name, &object, reader->err) ||
        tg_change_put(reader->change, object, reader->err))
        return -EINVAL;
    return read_mapping(reader, "fields", &(struct object_builder){.object = object}, read_field);
}

static int read_section(struct reader *reader, const char *key, void *context)
{
    g_autofree char *lower = g_ascii_strdown(key, -1);
    int kind = tg_text_find(tg_section_names, TG_KIND_COUNT, lower);
    bool *has_section = context;

    if (kind < 0)
        return tg_fail(reader->err, -EINVAL,
                       "%.60s: unknown section (use host, plans, tenants, models or types)", key);
    *has_section = true;
    if (kind == TG_HOST)
        return read_object(reader, "", &kind);
    return read_mapping(reader, tg_section_names[kind], &kind, read_object);
}

static int read_document(struct reader *reader)
{
    bool has_section = false;

    for (int event = 0; event < 2; event++) /* the starts of the stream and the document */
        if (read_event(reader))
            return -EINVAL;
    if (reader->event.type == YAML_DOCUMENT_START_EVENT &&
        read_mapping(reader, "sections", &has_section, read_section))
        return -EINVAL;
    if (!has_section) /* with --prune, a truncated file would remove every tenant */
        return tg_fail(reader->err, -EINVAL, "holds no policy (an empty one is `host: {}`)");
    while (reader->event.type != YAML_STREAM_END_EVENT) {
        if (read_event(reader))
            return -EINVAL;
        if (reader->event.type == YAML_MAPPING_START_EVENT ||
            reader->event.type == YAML_SEQUENCE_START_EVENT || (get_scalar(reader) && !is_null(reader)))
            return tg_fail(reader->err, -EINVAL, "a second document: a policy file has only one");
    }
    return 0;
}

static int read_bytes(void *context, unsigned char *buffer, size_t size, size_t *read_count)
{
    struct reader *reader = context;

    *read_count = fread(buffer, 1, size, reader->file);
    return !ferror(reader->file) && reader->parser.offset <= TG_POLICY_FILE_MAX &&
           reader->parser.offset - reader->event_end <= EVENT_BYTES_MAX;
}

int tg_yaml_read(const char *path, struct tg_change *change, struct tg_error *err)
{
    struct reader reader = {
        .file = strcmp(path, "-") ? fopen(path, "re") : stdin, .change = change, .err = err};

    if (!reader.file)
        return tg_fail_errno(err, -errno, "%s", path);
    yaml_parser_initialize(&reader.parser);
    yaml_parser_set_input(&reader.parser, read_bytes, &reader);

    int status = read_document(&reader);

    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    if (reader.file != stdin)
        fclose(reader.file);
    return status ? tg_fail(err, status, "%s:%zu: %s", path, reader.line, err->text) : 0;
}
