/*
 * One program on one hook of an interface. XDP and tcx attachments are links, pinned in `link_dir`. Before
 * Linux 6.6, which added tcx, a TC program is a clsact filter with a fixed handle and priority.
 */
#pragma once

#include <linux/bpf.h>
#include <stdint.h>

enum tg_hook_point {
    TG_HOOK_XDP,
    TG_HOOK_INGRESS,
    TG_HOOK_EGRESS,
    TG_HOOK_POINT_COUNT,
};

/* The id of Tollgate's program on the hook, or 0. */
uint32_t tg_hook_get_program_id(const char *link_dir, uint32_t ifindex, enum tg_hook_point point);

/* Attach `program_fd` before all other programs, or replace Tollgate's atomically. Returns 0 or -errno. */
[[nodiscard]] int tg_hook_attach(const char *link_dir, uint32_t ifindex, enum tg_hook_point point,
                                 int program_fd);

/* `ifindex` is 0 if the interface no longer exists. */
void tg_hook_detach(const char *link_dir, uint32_t ifindex, enum tg_hook_point point);

#define TG_MAX_HOOK_PROGRAMS 64

/* Store the ids of the programs on the tcx hook in the order that they run. Returns their count; 0 without
 * tcx. */
uint32_t tg_hook_list_programs(uint32_t ifindex, enum tg_hook_point point,
                               uint32_t ids[TG_MAX_HOOK_PROGRAMS]);

/* Without CAP_SYS_ADMIN, `name` becomes "name unknown". */
void tg_program_get_name(uint32_t id, char name[BPF_OBJ_NAME_LEN]);
