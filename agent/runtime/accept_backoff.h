#pragma once

#include <event2/listener.h>

/* After accept() fails (usually with EMFILE), pause `listener` for 100 ms. libevent would otherwise spin. */
void tg_listener_enable_backoff(struct evconnlistener *listener);
