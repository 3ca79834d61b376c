/* The usage report: totals by group, cost percentiles and the top sessions. */
#pragma once

#include "lib/report/percentiles.h"
#include "lib/storage/ledger_reader.h"

#define TG_TOP_SESSION_COUNT 5

enum tg_grouping {
    TG_BY_TENANT,
    TG_BY_KEY,
    TG_BY_MODEL,
    TG_BY_TYPE,
    TG_BY_SESSION,
    TG_BY_TASK,
    TG_BY_DAY, /* in UTC */
    TG_GROUPING_COUNT,
};
extern const char *const tg_grouping_names[TG_GROUPING_COUNT];

/* One of a tenant's quota periods. */
struct tg_usage_period {
    int64_t start, end;
    int64_t final_at; /* a late settle may change the totals until this time */
    int64_t final;
};

struct tg_usage_row {
    const char *names[TG_GROUPING_COUNT]; /* NULL if the label is absent, or is not grouped by */
    struct tg_usage_period period;
    int64_t call_count, failed_count, rejected_count, aborted_count, interrupted_count, estimated_count;
    struct tg_tokens tokens;
    int64_t cost, charged, granted, refunded;
    struct tg_percentiles percentiles;
    struct tg_cost_samples costs; /* only while the report is being read */
};

struct tg_usage_request {
    const char *tenant, *model; /* either may be NULL */
    int64_t from, to;           /* the range of `admitted_at` */
    unsigned grouping_mask;     /* bit 1 << enum tg_grouping */
    GHashTable *periods;        /* struct tg_usage_period by tenant, in place of the range; may be NULL */
};

struct tg_usage {
    GPtrArray *rows;     /* by day, and then with the most charged first */
    GPtrArray *sessions; /* the most charged, as struct tg_session_total */
    struct tg_usage_row total;
    int64_t rolled_up_count; /* calls known only as daily totals: in no session, task or percentile */
    bool approximate;        /* some percentiles come from histograms */
    GStringChunk *strings;
};

/* Clear `usage` afterwards, even on error. */
[[nodiscard]] int tg_usage_read(struct tg_ledger_reader *reader, const struct tg_usage_request *request,
                                struct tg_usage *usage, struct tg_error *err);
void tg_usage_clear(struct tg_usage *usage);

typedef struct tg_usage tg_usage;
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(tg_usage, tg_usage_clear)
