#include "lib/net/driver.h"

#include "lib/base/fd.h"
#include "lib/net/netlink.h"

#include <fcntl.h>
#include <glib.h>
#include <linux/if_link.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#define PAGE_BUFFER_MTU 3498
#define GVE_BUFFER_MTU 2032
#define MAX_FEATURES 256
#define MAX_LOG_RECORDS 1000

static bool run_ethtool(const struct tg_device *device, void *command)
{
    TG_AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq request = {.ifr_data = command};

    g_strlcpy(request.ifr_name, device->name, sizeof(request.ifr_name));
    return ioctl(fd, SIOCETHTOOL, &request) == 0;
}

/* Feature bits have no fixed numbers, so they are looked up by name. */
static void read_features(const struct tg_device *device, struct tg_driver_settings *driver)
{
    g_autofree struct ethtool_sset_info *sets = g_malloc0(sizeof(*sets) + sizeof(sets->data[0]));
    g_autofree struct ethtool_gstrings *names = g_malloc0(sizeof(*names) + MAX_FEATURES * ETH_GSTRING_LEN);
    g_autofree struct ethtool_gfeatures *features =
        g_malloc0(sizeof(*features) + MAX_FEATURES / 32 * sizeof(features->features[0]));

    *sets = (struct ethtool_sset_info){.cmd = ETHTOOL_GSSET_INFO, .sset_mask = 1 << ETH_SS_FEATURES};
    *names = (struct ethtool_gstrings){.cmd = ETHTOOL_GSTRINGS, .string_set = ETH_SS_FEATURES};
    *features = (struct ethtool_gfeatures){.cmd = ETHTOOL_GFEATURES, .size = MAX_FEATURES / 32};
    if (!run_ethtool(device, sets) || sets->data[0] > MAX_FEATURES || !run_ethtool(device, names) ||
        !run_ethtool(device, features))
        return;
    for (size_t i = 0; i < names->len; i++) {
        const char *name = (const char *)names->data + i * ETH_GSTRING_LEN;
        bool active = features->features[i / 32].active >> i % 32 & 1;

        driver->lro |= active && strncmp(name, "rx-lro", ETH_GSTRING_LEN) == 0;
        driver->hardware_gro |= active && strncmp(name, "rx-gro-hw", ETH_GSTRING_LEN) == 0;
    }
}

struct tg_driver_settings tg_driver_get_settings(const struct tg_device *device)
{
    struct ethtool_drvinfo info = {.cmd = ETHTOOL_GDRVINFO};
    struct tg_driver_settings driver = {.channels.cmd = ETHTOOL_GCHANNELS};

    g_strlcpy(driver.name, run_ethtool(device, &info) ? info.driver : "unknown", sizeof(driver.name));
    run_ethtool(device, &driver.channels);
    read_features(device, &driver);
    return driver;
}

uint32_t tg_driver_get_xdp_mtu(const struct tg_driver_settings *driver)
{
    return g_str_equal(driver->name, "gve") ? GVE_BUFFER_MTU : PAGE_BUFFER_MTU;
}

char *tg_driver_suggest_xdp_commands(const struct tg_device *device, const struct tg_driver_settings *driver)
{
    const struct ethtool_channels *channels = &driver->channels;
    uint32_t half_tx = channels->max_tx / 2, half_combined = channels->max_combined / 2;
    bool is_ena = g_str_equal(driver->name, "ena"), is_gve = g_str_equal(driver->name, "gve");
    g_autoptr(GPtrArray) commands = g_ptr_array_new_null_terminated(0, g_free, true);

    /* ENA and gVNIC take a transmit queue for XDP for each queue in use. */
    if (is_ena && half_combined && channels->combined_count > half_combined)
        g_ptr_array_add(commands, g_strdup_printf("ethtool -L %s combined %u", device->name, half_combined));
    if (is_gve && half_tx && (channels->tx_count > half_tx || channels->rx_count != channels->tx_count))
        g_ptr_array_add(commands,
                        g_strdup_printf("ethtool -L %s rx %u tx %u", device->name, half_tx, half_tx));
    if (driver->lro)
        g_ptr_array_add(commands, g_strdup_printf("ethtool -K %s lro off", device->name));
    if (driver->hardware_gro)
        g_ptr_array_add(commands, g_strdup_printf("ethtool -K %s rx-gro-hw off", device->name));
    /* Many other drivers have multi-buffer XDP, and accept any MTU. */
    if ((is_ena || is_gve) && device->mtu > tg_driver_get_xdp_mtu(driver))
        g_ptr_array_add(
            commands, g_strdup_printf("ip link set %s mtu %u", device->name, tg_driver_get_xdp_mtu(driver)));
    return commands->len ? g_strjoinv("; ", (char **)commands->pdata) : NULL;
}

/* Replace the native XDP program `expected_fd` with `program_fd`; -1 is no program. */
static int replace_xdp_program(uint32_t ifindex, int expected_fd, int program_fd, char **message)
{
    struct tg_netlink_request request;
    struct ifinfomsg *link = tg_netlink_init_request(&request, RTM_SETLINK, 0, sizeof(*link));
    struct nlmsghdr *header = tg_netlink_get_header(&request);
    struct nlattr *xdp = mnl_attr_nest_start(header, IFLA_XDP);

    link->ifi_index = ifindex;
    mnl_attr_put_u32(header, IFLA_XDP_FD, program_fd);
    mnl_attr_put_u32(header, IFLA_XDP_EXPECTED_FD, expected_fd);
    mnl_attr_put_u32(header, IFLA_XDP_FLAGS, XDP_FLAGS_DRV_MODE | XDP_FLAGS_REPLACE);
    mnl_attr_nest_end(header, xdp);
    return tg_netlink_send_command(NETLINK_ROUTE, &request, message);
}

/* A record is "PRIORITY,SEQUENCE,TIME,FLAGS;DRIVER BUS_ID INTERFACE: MESSAGE\n", and then its properties. */
char *tg_driver_read_kernel_log(int kmsg_fd, const char *interface)
{
    g_autofree char *prefix = g_strdup_printf(" %s: ", interface);
    char record[2048], *message = NULL;

    for (int i = 0; i < MAX_LOG_RECORDS; i++) {
        ssize_t size = read(kmsg_fd, record, sizeof(record) - 1);

        if (size <= 0)
            break;
        record[size] = '\0';
        record[strcspn(record, "\n")] = '\0';

        const char *match = strstr(record, prefix);

        if (match) {
            g_free(message);
            message = g_strdup(match + strlen(prefix));
        }
    }
    return message;
}

/* Some drivers, such as gve and mlx5, explain only in the kernel log, which may need CAP_SYSLOG to read. */
char *tg_driver_get_xdp_error(const struct tg_device *device, int program_fd)
{
    TG_AUTO_CLOSE int kmsg_fd = open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    bool has_log = kmsg_fd >= 0 && lseek(kmsg_fd, 0, SEEK_END) >= 0;
    char *message = NULL;

    if (replace_xdp_program(device->ifindex, -1, program_fd, &message) == 0) {
        replace_xdp_program(device->ifindex, program_fd, -1, &message);
        return message;
    }
    return message || !has_log ? message : tg_driver_read_kernel_log(kmsg_fd, device->name);
}
