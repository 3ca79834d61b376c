/* The data of an incident report: the affected calls, their causes, and the related compensations. */
#pragma once

#include "lib/policy/units.h"
#include "lib/report/compensations.h"

/*
 * A compensation with no time window can belong to an incident if it is created at most this long after it.
 */
#define TG_INCIDENT_COMPENSATION_WINDOW_MS (7 * TG_DAY_MS)

/* The affected calls of one cause, tenant or model, or of all. */
struct tg_impact_total {
    char *name;
    int64_t tenant_count, call_count, cost;
    GHashTable *names; /* a set: the causes of a tenant, or the tenants of a cause or model */
};

/* `grant` is set only if the filter has a tenant. */
struct tg_incident_compensation {
    const struct tg_compensation *compensation;
    struct tg_compensation_grant grant;
};

struct tg_incident {
    struct tg_impact_total total;
    GPtrArray *causes, *tenants, *models; /* of struct tg_impact_total, with the most calls first */
    GArray *related_compensations;
    GPtrArray *all_compensations; /* owns the compensations */
};

/*
 * `ids` lists the compensations to report; NULL selects those that match the incident. With `is_public`, that
 * excludes any for named tenants, calls or tasks. Clear `incident` even on error.
 */
[[nodiscard]] int tg_incident_read(struct tg_ledger_reader *reader, const struct tg_impact_filter *filter,
                                   char *const *ids, bool is_public, struct tg_incident *incident,
                                   struct tg_error *err);
void tg_incident_clear(struct tg_incident *incident);

typedef struct tg_incident tg_incident;
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(tg_incident, tg_incident_clear)
