/*
 * Records the kernel's drop counters in the ledger. Polling every tenant each second is too costly, so drop
 * samples select the tenants to poll, and a slow sweep finds the others. Event loop thread only.
 */
#pragma once

#include "agent/admission/admission.h"
#include "agent/datapath/datapath.h"
#include "agent/ledger/ledger.h"

struct tg_drop_recorder;

/* Start polling once a second. Drops that the kernel counted before this call are not recorded. */
struct tg_drop_recorder *tg_drop_recorder_new(struct event_base *loop, struct tg_admission *admission,
                                              struct tg_ledger *ledger, struct tg_datapath *datapath);
void tg_drop_recorder_free(struct tg_drop_recorder *recorder);

/* Record the new drops of `tenant`, and poll it until it has had none for 5 s. */
void tg_drop_recorder_watch(struct tg_drop_recorder *recorder, const char *tenant);

/* Record the new drops of the host and of the watched tenants now. */
void tg_drop_recorder_flush(struct tg_drop_recorder *recorder);
