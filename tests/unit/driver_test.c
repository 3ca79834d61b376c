/* Explanations of refused XDP attachments, for drivers that the test machines do not have. */
#include "lib/net/driver.h"

#include <glib.h>
#include <setjmp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

static void assert_commands(uint32_t mtu, struct tg_driver_settings driver, const char *expected)
{
    g_autofree char *commands =
        tg_driver_suggest_xdp_commands(&(struct tg_device){.name = "eth0", .mtu = mtu}, &driver);

    assert_string_equal(commands ?: "", expected);
}

static void only_the_settings_that_prevent_xdp_are_suggested(void **)
{
    assert_commands(1500,
                    (struct tg_driver_settings){"ena", .channels = {.max_combined = 8, .combined_count = 8}},
                    "ethtool -L eth0 combined 4");
    assert_commands(9001,
                    (struct tg_driver_settings){"ena", .channels = {.max_combined = 8, .combined_count = 4}},
                    "ip link set eth0 mtu 3498");
    assert_commands(
        1500, (struct tg_driver_settings){"ena", .channels = {.max_combined = 1, .combined_count = 1}}, "");
    assert_commands(
        3000, (struct tg_driver_settings){"gve", .channels = {.max_tx = 4, .rx_count = 4, .tx_count = 4}},
        "ethtool -L eth0 rx 2 tx 2; ip link set eth0 mtu 2032");
    assert_commands(
        1460, (struct tg_driver_settings){"gve", .channels = {.max_tx = 4, .rx_count = 2, .tx_count = 2}},
        "");
    assert_commands(9000, (struct tg_driver_settings){"mlx5_core", .lro = true, .hardware_gro = true},
                    "ethtool -K eth0 lro off; ethtool -K eth0 rx-gro-hw off");
}

static void the_kernel_log_gives_the_last_message_about_the_interface(void **)
{
    static const char *const records[] = {
        "6,1,100,-;mlx5_core 0000:3b:00.0 eth0: Link up\n",
        "4,2,200,-;mlx5_core 0000:3b:00.0 eth0: disable LRO first\n SUBSYSTEM=pci\n",
        "6,3,300,-;mlx5_core 0000:3b:00.1 veth0: Link up\n DEVICE= eth0: x\n",
    };
    int fds[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, fds), 0);
    for (size_t i = 0; i < G_N_ELEMENTS(records); i++)
        assert_true(write(fds[1], records[i], strlen(records[i])) > 0);

    g_autofree char *message = tg_driver_read_kernel_log(fds[0], "eth0");

    assert_string_equal(message, "disable LRO first");
    assert_null(tg_driver_read_kernel_log(fds[0], "eth0"));
    close(fds[0]);
    close(fds[1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_settings_that_prevent_xdp_are_suggested),
        cmocka_unit_test(the_kernel_log_gives_the_last_message_about_the_interface),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
