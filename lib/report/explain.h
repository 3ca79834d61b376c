/* Builds the call tree of a call, task, trace or session, and attributes its cost to causes. */
#pragma once

#include "lib/report/call_tree.h"

extern const char *const tg_cost_cause_names[TG_COST_CAUSE_COUNT];

/* `tenant` may be NULL unless several tenants use `id`. Clear `explanation` afterwards, even on error. */
[[nodiscard]] int tg_explanation_read(struct tg_ledger_reader *reader, const char *tenant, const char *id,
                                      struct tg_explanation *explanation, struct tg_error *err);
void tg_explanation_clear(struct tg_explanation *explanation);

typedef struct tg_explanation tg_explanation;
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(tg_explanation, tg_explanation_clear)
