#include "lib/doctor/doctor.h"

#include "lib/base/fd.h"
#include "lib/bpf/hooks.h"
#include "lib/bpf/pins.h"
#include "lib/json/writer.h"
#include "lib/net/capabilities.h"
#include "lib/net/driver.h"
#include "lib/net/sockets.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sys/utsname.h>

enum level {
    OK,
    WARNING,
    FAILURE,
};

struct doctor {
    GPtrArray *findings;
    const char *pin_dir;
    const char *interface; /* being checked, or NULL */
};

/* `advice` is left out at level OK. */
[[gnu::format(printf, 5, 6)]] static void add_finding(struct doctor *doctor, enum level level,
                                                      const char *check, const char *advice,
                                                      const char *format, ...)
{
    static const char *const level_names[] = {[OK] = "ok", [WARNING] = "warning", [FAILURE] = "failure"};
    g_autofree char *label = doctor->interface ? g_strdup_printf("%s: %s", doctor->interface, check) : NULL;
    GString *row = g_string_new(NULL);
    char detail[512];
    va_list args;

    va_start(args, format);
    g_vsnprintf(detail, sizeof(detail), format, args);
    va_end(args);
    tg_json_string(row, "level", level_names[level]);
    tg_json_message(row, "check", label ?: check);
    tg_json_message(row, "detail", detail);
    tg_json_message(row, "advice", level == OK ? "" : advice);
    g_ptr_array_add(doctor->findings, g_string_free(row, false));
}

static void check_kernel(struct doctor *doctor)
{
    struct utsname system;

    uname(&system);

    bool supported = strverscmp(system.release, "6.1") >= 0, has_tcx = strverscmp(system.release, "6.6") >= 0;
    const char *tc_hook = has_tcx ? ", with tcx" : ", with clsact";

    add_finding(doctor, supported ? OK : FAILURE, "kernel", "upgrade to Linux 6.1 or later", "Linux %s%s",
                system.release, supported ? tc_hook : "");
}

static void check_syn_cookies(struct doctor *doctor)
{
    struct utsname system;
    const char *blocker = tg_find_syn_cookie_blocker();
    g_autofree char *advice =
        g_strdup_printf("for SYN cookies, which need no retransmission: sysctl -w %s=1", blocker ?: "");

    uname(&system);
    if (strverscmp(system.release, "6.9") < 0 || access("/sys/kernel/btf/vmlinux", F_OK))
        add_finding(doctor, OK, "syn_cookies", "",
                    "they need Linux 6.9 with BTF, so under a SYN flood clients are challenged");
    else if (g_strcmp0(blocker, TG_BLOCKER_CONNTRACK) == 0)
        add_finding(doctor, OK, "syn_cookies", "",
                    "conntrack is in use, so under a SYN flood clients are challenged");
    else if (blocker)
        add_finding(doctor, WARNING, "syn_cookies", advice,
                    "%s is off, so under a SYN flood every client is challenged", blocker);
    else
        add_finding(doctor, OK, "syn_cookies", "", "no sysctl prevents them");
}

/* Returns whether the pins are accessible. */
static bool check_access(struct doctor *doctor)
{
    struct tg_error err;
    bool privileged = !tg_check_capabilities(&err);
    int status = tg_pins_check_bpffs(doctor->pin_dir, &err);

    add_finding(doctor, privileged ? OK : FAILURE, "privileges",
                "run as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN",
                "this process %s load and attach programs", privileged ? "may" : "may not");
    if (status)
        add_finding(doctor, FAILURE, "bpffs",
                    status == -ENOTSUP ? "mount -t bpf bpf /sys/fs/bpf, or choose another --pin-dir"
                                       : "run as root",
                    "%s", err.text);
    else
        add_finding(doctor, OK, "bpffs", "", "%s is on a BPF file system", doctor->pin_dir);
    return privileged && !status;
}

static void check_driver(struct doctor *doctor, const struct tg_device *device, bool on_xdp, bool on_tc)
{
    struct tg_driver_settings driver = tg_driver_get_settings(device);
    g_autofree char *commands = tg_driver_suggest_xdp_commands(device, &driver);
    g_autofree char *advice =
        g_strconcat("limits hold under TC, but a drop costs more than under native XDP; ",
                    commands ? "for XDP, run: " : "`tollctl status` gives the reason", commands, NULL);
    uint32_t xdp_mtu = tg_driver_get_xdp_mtu(&driver);
    g_autofree char *mtu_advice =
        g_strdup_printf("a driver without multi-buffer XDP accepts at most %u", xdp_mtu);

    if (!device->ethernet)
        add_finding(doctor, OK, "driver", "", "%s, with no Ethernet header: TC only", driver.name);
    else if (on_xdp)
        add_finding(doctor, OK, "driver", "", "%s, limited by native XDP", driver.name);
    else
        add_finding(doctor, on_tc || commands ? WARNING : OK, "driver", advice, "%s%s", driver.name,
                    on_tc ? ", limited by TC" : "");
    add_finding(doctor, device->mtu > xdp_mtu && device->ethernet && !on_xdp ? WARNING : OK, "mtu",
                mtu_advice, "%u", device->mtu);
}

/* Report the program `id` on `hook` if it is another agent's, or else with `advice` unless that is NULL. */
static void check_program(struct doctor *doctor, uint32_t id, const char *hook, const char *advice)
{
    char name[BPF_OBJ_NAME_LEN];

    tg_program_get_name(id, name);
    if (g_str_has_prefix(name, "tg_"))
        add_finding(doctor, FAILURE, "programs",
                    "run `tollctl detach --pin-dir` with that directory, and restart the agent",
                    "%s (id %u) on %s is Tollgate's, from another --pin-dir, and enforces another policy",
                    name, id, hook);
    else if (advice)
        add_finding(doctor, WARNING, "programs", advice, "%s (id %u) runs before Tollgate on %s", name, id,
                    hook);
}

static void check_other_programs(struct doctor *doctor, const struct tg_device *device,
                                 const uint32_t own_ids[TG_HOOK_POINT_COUNT])
{
    guint finding_count = doctor->findings->len;

    if (device->xdp_program_id && device->xdp_program_id != own_ids[TG_HOOK_XDP])
        check_program(doctor, device->xdp_program_id, "XDP",
                      "TC is used, and sees only what that program passes. If it is Tollgate's, from another "
                      "--pin-dir, it enforces an old policy: run `tollctl detach` with that directory");
    for (int point = TG_HOOK_INGRESS; point <= TG_HOOK_EGRESS; point++) {
        uint32_t ids[TG_MAX_HOOK_PROGRAMS], count = tg_hook_list_programs(device->ifindex, point, ids);
        const char *advice = own_ids[point] ? "unless it returns TCX_NEXT, Tollgate misses packets: run "
                                              "`tollctl detach` and restart the agent"
                                            : NULL;

        for (uint32_t i = 0; i < count; i++) {
            if (ids[i] == own_ids[point])
                advice = NULL;
            else
                check_program(doctor, ids[i], point == TG_HOOK_INGRESS ? "TC ingress" : "TC egress", advice);
        }
    }
    if (doctor->findings->len == finding_count)
        add_finding(doctor, OK, "programs", "", "no other program runs before Tollgate");
}

static void check_interface(struct doctor *doctor, const char *name, bool pinned)
{
    g_autofree char *link_dir = tg_pins_get_link_dir(doctor->pin_dir, name);
    g_autofree char *fq_advice =
        g_strdup_printf("if you set egress_rate: tc qdisc replace dev %s root fq", name);
    uint32_t own_ids[TG_HOOK_POINT_COUNT];
    struct tg_device device;
    struct tg_error err;

    doctor->interface = name;
    if (tg_device_find_by_name(name, &device, &err)) {
        add_finding(doctor, FAILURE, "link", "check the name, and that this is the agent's network namespace",
                    "%s", err.text);
        return;
    }
    for (int point = 0; point < TG_HOOK_POINT_COUNT; point++)
        own_ids[point] = tg_hook_get_program_id(link_dir, device.ifindex, point);

    bool attached = own_ids[TG_HOOK_EGRESS] && (own_ids[TG_HOOK_XDP] || own_ids[TG_HOOK_INGRESS]);
    bool paced = tg_device_is_paced(&device);

    if (pinned && !attached)
        add_finding(doctor, FAILURE, "link", "start the agent, which attaches them again",
                    "the programs have been detached");
    else
        add_finding(doctor, device.up ? OK : WARNING, "link", "bring it up with `ip link set`", "%s, %s",
                    device.up ? "up" : "down", attached ? "attached" : "not attached");
    check_driver(doctor, &device, own_ids[TG_HOOK_XDP], own_ids[TG_HOOK_INGRESS]);
    add_finding(doctor, paced ? OK : WARNING, "qdisc", fq_advice,
                paced ? "fq, so egress_rate paces packets"
                      : "not fq, so egress_rate drops packets instead of pacing them");
    check_other_programs(doctor, &device, own_ids);
}

struct socket_scan {
    int ports_fd;
    uint32_t buffer_index;
    GArray *exposed_listeners; /* struct tg_endpoint: unprotected, and not on loopback */
    GHashTable *local_ports;   /* of connections within this machine */
};

static bool is_loopback(const struct in6_addr *address)
{
    return IN6_IS_ADDR_LOOPBACK(address) ||
           (IN6_IS_ADDR_V4MAPPED(address) && address->s6_addr[12] == IN_LOOPBACKNET);
}

static void scan_socket(const struct tg_socket *socket, void *context)
{
    struct socket_scan *scan = context;
    struct tg_port port = {};

    if (socket->state == TCP_LISTEN) {
        bpf_map_lookup_elem(scan->ports_fd, &(uint32_t){socket->local.port}, &port);
        if (!port.slot[scan->buffer_index] && !is_loopback(&socket->local.address))
            g_array_append_val(scan->exposed_listeners, socket->local);
    } else if (is_loopback(&socket->peer.address) ||
               IN6_ARE_ADDR_EQUAL(&socket->peer.address, &socket->local.address)) {
        g_hash_table_add(scan->local_ports, GUINT_TO_POINTER(socket->local.port));
        g_hash_table_add(scan->local_ports, GUINT_TO_POINTER(socket->peer.port));
    }
}

/* Whether `port` is the default of an inference server, or a local gateway is connected to it. */
static bool is_likely_backend(uint16_t port, GHashTable *local_ports)
{
    static const uint16_t default_ports[] = {8000, 8080, 8081, 11434, 30000};

    for (size_t i = 0; i < G_N_ELEMENTS(default_ports); i++)
        if (port == default_ports[i])
            return true;
    return port >= IPPORT_RESERVED && g_hash_table_contains(local_ports, GUINT_TO_POINTER(port));
}

static void check_backends(struct doctor *doctor)
{
    g_autofree char *maps_dir = g_build_filename(doctor->pin_dir, "maps", NULL);
    TG_AUTO_CLOSE int ports_fd = tg_pin_open(maps_dir, "ports"),
                      settings_fd = tg_pin_open(maps_dir, "settings");
    g_autoptr(GArray) listeners = g_array_new(false, false, sizeof(struct tg_endpoint));
    g_autoptr(GHashTable) local_ports = g_hash_table_new(NULL, NULL);
    struct tg_layout layout;
    struct tg_kernel_settings settings;
    guint finding_count = doctor->findings->len;
    char text[TG_ADDRESS_TEXT_SIZE];

    if (!tg_pins_read_layout(maps_dir, &layout) || layout.version != TG_LAYOUT_VERSION ||
        bpf_map_lookup_elem(settings_fd, &(uint32_t){0}, &settings))
        return;
    if (tg_sockets_for_each(
            ~0U, scan_socket,
            &(struct socket_scan){ports_fd, !!(settings.epoch & TG_EPOCH_MATCH), listeners, local_ports})) {
        add_finding(
            doctor, WARNING, "sockets",
            "load the module tcp_diag, or a connection that ends without a packet counts until idle_timeout",
            "the kernel does not list its sockets");
        return;
    }
    for (guint i = 0; i < listeners->len; i++) {
        const struct tg_endpoint *listener = &g_array_index(listeners, struct tg_endpoint, i);

        if (is_likely_backend(listener->port, local_ports))
            add_finding(
                doctor, WARNING, "backend",
                "if that is the inference server, bind it to 127.0.0.1 or close the port in the firewall",
                "%s is open to the network and not protected, so calls can bypass the gateway",
                tg_endpoint_format(listener, text));
    }
    if (doctor->findings->len == finding_count)
        add_finding(doctor, OK, "backend", "", "no likely backend listens on an unprotected port");
}

GPtrArray *tg_doctor_run_checks_json(const char *pin_dir, char *const *interfaces)
{
    struct doctor doctor = {g_ptr_array_new_with_free_func(g_free), pin_dir, NULL};
    g_auto(GStrv) attached = tg_pins_list_interfaces(pin_dir);

    libbpf_set_print(NULL);
    check_kernel(&doctor);
    if (check_access(&doctor) && !attached[0])
        add_finding(&doctor, WARNING, "attached",
                    "to limit packets, give tollgated --interface and --port (the service's are in "
                    "/etc/default/tollgate)",
                    "to no interface");
    if (attached[0])
        check_syn_cookies(&doctor);
    check_backends(&doctor);
    for (char **name = attached; *name; name++)
        check_interface(&doctor, *name, true);
    for (char *const *name = interfaces; name && *name; name++)
        if (!g_strv_contains((const char *const *)attached, *name))
            check_interface(&doctor, *name, false);
    return doctor.findings;
}

void tg_doctor_check_proxy(GPtrArray *findings, const struct tg_doctor_proxy *proxy)
{
    g_autoptr(GString) advice = g_string_new(NULL);
    char address[TG_ADDRESS_TEXT_SIZE];

    tg_prefix_format(&(struct tg_prefix){proxy->address, 128}, address);
    if (!proxy->trusted)
        g_string_append_printf(
            advice,
            "if it is your proxy, give nginx `set_real_ip_from %s; real_ip_header X-Forwarded-For;`; ",
            address);
    if (!proxy->declared)
        g_string_append_printf(advice, "add %s to the host's shared_sources; ", address);
    g_string_append(
        advice, "limit tenants with request_rate and max_in_flight, and each client's packets at the proxy");
    add_finding(
        &(struct doctor){.findings = findings}, proxy->trusted && proxy->declared ? OK : WARNING, "proxy",
        advice->str,
        "%d%% of recent calls came through a layer-7 proxy, last %s. Tenants' packet and connection limits "
        "do not "
        "apply to them; the host's limits, SYN flood protection and all limits on calls and tokens do",
        proxy->call_percent, address);
}

void tg_doctor_check_stale_programs(GPtrArray *findings, const char *pin_dir)
{
    g_auto(GStrv) attached = tg_pins_list_interfaces(pin_dir);

    for (char **name = attached; *name; name++)
        add_finding(
            &(struct doctor){findings, pin_dir, *name}, FAILURE, "stale",
            "run `tollctl detach`, or restart tollgated with --interface and --port",
            "the programs of a previous agent enforce an old policy, and this agent has no --interface");
}
