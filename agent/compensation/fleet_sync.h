/*
 * Rereads all compensations after any host has changed one. That is how a host loads reset minimums, takes
 * over an overdue compensation, and hands over or undoes its own before it leaves the fleet.
 */
#pragma once

#include "agent/compensation/registry.h"

/* Load the reset minimums from `reader` into admission. It blocks. */
[[nodiscard]] int tg_compensator_sync_at_start(struct tg_compensator *compensator,
                                               struct tg_ledger_reader *reader, struct tg_error *err);

/* Start an asynchronous sync if one is due and none is running. */
void tg_compensator_sync_if_due(struct tg_compensator *compensator);
