/* Stores individual refused calls for `tollctl explain`, at a bounded rate. Every refusal is still counted.
 */
#pragma once

#include "agent/ledger/ledger.h"

#define TG_REFUSAL_LOG_PER_MINUTE 6000
#define TG_REFUSAL_LOG_PER_TENANT_MINUTE 120

struct tg_refusal_log;

struct tg_refusal_log *tg_refusal_log_new(struct tg_admission *admission, struct tg_ledger *ledger);
void tg_refusal_log_free(struct tg_refusal_log *log);
