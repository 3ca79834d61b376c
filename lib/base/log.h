/* The log, on stderr. Any thread may write to it. */
#pragma once

#include <syslog.h>

/*
 * Write one line. `level` is LOG_ERR (an operation failed), LOG_WARNING (degraded, but serving) or LOG_INFO,
 * and becomes the priority if stderr is the journal. Control characters become '?', so no input can forge a
 * line.
 */
[[gnu::format(printf, 2, 3)]] void tg_log(int level, const char *format, ...);
