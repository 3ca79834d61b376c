/* Admission with a fake clock and an in-memory ledger. Requests and policy changes are written as text. */
#pragma once

#include "agent/admission/admission.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define MINUTE_MS INT64_C(60000)
#define DAY_MS INT64_C(86400000)

enum fixture_op {
    RESERVE,
    PROGRESS,
    SETTLE,
    CANCEL,
};

struct fixture {
    struct tg_policy *policy;
    struct tg_admission *admission;
    struct tg_now now;
    uint32_t dedup_capacity; /* applies from the next restart */
    GPtrArray *entries;
    GHashTable *by_call; /* the entries of each call */
    GArray *checkpoints;
    guint durable_entries, durable_checkpoints;
    struct tg_admission_result result; /* of the last request */
    enum tg_admission_status status;   /* likewise */
    struct tg_waiter waiter;
    GHashTable *queued_results; /* by call id; each owns its labels */
    int ledger_lookups;
};
extern struct fixture fixture;

/* cmocka setup and teardown. The clock starts at 2026-01-15T12:00:00Z, and tenant `t` has no limits. */
int fixture_setup(void **state);
int fixture_teardown(void **state);
#define fixture_test(function) cmocka_unit_test_setup_teardown(function, fixture_setup, fixture_teardown)

/* "tenant t quota=100/day": set fields. With no fields and a '-' before the kind, remove the object. */
void set_policy(const char *format, ...) G_GNUC_PRINTF(1, 2);

/* Advance both clocks by `ms`. advance_and_expire also handles the deadlines that have passed. */
void advance_clock(int64_t ms);
void advance_and_expire(int64_t ms);
int64_t parse_time_ms(const char *rfc3339);

/* commit_ledger makes the ledger durable. crash_and_restart loses the rest, and restores admission. */
void commit_ledger(void);
void crash_and_restart(void);

/* Send `request`, and search the ledger on TG_NEEDS_LEDGER_LOOKUP as the agent does. */
const struct tg_admission_result *send_request(enum fixture_op op, struct tg_request *request);

/* "a input_tokens=10": the call, then fields of the protocol. The tenant is `t` unless `tenant` or `client`
 * is given. */
const struct tg_admission_result *send_formatted(enum fixture_op op, const char *format, ...)
    G_GNUC_PRINTF(2, 3);
#define reserve(...) send_formatted(RESERVE, __VA_ARGS__)
#define progress(...) send_formatted(PROGRESS, __VA_ARGS__)
#define settle(...) send_formatted(SETTLE, __VA_ARGS__)
#define cancel(...) send_formatted(CANCEL, __VA_ARGS__)

/* The result that the queued `call` has received, or NULL. */
const struct tg_admission_result *get_queued_result(const char *call);

struct tg_account *get_account(const char *tenant);
struct tg_period *get_period(const char *tenant);
const struct tg_ledger_entry *get_last_entry(void);

#define assert_granted(request)                                                                              \
    do {                                                                                                     \
        assert_string_equal(tg_code_names[(request)->refusal.code], "ok");                                   \
        assert_int_equal(fixture.status, TG_ADMISSION_DONE);                                                 \
    } while (0)

#define assert_queued(request)                                                                               \
    do {                                                                                                     \
        (void)(request);                                                                                     \
        assert_int_equal(fixture.status, TG_ADMISSION_QUEUED);                                               \
    } while (0)

/* "rate_limited tenant token_rate" */
const char *format_refusal(const struct tg_admission_result *result);
#define assert_refused(request, expected) assert_string_equal(format_refusal(request), expected)
