/*
 * Assigns tenants to slots (indexes in the BPF maps) and writes their policy. The maps are double-buffered:
 * a change goes to the inactive buffer, and one store to `epoch` activates it.
 */
#pragma once

#include "agent/datapath/kernel_rates.h"
#include "agent/datapath/loader.h"

struct tg_slots;

/* Tenants in reused maps keep their slots. `bpf` must outlive the result; `protected_ports` is copied. */
struct tg_slots *tg_slots_new(struct tg_bpf_object *bpf, const struct tg_port_range *protected_ports,
                              size_t port_count);
void tg_slots_free(struct tg_slots *slots);

/* As tg_datapath_prepare. With `full_policy`, tenants that `change` does not name are removed. */
[[nodiscard]] int tg_slots_prepare(struct tg_slots *slots, const struct tg_datapath_change *change,
                                   bool full_policy, struct tg_error *err);
void tg_slots_commit(struct tg_slots *slots);
void tg_slots_abort(struct tg_slots *slots);

void tg_slots_scale_rates(struct tg_slots *slots, uint32_t slot, const struct tg_rate_scaling *scaling);

/* TG_SLOT_NONE for an unknown `name`. */
uint32_t tg_slots_find(const struct tg_slots *slots, const char *name);

/* NULL for a free `slot`. */
const char *tg_slots_get_name(const struct tg_slots *slots, uint32_t slot);

/* Excluding `default`. */
uint32_t tg_slots_get_tenant_count(const struct tg_slots *slots);
