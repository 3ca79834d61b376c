/* The composition root: it creates the agent's modules, connects them, and destroys them in order. */
#pragma once

#include "agent/options.h"

struct tg_agent;

/* Start serving on `loop`. On failure the stored policy and the kernel are unchanged. `options` is borrowed.
 */
[[nodiscard]] int tg_agent_open(const struct tg_options *options, struct event_base *loop,
                                struct tg_agent **agent, struct tg_error *err);

/* Send the remaining spans, commit the ledger, send the last replies, and free everything. */
void tg_agent_close(struct tg_agent *agent);
