/* String validation, lookup and timestamps. */
#pragma once

#include <glib.h>
#include <stdint.h>

/* Return whether `text` is UTF-8 with no control character, and so safe on a terminal and in a log. */
bool tg_text_is_printable(const char *text, size_t length);

/* Return the index of `name` among `count` names, or -1. */
int tg_text_find(const char *const *names, int count, const char *name);

/* Return the Levenshtein distance between `a` and `b`, in bytes. */
int tg_text_get_edit_distance(const char *a, const char *b);

/* Format milliseconds since 1970 as RFC 3339 in UTC. */
#define TG_RFC3339_SIZE 40
char *tg_format_rfc3339(int64_t wall_ms, char text[TG_RFC3339_SIZE]);
