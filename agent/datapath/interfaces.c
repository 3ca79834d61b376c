#include "agent/datapath/interfaces.h"

#include "lib/base/fd.h"
#include "lib/base/log.h"
#include "lib/bpf/detach.h"
#include "lib/bpf/hooks.h"
#include "lib/bpf/pins.h"
#include "lib/net/driver.h"

#include <bpf/bpf.h>
#include <errno.h>
#include <event2/event.h>
#include <linux/rtnetlink.h>
#include <string.h>

#define MAX_INTERFACES 128
#define DEBOUNCE_US 10000 /* one refresh for a burst of netlink notifications */

struct interface {
    char *name, *link_dir;
    struct tg_device device; /* ifindex is 0 while it is missing */
    bool uses_xdp, attached, detached_by_operator;
    unsigned new_hook_mask; /* the hooks that the last attach_missing_hooks attached to */
    struct tg_error reason; /* why it does not use XDP */
};

struct tg_interfaces {
    const struct tg_bpf_object *bpf;
    char *pin_dir;
    enum tg_attach_mode mode;
    int traits_fd, netlink_fd;
    struct event *netlink_event, *debounce_timer;
    size_t count;
    struct interface items[MAX_INTERFACES];
    struct tg_interface_status status[MAX_INTERFACES];
};

/* A veth silently drops XDP_TX frames unless its peer has NAPI enabled. */
static bool needs_tc_transmit(const struct interface *interface)
{
    return g_str_equal(interface->device.kind, "veth");
}

/* The name of the program for the hook `point`, or NULL if that hook is not used. */
static const char *select_program(const struct interface *interface, enum tg_hook_point point)
{
    bool ethernet = interface->device.ethernet;

    if (point == TG_HOOK_EGRESS)
        return ethernet ? "tg_egress" : "tg_egress_ip";
    if (point == TG_HOOK_XDP)
        return interface->uses_xdp ? "tg_xdp" : NULL;
    if (interface->uses_xdp)
        return "tg_reflect";
    return ethernet ? "tg_ingress" : "tg_ingress_ip";
}

static int attach_program(const struct tg_interfaces *set, const struct interface *interface,
                          enum tg_hook_point point)
{
    return tg_hook_attach(interface->link_dir, interface->device.ifindex, point,
                          tg_bpf_get_program_fd(set->bpf, select_program(interface, point)));
}

static bool is_program_missing(const struct interface *interface, enum tg_hook_point point)
{
    return select_program(interface, point) &&
           !tg_hook_get_program_id(interface->link_dir, interface->device.ifindex, point);
}

static int attach_if_missing(const struct tg_interfaces *set, struct interface *interface,
                             enum tg_hook_point point)
{
    if (!is_program_missing(interface, point))
        return 0;

    int status = attach_program(set, interface, point);

    interface->new_hook_mask |= !status << point;
    return status;
}

/* Store in `interface->reason` why attaching to XDP failed with `status`, and which commands may fix it. */
static int explain_xdp_failure(const struct tg_interfaces *set, struct interface *interface, int status)
{
    const struct tg_device *device = &interface->device;

    if ((status == -EBUSY || status == -EEXIST) && device->xdp_program_id) {
        char name[BPF_OBJ_NAME_LEN];

        tg_program_get_name(device->xdp_program_id, name);
        return tg_fail(&interface->reason, status, "another program, %s (id %u), has the XDP hook", name,
                       device->xdp_program_id);
    }

    struct tg_driver_settings driver = tg_driver_get_settings(device);
    g_autofree char *message = tg_driver_get_xdp_error(device, tg_bpf_get_program_fd(set->bpf, "tg_xdp"));
    g_autofree char *commands = tg_driver_suggest_xdp_commands(device, &driver);

    return tg_fail(&interface->reason, status, "driver %s: %s%s%s%s", driver.name,
                   message ?: g_strerror(-status), message ? "" : " (see dmesg)",
                   commands ? "; to use XDP, run: " : "", commands ?: "");
}

/* Try native XDP. On failure, `interface->reason` has the cause. */
static int attach_xdp(const struct tg_interfaces *set, struct interface *interface)
{
    const struct tg_device *device = &interface->device;

    interface->reason.text[0] = '\0';
    interface->uses_xdp = set->mode != TG_ATTACH_TC && device->ethernet;
    if (!interface->uses_xdp)
        return tg_fail(&interface->reason, -ENOTSUP,
                       device->ethernet ? "--mode tc" : "it has no Ethernet header");

    int status = attach_if_missing(set, interface, TG_HOOK_XDP);

    interface->uses_xdp = !status;
    return status ? explain_xdp_failure(set, interface, status) : 0;
}

static int attach_tc(const struct tg_interfaces *set, struct interface *interface, enum tg_hook_point point,
                     struct tg_error *err)
{
    int status = attach_if_missing(set, interface, point);

    if (status == -EBUSY)
        return tg_fail(
            err, status,
            "%s: the TC hook is used by another agent, or by an `ingress` qdisc (replace it with clsact)",
            interface->name);
    return status ? tg_fail_errno(err, status, "%s: cannot attach to TC", interface->name) : 0;
}

static void write_traits(const struct tg_interfaces *set, const struct interface *interface)
{
    struct tg_interface_traits traits = {tg_device_is_paced(&interface->device),
                                         needs_tc_transmit(interface)};

    bpf_map_update_elem(set->traits_fd, &interface->device.ifindex, &traits, BPF_ANY);
    set->bpf->settings->any_reply_by_tc |= traits.reset_by_tc;
}

static int attach_missing_hooks(const struct tg_interfaces *set, struct interface *interface,
                                bool require_xdp, struct tg_error *err)
{
    interface->new_hook_mask = 0;
    write_traits(set, interface);

    /* Egress first, so that the SYN-ACK of every tracked SYN is seen. */
    int status = attach_tc(set, interface, TG_HOOK_EGRESS, err);

    if (status)
        return status;
    status = attach_xdp(set, interface);
    if (status && require_xdp)
        return tg_fail(err, status, "%s: native XDP refused (%s); --mode auto would use TC", interface->name,
                       interface->reason.text);
    return attach_tc(set, interface, TG_HOOK_INGRESS, err);
}

static void detach_new_hooks(const struct tg_interfaces *set, struct interface *interface)
{
    bool has_programs = false;

    for (int point = 0; point < TG_HOOK_POINT_COUNT; point++) {
        if (interface->new_hook_mask & 1 << point)
            tg_hook_detach(interface->link_dir, interface->device.ifindex, point);
        has_programs |= tg_hook_get_program_id(interface->link_dir, interface->device.ifindex, point) != 0;
    }
    if (!has_programs)
        tg_detach_hooks(set->pin_dir, interface->name);
}

static void set_attached(struct tg_interfaces *set, struct interface *interface, bool attached)
{
    const char *hook = interface->uses_xdp ? "xdp" : "tc";

    interface->attached = attached;
    set->status[interface - set->items] =
        (struct tg_interface_status){interface->name, attached ? hook : "none", interface->reason.text};
    if (!attached)
        tg_log(LOG_WARNING, "%s: not enforcing: %s", interface->name, interface->reason.text);
    else if (interface->uses_xdp)
        tg_log(LOG_INFO, "%s: using native XDP", interface->name);
    else
        tg_log(LOG_INFO, "%s: using TC, not native XDP (%s)", interface->name, interface->reason.text);
}

static int replace_programs(struct tg_interfaces *set, struct interface *interface, struct tg_error *err)
{
    for (int point = TG_HOOK_POINT_COUNT; point-- > 0;) {
        bool outdated = select_program(interface, point) && !(interface->new_hook_mask & 1 << point);
        int status = outdated ? attach_program(set, interface, point) : 0;

        if (status)
            return tg_fail_errno(err, status, "%s: cannot replace the attached program", interface->name);
    }
    for (int point = 0; point < TG_HOOK_POINT_COUNT; point++)
        if (!select_program(interface, point))
            tg_hook_detach(interface->link_dir, interface->device.ifindex, point);
    set_attached(set, interface, true);
    return 0;
}

/* Read the device again, and attach to it if a program is missing. */
static void refresh_interface(struct tg_interfaces *set, struct interface *interface)
{
    uint32_t old_ifindex = interface->device.ifindex;
    struct tg_error err;
    int status = tg_device_find_by_name(interface->name, &interface->device, &err);
    bool complete = !status && interface->attached;

    if (interface->device.ifindex != old_ifindex)
        bpf_map_delete_elem(set->traits_fd, &old_ifindex);
    for (int point = 0; complete && point < TG_HOOK_POINT_COUNT; point++)
        complete = !is_program_missing(interface, point);
    if (complete) {
        write_traits(set, interface);
        return;
    }
    /* After startup there is no caller to fail, so fall back to TC even under --mode xdp. */
    if (!status && !attach_missing_hooks(set, interface, false, &err) &&
        !replace_programs(set, interface, &err))
        return;
    interface->reason = err;
    if (interface->attached)
        set_attached(set, interface, false);
}

static void on_debounce_timer(int, short, void *context)
{
    struct tg_interfaces *set = context;

    for (size_t i = 0; i < set->count; i++)
        if (!set->items[i].detached_by_operator)
            refresh_interface(set, &set->items[i]);
}

static void on_netlink_notification(int fd, short, void *context)
{
    struct tg_interfaces *set = context;

    while (recv(fd, NULL, 0, MSG_DONTWAIT | MSG_TRUNC) >= 0)
        ;
    if (!evtimer_pending(set->debounce_timer, NULL))
        evtimer_add(set->debounce_timer, &(struct timeval){.tv_usec = DEBOUNCE_US});
}

static int subscribe_to_changes(struct tg_interfaces *set, struct event_base *loop, struct tg_error *err)
{
    struct sockaddr_nl groups = {.nl_family = AF_NETLINK, .nl_groups = RTMGRP_LINK | RTMGRP_TC};

    set->netlink_fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (set->netlink_fd < 0 || bind(set->netlink_fd, (struct sockaddr *)&groups, sizeof(groups)))
        return tg_fail_errno(err, -errno, "cannot subscribe to netlink link notifications");
    set->debounce_timer = evtimer_new(loop, on_debounce_timer, set);
    set->netlink_event = event_new(loop, set->netlink_fd, EV_READ | EV_PERSIST, on_netlink_notification, set);
    event_add(set->netlink_event, NULL);
    return 0;
}

static bool has_interface(const struct tg_interfaces *set, const char *name)
{
    for (size_t i = 0; i < set->count; i++)
        if (g_str_equal(set->items[i].name, name))
            return true;
    return false;
}

static int add_interface(struct tg_interfaces *set, const char *name, struct tg_error *err)
{
    struct tg_device device;
    int status = tg_device_find_by_name(name, &device, err);

    if (status || has_interface(set, device.name))
        return status;
    if (set->count == MAX_INTERFACES)
        return tg_fail(err, -E2BIG, "--interface %s: at most %d interfaces are supported", name,
                       MAX_INTERFACES);
    for (size_t i = 0; i < set->count; i++) {
        const struct tg_device *other = &set->items[i].device;

        if (tg_device_is_lower(other->ifindex, device.ifindex) ||
            tg_device_is_lower(device.ifindex, other->ifindex))
            return tg_fail(
                err, -EINVAL,
                "%s and %s are stacked, so packets would be charged twice: give --interface only one",
                other->name, name);
    }
    set->items[set->count++] = (struct interface){.name = g_strdup(device.name),
                                                  .link_dir = tg_pins_get_link_dir(set->pin_dir, device.name),
                                                  .device = device};
    return 0;
}

int tg_interfaces_new(const struct tg_bpf_object *bpf, const struct tg_datapath_options *options,
                      struct event_base *loop, struct tg_interfaces **result, struct tg_error *err)
{
    struct tg_interfaces *set = g_new0(struct tg_interfaces, 1);

    set->bpf = bpf;
    set->pin_dir = g_strdup(options->pin_dir);
    set->mode = options->attach_mode;
    set->traits_fd = -1;

    int status = subscribe_to_changes(set, loop, err);

    for (char *const *name = options->interfaces; !status && *name; name++)
        status = add_interface(set, *name, err);
    if (status)
        tg_interfaces_free(set);
    else
        *result = set;
    return status;
}

void tg_interfaces_free(struct tg_interfaces *set)
{
    for (size_t i = 0; i < set->count; i++) {
        g_free(set->items[i].name);
        g_free(set->items[i].link_dir);
    }
    g_clear_pointer(&set->netlink_event, event_free);
    g_clear_pointer(&set->debounce_timer, event_free);
    tg_close(&set->netlink_fd);
    g_free(set->pin_dir);
    g_free(set);
}

int tg_interfaces_attach_missing(struct tg_interfaces *set, struct tg_error *err)
{
    size_t attempted_count = 0;
    int status = 0;

    set->traits_fd = tg_bpf_get_map_fd(set->bpf, "interfaces");
    while (!status && attempted_count < set->count)
        status = attach_missing_hooks(set, &set->items[attempted_count++], set->mode == TG_ATTACH_XDP, err);
    for (size_t i = 0; status && i < attempted_count; i++)
        detach_new_hooks(set, &set->items[i]);
    return status;
}

static bool delete_unused_traits(const void *ifindex, const void *, void *context)
{
    struct tg_interfaces *set = context;

    for (size_t i = 0; i < set->count; i++)
        if (set->items[i].device.ifindex == *(const uint32_t *)ifindex)
            return true;
    bpf_map_delete_elem(set->traits_fd, ifindex);
    return true;
}

int tg_interfaces_replace_programs(struct tg_interfaces *set, struct tg_error *err)
{
    g_auto(GStrv) pinned_names = tg_pins_list_interfaces(set->pin_dir);

    for (size_t i = 0; i < set->count; i++) {
        int status = replace_programs(set, &set->items[i], err);

        if (status)
            return status;
    }
    for (char **name = pinned_names; *name; name++) {
        if (!has_interface(set, *name)) {
            tg_detach_hooks(set->pin_dir, *name);
            tg_log(LOG_INFO, "%s: detached, since no --interface names it", *name);
        }
    }
    tg_map_for_each(set->traits_fd, delete_unused_traits, set);
    return 0;
}

int tg_interfaces_detach(struct tg_interfaces *set, const char *name, struct tg_error *err)
{
    int status = tg_detach_programs_locked(set->pin_dir, name, err), detached_count = 0;

    if (status < 0)
        return status;
    for (size_t i = 0; i < set->count; i++) {
        struct interface *interface = &set->items[i];

        if (interface->detached_by_operator || (name && !g_str_equal(name, interface->name)))
            continue;
        interface->detached_by_operator = true;
        detached_count += interface->attached;
        bpf_map_delete_elem(set->traits_fd, &interface->device.ifindex);
        interface->reason = (struct tg_error){.text = "detached by the operator"};
        set_attached(set, interface, false);
    }
    return detached_count;
}

const struct tg_interface_status *tg_interfaces_get_status(const struct tg_interfaces *set, size_t *count)
{
    *count = set->count;
    return set->status;
}
