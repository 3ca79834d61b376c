/* Feedback from admission to the kernel: keeps each tenant's kernel rates at its rate scale. Event loop only.
 */
#pragma once

#include "agent/admission/admission.h"
#include "agent/datapath/datapath.h"

struct tg_rate_scaler;

struct tg_rate_scaler *tg_rate_scaler_new(struct event_base *loop, struct tg_admission *admission,
                                          struct tg_datapath *datapath);
void tg_rate_scaler_free(struct tg_rate_scaler *scaler);

/* Write `scale` to the kernel for `account`, and refresh it periodically until its factor is 1. */
void tg_rate_scaler_apply(struct tg_rate_scaler *scaler, struct tg_account *account,
                          const struct tg_rate_scale *scale);

/* Compute and apply the rate scale of each policy object in `tenants`. */
void tg_rate_scaler_recompute(struct tg_rate_scaler *scaler, const GPtrArray *tenants);
