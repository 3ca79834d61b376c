/* Shared by the compensation commands. */
#pragma once

#include "ctl/commands/report.h"
#include "lib/report/compensations.h"

#define TG_UNSETTLED_TEXT "may still be settled for another amount, until `dedup_window` has passed"

tg_ctl_fn tg_ctl_list_compensations, tg_ctl_show_compensation;

/* Read compensation `id`, or all if it is NULL. Unreference `*found` if it is set, also after a failure. */
int tg_ctl_read_compensations(struct tg_ctl_context *ctl, const char *id, GPtrArray **found);

/* Wait until the agent has applied `id`, with a progress bar on a terminal, and then print it. */
int tg_ctl_follow_compensation(struct tg_ctl_context *ctl, const char *id, bool repeated);

/* What a compensation would grant now. */
struct tg_dry_run {
    GPtrArray *rows;
    int64_t credited_count, debited_count, skipped_count, total;
};

/* Clear `dry_run` afterwards, also after a failure. */
int tg_dry_run_request(struct tg_ctl_context *ctl, const char *spec_json, struct tg_dry_run *dry_run);
void tg_dry_run_print(const struct tg_ctl_context *ctl, const char *id,
                      const struct tg_compensation_spec *spec, const struct tg_dry_run *dry_run);
void tg_dry_run_clear(struct tg_dry_run *dry_run);

typedef struct tg_dry_run tg_dry_run;
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(tg_dry_run, tg_dry_run_clear)
