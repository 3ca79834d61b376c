/* Measures how closely packet_rate holds under a flood from several CPUs. */
#pragma once

#include "tests/support/datapath_fixture.h"

struct accuracy {
    uint64_t offered, passed;
    double allowed; /* rate x time + burst */
};

/* Recreates the tenant "flooder", and floods it from `cpu_count` CPUs for `duration`. */
struct accuracy measure_accuracy(struct fixture *fixture, int64_t per_second, int64_t burst, int cpu_count,
                                 tg_time duration);
