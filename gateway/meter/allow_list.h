/*
 * The body fields, tool types and headers that may go upstream: each API's own, and the servers' options that
 * affect only the caller's output. Anything else could steer a shared server (its queue, cache, slots or
 * loaded models).
 *
 * `extra` is the operator's additions: NULL, or a NULL-terminated list of names in which a final '*' is a
 * wildcard.
 */
#pragma once

#include <stddef.h>

enum tg_field_class {
    TG_FIELD_REMOVED,
    TG_FIELD_OPTION, /* forwarded, and not part of the prompt */
    TG_FIELD_TEXT,   /* forwarded, and may be rendered into the prompt */
};

/* `name` is a top-level field, or "chat_template_kwargs.NAME". */
enum tg_field_class tg_classify_body_field(const char *name, const char *const *extra);

/* `name` is "tools.TYPE". A tool that the server runs itself is not allowed: each turn gets a new output
 * limit. */
bool tg_is_tool_allowed(const char *name, const char *const *extra);

/* `name` is in lower case, and not NUL-terminated. */
bool tg_is_header_allowed(const char *name, size_t length, const char *const *extra);
