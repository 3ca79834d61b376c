/* A compensation's parameters: the amount, the recipients and the time. They are sent and stored as JSON. */
#pragma once

#include "lib/json/writer.h"
#include "lib/report/impact.h"

#define TG_SPEC_FORMAT 1
#define TG_COMPENSATION_ID_MAX 64
#define TG_REASON_MAX 1024
#define TG_PERCENT_MAX 1000

enum tg_compensation_mode {
    TG_ADD,
    TG_TOP_UP,
    TG_RESET,
    TG_REFUND,
    TG_COMPENSATION_MODE_COUNT,
};
extern const char *const tg_compensation_mode_names[TG_COMPENSATION_MODE_COUNT];

/* Unset strings and sets are NULL, and unset times 0. */
struct tg_compensation_spec {
    enum tg_compensation_mode mode;
    int64_t percent, amount; /* at most one is not TG_UNSET; `percent` is in millionths */
    bool all;
    GHashTable *tenants, *excluded;
    struct tg_impact_filter window; /* selects the affected tenants, or the charges to refund */
    const char *call, *task;        /* to refund */
    int64_t at;
    bool confirmed;             /* a reset may remove tokens */
    const char *time_arguments; /* as typed, since "2h ago" parses differently when repeated */
    json_object *json;          /* owns the strings */
};

/* Parse and validate the JSON `text`. The caller frees `*spec`. */
[[nodiscard]] int tg_spec_parse(const char *text, struct tg_compensation_spec **spec, struct tg_error *err);
void tg_spec_free(struct tg_compensation_spec *spec);

typedef struct tg_compensation_spec tg_compensation_spec;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_compensation_spec, tg_spec_free)

static inline const char *tg_spec_get_json(const struct tg_compensation_spec *spec)
{
    return json_object_to_json_string_ext(spec->json, JSON_C_TO_STRING_PLAIN);
}

/* `reason` may be NULL. */
[[nodiscard]] int tg_compensation_check_id(const char *id, const char *reason, struct tg_error *err);

bool tg_spec_equal(const struct tg_compensation_spec *a, const struct tg_compensation_spec *b);

/* Fail with -EEXIST, describing `original`, unless `repeat` equals it. */
[[nodiscard]] int tg_spec_check_repeat(const struct tg_compensation_spec *original,
                                       const struct tg_compensation_spec *repeat, const char *id,
                                       struct tg_error *err);

/* Whether `tenant` passes the filters --tenant and --exclude. */
bool tg_spec_includes_tenant(const struct tg_compensation_spec *spec, const char *tenant);

static inline bool tg_spec_is_for_affected(const struct tg_compensation_spec *spec)
{
    return spec->mode != TG_REFUND && spec->window.to;
}

/* Whether the amounts depend on the remaining quota. */
static inline bool tg_spec_reads_balances(const struct tg_compensation_spec *spec)
{
    return spec->mode == TG_TOP_UP || spec->mode == TG_RESET;
}

static inline bool tg_spec_may_debit(const struct tg_compensation_spec *spec)
{
    return spec->mode == TG_RESET && spec->confirmed;
}

static inline enum tg_entry_kind tg_spec_get_entry_kind(const struct tg_compensation_spec *spec)
{
    return spec->mode == TG_REFUND ? TG_ENTRY_REFUND : TG_ENTRY_GRANT;
}

/* Whether `spec` is a refund that matches the labels and the time of `entry`. */
bool tg_spec_refunds_entry(const struct tg_compensation_spec *spec, const struct tg_ledger_entry *entry);

/* Whether --cause matches a call. It needs `total`, the sum of its entries: a late settle changes the
 * outcome. */
static inline bool tg_spec_refunds_outcome(const struct tg_compensation_spec *spec,
                                           const struct tg_ledger_entry *total)
{
    return !spec->window.causes || total->outcome == TG_INTERRUPTED;
}

/* The grant for a period with this `quota` and `remaining`; a reset's may be negative. Not for refunds. */
int64_t tg_spec_get_amount(const struct tg_compensation_spec *spec, int64_t quota, int64_t remaining);

/* Append text such as "add 10% of the quota", and "those affected from ... to ...". */
void tg_spec_format_amount(const struct tg_compensation_spec *spec, GString *out);
void tg_spec_format_recipients(const struct tg_compensation_spec *spec, GString *out);

/* Append the JSON members `mode`, `percent` and `amount`. */
void tg_spec_write_amount_json(const struct tg_compensation_spec *spec, GString *out);
