#include "ctl/context.h"

#include "include/tollgate/client.h"
#include "lib/base/clock.h"

#include <errno.h>

#define FLUSH_BYTES 65536
#define ROW_PREFIX "{\"row\":"

int tg_ctl_connect(struct tg_ctl_context *ctl)
{
    const char *from_environment = g_getenv("TOLLGATE_RUN_DIR");
    const char *run_dir = ctl->run_dir
                              ?: from_environment && *from_environment ? from_environment
                                                                       : TG_DEFAULT_RUN_DIR;
    g_autofree char *path = g_build_filename(run_dir, TG_ADMIN_SOCKET, NULL);
    int status = ctl->client ? 0 : tg_client_open(path, 0, &ctl->client);

    if (status == -ENOENT || status == -ECONNREFUSED)
        return tg_fail(&ctl->err, -ECONNREFUSED, "no tollgated is running in %s (see --run-dir)", run_dir);
    if (status == -EACCES)
        return tg_fail(&ctl->err, status, "%s: permission denied; run as the agent's user, or as root", path);
    return status ? tg_fail_errno(&ctl->err, status, "%s", path) : 0;
}

GString *tg_ctl_begin_request(struct tg_ctl_context *ctl, const char *op)
{
    if (!ctl->request)
        ctl->request = g_string_new(NULL);
    tg_json_open(ctl->request, NULL, '{');
    tg_json_string(ctl->request, "op", op);
    return ctl->request;
}

static int flush_requests(struct tg_ctl_context *ctl)
{
    int status = tg_ctl_connect(ctl);

    if (status)
        return status;
    status = tg_client_send(ctl->client, ctl->request->str, ctl->request->len);
    g_string_truncate(ctl->request, 0);
    return status ? tg_fail_errno(&ctl->err, status, "cannot send the request to the agent") : 0;
}

int tg_ctl_queue_request(struct tg_ctl_context *ctl)
{
    tg_json_end_line(ctl->request);
    return ctl->request->len >= FLUSH_BYTES ? flush_requests(ctl) : 0;
}

int tg_ctl_send_request_raw(struct tg_ctl_context *ctl, tg_raw_row_fn *visit, void *context)
{
    const char *line;

    tg_json_end_line(ctl->request);

    int status = flush_requests(ctl);

    if (status)
        return status;
    while ((status = tg_client_receive(ctl->client, &line)) == 0 &&
           strncmp(line, ROW_PREFIX, strlen(ROW_PREFIX)) == 0)
        visit(line + strlen(ROW_PREFIX), strlen(line) - strlen(ROW_PREFIX "}"), context);
    if (status)
        return tg_fail_errno(&ctl->err, status, "lost the agent connection before its reply");
    json_object_put(ctl->reply);
    ctl->reply = json_tokener_parse(line);
    if (!tg_json_get_int(ctl->reply, "ok"))
        return tg_fail(&ctl->err, -EREMOTEIO, "%s",
                       tg_json_get_string(json_object_object_get(ctl->reply, "error"), "message")
                           ?: "the agent's reply is malformed");
    ctl->result = json_object_object_get(ctl->reply, "result") ?: ctl->reply;
    return 0;
}

struct row_parser {
    json_tokener *tokener;
    tg_row_fn *visit;
    void *context;
};

static void parse_row(const char *text, size_t length, void *context)
{
    struct row_parser *parser = context;
    g_autoptr(json_object) row = json_tokener_parse_ex(parser->tokener, text, length);

    if (row && parser->visit)
        parser->visit(row, parser->context);
}

int tg_ctl_send_request(struct tg_ctl_context *ctl, tg_row_fn *visit, void *context)
{
    struct row_parser parser = {json_tokener_new(), visit, context};
    int status = tg_ctl_send_request_raw(ctl, parse_row, &parser);

    json_tokener_free(parser.tokener);
    return status;
}

char *tg_ctl_split_key_value(struct tg_ctl_context *ctl, char *argument)
{
    char *equals = strchr(argument, '=');

    if (!equals || equals == argument) {
        tg_fail(&ctl->err, TG_USAGE_ERROR, "'%.60s' is not of the form key=value", argument);
        return NULL;
    }
    *equals = '\0';
    return equals + 1;
}

int tg_ctl_parse_range(struct tg_ctl_context *ctl, const char *text, struct tg_range *range)
{
    return tg_range_parse(text, tg_now().wall_ms, range, &ctl->err) ? TG_USAGE_ERROR : 0;
}

GPtrArray *tg_ctl_split_lists(char *const *arguments)
{
    GPtrArray *words = g_ptr_array_new_with_free_func(g_free);

    for (; arguments && *arguments; arguments++) {
        g_autofree char **parts = g_strsplit(**arguments ? *arguments : " ", ",", -1);

        for (char **part = parts; *part; part++)
            g_ptr_array_add(words, g_strstrip(*part));
    }
    return words;
}

void tg_ctl_clear(struct tg_ctl_context *ctl)
{
    g_clear_pointer(&ctl->client, tg_client_close);
    if (ctl->request)
        g_string_free(ctl->request, true);
    json_object_put(ctl->reply);
    g_free(ctl->run_dir);
    g_free(ctl->pin_dir);
    g_free(ctl->state_dir);
    g_free(ctl->tenant);
}
