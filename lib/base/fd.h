/* File descriptors that close themselves at the end of their scope. */
#pragma once

#include <unistd.h>

static inline void tg_close(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

#define TG_AUTO_CLOSE __attribute__((cleanup(tg_close)))

/* Move ownership out of a TG_AUTO_CLOSE variable: return *fd and set it to -1. */
static inline int tg_take_fd(int *fd)
{
    int taken = *fd;

    *fd = -1;
    return taken;
}
