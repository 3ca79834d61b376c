/* The calls affected in a time window: refused, failed, interrupted or downgraded. Dropped packets do not
 * count. */
#pragma once

#include "lib/storage/ledger_reader.h"

#define TG_CAUSE_REFUSED "refused"
#define TG_CAUSE_FAILED "failed"
#define TG_CAUSE_INTERRUPTED "interrupted"
#define TG_CAUSE_DOWNGRADED "downgraded"
/* These two count only if the filter names them. */
#define TG_CAUSE_LOWERED "lowered"   /* a lower max_tokens */
#define TG_CAUSE_REJECTED "rejected" /* by the server, as a bad request */

struct tg_impact_filter {
    const char *tenant, *model; /* either may be NULL */
    int64_t from, to;
    GHashTable *causes; /* TG_CAUSE_* names, refusal codes and dimensions; NULL for the defaults */
};

/* Affected calls of one tenant. An absent string is "". */
struct tg_impact {
    const char *tenant, *model;
    const char *cause;     /* a refusal code, or a TG_CAUSE_* name */
    const char *dimension; /* of a refusal */
    int64_t call_count, cost;
};

typedef void tg_impact_visitor(const struct tg_impact *impact, void *context);

[[nodiscard]] int tg_impact_read(struct tg_ledger_reader *reader, const struct tg_impact_filter *filter,
                                 tg_impact_visitor *visit, void *context, struct tg_error *err);

/* Fail unless `cause` is valid in a filter. */
[[nodiscard]] int tg_impact_check_cause(const char *cause, struct tg_error *err);

/* Fail if `from` is before `retained_from`: affected calls would be missing. */
[[nodiscard]] int tg_impact_check_window(int64_t from, int64_t retained_from, struct tg_error *err);
