/* Reconstructs compensations from the journal. */
#pragma once

#include "lib/report/compensation_spec.h"

/* The name of each is also the `action` of its journal record. */
enum tg_compensation_state {
    TG_SCHEDULED,   /* the record's detail is the spec */
    TG_HANDED_OVER, /* to the fleet, where it is still scheduled */
    TG_RUNNING,     /* the detail has `until`, `tenants`, `skipped`, `total`, `settled_until` and `seen` */
    TG_DONE,
    TG_REVOKING,
    TG_REVOKED,
    TG_COMPENSATION_STATE_COUNT,
};
extern const char *const tg_compensation_state_names[TG_COMPENSATION_STATE_COUNT];

/* The JSON key of a host in `last_charge_at`. */
#define TG_ORIGIN_KEY(origin) g_ascii_formatd((char[24]){}, 24, "%.0f", (double)(origin))

/* A time is 0 until its event has happened. */
struct tg_compensation {
    char *id, *user, *reason;
    struct tg_compensation_spec *spec;
    enum tg_compensation_state state;
    int64_t created_at, started_at, done_at;
    int64_t until;                              /* entries from this time on were ignored */
    int64_t tenant_count, skipped_count, total; /* `total` is the sum of the grants */
    int64_t settled_until;                      /* a refund skipped provisional charges from this time on */
    json_object *last_charge_at;       /* of a refund in a fleet: the last included charge of each host */
    int64_t origin;                    /* the host of its journal records */
    struct tg_compensation *duplicate; /* another host's use of the id, from before it joined */
    int64_t revoked_at;
    char *revoked_by, *revoke_reason;
};

/* Read compensation `id`, or all if it is NULL, oldest first. Always sets `*found`. */
[[nodiscard]] int tg_compensations_read(struct tg_ledger_reader *reader, const char *id, GPtrArray **found,
                                        struct tg_error *err);

/* The unrevoked refund that covers a call, or NULL. `total` is the sum of the call's entries. */
const struct tg_compensation *tg_refunds_find(const GPtrArray *refunds, const struct tg_ledger_entry *total);

/* Keep only the started refunds, in the order that tg_refunds_find() needs. */
void tg_compensations_keep_refunds(GPtrArray *compensations);

/* Read the sum granted to `tenant`, which may be 0. grant->tenant is not set. */
[[nodiscard]] int tg_compensation_read_grant(struct tg_ledger_reader *reader,
                                             const struct tg_compensation *compensation, const char *tenant,
                                             struct tg_compensation_grant *grant, struct tg_error *err);

/* Set `*is_recipient` if `compensation` is pending and would now include `tenant`. */
[[nodiscard]] int tg_compensation_check_recipient(struct tg_ledger_reader *reader,
                                                  const struct tg_compensation *compensation,
                                                  const char *tenant, bool *is_recipient,
                                                  struct tg_error *err);

static inline bool tg_compensation_is_pending(const struct tg_compensation *compensation)
{
    return compensation->state == TG_SCHEDULED || compensation->state == TG_RUNNING;
}

static inline int64_t tg_compensation_get_effective_at(const struct tg_compensation *compensation)
{
    return compensation->started_at ?: compensation->spec->at ?: compensation->created_at;
}
