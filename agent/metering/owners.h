/*
 * Detects the death of a gateway. A connection that names an owner gives it the calls that it reserves or
 * reports on. When an owner has had no connection for TG_OWNER_TIMEOUT_MS, its holds end as interrupted.
 */
#pragma once

#include "agent/metering/admission_timer.h"

struct tg_owners;

struct tg_owners *tg_owners_new(struct event_base *loop, struct tg_admission *admission,
                                struct tg_admission_timer *timer);

/* Free it before admission. The remaining holds are not charged: their gateways may outlive the agent. */
void tg_owners_free(struct tg_owners *owners);

/*
 * Bind a connection, whose owner is `*owner` or NULL, to the owner `name`; with NULL, unbind it. An owner
 * exists only while it has a connection or a call, which bounds the table.
 */
void tg_owners_bind(struct tg_owners *owners, struct tg_call_owner **owner, const char *name);
