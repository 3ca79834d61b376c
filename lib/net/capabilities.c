#include "lib/net/capabilities.h"

#include "lib/base/log.h"

#include <errno.h>
#include <glib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic uint64_t dropped_mask; /* by any thread */

static uint64_t get_effective_mask(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};

    syscall(SYS_capget, &header, sets);
    return (uint64_t)sets[1].effective << 32 | sets[0].effective;
}

int tg_check_capabilities(struct tg_error *err)
{
    uint64_t mask = get_effective_mask() | dropped_mask;
    bool can_load =
        mask & TG_CAPABILITY(SYS_ADMIN) || (mask & TG_CAPABILITY(BPF) && mask & TG_CAPABILITY(PERFMON));

    if (can_load && mask & TG_CAPABILITY(NET_ADMIN))
        return 0;
    return tg_fail(err, -EPERM,
                   "no privilege to load and attach BPF programs: run as root, or with CAP_BPF, "
                   "CAP_PERFMON and CAP_NET_ADMIN");
}

void tg_restrict_capabilities(uint64_t keep_mask)
{
    uint64_t mask = get_effective_mask();
    uint32_t low = mask & keep_mask, high = (mask & keep_mask) >> 32;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {{low, low, 0}, {high, high, 0}};

    if (geteuid() == 0)
        return;
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || syscall(SYS_capset, &header, sets))
        tg_log(LOG_ERR, "cannot drop capabilities: %s", g_strerror(errno));
    dropped_mask |= mask & ~keep_mask;
}

void tg_drop_capabilities(void)
{
    tg_restrict_capabilities(TG_CAPABILITY(NET_ADMIN));
}
