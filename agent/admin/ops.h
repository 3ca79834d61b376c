/*
 * Each function registers one file's admin operations, and borrows its arguments. `datapath` is NULL with no
 * interface, and `fleet` on a standalone host.
 */
#pragma once

#include "agent/admin/admin.h"
#include "agent/config/config_updater.h"
#include "agent/recording/flush_barrier.h"
#include "agent/runtime/time_slicer.h"

struct tg_compensator;
struct tg_flow_binder;
struct tg_compensator_deps;

void tg_object_ops_register(struct tg_admin *admin, const struct tg_policy *policy,
                            struct tg_admission *admission, struct tg_datapath *datapath,
                            struct tg_fleet *fleet);
void tg_policy_ops_register(struct tg_admin *admin, const struct tg_config *config,
                            struct tg_config_updater *updater, const char *state_dir);
void tg_key_ops_register(struct tg_admin *admin, const struct tg_config *config,
                         struct tg_config_updater *updater);
void tg_ledger_ops_register(struct tg_admin *admin, const struct tg_policy *policy,
                            struct tg_admission *admission, struct tg_ledger *ledger,
                            struct tg_flush_barrier *barrier, struct tg_fleet *fleet, const char *state_dir);
void tg_compensation_ops_register(struct tg_admin *admin, struct tg_compensator *compensator,
                                  const struct tg_compensator_deps *deps);
void tg_fleet_ops_register(struct tg_admin *admin, struct tg_fleet *fleet, struct tg_admission *admission,
                           struct tg_compensator *compensator);
void tg_status_op_register(struct tg_admin *admin, const struct tg_config *config,
                           struct tg_admission *admission, struct tg_ledger *ledger,
                           struct tg_datapath *datapath, struct tg_fleet *fleet, int64_t started_at);
void tg_top_op_register(struct tg_admin *admin, const struct tg_policy *policy,
                        struct tg_admission *admission, struct tg_ledger *ledger,
                        struct tg_datapath *datapath, struct tg_time_slicer *slicer);

struct tg_kernel_ops *tg_kernel_ops_register(struct tg_admin *admin, const struct tg_policy *policy,
                                             struct tg_datapath *datapath,
                                             const struct tg_flow_binder *flow_binder, const char *pin_dir);

/* Keep a sampled drop for the operation `events`. */
void tg_kernel_ops_add_sample(struct tg_kernel_ops *ops, const struct tg_drop_sample *sample);
