#pragma once

#include "agent/compensation/submit.h"

/* Cancel a scheduled compensation, or negate a finished one's grants. `done` is called once that is recorded.
 */
void tg_compensator_revoke(struct tg_compensator *compensator, const struct tg_compensation_request *request);
