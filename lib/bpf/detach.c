#include "lib/bpf/detach.h"

#include "lib/base/fd.h"
#include "lib/bpf/hooks.h"
#include "lib/bpf/pins.h"

#include <bpf/libbpf.h>
#include <errno.h>
#include <net/if.h>

void tg_detach_hooks(const char *pin_dir, const char *interface)
{
    g_autofree char *link_dir = tg_pins_get_link_dir(pin_dir, interface);

    for (int point = 0; point < TG_HOOK_POINT_COUNT; point++)
        tg_hook_detach(link_dir, if_nametoindex(interface), point);
    tg_pin_remove(link_dir, "");
}

int tg_detach_programs_locked(const char *pin_dir, const char *interface, struct tg_error *err)
{
    g_auto(GStrv) attached = tg_pins_list_interfaces(pin_dir);
    guint count = 0;

    if (interface && !g_strv_contains((const char *const *)attached, interface))
        return tg_fail(err, -ENOENT, "%s: not attached with --pin-dir %s", interface, pin_dir);
    for (char **name = attached; *name; name++) {
        if (!interface || g_str_equal(*name, interface)) {
            tg_detach_hooks(pin_dir, *name);
            count++;
        }
    }
    if (count == g_strv_length(attached)) {
        tg_pin_remove(pin_dir, "links");
        tg_pin_remove(pin_dir, "next");
        tg_pin_remove(pin_dir, "maps");
        rmdir(pin_dir);
    }
    return count;
}

int tg_detach_programs(const char *pin_dir, const char *interface, struct tg_error *err)
{
    if (access(pin_dir, F_OK) && errno == ENOENT)
        return tg_detach_programs_locked(pin_dir, interface, err);

    TG_AUTO_CLOSE int lock_fd = tg_pins_lock(pin_dir, err);

    libbpf_set_print(NULL);
    return lock_fd < 0 ? lock_fd : tg_detach_programs_locked(pin_dir, interface, err);
}
