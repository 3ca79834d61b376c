#include "agent/runtime/accept_backoff.h"

#include "lib/base/clock.h"
#include "lib/base/log.h"

#include <errno.h>
#include <glib.h>

static void resume_listener(evutil_socket_t, short, void *listener)
{
    evconnlistener_enable(listener);
}

static void pause_listener(struct evconnlistener *listener, void *)
{
    static tg_time next_log_at;
    int error_number = errno;

    if (tg_read_clock(CLOCK_MONOTONIC) >= next_log_at) {
        tg_log(LOG_WARNING, "cannot accept a connection: %s", g_strerror(error_number));
        next_log_at = tg_read_clock(CLOCK_MONOTONIC) + 60 * TG_SECOND;
    }
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_listener, listener,
                    &(struct timeval){.tv_usec = 100'000});
}

void tg_listener_enable_backoff(struct evconnlistener *listener)
{
    evconnlistener_set_error_cb(listener, pause_listener);
}
