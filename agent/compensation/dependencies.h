#pragma once

#include "agent/admission/admission.h"
#include "agent/recording/async_reader.h"
#include "agent/runtime/time_slicer.h"

/* What compensations use of the agent. All of it must outlive the compensator. */
struct tg_compensator_deps {
    struct event_base *loop;
    const char *state_dir;
    struct tg_policy *policy;
    struct tg_admission *admission;
    struct tg_ledger *ledger;
    struct tg_time_slicer *time_slicer;
    struct tg_flush_barrier *flush_barrier;
    struct tg_async_reader *async_reader;
    struct tg_fleet *fleet;             /* NULL on a standalone host */
    struct tg_rate_scaler *rate_scaler; /* NULL without a datapath */
};
