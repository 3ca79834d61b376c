/*
 * Drives calls, each a reserve and then a settle, at tollgated or at the Redis scripts of the admission
 * benchmark. The two differ only in how a request is encoded and a reply is parsed. Tenants are named t0, t1
 * and so on.
 */
#include "lib/base/clock.h"

#include <err.h>
#include <glib.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define ID_LENGTH 32
#define SLOT_DIGITS 4 /* the end of an id */

/* One call at a time goes through a slot. */
struct slot {
    struct connection *connection;
    char id[ID_LENGTH + 1];
    int tenant, input, output;
    bool settling;
    tg_time sent;
};

struct connection {
    int fd;
    GString *in, *out;
};

static struct {
    char *socket, *reserve_script, *settle_script;
    int connections, depth, tenants, rate;
    gint64 calls;
    double seconds;
} options = {.connections = 32, .depth = 1, .tenants = 1000, .calls = INT64_MAX, .seconds = 1e6};

static struct connection *connections;
static struct slot *slots;
static GQueue idle_slots;
static GArray *latencies;
static GRand *rng;
static int64_t started, finished;

static void add_number(GString *out, const char *prefix, int64_t number)
{
    char digits[20], *first = digits + sizeof(digits);

    do
        *--first = '0' + number % 10;
    while (number /= 10);
    g_string_append_len(g_string_append(out, prefix), first, digits + sizeof(digits) - first);
}

static void add_bulk_number(GString *out, const char *prefix, int64_t number)
{
    int length = strlen(prefix) + 1;

    for (int64_t rest = number; rest >= 10; rest /= 10)
        length++;
    add_number(out, "\r\n$", length);
    add_number(g_string_append(out, "\r\n"), prefix, number);
}

static void write_request(const struct slot *slot)
{
    GString *out = slot->connection->out;
    int output = slot->settling ? slot->output : 512;

    if (options.reserve_script) {
        g_string_append(out, "*8\r\n$7\r\nEVALSHA\r\n$40\r\n");
        g_string_append(out, slot->settling ? options.settle_script : options.reserve_script);
        add_bulk_number(g_string_append(out, "\r\n$1\r\n2"), "t", slot->tenant);
        g_string_append(g_string_append(out, "\r\n$32\r\n"), slot->id);
        add_bulk_number(out, "", slot->input);
        add_bulk_number(out, "", output);
        add_bulk_number(out, "", slot - slots);
        g_string_append(out, "\r\n");
    } else {
        g_string_append(out, slot->settling ? "{\"op\":\"settle\",\"call\":\""
                                            : "{\"op\":\"reserve\",\"call\":\"");
        add_number(g_string_append(out, slot->id), "\",\"tenant\":\"t", slot->tenant);
        add_number(out, "\",\"model\":\"big\",\"input_tokens\":", slot->input);
        add_number(out, slot->settling ? ",\"output_tokens\":" : ",\"max_tokens\":", output);
        g_string_append(out, "}\n");
    }
}

/* The slot that a reply is for. A refusal ends the run: it would invalidate the measurement. */
static struct slot *read_reply(const char *line)
{
    const char *id = options.reserve_script ? NULL : strstr(line, "\"call\":\"");

    if (line[0] == ':')
        return &slots[strtol(line + 1, NULL, 10)];
    if (id)
        id += strlen("\"call\":\"");
    if (!id || !g_str_has_prefix(id + ID_LENGTH, "\",\"ok\":true"))
        errx(1, "refused: %s", line);
    return &slots[strtol(id + ID_LENGTH - SLOT_DIGITS, NULL, 16)];
}

static void start_call(struct slot *slot)
{
    for (int i = 0, bits = 0; i < ID_LENGTH; i++, bits >>= 4) {
        if (i % 7 == 0)
            bits = g_rand_int(rng) >> 4;
        slot->id[i] = "0123456789abcdef"
            [(i < ID_LENGTH - SLOT_DIGITS ? bits : (slot - slots) >> 4 * (ID_LENGTH - 1 - i)) & 15];
    }
    slot->tenant = g_rand_int_range(rng, 0, options.tenants);
    slot->input = g_rand_int_range(rng, 10, 4000);
    slot->output = g_rand_int_range(rng, 1, 512);
    slot->settling = false;
    slot->sent = options.rate ? tg_read_clock(CLOCK_MONOTONIC) : 0;
    write_request(slot);
    started++;
}

static void flush_output(struct connection *connection)
{
    if (connection->out->len &&
        write(connection->fd, connection->out->str, connection->out->len) != (ssize_t)connection->out->len)
        err(1, "write");
    g_string_truncate(connection->out, 0);
}

static void receive_replies(struct connection *connection, bool keep_starting)
{
    char bytes[16384], *line, *end;
    ssize_t received = read(connection->fd, bytes, sizeof(bytes));

    if (received <= 0)
        errx(1, "the server closed the connection");
    g_string_append_len(connection->in, bytes, received);
    for (line = connection->in->str; (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';

        struct slot *slot = read_reply(line);

        if (!slot->settling) {
            if (options.rate)
                g_array_append_vals(latencies, &(tg_time){tg_read_clock(CLOCK_MONOTONIC) - slot->sent}, 1);
            slot->settling = true;
            write_request(slot);
            continue;
        }
        finished++;
        if (options.rate)
            g_queue_push_tail(&idle_slots, slot);
        else if (keep_starting && started < options.calls)
            start_call(slot);
    }
    g_string_erase(connection->in, 0, line - connection->in->str);
    flush_output(connection);
}

static void connect_all(int epoll_fd)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    g_strlcpy(address.sun_path, options.socket, sizeof(address.sun_path));
    connections = g_new(struct connection, options.connections);
    slots = g_new0(struct slot, options.connections * options.depth);
    for (int i = 0; i < options.connections; i++) {
        connections[i] =
            (struct connection){socket(AF_UNIX, SOCK_STREAM, 0), g_string_new(NULL), g_string_new(NULL)};
        if (connect(connections[i].fd, (struct sockaddr *)&address, sizeof(address)))
            err(1, "%s", options.socket);
        epoll_ctl(epoll_fd, EPOLL_CTL_ADD, connections[i].fd,
                  &(struct epoll_event){EPOLLIN, {.ptr = &connections[i]}});
    }
    for (int i = 0; i < options.connections * options.depth; i++) {
        slots[i].connection = &connections[i % options.connections];
        g_queue_push_tail(&idle_slots, &slots[i]);
    }
}

/* Start the calls that are due, and return how long it is until the next. With no rate, every slot is due. */
static tg_time start_due_calls(tg_time elapsed)
{
    while (idle_slots.head && started < options.calls &&
           (!options.rate || started * TG_SECOND / options.rate <= elapsed)) {
        struct slot *slot = g_queue_pop_head(&idle_slots);

        start_call(slot);
        flush_output(slot->connection);
    }
    return options.rate && idle_slots.head ? MAX(started * TG_SECOND / options.rate - elapsed, 0)
                                           : TG_SECOND / 2;
}

static int compare_times(gconstpointer a, gconstpointer b)
{
    return (*(const tg_time *)a > *(const tg_time *)b) - (*(const tg_time *)a < *(const tg_time *)b);
}

static double get_percentile_us(double fraction)
{
    return latencies->len ? g_array_index(latencies, tg_time, (guint)(latencies->len * fraction)) / 1e3 : 0;
}

int main(int argc, char **argv)
{
    const GOptionEntry entries[] = {
        {"socket", 0, 0, G_OPTION_ARG_FILENAME, &options.socket, "The server", "PATH"},
        {"reserve-script", 0, 0, G_OPTION_ARG_STRING, &options.reserve_script,
         "Use Redis, with this reserve script", "SHA"},
        {"settle-script", 0, 0, G_OPTION_ARG_STRING, &options.settle_script, "The settle script", "SHA"},
        {"connections", 0, 0, G_OPTION_ARG_INT, &options.connections, "32", "N"},
        {"depth", 0, 0, G_OPTION_ARG_INT, &options.depth, "Calls at once on each (1)", "N"},
        {"tenants", 0, 0, G_OPTION_ARG_INT, &options.tenants, "1000", "N"},
        {"rate", 0, 0, G_OPTION_ARG_INT, &options.rate,
         "Calls a second, with reserves timed; default: unlimited", "N"},
        {"calls", 0, 0, G_OPTION_ARG_INT64, &options.calls, "Stop after N calls", "N"},
        {"seconds", 0, 0, G_OPTION_ARG_DOUBLE, &options.seconds, "Stop after S seconds", "S"},
        {},
    };
    g_autoptr(GOptionContext) context =
        g_option_context_new("- prints calls, calls a second, and p50 and p99 in microseconds");
    int epoll_fd = epoll_create1(0);

    g_option_context_add_main_entries(context, entries, NULL);
    if (!g_option_context_parse(context, &argc, &argv, NULL) || !options.socket)
        errx(2, "see --help");
    prctl(PR_SET_TIMERSLACK, 1);
    rng = g_rand_new();
    latencies = g_array_new(false, false, sizeof(tg_time));
    connect_all(epoll_fd);

    tg_time begin = tg_read_clock(CLOCK_MONOTONIC), elapsed = 0;

    for (bool keep_starting = true; keep_starting || finished < started;
         elapsed = tg_read_clock(CLOCK_MONOTONIC) - begin) {
        struct epoll_event ready[64];

        keep_starting = elapsed < options.seconds * TG_SECOND && started < options.calls;

        tg_time wait = keep_starting ? start_due_calls(elapsed) : finished < started ? TG_SECOND / 2 : 0;

        for (int i = 0, count = epoll_pwait2(epoll_fd, ready, G_N_ELEMENTS(ready),
                                             &(struct timespec){.tv_nsec = wait}, NULL);
             i < count; i++)
            receive_replies(ready[i].data.ptr, keep_starting);
    }
    g_array_sort(latencies, compare_times);
    printf("%ld %.0f %.1f %.1f\n", finished, finished * 1e9 / elapsed, get_percentile_us(0.5),
           get_percentile_us(0.99));
    return 0;
}
