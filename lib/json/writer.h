/*
 * A JSON writer that appends to a buffer, because building a json-c tree for a reply costs more than the
 * admission decision in it. Also two getters for json-c objects.
 */
#pragma once

#include "lib/base/error.h"

#include <glib.h>
#include <json.h>
#include <stdint.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC(json_object, json_object_put)

/*
 * Each writer appends one member, with a comma if needed. `key` is not escaped; with NULL the
 * value is an array's element, or starts a line.
 */
void tg_json_open(GString *out, const char *key, char bracket);
void tg_json_close(GString *out, char bracket);
void tg_json_int(GString *out, const char *key, int64_t value);
void tg_json_double(GString *out, const char *key, double value);
void tg_json_bool(GString *out, const char *key, bool value);

/* NULL is written as null. */
void tg_json_string(GString *out, const char *key, const char *value);
void tg_json_bytes(GString *out, const char *key, const char *value, size_t length);

/* These write nothing for NULL or false. */
void tg_json_string_if(GString *out, const char *key, const char *value);
void tg_json_flag_if(GString *out, const char *key, bool value);

/* Like tg_json_string(), but replace invalid UTF-8, as in a truncated message. */
void tg_json_message(GString *out, const char *key, const char *value);

/* Append `json`, which is already encoded. */
void tg_json_raw(GString *out, const char *key, const char *json);

/* A negative value is written as null. */
void tg_json_limit(GString *out, const char *key, int64_t value);

/* Close the outermost object and end the line. */
void tg_json_end_line(GString *out);

/* Return the member `key` as a string that `object` owns, or NULL if it is missing or null. */
const char *tg_json_get_string(json_object *object, const char *key);

/* Return the member `key`, a number or a boolean, as an integer; 0 if it is missing. */
int64_t tg_json_get_int(json_object *object, const char *key);
