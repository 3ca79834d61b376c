/* Totals by session, for finding the most charged. There may be as many sessions as calls. */
#pragma once

#include "lib/storage/block_summary.h"

struct tg_session_totals;

struct tg_session_totals *tg_session_totals_new(void);
void tg_session_totals_free(struct tg_session_totals *sessions);

typedef struct tg_session_totals tg_session_totals;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_session_totals, tg_session_totals_free)

void tg_session_totals_add(struct tg_session_totals *sessions, const struct tg_session_total *other);

/* The `count` most charged sessions, with ties by name. `sessions` owns the elements. */
GPtrArray *tg_session_totals_get_top(struct tg_session_totals *sessions, guint count);
