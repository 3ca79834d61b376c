/* Lists policy changes in Markdown, filtered by who may see them. */
#pragma once

#include "lib/storage/sqlite/database.h"

enum tg_visibility {
    TG_VISIBILITY_PUBLIC, /* no tenant or plan is named */
    TG_VISIBILITY_TENANT, /* only the reader's tenant and plan are named */
    TG_VISIBILITY_INTERNAL,
};

/* Append a list item for each change in `store` (policy.db) from `since_ms` on. `tenant` may be NULL. */
[[nodiscard]] int tg_policy_changes_write(struct tg_db *store, int64_t since_ms,
                                          enum tg_visibility visibility, const char *tenant, GString *out,
                                          struct tg_error *err);

/* Append `text` with Markdown syntax escaped, including table separators. */
void tg_markdown_append_text(GString *out, const char *text);
