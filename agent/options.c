#include "agent/options.h"

#include "agent/runtime/http_client.h"
#include "include/tollgate/protocol.h"
#include "lib/base/text.h"
#include "lib/bpf/detach.h"
#include "lib/policy/policy.h"
#include "lib/policy/units.h"

#include <errno.h>

#define DEFAULT_METRICS "127.0.0.1:9791"
#define DEFAULT_MAX_TENANTS "4096"
#define DEFAULT_MAX_FLOWS "262144"

/* The unparsed option values. */
static struct {
    char **interfaces, **ports;
    char *mode, *run_dir, *state_dir, *pin_dir, *metrics, *max_tenants, *max_flows, *policy;
    char *fleet, *host_name, *otlp;
    gboolean version;
} arguments;

#define TEXT(name, into, value, help) {name, 0, 0, G_OPTION_ARG_FILENAME, &arguments.into, help, value}

const GOptionEntry tg_option_entries[] = {
    {"interface", 0, 0, G_OPTION_ARG_FILENAME_ARRAY, &arguments.interfaces,
     "Protect this interface; may be repeated", "IF"},
    {"port", 0, 0, G_OPTION_ARG_FILENAME_ARRAY, &arguments.ports, "The ports to protect: 8000,8080,9000-9100",
     "PORTS"},
    TEXT("mode", mode, "auto|xdp|tc", "The ingress hook (auto: native XDP if the driver supports it)"),
    TEXT("run-dir", run_dir, "DIR", "For the sockets (" TG_DEFAULT_RUN_DIR ")"),
    TEXT("state-dir", state_dir, "DIR", "For the policy and the ledger (" TG_DEFAULT_STATE_DIR ")"),
    TEXT("pin-dir", pin_dir, "DIR", "For the pinned programs and maps (" TG_DEFAULT_PIN_DIR ")"),
    TEXT("metrics", metrics, "ADDRESS:PORT|off", "Where to serve /metrics (" DEFAULT_METRICS ")"),
    TEXT("otlp", otlp, "URL", "Send a span for each call to this OTLP/HTTP collector (TOLLGATE_OTLP)"),
    TEXT("max-tenants", max_tenants, "N", "Capacity of the kernel's tenant tables (" DEFAULT_MAX_TENANTS ")"),
    TEXT("max-flows", max_flows, "N", "Connections that the kernel can track (" DEFAULT_MAX_FLOWS ")"),
    TEXT("policy", policy, "FILE", "Seed an empty store from this YAML file"),
    TEXT("fleet", fleet, "POSTGRES_URI", "Share policy and quotas through this database (TOLLGATE_FLEET)"),
    TEXT("host-name", host_name, "NAME",
         "This host's name in the fleet (TOLLGATE_HOST_NAME, or the machine's)"),
    {"version", 0, 0, G_OPTION_ARG_NONE, &arguments.version, "Print the version", NULL},
    {},
};

static int parse_size(const char *option, const char *text, int64_t max, uint32_t *size, struct tg_error *err)
{
    int64_t number;

    if (tg_amount_parse(text, false, &number, err) || number < 1 || number > max)
        return tg_fail(err, -EINVAL, "--%s: '%.60s' is not a number from 1 to %ld", option, text, max);
    *size = number;
    return 0;
}

static int parse_datapath_options(struct tg_datapath_options *datapath, struct tg_error *err)
{
    static const char *const hooks[] = {
        [TG_ATTACH_AUTO] = "auto", [TG_ATTACH_XDP] = "xdp", [TG_ATTACH_TC] = "tc"};
    static struct tg_value ports;
    g_autofree char *port_list = arguments.ports ? g_strjoinv(",", arguments.ports) : NULL;
    int hook = tg_text_find(hooks, G_N_ELEMENTS(hooks), arguments.mode ?: "auto");

    if (hook < 0)
        return tg_fail(err, -EINVAL, "--mode: '%.60s' is not auto, xdp or tc", arguments.mode);
    if (tg_value_parse(TG_F_PORTS, port_list ?: "", &ports, err))
        return tg_fail(err, -EINVAL, "--port: %s", err->text);
    if (arguments.interfaces && ports.count == 0)
        return tg_fail(err, -EINVAL, "--interface needs --port: only the ports named are limited");
    if (!arguments.interfaces && ports.count)
        return tg_fail(err, -EINVAL, "--port needs --interface: without one nothing would be protected");
    *datapath = (struct tg_datapath_options){arguments.interfaces, ports.ports, ports.count, hook,
                                             .pin_dir = arguments.pin_dir ?: TG_DEFAULT_PIN_DIR};
    if (parse_size("max-tenants", arguments.max_tenants ?: DEFAULT_MAX_TENANTS, TG_TENANTS_MAX,
                   &datapath->max_tenants, err))
        return -EINVAL;
    return parse_size("max-flows", arguments.max_flows ?: DEFAULT_MAX_FLOWS, TG_DATAPATH_MAX_FLOWS,
                      &datapath->max_flows, err);
}

static const char *get_option_or_env(const char *text, const char *variable)
{
    text = text ?: g_getenv(variable);
    return text && *text ? text : NULL;
}

static int parse_fleet_options(struct tg_options *options, struct tg_error *err)
{
    options->fleet_uri = get_option_or_env(arguments.fleet, "TOLLGATE_FLEET");
    if (options->fleet_uri)
        options->host_name =
            get_option_or_env(arguments.host_name, "TOLLGATE_HOST_NAME") ?: g_get_host_name();
    else if (arguments.host_name)
        return tg_fail(err, -EINVAL, "--host-name needs --fleet");
    return 0;
}

/* A URI may contain a password, which must not appear in an error message or in ps. */
static void redact_secret(char *text)
{
    char *uri = strstr(text, "://") ?: strstr(text, "password=");

    if (uri)
        memset(uri, '*', strlen(uri));
}

static int read_arguments(char **argv, struct tg_error *err)
{
    g_autoptr(GOptionContext) context =
        g_option_context_new("- keep the tenants of an inference host within their limits");
    g_auto(GStrv) copy = g_strdupv(argv);
    g_autoptr(GError) error = NULL;

    for (char **argument = argv; *argument; argument++)
        redact_secret(*argument);
    g_option_context_add_main_entries(context, tg_option_entries, NULL);
    if (g_option_context_parse_strv(context, &copy, &error) && !copy[1])
        return 0;
    redact_secret(error ? error->message : copy[1]);
    return error ? tg_fail(err, -EINVAL, "%s (see --help)", error->message)
                 : tg_fail(err, -EINVAL, "unexpected argument '%.60s' (see --help)", copy[1]);
}

int tg_options_parse(char **argv, struct tg_options *options, struct tg_error *err)
{
    if (read_arguments(argv, err))
        return -EINVAL;

    /* tollctl opens the ledger by this path, from another working directory. */
    g_autofree char *state_dir = arguments.state_dir;

    arguments.state_dir = g_canonicalize_filename(state_dir ?: TG_DEFAULT_STATE_DIR, NULL);
    *options = (struct tg_options){
        .run_dir = arguments.run_dir ?: TG_DEFAULT_RUN_DIR,
        .show_version = arguments.version,
        .state_dir = arguments.state_dir,
        .policy_file = arguments.policy,
    };
    if (g_strcmp0(arguments.metrics, "off") != 0 &&
        tg_endpoint_parse(arguments.metrics ?: DEFAULT_METRICS, &options->metrics, err))
        return tg_fail(err, -EINVAL, "--metrics: %s", err->text);
    options->otlp_url = get_option_or_env(arguments.otlp, "TOLLGATE_OTLP");
    if (options->otlp_url && tg_http_check_url(options->otlp_url, err))
        return tg_fail(err, -EINVAL, "--otlp: %s", err->text);
    if (parse_datapath_options(&options->datapath, err) || parse_fleet_options(options, err))
        return -EINVAL;
    /* The default sizes a kernel table, so it does not limit an agent without a datapath. */
    options->max_tenants =
        arguments.interfaces || arguments.max_tenants ? options->datapath.max_tenants : TG_TENANTS_MAX;
    return 0;
}
