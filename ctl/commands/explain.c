/* tollctl explain. */
#include "ctl/commands/report.h"

#include "lib/base/number.h"
#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/policy/units.h"
#include "lib/report/explain.h"
#include "lib/storage/entry_columns.h"

#define DRAWN_LEVELS_MAX 24

const GOptionEntry tg_ctl_explain_options[] = {TG_LIMIT_OPTION, {}};

static const char *const advice[TG_COST_CAUSE_COUNT] = {
    [TG_COST_RETRIES] =
        "Send an Idempotency-Key, so that attempts are paid once, and raise the client's timeout.",
    [TG_COST_REPEATS] = "Reuse the first response, or send Tollgate-Cache: session.",
    [TG_COST_RECURSION] = "Merge sub-calls, replace them with tools, or give the task a budget.",
    [TG_COST_ESTIMATES] =
        "The server reported no usage for these calls, or they were abandoned before it did.",
    [TG_COST_OUTPUT] = "Request shorter responses, or lower max_tokens.",
    [TG_COST_CONTEXT] = "The input outweighs the output: trim or summarise it, and let its start be cached.",
};

struct glyphs {
    const char *times, *fork, *last, *through;
};

static const struct glyphs *get_glyphs(void)
{
    static const struct glyphs unicode = {"×", "├─ ", "└─ ", "│  "}, ascii = {"x", "|- ", "`- ", "|  "};

    return g_get_charset(NULL) ? &unicode : &ascii;
}

static void write_term(GString *out, int64_t tokens, const char *kind, int64_t weight)
{
    g_string_append_printf(out, "%s%s %s", out->len ? " + " : "", TG_FORMAT_NUMBER(tokens), kind);
    if (weight != TG_RATIO_ONE)
        g_string_append_printf(out, " %s %s", get_glyphs()->times, TG_FORMAT_DECIMAL(weight));
}

static char *format_arithmetic(const struct tg_call_node *node)
{
    const struct tg_ledger_entry *total = &node->total;
    GString *out = g_string_new(NULL);

    if (node->code || (tg_outcome_is_free(total->outcome) && !total->cost))
        return g_string_free(out, false);
    write_term(out, total->tokens.input - total->tokens.cached, "in", total->weights.input);
    if (total->tokens.cached)
        write_term(out, total->tokens.cached, "cached", total->weights.cached);
    write_term(out, total->tokens.output, "out", total->weights.output);
    if (total->weights.context != TG_RATIO_ONE)
        g_string_append_printf(g_string_prepend_c(out, '('), ") %s %s", get_glyphs()->times,
                               TG_FORMAT_DECIMAL(total->weights.context));
    return g_string_free(out, false);
}

G_GNUC_PRINTF(3, 4) static void append_note_if(GString *out, bool applies, const char *format, ...)
{
    va_list args;

    if (!applies)
        return;
    va_start(args, format);
    g_string_append_vprintf(g_string_append(out, out->len ? "; " : ""), format, args);
    va_end(args);
}

static const char *get_call_id(const struct tg_call_node *node)
{
    return node ? node->total.labels.call : NULL;
}

static char *format_notes(const struct tg_call_node *node)
{
    const struct tg_ledger_entry *total = &node->total;
    GString *out = g_string_new(NULL);

    append_note_if(out, tg_call_node_is_duplicate(node), "answered before, free");
    append_note_if(out, node->code && !tg_call_node_is_duplicate(node), "refused: %s by %s %s, free",
                   node->code, node->scope, node->dimension);
    append_note_if(out, node->retry_of, "retry of %s", get_call_id(node->retry_of));
    append_note_if(out, node->repeat_of, "repeats %s", get_call_id(node->repeat_of));
    append_note_if(out, tg_outcome_is_free(total->outcome), "%s, free", tg_entry_get_outcome_name(total));
    append_note_if(out, total->outcome == TG_ABORTED, total->provisional ? "never settled" : "aborted");
    append_note_if(out, total->outcome == TG_INTERRUPTED, "interrupted by a server or gateway failure");
    append_note_if(out, !tg_outcome_is_free(total->outcome) && total->charged < total->cost,
                   "%s paid by another attempt", TG_FORMAT_NUMBER(total->cost - total->charged));
    append_note_if(out, total->labels.requested_model, "fallback from %s", total->labels.requested_model);
    append_note_if(out, total->lowered, "max_tokens lowered");
    append_note_if(out, total->weights.context > TG_RATIO_ONE, "long context");
    append_note_if(out, total->estimated, "estimated");
    append_note_if(out, !node->level && total->labels.parent, "sub-call of %s", total->labels.parent);
    append_note_if(out, node->refund_id, "refunded by %s", node->refund_id);
    return g_string_free(out, false);
}

/* `has_sibling` records, for each level, whether more calls follow at it. */
static char *format_branch(const struct tg_call_node *node, bool has_sibling[DRAWN_LEVELS_MAX + 1])
{
    GString *out = g_string_new(NULL);
    int64_t level = MIN(node->level, DRAWN_LEVELS_MAX);

    has_sibling[level] = node->next_sibling;
    for (int64_t above = 1; above < level; above++)
        g_string_append(out, has_sibling[above] ? get_glyphs()->through : "   ");
    if (level)
        g_string_append(out, node->next_sibling ? get_glyphs()->fork : get_glyphs()->last);
    if (level < node->level)
        g_string_append_printf(out, "(level %ld) ", node->level);
    return g_string_free(g_string_append(out, get_call_id(node)), false);
}

struct line {
    char *branch, *arithmetic, *notes;
    const char *model, *host;
    int64_t cost, charged;
};

static void free_line(void *data)
{
    struct line *line = data;

    g_free(line->branch);
    g_free(line->arithmetic);
    g_free(line->notes);
    g_free(line);
}

static void print_tree(const GPtrArray *nodes, guint row_count)
{
    static const struct tg_table_column columns[] = {
        {"", "CALL", TG_COLUMN_TEXT, offsetof(struct line, branch)},
        {"", "HOST", TG_COLUMN_TEXT, offsetof(struct line, host)},
        {"", "MODEL", TG_COLUMN_TEXT, offsetof(struct line, model)},
        {"", "TOKENS", TG_COLUMN_TEXT, offsetof(struct line, arithmetic)},
        {"", "COST", TG_COLUMN_OPTIONAL_NUMBER, offsetof(struct line, cost)},
        {"", "CHARGED", TG_COLUMN_NUMBER, offsetof(struct line, charged)},
        {"", "NOTES", TG_COLUMN_TEXT, offsetof(struct line, notes)},
        {},
    };
    g_autoptr(GPtrArray) lines = g_ptr_array_new_with_free_func(free_line);
    bool has_sibling[DRAWN_LEVELS_MAX + 1] = {};

    for (guint i = 0; i < row_count; i++) {
        const struct tg_call_node *node = nodes->pdata[i];
        struct line line = {format_branch(node, has_sibling),
                            format_arithmetic(node),
                            format_notes(node),
                            node->total.labels.model,
                            node->host,
                            node->code ? TG_UNSET : node->total.cost,
                            node->total.charged};

        g_ptr_array_add(lines, g_memdup2(&line, sizeof(line)));
    }
    tg_print_struct_table(columns, lines);
}

static void print_causes(const struct tg_explanation *explanation)
{
    enum tg_cost_cause main_cause = explanation->main_cause;
    const char *separator = "The rest: ";

    if (main_cause == TG_COST_CAUSE_COUNT) {
        puts("It cost nothing.");
        return;
    }
    printf("Main cause: %s, %.0f%% of the cost. %s\n", tg_cost_cause_names[main_cause],
           100.0 * explanation->cost_by_cause[main_cause] / explanation->cost, advice[main_cause]);
    for (enum tg_cost_cause cause = 0; cause < TG_COST_CAUSE_COUNT; cause++)
        if (cause != main_cause && explanation->cost_by_cause[cause] > explanation->cost / 200) {
            printf("%s%s %.0f%%", separator, tg_cost_cause_names[cause],
                   100.0 * explanation->cost_by_cause[cause] / explanation->cost);
            separator = ", ";
        }
    if (*separator == ',')
        puts(".");
}

static void print_text(const struct tg_explanation *explanation, const char *id, guint row_count)
{
    const struct tg_call_node *first = explanation->nodes->pdata[0];
    int64_t top_level_count = explanation->call_count - explanation->sub_call_count;

    printf("%c%s %s of %s, from %s UTC\n\n", g_ascii_toupper(*explanation->kind), explanation->kind + 1, id,
           explanation->tenant, TG_FORMAT_TIME(first->total.admitted_at));
    print_tree(explanation->nodes, row_count);
    printf("\n%s call%s cost %s weighted tokens, of which %s were charged",
           TG_FORMAT_COUNT(explanation->call_count), TG_FORMAT_NUMBER(explanation->cost),
           TG_FORMAT_NUMBER(explanation->charged));
    if (explanation->refunded)
        printf(" and %s refunded", TG_FORMAT_NUMBER(explanation->refunded));
    if (explanation->refused_count)
        printf("; %s %s refused", TG_FORMAT_NUMBER(explanation->refused_count),
               explanation->refused_count == 1 ? "was" : "were");
    puts(".");
    if (explanation->sub_call_count)
        printf("%s %s%s cost %s, and %s sub-call%s %s.\n", TG_FORMAT_NUMBER(top_level_count),
               first->total.labels.parent ? "top call" : "main call", top_level_count == 1 ? "" : "s",
               TG_FORMAT_NUMBER(explanation->cost - explanation->sub_call_cost),
               TG_FORMAT_COUNT(explanation->sub_call_count), TG_FORMAT_NUMBER(explanation->sub_call_cost));
    print_causes(explanation);
}

static void write_node(GString *out, const struct tg_call_node *node)
{
    tg_json_open(out, NULL, '{');
    tg_table_write_members(out, tg_call_columns, &node->total);
    tg_json_string(out, "host", node->host);
    tg_json_int(out, "level", node->level);
    tg_json_string(out, "outcome",
                   tg_call_node_is_duplicate(node) ? "duplicate"
                   : node->code                    ? "refused"
                                                   : tg_entry_get_outcome_name(&node->total));
    tg_json_string(out, "retry_of", get_call_id(node->retry_of));
    tg_json_string(out, "repeat_of", get_call_id(node->repeat_of));
    tg_json_string(out, "refund", node->refund_id);
    if (node->code) {
        tg_json_open(out, "refusal", '{');
        tg_json_string(out, "code", node->code);
        tg_json_string(out, "scope", node->scope);
        tg_json_string(out, "dimension", node->dimension);
        tg_json_int(out, "asked", node->requested_cost);
        tg_json_close(out, '}');
    }
    tg_json_close(out, '}');
}

static void print_json(const struct tg_explanation *explanation, const char *id, guint row_count)
{
    g_autoptr(GString) out = g_string_new("{");

    tg_json_string(out, "id", id);
    tg_json_string(out, "kind", explanation->kind);
    tg_json_string(out, "tenant", explanation->tenant);
    tg_json_int(out, "cost", explanation->cost);
    tg_json_int(out, "sub_call_cost", explanation->sub_call_cost);
    tg_json_int(out, "charged", explanation->charged);
    tg_json_int(out, "refunded", explanation->refunded);
    tg_json_string(
        out, "main_cause",
        explanation->main_cause < TG_COST_CAUSE_COUNT ? tg_cost_cause_names[explanation->main_cause] : NULL);
    tg_json_open(out, "causes", '{');
    for (int cause = 0; cause < TG_COST_CAUSE_COUNT; cause++)
        tg_json_int(out, tg_cost_cause_names[cause], explanation->cost_by_cause[cause]);
    tg_json_close(out, '}');
    tg_json_open(out, "calls", '[');
    for (guint i = 0; i < row_count; i++)
        write_node(out, explanation->nodes->pdata[i]);
    tg_json_close(out, ']');
    tg_json_end_line(out);
    fputs(out->str, stdout);
}

static int read_explanation(struct tg_ctl_context *ctl, const char *id, struct tg_explanation *explanation)
{
    g_autoptr(tg_ledger_reader) reader = NULL;

    if (!*id || strlen(id) > TG_ID_MAX || !tg_text_is_printable(id, strlen(id))) {
        tg_fail(&ctl->err, TG_USAGE_ERROR, "an id is text of 1 to %d bytes", TG_ID_MAX);
        return TG_USAGE_ERROR;
    }

    int status = tg_ctl_open_reader(ctl, &reader, NULL);

    if (status == 0)
        status = tg_explanation_read(reader, ctl->tenant, id, explanation, &ctl->err);
    int tenant_status = status == -ENOENT ? tg_ctl_check_tenant(ctl) : 0;

    return tenant_status ? tenant_status : status;
}

int tg_ctl_run_explain(struct tg_ctl_context *ctl)
{
    /* Accept a whole traceparent header in place of its trace id. */
    bool is_header = g_regex_match_simple("^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$", ctl->args[0], 0, 0);
    g_autofree char *id = is_header ? g_strndup(ctl->args[0] + 3, 32) : g_strdup(ctl->args[0]);
    g_auto(tg_explanation) explanation = {};
    int status = read_explanation(ctl, id, &explanation);

    if (status)
        return status;

    guint row_count = tg_ctl_limit_row_count(ctl, explanation.nodes->len);

    (ctl->json ? print_json : print_text)(&explanation, id, row_count);
    tg_ctl_log_omitted_rows(row_count, explanation.nodes->len);
    return 0;
}
