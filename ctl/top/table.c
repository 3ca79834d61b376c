#include "ctl/top/table.h"

#include <math.h>
#include <wchar.h>

#define GAP 1
#define NAME_MIN 8
#define NAME_MAX_WIDTH 28
#define PERCENT_WIDTH 5

struct cell {
    GString *text;
    int width;
    const struct tg_top_row *row;
};

struct tg_top_column {
    const char *heading;
    enum tg_style (*fill)(const struct cell *cell);
    int min_width, max_width; /* a column of fixed width is numeric, and right-aligned */
    int hide_order;           /* the highest is hidden first */
    bool needs_kernel;
};

static const char *select_glyph(const char *unicode, const char *ascii)
{
    return g_get_charset(NULL) ? unicode : ascii;
}

/* Returns -1 for a character that the terminal cannot display. */
static int get_character_width(const char *character)
{
    gunichar code = g_utf8_get_char(character);

    return code < 0x80 || g_get_charset(NULL) ? wcwidth(code) : -1;
}

static int get_text_width(const char *text)
{
    int width = 0;

    for (; *text; text = g_utf8_next_char(text))
        width += abs(get_character_width(text));
    return width;
}

int tg_top_write_text(tg_write_fn *write_text, const char *text, enum tg_style style, int width, bool pad)
{
    g_autofree char *valid = g_utf8_make_valid(text, -1);
    g_autoptr(GString) shown = g_string_new(NULL);
    bool truncated = width > 0 && get_text_width(valid) > width;
    int used = truncated;

    for (const char *next = valid; *next && used + abs(get_character_width(next)) <= width;
         next = g_utf8_next_char(next)) {
        used += abs(get_character_width(next));
        g_string_append_unichar(shown, get_character_width(next) < 0 ? '?' : g_utf8_get_char(next));
    }
    if (truncated)
        g_string_append(shown, select_glyph("…", "~"));
    for (; pad && used < width; used++)
        g_string_append_c(shown, ' ');
    write_text(shown->str, style);
    return used;
}

void tg_top_append_number(GString *text, double amount)
{
    static const char *const units[] = {"", "k", "M", "G", "T", "P", "E"};
    size_t unit = 0;

    for (; amount >= 999.5 && unit + 1 < G_N_ELEMENTS(units); unit++)
        amount /= 1000;

    bool is_integer = amount >= 9.95 || (unit == 0 && amount == floor(amount));

    g_string_append_printf(text, "%.*f%s", is_integer ? 0 : 1, amount, units[unit]);
}

void tg_top_append_drops(GString *text, const struct tg_top_row *row)
{
    for (guint i = 0; row->drops && i < row->drops->len; i++) {
        const struct tg_top_drop *drop = &g_array_index(row->drops, struct tg_top_drop, i);

        if (drop->counter.rate > 0) {
            g_string_append(text, i ? "  " : "");
            tg_top_append_number(text, drop->counter.rate);
            g_string_append_printf(text, " %s", drop->limit);
        }
    }
}

static enum tg_style fill_number(const struct cell *cell, double value, enum tg_style style)
{
    tg_top_append_number(cell->text, value);
    return value > 0 ? style : TG_STYLE_FAINT;
}

#define DEFINE_FILL_NUMBER(function, member, style)                                                          \
    static enum tg_style function(const struct cell *cell)                                                   \
    {                                                                                                        \
        return fill_number(cell, cell->row->member, style);                                                  \
    }

DEFINE_FILL_NUMBER(fill_calls, calls.rate, TG_STYLE_PLAIN)
DEFINE_FILL_NUMBER(fill_tokens, tokens.rate, TG_STYLE_PLAIN)
DEFINE_FILL_NUMBER(fill_packets, packets.rate, TG_STYLE_PLAIN)
DEFINE_FILL_NUMBER(fill_refused, refused.rate, TG_STYLE_ALARM)
DEFINE_FILL_NUMBER(fill_failed, failed.rate, TG_STYLE_ALARM)
DEFINE_FILL_NUMBER(fill_open_calls, in_flight, TG_STYLE_PLAIN)
DEFINE_FILL_NUMBER(fill_queued, queued, TG_STYLE_WARNING)
DEFINE_FILL_NUMBER(fill_connections, connections, TG_STYLE_PLAIN)
DEFINE_FILL_NUMBER(fill_used, used, TG_STYLE_PLAIN)

static enum tg_style fill_name(const struct cell *cell)
{
    g_string_append(cell->text, cell->row->name);
    return TG_STYLE_PLAIN;
}

/* The newest sample is on the right. Each row is scaled to its own peak. */
static enum tg_style fill_sparkline(const struct cell *cell)
{
    static const char *const blocks[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    static const char *const ascii_blocks[] = {"_", ".", ":", "-", "=", "+", "*", "#"};
    const float *history = cell->row->tokens.history;
    double peak = 0;

    for (int i = 0; history && i < cell->width; i++)
        peak = MAX(peak, history[i]);
    for (int i = cell->width; history && peak > 0 && i-- > 0;) {
        int level = (int)ceil(history[i] / peak * G_N_ELEMENTS(blocks)) - 1;

        g_string_append(cell->text, level < 0 ? " " : select_glyph(blocks[level], ascii_blocks[level]));
    }
    return TG_STYLE_GRAPH;
}

/* Append a bar in which `fraction` is filled and `held_fraction` is shaded, each from 0 to 1. */
static enum tg_style append_bar(GString *text, int width, double fraction, double held_fraction)
{
    long filled = fraction >= 1 ? width : MIN(lround(fraction * width), width - 1);
    long shaded = lround(MIN(fraction + held_fraction, 1) * width);

    for (int i = 0; i < width; i++)
        g_string_append(text, i < filled                        ? select_glyph("█", "#")
                              : i < shaded && held_fraction > 0 ? select_glyph("▒", "+")
                                                                : select_glyph("·", "."));
    return fraction >= 1 ? TG_STYLE_ALARM : fraction >= 0.8 ? TG_STYLE_WARNING : TG_STYLE_GOOD;
}

static enum tg_style fill_quota(const struct cell *cell)
{
    double fraction = tg_top_get_quota_fraction(cell->row);

    if (fraction < 0)
        return TG_STYLE_PLAIN;

    enum tg_style style = append_bar(cell->text, cell->width - PERCENT_WIDTH, fraction,
                                     (double)cell->row->held / MAX(cell->row->quota, 1));

    g_string_append_printf(cell->text, " %3.0f%%", MIN(floor(fraction * 100), 999));
    return style;
}

static enum tg_style fill_share(const struct cell *cell)
{
    g_string_append_printf(cell->text, "%.2f", cell->row->share);
    return cell->row->share < 1 ? TG_STYLE_WARNING : TG_STYLE_FAINT;
}

static enum tg_style fill_drops(const struct cell *cell)
{
    tg_top_append_drops(cell->text, cell->row);
    return TG_STYLE_ALARM;
}

/* Running calls out of the lower of `slots` and the adaptive concurrency limit. */
static enum tg_style fill_slots(const struct cell *cell)
{
    const struct tg_top_row *row = cell->row;
    int64_t limit =
        row->ceiling >= 0 && (row->slots < 0 || row->ceiling < row->slots) ? row->ceiling : row->slots;

    tg_top_append_number(cell->text, row->in_flight);
    if (limit < 0)
        return TG_STYLE_PLAIN;
    tg_top_append_number(g_string_append_c(cell->text, '/'), limit);

    g_autoptr(GString) gauge = g_string_new(NULL);
    enum tg_style style = append_bar(gauge, cell->width - (int)strlen(" 999/999"),
                                     limit ? (double)row->in_flight / limit : 1, 0);

    g_string_prepend(cell->text, g_string_append_c(gauge, ' ')->str);
    return MIN(style, TG_STYLE_WARNING); /* a model with every slot in use is not an alarm */
}

static enum tg_style fill_latency(const struct cell *cell)
{
    int64_t ms = cell->row->call_ms;

    tg_top_append_number(cell->text, ms < 1000 ? ms : ms / 1e3);
    g_string_append(cell->text, ms < 1000 ? "ms" : "s");
    return ms ? TG_STYLE_PLAIN : TG_STYLE_FAINT;
}

static enum tg_style fill_server(const struct cell *cell)
{
    const char *health = cell->row->server ?: "";

    g_string_append(cell->text, health);
    if (cell->row->server_queue)
        g_string_append_printf(cell->text, ", %ld waiting", cell->row->server_queue);
    if (cell->text->len > (size_t)cell->width)
        g_string_assign(cell->text, health);
    return strcmp(health, "ok") == 0       ? TG_STYLE_GOOD
           : strcmp(health, "unread") == 0 ? TG_STYLE_ALARM
                                           : TG_STYLE_WARNING;
}

static const struct tg_top_column tenant_columns[TG_TOP_COLUMNS_MAX] = {
    {"TENANT", fill_name, NAME_MIN, NAME_MAX_WIDTH, .hide_order = 0},
    {"CALLS/S", fill_calls, 7, 7, .hide_order = 5},
    {"TOKENS/S", fill_tokens, 8, 8, .hide_order = 1},
    {"TREND", fill_sparkline, 8, 30, .hide_order = 6},
    {"OPEN", fill_open_calls, 4, 4, .hide_order = 7},
    {"SHARE", fill_share, 5, 5, .hide_order = 4},
    {"USED", fill_used, 5, 5, .hide_order = 10},
    {"QUOTA", fill_quota, 11, 17, .hide_order = 3},
    {"CONNS", fill_connections, 5, 5, 9, true},
    {"PKTS/S", fill_packets, 6, 6, 8, true},
    {"DROPS/S", fill_drops, 17, INT16_MAX, .hide_order = 2},
};

static const struct tg_top_column model_columns[TG_TOP_COLUMNS_MAX] = {
    {"MODEL", fill_name, NAME_MIN, NAME_MAX_WIDTH, .hide_order = 0},
    {"CALLS/S", fill_calls, 7, 7, .hide_order = 5},
    {"TOKENS/S", fill_tokens, 8, 8, .hide_order = 3},
    {"TREND", fill_sparkline, 8, 30, .hide_order = 6},
    {"SLOTS", fill_slots, 13, 20, .hide_order = 1},
    {"QUEUED", fill_queued, 6, 6, .hide_order = 2},
    {"TIME", fill_latency, 5, 5, .hide_order = 7},
    {"REFUSED/S", fill_refused, 9, 9, .hide_order = 8},
    {"FAILED/S", fill_failed, 8, 8, .hide_order = 9},
    {"SERVER", fill_server, 9, INT16_MAX, .hide_order = 4},
};

/* Hide columns, except the first, until the table fits. Returns the unused width, which may be negative. */
static int hide_columns(struct tg_top_table *table)
{
    for (;;) {
        int spare = table->width + GAP, last = 0;

        for (int i = 0; i < TG_TOP_COLUMNS_MAX; i++) {
            spare -= table->widths[i] ? table->widths[i] + GAP : 0;
            if (table->widths[i] && table->columns[i].hide_order > table->columns[last].hide_order)
                last = i;
        }
        if (spare >= 0 || last == 0)
            return spare;
        table->widths[last] = 0;
    }
}

static struct tg_top_table compute_layout(const struct tg_top_column *columns, const GPtrArray *rows,
                                          bool has_kernel, int width)
{
    struct tg_top_table table = {columns, .width = width};
    int longest = 0;

    for (guint i = 0; i < rows->len; i++)
        longest = MAX(longest, get_text_width(((struct tg_top_row *)rows->pdata[i])->name));
    for (int i = 0; columns[i].heading; i++)
        table.widths[i] = has_kernel || !columns[i].needs_kernel ? columns[i].min_width : 0;
    table.widths[0] = MAX(MIN(longest, width / 6), NAME_MIN);

    int spare = hide_columns(&table);

    table.widths[0] += MIN(spare, 0);
    for (int before = INT_MAX; spare > 0 && spare < before;) {
        before = spare;
        for (int i = 0; i < TG_TOP_COLUMNS_MAX && spare > 0; i++)
            if (table.widths[i] &&
                table.widths[i] < (i ? columns[i].max_width : MIN(longest, columns[i].max_width))) {
                table.widths[i]++;
                spare--;
            }
    }
    return table;
}

struct tg_top_table tg_top_layout_tenants(const GPtrArray *rows, bool has_kernel, int width)
{
    return compute_layout(tenant_columns, rows, has_kernel, width);
}

struct tg_top_table tg_top_layout_models(const GPtrArray *rows, int width)
{
    return compute_layout(model_columns, rows, false, width);
}

void tg_top_write_row(const struct tg_top_table *table, const struct tg_top_row *row, tg_write_fn *write_text)
{
    g_autoptr(GString) text = g_string_new(NULL);
    enum tg_style background = row ? TG_STYLE_PLAIN : TG_STYLE_HEADING;
    int used = 0;

    for (int i = 0; i < TG_TOP_COLUMNS_MAX; i++) {
        const struct tg_top_column *column = &table->columns[i];
        int width = table->widths[i];

        if (width <= 0)
            continue;
        g_string_assign(text, row ? "" : column->heading);

        enum tg_style style = row ? column->fill(&(struct cell){text, width, row}) : background;
        int indent = column->min_width == column->max_width ? MAX(width - get_text_width(text->str), 0) : 0;

        used += tg_top_write_text(write_text, "", background, indent + (i ? GAP : 0), true);
        used += tg_top_write_text(write_text, text->str, style, width - indent, true);
    }
    tg_top_write_text(write_text, "", background, table->width - used, true);
}
