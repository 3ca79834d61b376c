#include "lib/json/writer.h"

#include <string.h>

static void append_key(GString *out, const char *key)
{
    char last = out->len ? out->str[out->len - 1] : '\n';
    size_t length = key ? strlen(key) : 0;
    size_t offset = out->len;

    g_string_set_size(out, offset + length + sizeof(",\"\":"));
    char *next = out->str + offset;

    if (last != '{' && last != '[' && last != '\n')
        *next++ = ',';
    if (key) {
        *next++ = '"';
        next = mempcpy(mempcpy(next, key, length), "\":", 2);
    }
    *next = '\0';
    out->len = next - out->str;
}

void tg_json_open(GString *out, const char *key, char bracket)
{
    append_key(out, key);
    g_string_append_c(out, bracket);
}

void tg_json_close(GString *out, char bracket)
{
    g_string_append_c(out, bracket);
}

void tg_json_end_line(GString *out)
{
    g_string_append_c(out, '}');
    g_string_append_c(out, '\n');
}

void tg_json_int(GString *out, const char *key, int64_t value)
{
    char digits[20];
    char *end = digits + sizeof(digits), *first = end;
    uint64_t remaining = value < 0 ? -(uint64_t)value : (uint64_t)value;

    do
        *--first = '0' + remaining % 10;
    while (remaining /= 10);
    if (value < 0)
        *--first = '-';
    append_key(out, key);
    g_string_append_len(out, first, end - first);
}

void tg_json_limit(GString *out, const char *key, int64_t value)
{
    if (value < 0)
        tg_json_string(out, key, NULL);
    else
        tg_json_int(out, key, value);
}

void tg_json_double(GString *out, const char *key, double value)
{
    char text[G_ASCII_DTOSTR_BUF_SIZE];

    append_key(out, key);
    g_string_append(out, g_ascii_formatd(text, sizeof(text), "%.12g", value));
    if (!strpbrk(text, ".e"))
        g_string_append(out, ".0");
}

void tg_json_raw(GString *out, const char *key, const char *json)
{
    append_key(out, key);
    g_string_append(out, json);
}

void tg_json_bool(GString *out, const char *key, bool value)
{
    tg_json_raw(out, key, value ? "true" : "false");
}

void tg_json_bytes(GString *out, const char *key, const char *value, size_t length)
{
    size_t plain_length = 0;

    while (plain_length < length && (unsigned char)value[plain_length] >= ' ' && value[plain_length] != '"' &&
           value[plain_length] != '\\')
        plain_length++;
    append_key(out, key);
    if (plain_length == length) {
        g_string_append_c(out, '"');
        g_string_append_len(out, value, length);
        g_string_append_c(out, '"');
        return;
    }

    g_autoptr(json_object) escaped = json_object_new_string_len(value, length);

    g_string_append(out, json_object_to_json_string_ext(escaped, JSON_C_TO_STRING_NOSLASHESCAPE));
}

void tg_json_string(GString *out, const char *key, const char *value)
{
    if (value)
        tg_json_bytes(out, key, value, strlen(value));
    else
        tg_json_raw(out, key, "null");
}

void tg_json_string_if(GString *out, const char *key, const char *value)
{
    if (value)
        tg_json_string(out, key, value);
}

void tg_json_flag_if(GString *out, const char *key, bool value)
{
    if (value)
        tg_json_bool(out, key, true);
}

void tg_json_message(GString *out, const char *key, const char *value)
{
    g_autofree char *valid = value ? g_utf8_make_valid(value, -1) : NULL;

    tg_json_string(out, key, valid);
}

const char *tg_json_get_string(json_object *object, const char *key)
{
    return json_object_get_string(json_object_object_get(object, key));
}

int64_t tg_json_get_int(json_object *object, const char *key)
{
    return json_object_get_int64(json_object_object_get(object, key));
}
