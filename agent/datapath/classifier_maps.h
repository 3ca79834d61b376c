/* Writes the port and prefix tables by which the BPF programs assign a packet to a slot. */
#pragma once

#include "agent/datapath/loader.h"

/* For the host's slot, `prefixes` are the shared sources and `ports` the protected ports. */
struct tg_match_rules {
    struct tg_prefix *prefixes;
    struct tg_port_range *ports;
    uint32_t prefix_count, port_count;
};

/* Fill the inactive `buffer_index` from `rules`, an array by slot. A free slot has zeroed rules. */
[[nodiscard]] int tg_classifier_maps_write(const struct tg_bpf_object *bpf, int buffer_index,
                                           const struct tg_match_rules *rules, uint32_t slot_count,
                                           struct tg_error *err);
