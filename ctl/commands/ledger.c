/* tollctl ledger. These commands read the file directly, so that they never delay the agent. */
#include "ctl/commands/report.h"
#include "ctl/output.h"
#include "lib/base/log.h"
#include "lib/report/export.h"
#include "lib/report/verify.h"
#include "lib/storage/sqlite/policy_store.h"

#include <errno.h>
#include <unistd.h>

#define COMMIT_TIMEOUT_MS 5000

static void on_balance_row(json_object *row, void *balances)
{
    struct tg_live_balance balance = {g_strdup(tg_json_get_string(row, "tenant")),
                                      tg_json_get_int(row, "period_start"), tg_json_get_int(row, "used")};

    g_array_append_val(balances, balance);
}

/*
 * Open ledger.db in --state-dir, or else ask the agent for its directory and `balances` (which may be NULL).
 */
static int open_ledger(struct tg_ctl_context *ctl, GArray *balances, struct tg_db **db)
{
    if (!ctl->state_dir) {
        tg_json_bool(tg_ctl_begin_request(ctl, "ledger"), "balances", balances);

        int status = tg_ctl_send_request(ctl, on_balance_row, balances);

        if (status == -ECONNREFUSED)
            return tg_fail(&ctl->err, status, "%s; --state-dir reads a ledger without it", ctl->err.text);
        if (status)
            return status;
        ctl->state_dir = g_strdup(tg_json_get_string(ctl->result, "state_dir"));
    }
    return tg_db_open(ctl->state_dir, &tg_ledger_schema, false, db, &ctl->err);
}

static void print_verification(const struct tg_ctl_context *ctl, const struct tg_verification *result)
{
    g_autoptr(GString) out = g_string_new("{");

    tg_json_bool(out, "ok", result->problem_count == 0);
    tg_json_int(out, "entries", result->entry_count);
    tg_json_int(out, "charged", result->charged);
    tg_json_open(out, "problems", '[');
    for (guint i = 0; i < result->problems->len; i++) {
        tg_json_message(out, NULL, result->problems->pdata[i]);
        if (!ctl->json)
            tg_log(LOG_ERR, "%s", (char *)result->problems->pdata[i]);
    }
    tg_json_close(out, ']');
    tg_json_end_line(out);
    if (ctl->json)
        fputs(out->str, stdout);
    else if (result->problem_count == 0)
        printf("ok: %ld entries, %ld tokens charged\n", result->entry_count, result->charged);
}

static void clear_balance(void *balance)
{
    g_free(((struct tg_live_balance *)balance)->tenant);
}

static int run_ledger_verify(struct tg_ctl_context *ctl)
{
    g_autoptr(GArray) balances = g_array_new(false, false, sizeof(struct tg_live_balance));
    g_autoptr(tg_db) db = NULL;
    struct tg_verification result;

    g_array_set_clear_func(balances, clear_balance);

    int status = open_ledger(ctl, balances, &db);

    if (status)
        return status;

    int64_t seq = tg_json_get_int(ctl->result, "seq");

    if (tg_json_get_string(ctl->result, "outage")) {
        tg_log(LOG_WARNING, "the latest entries are not stored, so only the file is checked: %s",
               tg_json_get_string(ctl->result, "outage"));
        g_array_set_size(balances, 0);
        seq = 0;
    }
    /* The agent's balances include entries that are not committed yet. */
    for (int waited_ms = 0; tg_ledger_get_last_seq(db) < seq && waited_ms < COMMIT_TIMEOUT_MS; waited_ms++)
        g_usleep(1000);

    status = tg_ledger_verify(db, balances, seq, &result, &ctl->err);

    if (status == 0)
        print_verification(ctl, &result);
    g_ptr_array_unref(result.problems);
    if (status == 0 && result.problem_count)
        return tg_fail(&ctl->err, -EBADMSG, "problems in the ledger: %ld", result.problem_count);
    return status;
}

static gboolean journal, rollups;
static const GOptionEntry export_options[] = {
    {"journal", 0, 0, G_OPTION_ARG_NONE, &journal,
     "Export compensations, policy edits and period resets, with who and why", NULL},
    {"rollups", 0, 0, G_OPTION_ARG_NONE, &rollups, "Export the totals of the entries past retention", NULL},
    {},
};

static int run_ledger_export(struct tg_ctl_context *ctl)
{
    g_autoptr(tg_db) db = NULL;

    if (journal && rollups)
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "give --rollups or --journal, not both");

    int status = journal ? tg_ctl_locate_ledger(ctl) : 0;

    if (status == 0)
        status = open_ledger(ctl, NULL, &db);
    if (status == 0 && journal)
        status = tg_db_require_format(db, TG_LEDGER_REPORT_FORMAT, &ctl->err);
    if (status)
        return status;
    if (!rollups && !journal && tg_db_run(db, "SELECT rolled_up FROM ledger", ""))
        tg_log(LOG_WARNING, "entries past retention are not in this export; --rollups gives their totals");
    return tg_ledger_export(db, &(struct tg_export_request){ctl->tenant, rollups, ctl->json, journal}, stdout,
                            &ctl->err);
}

static int run_ledger_backup(struct tg_ctl_context *ctl)
{
    g_autofree char *ledger_path = g_canonicalize_filename(ctl->args[0], NULL),
                    *policy_path = g_strconcat(ledger_path, ".policy", NULL);
    g_autoptr(tg_db) ledger = NULL, policy = NULL;
    int status = open_ledger(ctl, NULL, &ledger);

    if (status == 0)
        status = tg_db_open(ctl->state_dir, &tg_policy_schema, false, &policy, &ctl->err);
    if (status == 0)
        status = tg_db_copy(policy, policy_path, &ctl->err);
    if (status)
        return status;
    status = tg_db_copy(ledger, ledger_path, &ctl->err);
    if (status) {
        unlink(policy_path);
        return status;
    }
    if (ctl->json) {
        g_autoptr(json_object) paths = json_object_new_object();

        json_object_object_add(paths, "ledger", json_object_new_string(ledger_path));
        json_object_object_add(paths, "policy", json_object_new_string(policy_path));
        tg_print_json(paths);
    } else {
        printf("wrote %s and %s\n", ledger_path, policy_path);
    }
    return 0;
}

const struct tg_ctl_command tg_ctl_ledger_commands[] = {
    {"ledger", "verify", run_ledger_verify, 0, 0, "[--state-dir DIR]",
     "Check the ledger, and the agent against it", NULL},
    {"ledger", "export", run_ledger_export, 0, 0, "[--tenant NAME] [--rollups | --journal] [--state-dir DIR]",
     "Print the entries as CSV or JSON", export_options},
    {"ledger", "backup", run_ledger_backup, 1, 1, "FILE [--state-dir DIR]", "Copy the ledger and the policy",
     NULL},
    {},
};
