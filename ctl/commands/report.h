/* Shared by the report commands. They read the ledger in tollctl, so that no report delays the agent. */
#pragma once

#include "ctl/output.h"
#include "lib/base/clock.h"
#include "lib/report/table_format.h"
#include "lib/storage/ledger_reader.h"

#include <stdio.h>

tg_ctl_fn tg_ctl_run_usage, tg_ctl_run_explain, tg_ctl_run_incident;
extern const GOptionEntry tg_ctl_usage_options[], tg_ctl_explain_options[], tg_ctl_incident_options[];

/* The options --csv and --limit. */
struct tg_layout_options {
    gboolean csv;
    int limit; /* TG_UNSET unless given */
};
extern struct tg_layout_options tg_ctl_layout;

#define TG_CSV_OPTION {"csv", 0, 0, G_OPTION_ARG_NONE, &tg_ctl_layout.csv, "Print CSV", NULL}
#define TG_LIMIT_OPTION                                                                                      \
    {"limit",                                                                                                \
     0,                                                                                                      \
     0,                                                                                                      \
     G_OPTION_ARG_INT,                                                                                       \
     &tg_ctl_layout.limit,                                                                                   \
     "The most rows to print; 0 for all (100 in a table)",                                                   \
     "N"}

/* How many of `count` rows to print, given --limit and the output format. */
guint tg_ctl_limit_row_count(const struct tg_ctl_context *ctl, guint count);

/* Log how many rows were omitted, if `shown` is below `count`. */
void tg_ctl_log_omitted_rows(guint shown, guint count);

/* Unless --state-dir is given, have the agent flush its ledger, and set `ctl->state_dir` from its reply. */
int tg_ctl_locate_ledger(struct tg_ctl_context *ctl);

/* Locate the ledger and open it. `*complete_until` (may be NULL) is the time up to which it is complete. */
int tg_ctl_open_reader(struct tg_ctl_context *ctl, struct tg_ledger_reader **reader, int64_t *complete_until);

/* Call it when a report is empty. Fails if --tenant names an unknown tenant. */
int tg_ctl_check_tenant(struct tg_ctl_context *ctl);

/* Fail if retention has rolled up entries from the time `from` on. */
int tg_ctl_check_retention(struct tg_ctl_context *ctl, struct tg_ledger_reader *reader, int64_t from);

/* Print `rows` as a table, a JSON array or CSV, according to the options. */
void tg_ctl_print_report_rows(const struct tg_ctl_context *ctl, const struct tg_table_column *columns,
                              const GPtrArray *rows);
