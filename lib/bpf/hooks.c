#include "lib/bpf/hooks.h"

#include "lib/base/fd.h"
#include "lib/bpf/pins.h"
#include "lib/net/device.h"
#include "lib/net/netlink.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <errno.h>
#include <linux/if_link.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <string.h>

/* Linux 6.6 added these; Debian 12's headers lack them. */
#define TCX_INGRESS 46
#define TCX_EGRESS 47
#define TCX_BEFORE (1U << 3)

#define FILTER_HANDLE 0x7467
#define FILTER_PRIORITY 1
#define QDISC_MARKER "own_clsact" /* an empty directory in link_dir, if Tollgate created the qdisc */

static const struct {
    const char *pin_name;
    int type;
    uint32_t flags;
} hook_points[TG_HOOK_POINT_COUNT] = {
    [TG_HOOK_XDP] = {"xdp", BPF_XDP, XDP_FLAGS_DRV_MODE},
    [TG_HOOK_INGRESS] = {"ingress", TCX_INGRESS, TCX_BEFORE},
    [TG_HOOK_EGRESS] = {"egress", TCX_EGRESS, TCX_BEFORE},
};

void tg_program_get_name(uint32_t id, char name[BPF_OBJ_NAME_LEN])
{
    TG_AUTO_CLOSE int fd = bpf_prog_get_fd_by_id(id);
    struct bpf_prog_info info = {.name = "name unknown"};

    if (fd >= 0)
        bpf_obj_get_info_by_fd(fd, &info, &(uint32_t){sizeof(info)});
    g_strlcpy(name, info.name, BPF_OBJ_NAME_LEN);
}

/* 0 unless the link is still attached to `ifindex`. The info of tcx and XDP links has it at the same offset.
 */
static uint32_t get_link_program_id(int link_fd, uint32_t ifindex)
{
    struct bpf_link_info info = {};

    if (link_fd < 0 || bpf_obj_get_info_by_fd(link_fd, &info, &(uint32_t){sizeof(info)}))
        return 0;
    return info.xdp.ifindex == ifindex ? info.prog_id : 0;
}

static struct bpf_tc_hook get_clsact_hook(uint32_t ifindex, enum tg_hook_point point)
{
    return (struct bpf_tc_hook){.sz = sizeof(struct bpf_tc_hook),
                                .ifindex = ifindex,
                                .attach_point = point == TG_HOOK_INGRESS ? BPF_TC_INGRESS : BPF_TC_EGRESS};
}

static uint32_t get_filter_program_id(uint32_t ifindex, enum tg_hook_point point)
{
    struct bpf_tc_hook hook = get_clsact_hook(ifindex, point);
    LIBBPF_OPTS(bpf_tc_opts, filter, .handle = FILTER_HANDLE, .priority = FILTER_PRIORITY);

    return point == TG_HOOK_XDP || !ifindex || bpf_tc_query(&hook, &filter) ? 0 : filter.prog_id;
}

static int attach_filter(const char *link_dir, uint32_t ifindex, enum tg_hook_point point, int program_fd)
{
    g_autofree char *marker_path = g_build_filename(link_dir, QDISC_MARKER, NULL);
    struct bpf_tc_hook hook = get_clsact_hook(ifindex, point);
    LIBBPF_OPTS(bpf_tc_opts, filter, .prog_fd = program_fd, .flags = BPF_TC_F_REPLACE,
                .handle = FILTER_HANDLE, .priority = FILTER_PRIORITY);

    /* Without `link_dir`, a filter with FILTER_HANDLE belongs to an agent with another pin directory. */
    if (tg_device_get_qdiscs(ifindex).has_ingress_qdisc ||
        (!g_file_test(link_dir, G_FILE_TEST_EXISTS) && get_filter_program_id(ifindex, point)))
        return -EBUSY;

    int status = bpf_tc_hook_create(&hook);

    if (status && status != -EEXIST)
        return status;
    if (g_mkdir_with_parents(status ? link_dir : marker_path, 0700))
        return -errno;
    return bpf_tc_attach(&hook, &filter);
}

static int count_filter(const struct nlmsghdr *message, void *count)
{
    (void)message;
    ++*(int *)count;
    return MNL_CB_OK;
}

static bool has_filters(uint32_t ifindex, uint32_t direction)
{
    struct tg_netlink_request request;
    struct tcmsg *filter = tg_netlink_init_request(&request, RTM_GETTFILTER, NLM_F_DUMP, sizeof(*filter));
    int count = 0;

    filter->tcm_ifindex = ifindex;
    filter->tcm_parent = TC_H_MAKE(TC_H_CLSACT, direction);
    return tg_netlink_send_request(NETLINK_ROUTE, &request, count_filter, &count) || count;
}

/* Also remove the qdisc, if Tollgate created it and it has no other filters. */
static void detach_filter(const char *link_dir, uint32_t ifindex, enum tg_hook_point point)
{
    g_autofree char *marker_path = g_build_filename(link_dir, QDISC_MARKER, NULL);
    struct bpf_tc_hook hook = get_clsact_hook(ifindex, point);
    LIBBPF_OPTS(bpf_tc_opts, filter, .handle = FILTER_HANDLE, .priority = FILTER_PRIORITY);

    if (bpf_tc_detach(&hook, &filter) || has_filters(ifindex, TC_H_MIN_INGRESS) ||
        has_filters(ifindex, TC_H_MIN_EGRESS) || rmdir(marker_path))
        return;
    hook.attach_point = BPF_TC_INGRESS | BPF_TC_EGRESS;
    bpf_tc_hook_destroy(&hook);
}

uint32_t tg_hook_get_program_id(const char *link_dir, uint32_t ifindex, enum tg_hook_point point)
{
    TG_AUTO_CLOSE int link_fd = tg_pin_open(link_dir, hook_points[point].pin_name);

    if (link_fd >= 0)
        return get_link_program_id(link_fd, ifindex);
    return g_file_test(link_dir, G_FILE_TEST_EXISTS) ? get_filter_program_id(ifindex, point) : 0;
}

uint32_t tg_hook_list_programs(uint32_t ifindex, enum tg_hook_point point, uint32_t ids[TG_MAX_HOOK_PROGRAMS])
{
    uint32_t count = TG_MAX_HOOK_PROGRAMS;

    return bpf_prog_query(ifindex, hook_points[point].type, 0, &(uint32_t){0}, ids, &count) ? 0 : count;
}

int tg_hook_attach(const char *link_dir, uint32_t ifindex, enum tg_hook_point point, int program_fd)
{
    TG_AUTO_CLOSE int old_link_fd = tg_pin_open(link_dir, hook_points[point].pin_name);

    if (get_link_program_id(old_link_fd, ifindex))
        return bpf_link_update(old_link_fd, program_fd, NULL);
    if (old_link_fd >= 0)
        tg_hook_detach(link_dir, 0, point);

    LIBBPF_OPTS(bpf_link_create_opts, options, .flags = hook_points[point].flags);
    TG_AUTO_CLOSE int link_fd = bpf_link_create(program_fd, ifindex, hook_points[point].type, &options);

    if (link_fd == -EINVAL && point != TG_HOOK_XDP)
        return attach_filter(link_dir, ifindex, point, program_fd);
    return link_fd < 0 ? link_fd : tg_pin_create(link_fd, link_dir, hook_points[point].pin_name);
}

void tg_hook_detach(const char *link_dir, uint32_t ifindex, enum tg_hook_point point)
{
    TG_AUTO_CLOSE int link_fd = tg_pin_open(link_dir, hook_points[point].pin_name);

    if (link_fd >= 0) {
        bpf_link_detach(link_fd); /* without waiting for its last reference to be closed */
        tg_pin_remove(link_dir, hook_points[point].pin_name);
    } else if (tg_hook_get_program_id(link_dir, ifindex, point)) {
        detach_filter(link_dir, ifindex, point);
    }
}
