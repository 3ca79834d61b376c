#include "lib/storage/postgres/connection.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>

#define PARAMETERS_MAX 8
#define NUMBER_SIZE 24
#define CONNECT_TIMEOUT_MS 10000
#define URI_FORM "postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any of @ / ? % in the password as %XX"

struct tg_pg {
    char *uri, *conninfo;
    PGconn *connection;
    int timeout_ms;
    void (*on_connect)(struct tg_pg *pg);
    struct tg_error error; /* sticky; its code is 0 if there is none */
};

/* An unescaped @ or / puts part of the password in another option, which libpq's errors would print. */
static bool has_password_fragment(const PQconninfoOption *option)
{
    const char *value = option->val;

    if (!value || !*value)
        return false;
    if (strcmp(option->keyword, "port") == 0)
        return value[strspn(value, "0123456789,")];
    return (strcmp(option->keyword, "host") == 0 || strcmp(option->keyword, "dbname") == 0) &&
           strchr(value, '@');
}

int tg_pg_check_uri(const char *uri, struct tg_error *err)
{
    /* Discard libpq's message, which quotes the URI. */
    PQconninfoOption *options = PQconninfoParse(uri, NULL);
    bool valid = options;

    for (const PQconninfoOption *option = options; valid && option->keyword; option++)
        valid = !has_password_fragment(option);
    PQconninfoFree(options);
    return valid ? 0 : tg_fail(err, -EINVAL, "--fleet: not a PostgreSQL URI; write %s", URI_FORM);
}

struct tg_pg *tg_pg_new_with_hook(const char *uri, int timeout_ms, void (*on_connect)(struct tg_pg *pg))
{
    struct tg_pg *pg = g_new(struct tg_pg, 1);

    *pg = (struct tg_pg){g_strdup(uri), .timeout_ms = timeout_ms, .on_connect = on_connect};
    return pg;
}

void tg_pg_disconnect(struct tg_pg *pg)
{
    g_clear_pointer(&pg->connection, PQfinish);
}

void tg_pg_free(struct tg_pg *pg)
{
    tg_pg_disconnect(pg);
    g_free(pg->uri);
    g_free(pg->conninfo);
    g_free(pg);
}

/* A process-wide eventfd that is never read, so it stays readable once written. */
static int get_interrupt_fd(void)
{
    static gsize initialized;
    static int fd;

    if (g_once_init_enter(&initialized)) {
        fd = eventfd(0, EFD_CLOEXEC);
        g_once_init_leave(&initialized, 1);
    }
    return fd;
}

void tg_pg_interrupt_all(void)
{
    eventfd_write(get_interrupt_fd(), 1);
}

void tg_pg_fail(struct tg_pg *pg, int code, const char *format, ...)
{
    va_list args;

    if (pg->error.code)
        return;
    va_start(args, format);
    g_vsnprintf(pg->error.text, sizeof(pg->error.text), format, args);
    va_end(args);
    pg->error.code = code;
}

int tg_pg_check(struct tg_pg *pg, struct tg_error *err)
{
    int status = pg->error.code;

    if (status) {
        *err = pg->error;
        tg_pg_disconnect(pg);
    }
    pg->error.code = 0;
    return status;
}

static void fail_with_connection(struct tg_pg *pg)
{
    const char *message = PQerrorMessage(pg->connection);
    /* Authorisation failure (28xxx) or unknown database (3D000). libpq gives these only as text. */
    bool refused = strstr(message, ":  28") || strstr(message, ":  3D000") ||
                   PQconnectionNeedsPassword(pg->connection) || strstr(message, "invalid ") == message;

    tg_pg_fail(pg, refused ? -EACCES : -EIO, "PostgreSQL: %.*s", (int)strcspn(message, "\n"), message);
}

static void fail_with_result(struct tg_pg *pg, const PGresult *result)
{
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *message = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);

    if (!state || !message)
        fail_with_connection(pg);
    else if (g_str_has_prefix(state, "TG"))
        tg_pg_fail(pg, -EACCES, "%s", message);
    else
        tg_pg_fail(pg, strcmp(state, "42501") == 0 ? -EACCES : -EIO, "PostgreSQL: %s", message);
}

static bool wait_for_socket(struct tg_pg *pg, short events, int timeout_ms)
{
    struct pollfd fds[] = {{PQsocket(pg->connection), .events = events},
                           {get_interrupt_fd(), .events = POLLIN}};
    int ready = TEMP_FAILURE_RETRY(poll(fds, G_N_ELEMENTS(fds), timeout_ms));

    if (fds[1].revents)
        tg_pg_fail(pg, -EIO, "the agent is stopping");
    else if (ready <= 0)
        tg_pg_fail(pg, -EIO, "no response from PostgreSQL at %s for %d s", PQhost(pg->connection),
                   timeout_ms / 1000);
    return !pg->error.code;
}

static void ignore_notice(void *, const char *)
{
}

static char *format_conninfo(PGconn *connection)
{
    PQconninfoOption *options = PQconninfo(connection);
    GString *text = g_string_new(NULL);

    for (const PQconninfoOption *option = options; option && option->keyword; option++) {
        /* libpq has expanded `service` into the other options. */
        if (!option->val || strcmp(option->keyword, "service") == 0)
            continue;

        g_autoptr(GString) value = g_string_new(option->val);

        g_string_replace(value, "\\", "\\\\", 0);
        g_string_replace(value, "'", "\\'", 0);
        g_string_append_printf(text, "%s='%s' ", option->keyword, value->str);
    }
    PQconninfoFree(options);
    return g_string_free(text, false);
}

char *tg_pg_get_conninfo(const struct tg_pg *pg)
{
    return g_strdup(pg->conninfo ?: pg->uri);
}

static void open_connection(struct tg_pg *pg)
{
    /* The URI overrides the keywords before it. These detect a dead network in about three seconds. */
    static const char *const keywords[] = {"application_name",
                                           "tcp_user_timeout",
                                           "keepalives_idle",
                                           "keepalives_interval",
                                           "dbname",
                                           "client_encoding",
                                           NULL};
    const char *values[] = {"tollgate", "3000", "2", "1", pg->uri, "UTF8", NULL};
    PostgresPollingStatusType step = PGRES_POLLING_WRITING;

    pg->connection = PQconnectStartParams(keywords, values, true);
    pg->conninfo = pg->conninfo ?: format_conninfo(pg->connection);
    PQsetErrorVerbosity(pg->connection, PQERRORS_VERBOSE);
    PQsetNoticeProcessor(pg->connection, ignore_notice, NULL);
    while (PQstatus(pg->connection) != CONNECTION_BAD && step != PGRES_POLLING_OK &&
           wait_for_socket(pg, step == PGRES_POLLING_READING ? POLLIN : POLLOUT, CONNECT_TIMEOUT_MS))
        step = PQconnectPoll(pg->connection);
    if (step != PGRES_POLLING_OK || PQsetnonblocking(pg->connection, true))
        fail_with_connection(pg);
    /* Make the server release a disconnected host's locks quickly. */
    tg_pg_run_script(
        pg, "SET tcp_user_timeout = 5000; SET tcp_keepalives_idle = 2; SET tcp_keepalives_interval = 1");
    pg->on_connect(pg);
}

static bool ensure_connected(struct tg_pg *pg)
{
    if (!pg->error.code && !pg->connection)
        open_connection(pg);
    return !pg->error.code;
}

/* Block until all output is sent and the next result, if any, has arrived. */
static void flush_and_wait(struct tg_pg *pg)
{
    for (int unsent; !pg->error.code && ((unsent = PQflush(pg->connection)) || PQisBusy(pg->connection));)
        if (unsent < 0 || (wait_for_socket(pg, POLLIN | (unsent ? POLLOUT : 0), pg->timeout_ms) &&
                           !PQconsumeInput(pg->connection)))
            fail_with_connection(pg);
}

/* Returns NULL after the last result, or after an error. */
static PGresult *read_result(struct tg_pg *pg)
{
    flush_and_wait(pg);

    PGresult *result = pg->error.code ? NULL : PQgetResult(pg->connection);

    if (!result || PQresultStatus(result) != PGRES_FATAL_ERROR)
        return result;
    fail_with_result(pg, result);
    PQclear(result);
    return NULL;
}

/* Read all results, because a statement is committed only after the last. */
static PGresult *read_last_result(struct tg_pg *pg)
{
    PGresult *last = NULL;

    for (PGresult *next; (next = read_result(pg)); last = next)
        PQclear(last);
    if (pg->error.code)
        g_clear_pointer(&last, PQclear);
    return last;
}

static void send_query(struct tg_pg *pg, const char *sql, const char *types, va_list args)
{
    char numbers[PARAMETERS_MAX][NUMBER_SIZE];
    const char *values[PARAMETERS_MAX];
    int count = 0;

    for (; types[count]; count++) {
        if (types[count] == 'i')
            g_snprintf(numbers[count], NUMBER_SIZE, "%" PRId64, va_arg(args, int64_t));
        values[count] = types[count] == 'i' ? numbers[count] : va_arg(args, const char *);
    }
    if (ensure_connected(pg) && !PQsendQueryParams(pg->connection, sql, count, NULL, values, NULL, NULL, 0))
        fail_with_connection(pg);
}

PGresult *tg_pg_query(struct tg_pg *pg, const char *sql, const char *types, ...)
{
    va_list args;

    va_start(args, types);
    send_query(pg, sql, types, args);
    va_end(args);
    return read_last_result(pg);
}

int64_t tg_pg_take_int(PGresult *result)
{
    int64_t value = tg_pg_get_int(result, 0, 0);

    PQclear(result);
    return value;
}

static void send_script(struct tg_pg *pg, const char *sql)
{
    if (ensure_connected(pg) && !PQsendQuery(pg->connection, sql))
        fail_with_connection(pg);
}

void tg_pg_run_script(struct tg_pg *pg, const char *sql)
{
    send_script(pg, sql);
    PQclear(read_last_result(pg));
}

void tg_pg_scan(struct tg_pg *pg, tg_pg_row_fn *visit, void *context, const char *sql, const char *types, ...)
{
    va_list args;

    va_start(args, types);
    send_query(pg, sql, types, args);
    va_end(args);
    if (!pg->error.code)
        PQsetSingleRowMode(pg->connection);
    for (PGresult *row; (row = read_result(pg)); PQclear(row))
        if (PQntuples(row))
            visit(row, context);
}

void tg_pg_copy_begin(struct tg_pg *pg, const char *sql)
{
    send_script(pg, sql);
    PQclear(read_result(pg));
}

void tg_pg_copy_write(struct tg_pg *pg, const GString *chunk)
{
    if (!pg->error.code && PQputCopyData(pg->connection, chunk->str, chunk->len) != 1)
        fail_with_connection(pg);
    flush_and_wait(pg);
}

void tg_pg_copy_end(struct tg_pg *pg)
{
    if (!pg->error.code && PQputCopyEnd(pg->connection, NULL) != 1)
        fail_with_connection(pg);
    PQclear(read_last_result(pg));
}

const char *tg_pg_get_text(const PGresult *result, int row, int column)
{
    if (row >= PQntuples(result) || column >= PQnfields(result) || PQgetisnull(result, row, column))
        return NULL;
    return PQgetvalue(result, row, column);
}

int64_t tg_pg_get_int(const PGresult *result, int row, int column)
{
    const char *text = tg_pg_get_text(result, row, column);

    return text ? *text == 't' ? 1 : g_ascii_strtoll(text, NULL, 10) : 0;
}
