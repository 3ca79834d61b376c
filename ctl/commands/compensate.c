/* tollctl compensate, refund and compensation revoke. */
#include "ctl/commands/compensate.h"

#include <unistd.h>

#include "lib/format/format.h"

static struct {
    char *percent, *amount, *window, *model, *mode, *at, *reason, *call, *task;
    char **tenants, **excluded, **causes;
    gboolean all, yes;
} options;

#define TEXT_OPTION(name, member, help, value)                                                               \
    {name, 0, 0, G_OPTION_ARG_FILENAME, &options.member, help, value}
#define LIST_OPTION(name, member, help, value)                                                               \
    {name, 0, 0, G_OPTION_ARG_FILENAME_ARRAY, &options.member, help, value}
#define REASON_OPTION TEXT_OPTION("reason", reason, "Reason for the journal; not shown to tenants", "TEXT")
#define EXCLUDE_OPTION LIST_OPTION("exclude", excluded, "Exclude this tenant; may be repeated", "NAME")

static const GOptionEntry compensate_options[] = {
    TEXT_OPTION("percent", percent, "A percentage of each tenant's quota for one period", "P"),
    TEXT_OPTION("amount", amount, "Weighted tokens for each tenant, such as 500k", "N"),
    {"all", 0, 0, G_OPTION_ARG_NONE, &options.all, "For every tenant that has a quota", NULL},
    LIST_OPTION("tenant", tenants, "For this tenant; may be repeated", "NAME"),
    TEXT_OPTION("affected", window, "For those refused, failed, interrupted or downgraded in this window",
                "FROM..TO"),
    TEXT_OPTION("model", model, "Only those affected on this model", "NAME"),
    LIST_OPTION("cause", causes,
                "Only for these causes: refused, failed, interrupted, downgraded, lowered, rejected, a code "
                "or a field",
                "CAUSE,..."),
    EXCLUDE_OPTION,
    TEXT_OPTION("mode", mode, "Add the amount (the default), or raise or set the remaining quota to it",
                "add|top-up|reset"),
    TEXT_OPTION("at", at, "Schedule it for this time, and return at once", "TIME"),
    REASON_OPTION,
    {"yes", 0, 0, G_OPTION_ARG_NONE, &options.yes, "Confirm a reset that removes tokens", NULL},
    {},
};

static const GOptionEntry refund_options[] = {
    TEXT_OPTION("call", call, "Refund this call", "CALL"),
    TEXT_OPTION("task", task, "Refund this task's calls", "TASK"),
    TEXT_OPTION("model", model, "Refund this model's calls in --window", "NAME"),
    LIST_OPTION("cause", causes, "Refund the calls in --window that a server or gateway failure cut short",
                "interrupted"),
    TEXT_OPTION("window", window, "Admission times of the calls to refund", "FROM..TO"),
    LIST_OPTION("tenant", tenants, "Only this tenant; may be repeated", "NAME"),
    EXCLUDE_OPTION,
    REASON_OPTION,
    {},
};

static const GOptionEntry revoke_options[] = {REASON_OPTION, {}};
static const GOptionEntry list_options[] = {TG_CSV_OPTION, {}};

static void write_optional_string(GString *out, const char *key, const char *text)
{
    if (text)
        tg_json_message(out, key, text);
}

static void write_list(GString *out, const char *key, char *const *arguments)
{
    g_autoptr(GPtrArray) items = tg_ctl_split_lists(arguments);

    if (!arguments)
        return;
    tg_json_open(out, key, '[');
    for (guint i = 0; i < items->len; i++)
        tg_json_message(out, NULL, items->pdata[i]);
    tg_json_close(out, ']');
}

static void convert_to_lower(char *text)
{
    for (; text && *text; text++)
        *text = g_ascii_tolower(*text);
}

static int write_times(struct tg_ctl_context *ctl, GString *json)
{
    g_autofree char *arguments = g_strdup_printf("%s|%s", options.window ?: "", options.at ?: "");
    struct tg_range range;
    int64_t at;

    if (options.window) {
        if (tg_ctl_parse_range(ctl, options.window, &range))
            return TG_USAGE_ERROR;
        tg_json_int(json, "from", range.from);
        tg_json_int(json, "to", range.to);
    }
    if (options.at) {
        if (tg_time_parse(options.at, tg_now().wall_ms, &at, &ctl->err))
            return tg_fail(&ctl->err, TG_USAGE_ERROR, "--at: %s", ctl->err.text);
        tg_json_int(json, "at", MAX(at, 1));
    }
    write_optional_string(json, "typed", options.window || options.at ? arguments : NULL);
    return 0;
}

/* Append the members of the spec to the open JSON object `json`. */
static int write_spec(struct tg_ctl_context *ctl, const char *mode, GString *json)
{
    for (char **cause = options.causes; cause && *cause; cause++)
        convert_to_lower(*cause);
    if (options.percent && g_str_has_suffix(g_strstrip(options.percent), "%"))
        options.percent[strlen(options.percent) - 1] = '\0';
    tg_json_int(json, "format", TG_SPEC_FORMAT);
    write_optional_string(json, "mode", mode);
    write_optional_string(json, "percent", options.percent);
    write_optional_string(json, "amount", options.amount);
    tg_json_flag_if(json, "all", options.all);
    write_list(json, "tenants", options.tenants);
    write_list(json, "exclude", options.excluded);
    write_list(json, "causes", options.causes);
    write_optional_string(json, "model", options.model);
    write_optional_string(json, "call", options.call);
    write_optional_string(json, "task", options.task);
    return write_times(ctl, json);
}

static char *close_spec(const GString *json, bool confirmed)
{
    return g_strconcat(json->str, confirmed ? ",\"confirmed\":true}" : "}", NULL);
}

/* An unconfirmed reset never removes tokens, even if a balance grows before it runs. */
static int confirm_reset(struct tg_ctl_context *ctl, const struct tg_compensation_spec *spec,
                         const struct tg_dry_run *dry_run)
{
    g_autofree char *loss =
        spec->at ? g_strdup("a reset takes tokens from each tenant that has more by then")
                 : g_strdup_printf("%s tenant%s would lose tokens", TG_FORMAT_COUNT(dry_run->debited_count));
    char response[8] = "";

    if (!dry_run->debited_count && !spec->at)
        return 0;
    if (!isatty(STDIN_FILENO) || !isatty(STDERR_FILENO))
        return tg_fail(&ctl->err, -EPERM, "%s: see --dry-run, and confirm with --yes, or use --mode top-up",
                       loss);
    fprintf(stderr, "%c%s (see --dry-run). Reset anyway? [y/N] ", g_ascii_toupper(*loss), loss + 1);
    options.yes = fgets(response, sizeof(response), stdin) &&
                  (!g_ascii_strcasecmp(g_strstrip(response), "y") || !g_ascii_strcasecmp(response, "yes"));
    return options.yes ? 0 : tg_fail(&ctl->err, -ECANCELED, "nothing was changed");
}

/* Reject an empty refund, so that a mistyped call id does not consume the compensation id. */
static int check_refund(struct tg_ctl_context *ctl, const struct tg_compensation_spec *spec,
                        const struct tg_dry_run *dry_run)
{
    if (dry_run->credited_count)
        return 0;
    if (dry_run->skipped_count)
        return tg_fail(&ctl->err, -EAGAIN, "there is nothing to refund yet: %s call%s " TG_UNSETTLED_TEXT,
                       TG_FORMAT_COUNT(dry_run->skipped_count));
    if (dry_run->rows->len)
        return tg_fail(&ctl->err, -EINVAL,
                       "there is nothing to refund: it was free, or has been refunded already");
    if (spec->window.to)
        return tg_fail(&ctl->err, -ENOENT, "the ledger has no %scall%s%.128s in that window",
                       spec->window.causes ? "interrupted " : "", spec->window.model ? " of " : "",
                       spec->window.model ?: "");
    return tg_fail(&ctl->err, -ENOENT, "the ledger has no charge for %s %.128s", spec->call ? "call" : "task",
                   spec->call ?: spec->task);
}

/* Plan the compensation, and print or confirm the result. Sets `*exists` instead if the id is in use. */
static int check_with_dry_run(struct tg_ctl_context *ctl, const struct tg_compensation_spec *spec,
                              const char *json, bool *exists)
{
    g_autoptr(GPtrArray) found = NULL;
    g_auto(tg_dry_run) dry_run = {};
    int status = tg_ctl_read_compensations(ctl, ctl->args[0], &found);

    if (status)
        return status;
    *exists = found->len;
    if (*exists)
        return tg_spec_check_repeat(((struct tg_compensation *)found->pdata[0])->spec, spec, ctl->args[0],
                                    &ctl->err);
    if (tg_dry_run_request(ctl, json, &dry_run) ||
        (spec->mode == TG_REFUND && check_refund(ctl, spec, &dry_run)))
        return ctl->err.code;
    if (ctl->dry_run)
        tg_dry_run_print(ctl, ctl->args[0], spec, &dry_run);
    return ctl->dry_run || spec->mode != TG_RESET ? 0 : confirm_reset(ctl, spec, &dry_run);
}

/* A NULL `json` revokes the compensation. */
static int submit_request(struct tg_ctl_context *ctl, const char *json)
{
    GString *request = tg_ctl_begin_request(ctl, json ? "compensate" : "compensation_revoke");

    tg_json_string(request, "id", ctl->args[0]);
    tg_json_string_if(request, "reason", options.reason);
    tg_json_string_if(request, "terms", json);
    if (tg_ctl_send_request(ctl, NULL, NULL))
        return ctl->err.code;
    return tg_ctl_follow_compensation(ctl, ctl->args[0], tg_json_get_int(ctl->result, "repeated"));
}

static int run_compensation(struct tg_ctl_context *ctl, const char *mode)
{
    g_autoptr(GString) open_json = g_string_new("{");
    g_autoptr(tg_compensation_spec) spec = NULL;
    bool exists = false;

    if (tg_compensation_check_id(ctl->args[0], options.reason, &ctl->err) || write_spec(ctl, mode, open_json))
        return TG_USAGE_ERROR;

    g_autofree char *confirmed_json = close_spec(open_json, true);

    if (tg_spec_parse(confirmed_json, &spec, &ctl->err))
        return TG_USAGE_ERROR;

    bool needs_dry_run = ctl->dry_run || spec->mode == TG_REFUND || (spec->mode == TG_RESET && !options.yes);
    int status = needs_dry_run ? check_with_dry_run(ctl, spec, confirmed_json, &exists) : 0;
    g_autofree char *json = close_spec(open_json, options.yes);

    if (status || (ctl->dry_run && !exists))
        return status;
    return exists ? tg_ctl_follow_compensation(ctl, ctl->args[0], true) : submit_request(ctl, json);
}

static int run_compensate(struct tg_ctl_context *ctl)
{
    convert_to_lower(options.mode);
    if (g_strcmp0(options.mode, tg_compensation_mode_names[TG_REFUND]) == 0)
        return tg_fail(&ctl->err, TG_USAGE_ERROR,
                       "--mode must be add, top-up or reset; `tollctl refund` gives charges back");
    return run_compensation(ctl, options.mode ?: tg_compensation_mode_names[TG_ADD]);
}

static int run_refund(struct tg_ctl_context *ctl)
{
    return run_compensation(ctl, tg_compensation_mode_names[TG_REFUND]);
}

static int run_revoke(struct tg_ctl_context *ctl)
{
    return tg_compensation_check_id(ctl->args[0], options.reason, &ctl->err) ? TG_USAGE_ERROR
                                                                             : submit_request(ctl, NULL);
}

const struct tg_ctl_command tg_ctl_compensate_commands[] = {
    {"compensate", NULL, run_compensate, 1, 1,
     "ID (--percent P | --amount N) (--all | --tenant NAME... | --affected FROM..TO) [--mode "
     "add|top-up|reset] [--at TIME] [--reason TEXT] [--dry-run]",
     "Grant tokens to tenants, once for each ID", compensate_options},
    {"refund", NULL, run_refund, 1, 1,
     "ID (--call CALL | --task TASK | [--model NAME] [--cause interrupted] --window FROM..TO) [--reason "
     "TEXT] [--dry-run]",
     "Refund the charges of calls, once for each ID", refund_options},
    {"compensation", "list", tg_ctl_list_compensations, 0, 0, "[--csv] [--state-dir DIR]",
     "List the compensations and refunds", list_options},
    {"compensation", "show", tg_ctl_show_compensation, 1, 1, "ID [--state-dir DIR]",
     "Show a compensation and its progress", NULL},
    {"compensation", "revoke", run_revoke, 1, 1, "ID [--reason TEXT]",
     "Cancel a compensation, or negate its grants", revoke_options},
    {},
};
