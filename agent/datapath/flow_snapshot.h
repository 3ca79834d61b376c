/* A copy of the kernel's flow table. */
#pragma once

#include "agent/datapath/loader.h"

struct tg_flow_entry {
    struct tg_tuple tuple;
    struct tg_flow flow;
};

/* Copy the `flows` map, of any layout, to a set of struct tg_flow_entry keyed by tuple. NULL on failure. */
GHashTable *tg_flow_snapshot_new(int flows_fd);
