/* Copies policy versions from policy.db to the ledger's journal, at most once a second. */
#pragma once

#include "agent/ledger/ledger.h"

struct tg_policy_audit;

/* `state_dir` and `policy_version`, which points to the active version, are borrowed. */
struct tg_policy_audit *tg_policy_audit_new(struct event_base *loop, struct tg_ledger *ledger,
                                            const char *state_dir, const int64_t *policy_version);
void tg_policy_audit_free(struct tg_policy_audit *audit);

/* Add the versions that are not recorded yet to the ledger's next commit. */
void tg_policy_audit_flush(struct tg_policy_audit *audit);
