/* Converts the policy to the datapath's types. */
#pragma once

#include "agent/datapath/datapath.h"
#include "lib/policy/policy.h"

/* Convert the applied `change`, or all of `policy` if it is NULL. The result borrows from both. */
struct tg_datapath_change *tg_kernel_policy_new(const struct tg_policy *policy,
                                                const struct tg_change *change);
void tg_kernel_policy_free(struct tg_datapath_change *kernel_policy);

typedef struct tg_datapath_change tg_kernel_policy;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_kernel_policy, tg_kernel_policy_free)
