#include "lib/base/background.h"

#include "lib/base/clock.h"

#include <linux/sched.h>
#include <linux/sched/types.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

void tg_thread_lower_priority(int niceness)
{
    static _Thread_local bool done;
    /* From Linux 6.12 on, a waking thread preempts one with a longer time slice. Older kernels ignore it. */
    struct sched_attr attributes = {
        .size = sizeof(attributes),
        .sched_policy = SCHED_BATCH,
        .sched_nice = MIN(getpriority(PRIO_PROCESS, 0) + niceness, PRIO_MAX - 1),
        .sched_runtime = 100 * TG_MILLISECOND,
    };

    if (!done)
        syscall(SYS_sched_setattr, 0, &attributes, 0);
    done = true;
}
