/* tollctl top: the interactive terminal view, and the one-shot output for a pipe. */
#include "ctl/output.h"
#include "ctl/top/render.h"
#include "include/tollgate/client.h"
#include "lib/base/text.h"

#include <curses.h>
#include <poll.h>
#include <unistd.h>

#define PIPE_WIDTH 160
#define INTERVAL_MIN 0.1
#define INTERVAL_MAX 3600
#define IDLE_FACTOR 3 /* wait this many times the duration of a sample, to bound the load on the agent */
#define ESCAPE 27

static double interval = 1;
static char *order_name;

static attr_t attributes[TG_STYLE_COUNT] = {
    [TG_STYLE_FAINT] = A_DIM, [TG_STYLE_HEADING] = A_REVERSE, [TG_STYLE_ALARM] = A_BOLD};

static void init_colours(void)
{
    static const short colours[TG_STYLE_COUNT] = {[TG_STYLE_GOOD] = COLOR_GREEN,
                                                  [TG_STYLE_WARNING] = COLOR_YELLOW,
                                                  [TG_STYLE_ALARM] = COLOR_RED,
                                                  [TG_STYLE_GRAPH] = COLOR_CYAN};

    if (*(g_getenv("NO_COLOR") ?: "") || start_color() == ERR || use_default_colors() == ERR)
        return;
    for (int style = 0; style < TG_STYLE_COUNT; style++)
        if (colours[style] && init_pair(style, colours[style], -1) == OK)
            attributes[style] |= COLOR_PAIR(style);
}

static int screen_line;

/* Lines are counted here because curses has already moved the cursor after a full-width line. */
static void write_to_screen(const char *text, enum tg_style style)
{
    if (*text == '\n') {
        move(++screen_line, 0);
    } else if (screen_line < LINES) {
        attrset(attributes[style]);
        addstr(text);
    }
}

static void draw_screen(const struct tg_top_state *state, struct tg_top_view *view)
{
    view->width = COLS;
    view->height = LINES;
    screen_line = 0;
    erase();
    tg_top_render(state, view, write_to_screen);
    refresh();
}

static void edit_filter(struct tg_top_view *view, int key)
{
    size_t length = strlen(view->filter);

    if (key == ESCAPE)
        memset(view->filter, 0, length);
    else if (length && (key == KEY_BACKSPACE || key == '\b' || key == 0x7f))
        for (char *last = g_utf8_find_prev_char(view->filter, view->filter + length) ?: view->filter; *last;)
            *last++ = '\0';
    else if (key >= ' ' && key <= UINT8_MAX && key != 0x7f && length + 1 < sizeof(view->filter))
        view->filter[length] = (char)key;
    view->editing_filter = key != ESCAPE && key != '\n' && key != KEY_ENTER;
    view->first_row = 0;
}

/* Returns false to quit. */
static bool handle_key(struct tg_top_view *view, int key)
{
    if (view->editing_filter || key == ESCAPE) {
        edit_filter(view, key);
        return true;
    }
    view->editing_filter = key == '/';
    view->order = (view->order + (key == 's')) % TG_TOP_ORDER_COUNT;
    view->first_row += (key == KEY_DOWN || key == 'j') - (key == KEY_UP || key == 'k');
    view->first_row += (int64_t)view->page_size * ((key == KEY_NPAGE || key == ' ') - (key == KEY_PPAGE));
    if (key == KEY_HOME || key == KEY_END || key == 's')
        view->first_row = key == KEY_END ? INT32_MAX : 0;
    return key != 'q' && key != 'Q';
}

static tg_time get_next_sample_time(const struct tg_top_state *state, bool sampled)
{
    tg_time now = tg_read_clock(CLOCK_MONOTONIC), started = sampled ? state->sampled_at : now;

    return MAX(started + (tg_time)(interval * TG_SECOND), now + IDLE_FACTOR * (now - started));
}

/* Redraw and handle keys until the monotonic time `until`. Returns false to quit. */
static bool process_input_until(const struct tg_top_state *state, struct tg_top_view *view, tg_time until)
{
    for (tg_time remaining;
         draw_screen(state, view), (remaining = until - tg_read_clock(CLOCK_MONOTONIC)) > 0;) {
        struct pollfd input = {STDIN_FILENO, .events = POLLIN};

        if (poll(&input, 1, (int)(remaining / TG_MILLISECOND) + 1) == 0)
            return true;
        if (input.revents & ~POLLIN)
            return false;
        for (int key; (key = getch()) != ERR;)
            if (!handle_key(view, key))
                return false;
    }
    return true;
}

static int run_live(struct tg_ctl_context *ctl, struct tg_top_state *state, struct tg_top_view *view)
{
    SCREEN *screen = newterm(NULL, stdout, stdin);

    if (!screen)
        return tg_fail(&ctl->err, -ENOTTY, "the terminal '%.60s' is not known; set TERM, or pipe the output",
                       g_getenv("TERM") ?: "");
    cbreak();
    noecho();
    keypad(stdscr, true);
    nodelay(stdscr, true);
    set_escdelay(50);
    curs_set(0);
    init_colours();
    while (process_input_until(state, view, get_next_sample_time(state, !view->last_error))) {
        view->last_error = tg_top_state_sample(state, ctl) ? ctl->err.text : NULL;
        if (view->last_error) {
            g_clear_pointer(&ctl->client, tg_client_close);
            g_string_truncate(ctl->request, 0);
        }
    }
    endwin();
    delscreen(screen);
    return 0;
}

static void write_to_pipe(const char *text, enum tg_style)
{
    static GString *line;

    line = line ?: g_string_new(NULL);
    if (*text != '\n') {
        g_string_append(line, text);
        return;
    }
    puts(g_strchomp(line->str));
    g_string_truncate(line, 0);
}

static void write_json_rows(GString *out, const char *key, GHashTable *rows, enum tg_top_order order)
{
    g_autoptr(GPtrArray) list = tg_top_list_rows(rows, "", order);

    tg_json_open(out, key, '[');
    for (guint i = 0; i < list->len; i++) {
        const struct tg_top_row *row = list->pdata[i];

        tg_json_open(out, NULL, '{');
        tg_json_string(out, "name", row->name);
        tg_json_double(out, "calls_per_second", row->calls.rate);
        tg_json_double(out, "tokens_per_second", row->tokens.rate);
        tg_json_int(out, "in_flight", row->in_flight);
        if (strcmp(key, "models") == 0) {
            tg_json_double(out, "failed_per_second", row->failed.rate);
            tg_json_int(out, "queued", row->queued);
            tg_json_limit(out, "slots", row->slots);
            tg_json_limit(out, "ceiling", row->ceiling);
            tg_json_string(out, "server", row->server);
        } else {
            tg_json_double(out, "share", row->share);
            tg_json_limit(out, "quota", row->quota);
            tg_json_int(out, "used", row->used);
            tg_json_open(out, "drops_per_second", '{');
            for (guint j = 0; row->drops && j < row->drops->len; j++)
                tg_json_double(out, g_array_index(row->drops, struct tg_top_drop, j).limit,
                               g_array_index(row->drops, struct tg_top_drop, j).counter.rate);
            tg_json_close(out, '}');
        }
        tg_json_close(out, '}');
    }
    tg_json_close(out, ']');
}

static int run_once(struct tg_ctl_context *ctl, struct tg_top_state *state, struct tg_top_view *view)
{
    g_autoptr(GString) out = g_string_new("{");

    g_usleep(interval * G_USEC_PER_SEC);

    int status = tg_top_state_sample(state, ctl);

    if (status)
        return status;
    if (!ctl->json) {
        tg_top_render(state, view, write_to_pipe);
        return 0;
    }
    write_json_rows(out, "models", state->models, TG_TOP_BY_TOKENS);
    write_json_rows(out, "tenants", state->tenants, view->order);
    tg_json_end_line(out);
    fputs(out->str, stdout);
    return 0;
}

static int run_top(struct tg_ctl_context *ctl)
{
    g_autofree char *name = g_ascii_strdown(order_name ?: "load", -1);
    int order = tg_text_find(tg_top_order_names, TG_TOP_ORDER_COUNT, name);
    bool live = !ctl->json && isatty(STDIN_FILENO) && isatty(STDOUT_FILENO) &&
                g_strcmp0(g_getenv("TERM"), "dumb") != 0;
    struct tg_top_view view = {PIPE_WIDTH, .order = MAX(order, 0)};
    struct tg_top_state state;

    if (order < 0)
        return tg_fail(&ctl->err, TG_USAGE_ERROR,
                       "--sort: '%.60s' is not load, tokens, calls, drops, quota or name", name);
    if (!(interval >= INTERVAL_MIN && interval <= INTERVAL_MAX))
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "--interval: give from %g to %d seconds", INTERVAL_MIN,
                       INTERVAL_MAX);
    tg_top_state_init(&state);

    int status = tg_top_state_sample(&state, ctl);

    if (status == 0)
        status = live ? run_live(ctl, &state, &view) : run_once(ctl, &state, &view);

    tg_top_state_clear(&state);
    return status;
}

static const GOptionEntry options[] = {
    {"interval", 0, 0, G_OPTION_ARG_DOUBLE, &interval, "Seconds between two samples (1)", "SECONDS"},
    {"sort", 0, 0, G_OPTION_ARG_STRING, &order_name, "The order of the tenants (load)",
     "load|tokens|calls|drops|quota|name"},
    {},
};

const struct tg_ctl_command tg_ctl_top_commands[] = {
    {"top", NULL, run_top, 0, 0, "[--interval SECONDS] [--sort ORDER]", "Watch the tenants and models, live",
     options},
    {},
};
