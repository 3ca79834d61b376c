/* tollctl compensation list and show, and the progress display. */
#include "ctl/commands/compensate.h"
#include "lib/base/number.h"
#include "lib/format/format.h"

#include <unistd.h>

#define BAR_WIDTH 30
#define MAX_POLL_INTERVAL_US 20000
#define STALL_TIMEOUT_US 4000000 /* long enough to wait for another host's compensation */
#define MIN_POLL_INTERVAL_US 2000

/* A compensation's fields, for `columns`. */
struct summary {
    const struct tg_compensation *compensation;
    const char *id, *state, *user, *reason, *revoked_by, *revoke_reason, *last_error;
    char *amount_text, *recipients_text;
    int64_t created_at, effective_at, done_at, revoked_at;
    int64_t tenants, skipped, total; /* TG_UNSET until it starts */
    int64_t applied, size;           /* TG_UNSET unless this host is applying it */
};

#define OFFSET(member) offsetof(struct summary, member)

static const struct tg_table_column columns[] = {
    {"id", "ID", TG_COLUMN_TEXT, OFFSET(id)},
    {"state", "STATE", TG_COLUMN_TEXT, OFFSET(state)},
    {"effective_at", "EFFECTIVE (UTC)", TG_COLUMN_TIME, OFFSET(effective_at)},
    {"tenants", "TENANTS", TG_COLUMN_OPTIONAL_NUMBER, OFFSET(tenants)},
    {"total", "TOKENS", TG_COLUMN_NUMBER, OFFSET(total)},
    {"gives", "TERMS", TG_COLUMN_TEXT, OFFSET(amount_text)},
    {"audience", NULL, TG_COLUMN_TEXT, OFFSET(recipients_text)},
    {"skipped", NULL, TG_COLUMN_OPTIONAL_NUMBER, OFFSET(skipped)},
    {"who", "BY", TG_COLUMN_TEXT, OFFSET(user)},
    {"reason", "REASON", TG_COLUMN_TEXT, OFFSET(reason)},
    {"created_at", NULL, TG_COLUMN_TIME, OFFSET(created_at)},
    {"done_at", NULL, TG_COLUMN_TIME, OFFSET(done_at)},
    {"revoked_at", NULL, TG_COLUMN_TIME, OFFSET(revoked_at)},
    {"revoked_by", NULL, TG_COLUMN_TEXT, OFFSET(revoked_by)},
    {"revoke_reason", NULL, TG_COLUMN_TEXT, OFFSET(revoke_reason)},
    {},
};

static struct summary *make_summary(const struct tg_compensation *compensation)
{
    GString *amount_text = g_string_new(NULL), *recipients_text = g_string_new(NULL);

    tg_spec_format_amount(compensation->spec, amount_text);
    tg_spec_format_recipients(compensation->spec, recipients_text);

    struct summary summary = {
        .compensation = compensation,
        .id = compensation->id,
        .state = tg_compensation_state_names[compensation->state],
        .user = compensation->user,
        .reason = compensation->reason,
        .revoked_by = compensation->revoked_by,
        .revoke_reason = compensation->revoke_reason,
        .amount_text = g_string_free(amount_text, false),
        .recipients_text = g_string_free(recipients_text, false),
        .created_at = compensation->created_at,
        .effective_at = tg_compensation_get_effective_at(compensation),
        .done_at = compensation->done_at,
        .revoked_at = compensation->revoked_at,
        .tenants = compensation->started_at ? compensation->tenant_count : TG_UNSET,
        .skipped = compensation->started_at ? compensation->skipped_count : TG_UNSET,
        .total = compensation->total,
        .applied = TG_UNSET,
        .size = TG_UNSET,
    };

    return g_memdup2(&summary, sizeof(summary));
}

static void free_summary(void *data)
{
    struct summary *summary = data;

    g_free(summary->amount_text);
    g_free(summary->recipients_text);
    g_free(summary);
}

int tg_ctl_read_compensations(struct tg_ctl_context *ctl, const char *id, GPtrArray **found)
{
    g_autoptr(tg_ledger_reader) reader = NULL;

    if (tg_ctl_open_reader(ctl, &reader, NULL))
        return ctl->err.code;
    return tg_compensations_read(reader, id, found, &ctl->err);
}

int tg_ctl_list_compensations(struct tg_ctl_context *ctl)
{
    g_autoptr(GPtrArray) found = NULL, summaries = g_ptr_array_new_with_free_func(free_summary);
    int status = tg_ctl_read_compensations(ctl, NULL, &found);

    if (status)
        return status;
    for (guint i = 0; i < found->len; i++)
        g_ptr_array_add(summaries, make_summary(found->pdata[i]));
    tg_ctl_print_report_rows(ctl, columns, summaries);
    if (!found->len && !ctl->json && !tg_ctl_layout.csv)
        puts("No compensations.");
    return 0;
}

static void print_json(const struct summary *summary, bool repeated)
{
    g_autoptr(GString) out = g_string_new("{");

    tg_table_write_members(out, columns, summary);
    tg_spec_write_amount_json(summary->compensation->spec, out);
    tg_json_limit(out, "applied", summary->applied);
    tg_json_limit(out, "size", summary->size);
    tg_json_string(out, "waits_for", summary->last_error);
    tg_json_bool(out, "repeated", repeated);
    tg_json_end_line(out);
    fputs(out->str, stdout);
}

static void print_author(const char *label, int64_t at, const char *user, const char *reason)
{
    printf("  %-9s %s UTC by %s%s%s\n", label, TG_FORMAT_TIME(at), user ?: "-", reason ? ": " : "",
           reason ?: "");
}

static void print_text(const struct summary *summary, bool repeated)
{
    const struct tg_compensation *compensation = summary->compensation;

    printf("%s: %s%s\n", summary->id, summary->state,
           repeated ? " (already requested; not applied again)" : "");
    printf("  terms     %s\n  for       %s\n", summary->amount_text, summary->recipients_text);
    print_author("made", compensation->created_at, compensation->user, compensation->reason);
    if (compensation->started_at || !compensation->revoked_at)
        printf("  effective %s UTC\n", TG_FORMAT_TIME(summary->effective_at));
    if (compensation->started_at)
        printf("  %-9s %s token%s to %s tenant%s%s\n", compensation->state == TG_RUNNING ? "gives" : "gave",
               TG_FORMAT_COUNT(compensation->total), TG_FORMAT_COUNT(compensation->tenant_count),
               compensation->tenant_count && !compensation->revoked_at
                   ? ", until the end of their running quota periods"
                   : "");
    if (compensation->skipped_count && compensation->spec->mode == TG_REFUND)
        printf("  skipped   %s call%s that " TG_UNSETTLED_TEXT "\n",
               TG_FORMAT_COUNT(compensation->skipped_count));
    else if (compensation->skipped_count)
        printf("  skipped   %s tenant%s with no quota\n", TG_FORMAT_COUNT(compensation->skipped_count));
    if (compensation->revoked_at)
        print_author("revoked", compensation->revoked_at, compensation->revoked_by,
                     compensation->revoke_reason);
    if (summary->size > 0)
        printf("  progress  %s of %s\n", TG_FORMAT_NUMBER(summary->applied), TG_FORMAT_NUMBER(summary->size));
    if (summary->last_error)
        printf("  waits     %s\n", summary->last_error);
}

static int request_progress(struct tg_ctl_context *ctl, const char *id)
{
    tg_json_string(tg_ctl_begin_request(ctl, "compensation_work"), "id", id);
    return tg_ctl_send_request(ctl, NULL, NULL);
}

static int show_compensation(struct tg_ctl_context *ctl, const char *id, bool repeated)
{
    g_autoptr(GPtrArray) found = NULL;
    bool has_agent = !ctl->state_dir || ctl->client;

    if (tg_ctl_read_compensations(ctl, id, &found) || (has_agent && request_progress(ctl, id)))
        return ctl->err.code;
    if (!found->len)
        return tg_fail(&ctl->err, -ENOENT, "there is no compensation with the id %s", id);

    struct summary *summary = make_summary(found->pdata[0]);

    if (tg_json_get_int(ctl->result, "active")) {
        summary->applied = tg_json_get_int(ctl->result, "applied");
        summary->size = tg_json_get_int(ctl->result, "size");
        summary->last_error = tg_json_get_string(ctl->result, "stall");
    }
    (ctl->json ? print_json : print_text)(summary, repeated);
    free_summary(summary);
    return 0;
}

int tg_ctl_show_compensation(struct tg_ctl_context *ctl)
{
    return tg_compensation_check_id(ctl->args[0], NULL, &ctl->err)
               ? TG_USAGE_ERROR
               : show_compensation(ctl, ctl->args[0], false);
}

static void draw_bar(const char *id, int64_t applied, int64_t size)
{
    char bar[BAR_WIDTH + 1] = "";

    if (!size) {
        fprintf(stderr, "\r%s: computing the amounts\033[K", id);
        return;
    }
    memset(bar, '#', BAR_WIDTH * applied / size);
    fprintf(stderr, "\r%s [%-*s] %3ld%%  %s of %s tenants\033[K", id, BAR_WIDTH, bar, 100 * applied / size,
            TG_FORMAT_NUMBER(applied), TG_FORMAT_NUMBER(size));
}

int tg_ctl_follow_compensation(struct tg_ctl_context *ctl, const char *id, bool repeated)
{
    bool is_terminal = isatty(STDERR_FILENO);
    gulong stalled_us = 0;
    int status;

    if (is_terminal)
        draw_bar(id, 0, 0);
    for (gulong interval_us = MIN_POLL_INTERVAL_US;
         !(status = request_progress(ctl, id)) && tg_json_get_int(ctl->result, "active");
         interval_us = MIN(2 * interval_us, MAX_POLL_INTERVAL_US)) {
        const char *stall = tg_json_get_string(ctl->result, "stall");

        stalled_us += stall ? interval_us : 0;
        if (stalled_us > STALL_TIMEOUT_US) {
            status = tg_fail(&ctl->err, -EAGAIN, "%s", stall);
            break;
        }
        if (is_terminal)
            draw_bar(id, tg_json_get_int(ctl->result, "applied"), tg_json_get_int(ctl->result, "size"));
        g_usleep(interval_us);
    }
    if (is_terminal)
        fputs("\r\033[K", stderr);
    if (status)
        return tg_fail(&ctl->err, status,
                       "%s; %s is recorded, and the agent finishes it as soon as it can (see `tollctl "
                       "compensation show %s`)",
                       ctl->err.text, id, id);
    status = show_compensation(ctl, id, repeated);
    if (status == 0)
        return 0;
    return tg_fail(&ctl->err, status,
                   "%s is recorded, so do not repeat it with another id, but it cannot be shown yet: %s", id,
                   status == -ENOENT ? "it has not reached the fleet's ledger (see `tollctl status`)"
                                     : ctl->err.text);
}
