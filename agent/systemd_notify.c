#include "agent/systemd_notify.h"

#include <glib.h>
#include <systemd/sd-daemon.h>

#define PINGS_PER_TIMEOUT 4

static void ping_watchdog(evutil_socket_t, short, void *)
{
    sd_notify(false, "WATCHDOG=1");
}

struct event *tg_systemd_notify_ready(struct event_base *loop)
{
    uint64_t timeout_us;

    sd_notify(false, "READY=1");
    if (sd_watchdog_enabled(false, &timeout_us) <= 0)
        return NULL;

    struct event *watchdog = event_new(loop, -1, EV_PERSIST, ping_watchdog, NULL);
    uint64_t period_us = timeout_us / PINGS_PER_TIMEOUT;

    event_add(watchdog, &(struct timeval){period_us / G_USEC_PER_SEC, period_us % G_USEC_PER_SEC});
    return watchdog;
}

void tg_systemd_notify_stopping(struct event *watchdog)
{
    sd_notify(false, "STOPPING=1");
    g_clear_pointer(&watchdog, event_free);
}
