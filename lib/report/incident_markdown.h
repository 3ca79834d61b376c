/* Renders an incident report as Markdown. */
#pragma once

#include "lib/report/incident.h"
#include "lib/report/policy_changes.h"

struct tg_incident_report {
    const struct tg_impact_filter *filter; /* has a tenant for TG_VISIBILITY_TENANT */
    enum tg_visibility visibility;
    const char *contact; /* may be NULL */
    const struct tg_incident *incident;
    const GPtrArray *refusal_intervals; /* used for TG_VISIBILITY_INTERNAL */
};

/* Append `report` to `out`. `store` is policy.db. */
[[nodiscard]] int tg_incident_write_markdown(const struct tg_incident_report *report, struct tg_db *store,
                                             GString *out, struct tg_error *err);
