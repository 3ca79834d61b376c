/* tollctl status, flows, doctor and detach. */
#include "ctl/output.h"
#include "lib/bpf/detach.h"
#include "lib/doctor/doctor.h"

#include <errno.h>
#include <stdio.h>

static void print_hosts(struct tg_ctl_context *ctl, json_object *hosts)
{
    static const struct tg_json_column columns[] = {{"HOST", "/name"},
                                                    {"STATE", "/state"},
                                                    {"BUILD", "/build"},
                                                    {"POLICY", "/policy_version"},
                                                    {"LAG_MS", "/lag_ms"},
                                                    {"UNSENT", "/unsent"},
                                                    {"LEASES", "/leases"},
                                                    {"LEASED", "/leased"},
                                                    {"SKEW_MS", "/skew_ms"},
                                                    {"ERROR", "/error"},
                                                    {}};
    struct tg_row_printer printer;

    putchar('\n');
    tg_row_printer_begin(&printer, ctl, columns);
    for (size_t i = 0; i < json_object_array_length(hosts); i++)
        tg_row_printer_add(json_object_array_get_idx(hosts, i), &printer);
    tg_row_printer_end(&printer, true);
}

static int run_status(struct tg_ctl_context *ctl)
{
    tg_ctl_begin_request(ctl, "status");

    int status = tg_ctl_send_request(ctl, NULL, NULL);
    json_object *fleet = status || ctl->json ? NULL : json_object_object_get(ctl->result, "fleet");
    g_autoptr(json_object) hosts = json_object_get(json_object_object_get(fleet, "hosts"));

    if (fleet)
        json_object_object_del(fleet, "hosts");
    if (status == 0)
        tg_ctl_print_result(ctl);
    if (hosts)
        print_hosts(ctl, hosts);
    return status;
}

static int run_flows(struct tg_ctl_context *ctl)
{
    static const struct tg_json_column columns[] = {
        {"TENANT", "/tenant"},   {"CLIENT", "/client"}, {"SERVER", "/server"},   {"STATE", "/state"},
        {"LEARNED", "/learned"}, {"AGE_MS", "/age_ms"}, {"IDLE_MS", "/idle_ms"}, {}};

    tg_json_string(tg_ctl_begin_request(ctl, "flows"), "tenant", ctl->tenant);
    return tg_ctl_send_and_print_rows(ctl, columns);
}

struct doctor_output {
    struct tg_row_printer printer;
    bool json;
    bool kernel_unused; /* neither the agent nor the command line names an interface */
    int failure_count;
};

static void print_finding(json_object *row, void *context)
{
    struct doctor_output *output = context;

    if (output->kernel_unused &&
        g_strv_contains((const char *const[]){"kernel", "privileges", "bpffs", NULL},
                        tg_json_get_string(row, "check")) &&
        strcmp(tg_json_get_string(row, "level"), "failure") == 0)
        json_object_object_add(row, "level", json_object_new_string("warning"));

    const char *level = tg_json_get_string(row, "level"), *advice = tg_json_get_string(row, "advice");

    output->failure_count += strcmp(level, "failure") == 0;
    if (output->json) {
        tg_row_printer_add(row, &output->printer);
        return;
    }
    printf("%-8s %s: %s\n", level, tg_json_get_string(row, "check"), tg_json_get_string(row, "detail"));
    if (*advice)
        printf("%-8s -> %s\n", "", advice);
}

static int run_checks_in_agent(struct tg_ctl_context *ctl, struct doctor_output *output)
{
    tg_ctl_begin_request(ctl, "status");
    if (tg_ctl_send_request(ctl, NULL, NULL))
        return -EREMOTEIO;
    output->kernel_unused = !ctl->args[0] && !json_object_object_get(ctl->result, "kernel");

    GString *request = tg_ctl_begin_request(ctl, "doctor");

    tg_json_open(request, "interfaces", '[');
    for (char **interface = ctl->args; *interface; interface++)
        tg_json_string(request, NULL, *interface);
    tg_json_close(request, ']');
    return tg_ctl_send_request(ctl, print_finding, output);
}

static int run_checks_locally(struct tg_ctl_context *ctl, struct doctor_output *output)
{
    g_autoptr(GPtrArray) findings = tg_doctor_run_checks_json(ctl->pin_dir ?: TG_DEFAULT_PIN_DIR, ctl->args);
    GString *no_agent = g_string_new(NULL);

    tg_json_string(no_agent, "level", "warning");
    tg_json_string(no_agent, "check", "agent");
    tg_json_message(no_agent, "detail", ctl->err.text);
    tg_json_string(no_agent, "advice",
                   "no call is metered without it; for the service, see `journalctl -u tollgate`");
    g_ptr_array_insert(findings, 0, g_string_free(no_agent, false));
    for (guint i = 0; i < findings->len; i++) {
        g_autofree char *text = g_strconcat("{", findings->pdata[i], "}", NULL);
        g_autoptr(json_object) row = json_tokener_parse(text);

        print_finding(row, output);
    }
    return 0;
}

static int run_doctor(struct tg_ctl_context *ctl)
{
    struct doctor_output output = {.json = ctl->json};
    int status = tg_ctl_connect(ctl) ? run_checks_locally(ctl, &output) : run_checks_in_agent(ctl, &output);

    tg_row_printer_end(&output.printer, status == 0 && ctl->json);
    if (status == 0 && output.failure_count)
        return tg_fail(&ctl->err, -ENOTSUP, "%d of the checks failed", output.failure_count);
    return status;
}

/* Returns the number of interfaces detached, or -errno. */
static int detach_interfaces(struct tg_ctl_context *ctl)
{
    /* A running agent locks its pin directory, so this succeeds only for an earlier agent's. */
    int status = ctl->pin_dir ? tg_detach_programs(ctl->pin_dir, ctl->args[0], &ctl->err) : 0;

    if (status > 0)
        return status;
    status = tg_ctl_connect(ctl);
    if (status == -ECONNREFUSED)
        return tg_detach_programs(ctl->pin_dir ?: TG_DEFAULT_PIN_DIR, ctl->args[0], &ctl->err);
    if (status)
        return status;
    tg_json_string(tg_ctl_begin_request(ctl, "detach"), "interface", ctl->args[0]);
    status = tg_ctl_send_request(ctl, NULL, NULL);
    return status ? status : (int)tg_json_get_int(ctl->result, "detached");
}

static int run_detach(struct tg_ctl_context *ctl)
{
    int status = detach_interfaces(ctl);

    if (status < 0)
        return status;
    printf(ctl->json ? "{\"detached\":%d}\n" : "interfaces detached: %d\n", status);
    return 0;
}

const struct tg_ctl_command tg_ctl_status_commands[] = {
    {"status", NULL, run_status, 0, 0, "", "Show the agent, its ledger and its interfaces", NULL},
    {"flows", NULL, run_flows, 0, 0, "[--tenant NAME]", "List the open connections", NULL},
    {"doctor", NULL, run_doctor, 0, TG_UNLIMITED_ARGS, "[IF]... [--pin-dir DIR]",
     "Check this machine and its interfaces", NULL},
    {"detach", NULL, run_detach, 0, 1, "[IF] [--pin-dir DIR]", "Stop enforcing in the kernel", NULL},
    {},
};
