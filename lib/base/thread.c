#include "lib/base/thread.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "lib/base/error.h"
#include "lib/base/log.h"

[[noreturn]] static void exit_with_error(const char *cause)
{
    tg_log(LOG_ERR, "cannot start a thread: %s", cause);
    _exit(1);
}

GThread *tg_thread_start(const char *name, GThreadFunc run, void *context)
{
    GError *error = NULL;
    GThread *thread = g_thread_try_new(name, run, context, &error);

    if (error)
        exit_with_error(error->message);
    return thread;
}

int tg_eventfd_create(void)
{
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    if (fd < 0)
        exit_with_error(g_strerror(errno));
    return fd;
}
