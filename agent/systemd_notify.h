/* sd_notify() and the systemd watchdog. Under any other supervisor these do nothing. */
#pragma once

#include <event2/event.h>

/* Send READY=1. Returns the timer that pings the watchdog from `loop`, or NULL if the unit has none. */
struct event *tg_systemd_notify_ready(struct event_base *loop);

/* Send STOPPING=1, and free `watchdog`. */
void tg_systemd_notify_stopping(struct event *watchdog);
