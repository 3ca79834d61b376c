/* Finds the charged and refused calls that belong to an id. */
#pragma once

#include "lib/report/call_tree.h"

/* Set `kind` and `tenant` of `explanation`, and fill its `nodes` in order of admission. */
[[nodiscard]] int tg_call_tree_query(struct tg_ledger_reader *reader, const char *tenant, const char *id,
                                     struct tg_explanation *explanation, struct tg_error *err);
