/* Finds out why a network driver refuses native XDP, and which setting to change. */
#pragma once

#include "lib/net/device.h"

#include <linux/ethtool.h>

/* The ethtool settings on which native XDP depends. Those that the driver does not report are 0. */
struct tg_driver_settings {
    char name[32];
    bool lro, hardware_gro;
    struct ethtool_channels channels;
};

struct tg_driver_settings tg_driver_get_settings(const struct tg_device *device);

/* The largest MTU with which the driver fits a frame in one XDP buffer, with 4 kB pages. */
uint32_t tg_driver_get_xdp_mtu(const struct tg_driver_settings *driver);

/* The commands that change each setting known to prevent native XDP, or NULL. The caller frees it. */
char *tg_driver_suggest_xdp_commands(const struct tg_device *device, const struct tg_driver_settings *driver);

/*
 * The driver's message for refusing `program_fd`, or NULL. A BPF link returns only an errno, so this repeats
 * the attempt over netlink. It leaves no program attached. The caller frees the result.
 */
char *tg_driver_get_xdp_error(const struct tg_device *device, int program_fd);

/* The last message about `interface` in the records that are readable from `kmsg_fd` (nonblocking), or NULL.
 */
char *tg_driver_read_kernel_log(int kmsg_fd, const char *interface);
