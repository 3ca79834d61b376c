/*
 * Threads that the agent needs from start-up. On failure these functions log the cause and exit with 1, like
 * any other start-up error, where GLib would abort.
 */
#pragma once

#include <glib.h>

GThread *tg_thread_start(const char *name, GThreadFunc run, void *context);

/* Create a non-blocking eventfd, with which a thread wakes the event loop. */
int tg_eventfd_create(void);
