/* Checks the capabilities that the datapath needs, and drops those that only startup needs. */
#pragma once

#include "lib/base/error.h"

#include <linux/capability.h>
#include <stdint.h>

#define TG_CAPABILITY(name) (UINT64_C(1) << CAP_##name)

/* Fails with -EPERM unless this process can load and attach programs, or could before it dropped
 * capabilities. */
[[nodiscard]] int tg_check_capabilities(struct tg_error *err);

/*
 * Permanently drop the capabilities outside `keep_mask`, for this thread and those that it starts later.
 * Does nothing for root, which could regain them through the files that it owns.
 */
void tg_restrict_capabilities(uint64_t keep_mask);

/* Keep only CAP_NET_ADMIN, which attaching again, detaching and reading conntrack need. */
void tg_drop_capabilities(void);
