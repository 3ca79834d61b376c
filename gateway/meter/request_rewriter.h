/* The edits that make a request body conform to its grant. All other bytes stay as the client sent them. */
#pragma once

#include "gateway/meter/request_parser.h"
#include "gateway/meter/server_kind.h"

#include <glib.h>

/* The terms on which a request goes upstream. */
struct tg_request_grant {
    const char *model;  /* NULL keeps the request's */
    int64_t max_tokens; /* TG_UNSET keeps the request's */
    bool observe;       /* remove nothing, and only make a stream report its final usage */
    enum tg_server_kind server;
};

struct tg_body_edit {
    size_t start, end;               /* the byte range of the body to replace */
    size_t text_offset, text_length; /* the replacement, in the caller's `text` */
};

/* Sorted by `start`, and never overlapping. */
struct tg_body_edits {
    struct tg_body_edit items[TG_BODY_FIELD_COUNT + TG_BODY_MAX_REMOVALS];
    size_t count;
};

/*
 * Compute the edits that apply `grant`, remove what the allow-list does not have, and make a stream report
 * its usage. The replacements are appended to `text`.
 */
void tg_request_rewrite(const struct tg_request_parser *request, const struct tg_request_grant *grant,
                        struct tg_body_edits *edits, GString *text);

/* Set `changes` to the fields that tg_request_rewrite() changes or removes, other than those that request
 * usage. */
void tg_request_list_changes(const struct tg_request_parser *request, const struct tg_request_grant *grant,
                             struct tg_change_list *changes);
