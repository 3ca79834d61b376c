#include "ctl/top/render.h"

#define MODEL_LINES_DIVISOR 4   /* models get at most a quarter of the lines */
#define SEPARATOR_MIN_HEIGHT 16 /* a shorter screen has no blank line between the tables */

static void end_line(tg_write_fn *write_text)
{
    write_text("\n", TG_STYLE_PLAIN);
}

static void append_value(GString *text, double amount, const char *unit)
{
    tg_top_append_number(text, amount);
    g_string_append_printf(text, " %s  ", unit);
}

static void draw_summary(const struct tg_top_state *state, const struct tg_top_view *view,
                         tg_write_fn *write_text)
{
    g_autoptr(GString) totals = g_string_new(NULL), alarms = g_string_new(NULL);
    double drops = state->drop_rate + state->host.drop_rate + state->host.refused.rate;

    append_value(totals, state->call_rate, "calls/s");
    append_value(totals, state->token_rate, "tokens/s");
    append_value(totals, state->host.in_flight, "running");
    append_value(totals, state->host.queued, "queued");
    append_value(totals, drops, "drops/s");
    tg_top_write_text(write_text, g_strchomp(totals->str), TG_STYLE_PLAIN, view->width, false);
    end_line(write_text);
    if (view->last_error || !state->ledger_up)
        g_string_append_printf(alarms, "%s  ",
                               view->last_error ?: "The ledger cannot be written: calls are refused.");
    if (state->host.refused.rate > 0)
        append_value(alarms, state->host.refused.rate, "unknown keys/s");
    tg_top_append_drops(alarms, &state->host);
    tg_top_write_text(write_text, g_strchomp(alarms->str), TG_STYLE_ALARM, view->width, false);
    end_line(write_text);
}

static void draw_table(const struct tg_top_table *table, const GPtrArray *rows, int64_t first, int64_t count,
                       tg_write_fn *write_text)
{
    tg_top_write_row(table, NULL, write_text);
    end_line(write_text);
    for (int64_t i = first; i < first + count; i++) {
        if (i < rows->len)
            tg_top_write_row(table, rows->pdata[i], write_text);
        end_line(write_text);
    }
}

/* Returns the number of lines drawn. */
static int draw_models(const struct tg_top_state *state, const struct tg_top_view *view,
                       tg_write_fn *write_text)
{
    g_autoptr(GPtrArray) models = tg_top_list_rows(state->models, "", TG_TOP_BY_TOKENS);
    struct tg_top_table table = tg_top_layout_models(models, view->width);
    int count =
        view->height ? MIN((int)models->len, (view->height - 4) / MODEL_LINES_DIVISOR) : (int)models->len;

    if (count <= 0)
        return 0;
    draw_table(&table, models, 0, count, write_text);
    if (view->height && view->height < SEPARATOR_MIN_HEIGHT)
        return count + 1;
    if (count < (int)models->len) {
        g_autofree char *more = g_strdup_printf("and %d more", models->len - count);

        tg_top_write_text(write_text, more, TG_STYLE_FAINT, view->width, false);
    }
    end_line(write_text);
    return count + 2;
}

static void draw_help_line(const struct tg_top_view *view, guint tenants, tg_write_fn *write_text)
{
    g_autoptr(GString) text = g_string_new(NULL);

    if (view->editing_filter || *view->filter)
        g_string_append_printf(text, "/%s%s  ", view->filter, view->editing_filter ? "_" : "");
    g_string_append_printf(
        text, "%ld-%ld of %u by %s   %s", MIN(view->first_row + 1, tenants),
        MIN(view->first_row + view->page_size, tenants), tenants, tg_top_order_names[view->order],
        view->editing_filter ? "Enter keep  Esc clear" : "q quit  s sort  / find  arrows scroll");
    tg_top_write_text(write_text, text->str, view->editing_filter ? TG_STYLE_PLAIN : TG_STYLE_FAINT,
                      view->width, false);
}

void tg_top_render(const struct tg_top_state *state, struct tg_top_view *view, tg_write_fn *write_text)
{
    g_autoptr(GPtrArray) tenants = tg_top_list_rows(state->tenants, view->filter, view->order);
    struct tg_top_table table = tg_top_layout_tenants(tenants, state->has_kernel, view->width);

    draw_summary(state, view, write_text);

    /* The summary has two lines, the tenant headings one, and the help line one. */
    int used_lines = draw_models(state, view, write_text) + 4;

    view->page_size = view->height ? MAX(view->height - used_lines, 0) : (int)tenants->len;
    view->first_row = MAX(MIN(view->first_row, (int64_t)tenants->len - view->page_size), 0);
    draw_table(&table, tenants, view->first_row, view->page_size, write_text);
    if (view->height)
        draw_help_line(view, tenants->len, write_text);
}
