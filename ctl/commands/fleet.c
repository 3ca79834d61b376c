/* tollctl drain and fleet. */
#include "ctl/output.h"
#include "lib/base/log.h"
#include "lib/policy/units.h"

#include <stdio.h>

#define POLL_INTERVAL_US 100000
#define LOG_INTERVAL_US (INT64_C(5) * G_USEC_PER_SEC)
#define DEFAULT_TIMEOUT "10min"

static struct {
    gboolean cancel;
    char *timeout;
} options;

static const GOptionEntry drain_options[] = {
    {"cancel", 0, 0, G_OPTION_ARG_NONE, &options.cancel, "Serve calls again", NULL},
    {"timeout", 0, 0, G_OPTION_ARG_STRING, &options.timeout,
     "Stop waiting after this long (" DEFAULT_TIMEOUT ")", "DURATION"},
    {},
};

static const GOptionEntry overdraw_options[] = {
    {"cancel", 0, 0, G_OPTION_ARG_NONE, &options.cancel, "Enforce the quota leases again", NULL},
    {},
};

static char *format_pending_work(json_object *host)
{
    const char *error = tg_json_get_string(host, "error");

    return g_strdup_printf("%ld calls in flight, %ld entries unsent, %ld leases%s%s",
                           tg_json_get_int(host, "in_flight"), tg_json_get_int(host, "unsent"),
                           tg_json_get_int(host, "leases"), error ? "; " : "", error ?: "");
}

static int wait_until_drained(struct tg_ctl_context *ctl, int64_t timeout_us)
{
    int64_t started_at = g_get_monotonic_time(), logged_at = started_at;

    while (strcmp(tg_json_get_string(ctl->result, "state"), "draining") == 0) {
        g_autofree char *pending = format_pending_work(ctl->result);
        int64_t now = g_get_monotonic_time();

        if (now - started_at >= timeout_us)
            return tg_fail(&ctl->err, -ETIMEDOUT, "the host is still draining: %s", pending);
        if (now - logged_at >= LOG_INTERVAL_US) {
            tg_log(LOG_INFO, "draining: %s", pending);
            logged_at = now;
        }
        g_usleep(POLL_INTERVAL_US);
        tg_ctl_begin_request(ctl, "drain");
        if (tg_ctl_send_request(ctl, NULL, NULL))
            return ctl->err.code;
    }
    if (strcmp(tg_json_get_string(ctl->result, "state"), "drained") != 0)
        return tg_fail(&ctl->err, -ECANCELED, "the drain was cancelled");
    return 0;
}

static int run_drain(struct tg_ctl_context *ctl)
{
    int64_t timeout;

    if (tg_duration_parse(options.timeout ?: DEFAULT_TIMEOUT, &timeout, &ctl->err))
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "--timeout: %s", ctl->err.text);
    tg_json_bool(tg_ctl_begin_request(ctl, "drain"), "draining", !options.cancel);
    if (tg_ctl_send_request(ctl, NULL, NULL) || (!options.cancel && wait_until_drained(ctl, timeout / 1000)))
        return ctl->err.code;
    if (ctl->json)
        tg_print_json(ctl->result);
    else
        printf(options.cancel ? "host %s serves calls again\n" : "host %s is drained, and can be stopped\n",
               tg_json_get_string(ctl->result, "host"));
    return 0;
}

static int run_leases(struct tg_ctl_context *ctl)
{
    static const struct tg_json_column columns[] = {{"HOST", "/host"},
                                                    {"TENANT", "/tenant"},
                                                    {"LEASED", "/leased"},
                                                    {"HELD", "/held"},
                                                    {"PLACES", "/places"},
                                                    {"REQUEST_SHARE", "/request_share"},
                                                    {"TOKEN_SHARE", "/token_share"},
                                                    {"ENDS", "/ends_at"},
                                                    {}};
    GString *request = tg_ctl_begin_request(ctl, "leases");

    tg_json_message(request, "host", ctl->args[0]);
    tg_json_message(request, "tenant", ctl->tenant);
    return tg_ctl_send_and_print_rows(ctl, columns);
}

static int run_overdraw(struct tg_ctl_context *ctl)
{
    tg_json_bool(tg_ctl_begin_request(ctl, "overdraw"), "allowed", !options.cancel);
    return tg_ctl_send_and_print_result(ctl);
}

static int run_write_off(struct tg_ctl_context *ctl)
{
    tg_json_message(tg_ctl_begin_request(ctl, "write_off"), "host", ctl->args[0]);
    return tg_ctl_send_and_print_result(ctl);
}

const struct tg_ctl_command tg_ctl_fleet_commands[] = {
    {"drain", NULL, run_drain, 0, 0, "[--timeout DURATION] [--cancel]",
     "Refuse new calls, replicate the ledger and return the leases", drain_options},
    {"fleet", "leases", run_leases, 0, 1, "[HOST] [--tenant NAME]",
     "List the leases of the fleet, largest first", NULL},
    {"fleet", "overdraw", run_overdraw, 0, 0, "[--cancel]",
     "While disconnected, admit calls beyond the quota leases", overdraw_options},
    {"fleet", "write-off", run_write_off, 1, 1, "HOST",
     "Release the leases of a host that is permanently down", NULL},
    {},
};
