#include "lib/base/error.h"

#include <glib.h>
#include <stdarg.h>
#include <stdio.h>

int tg_fail(struct tg_error *err, int code, const char *format, ...)
{
    struct tg_error next = {.code = code};
    va_list args;

    va_start(args, format);
    vsnprintf(next.text, sizeof(next.text), format, args);
    va_end(args);
    *err = next;
    return code;
}

int tg_fail_errno(struct tg_error *err, int code, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    g_autofree char *message = g_strdup_vprintf(format, args);
    va_end(args);
    return tg_fail(err, code, "%s: %s", message, g_strerror(-code));
}
