#include "agent/recording/policy_audit.h"

#include "lib/base/log.h"
#include "lib/storage/sqlite/journal.h"
#include "lib/storage/sqlite/policy_store.h"

#include <event2/event.h>

struct tg_policy_audit {
    struct tg_ledger *ledger;
    const char *state_dir;
    const int64_t *policy_version;
    int64_t recorded_version;
    struct event *timer;
};

struct audit_task {
    const char *state_dir;
    int64_t after_version;
};

/* On the ledger thread. policy.db is written first, so a crash only delays a record until the next start. */
static void write_records(struct tg_db *ledger, const void *data)
{
    const struct audit_task *task = data;
    g_autoptr(tg_db) store = NULL;
    struct tg_error err;

    if (tg_db_open(task->state_dir, &tg_policy_schema, false, &store, &err)) {
        tg_log(LOG_WARNING, "cannot journal the policy versions after %ld: %s", task->after_version,
               err.text);
        return;
    }

    sqlite3_stmt *row = tg_db_query(
        store,
        "SELECT version, who, what, json_object('changes', changes), at FROM versions WHERE version > ?", "i",
        task->after_version);

    while (tg_db_next_row(store, row)) {
        struct tg_journal_record record = {TG_JOURNAL_POLICY,
                                           tg_db_get_text(row, 0),
                                           "edited",
                                           tg_db_get_text(row, 1),
                                           tg_db_get_text(row, 2),
                                           tg_db_get_text(row, 3),
                                           .at = sqlite3_column_int64(row, 4)};

        if (!tg_journal_has_record(ledger, &record))
            tg_journal_write(ledger, &record);
    }
}

void tg_policy_audit_flush(struct tg_policy_audit *audit)
{
    int64_t version = *audit->policy_version;
    /* The version decreases if the fleet replaces this host's history. */
    struct audit_task task = {audit->state_dir,
                              audit->recorded_version < version ? audit->recorded_version : 0};

    if (version != audit->recorded_version)
        tg_ledger_add_commit_task(
            audit->ledger, &(struct tg_commit_task){write_records, g_free, g_memdup2(&task, sizeof(task))});
    audit->recorded_version = version;
}

static void on_timer(evutil_socket_t, short, void *audit)
{
    tg_policy_audit_flush(audit);
}

struct tg_policy_audit *tg_policy_audit_new(struct event_base *loop, struct tg_ledger *ledger,
                                            const char *state_dir, const int64_t *policy_version)
{
    struct tg_policy_audit *audit = g_new(struct tg_policy_audit, 1);

    *audit = (struct tg_policy_audit){ledger, state_dir, policy_version,
                                      .timer = event_new(loop, -1, EV_PERSIST, on_timer, audit)};
    event_add(audit->timer, &(struct timeval){.tv_sec = 1});
    tg_policy_audit_flush(audit);
    return audit;
}

void tg_policy_audit_free(struct tg_policy_audit *audit)
{
    event_free(audit->timer);
    g_free(audit);
}
