/* Errors. A function that can fail returns 0 or -errno, and describes the failure in *err. */
#pragma once

struct tg_error {
    int code; /* -errno, as the function returned it */
    char text[512];
};

/* Store `code` and the formatted message in *err, and return `code`. An argument may be err->text. */
[[gnu::format(printf, 3, 4)]] int tg_fail(struct tg_error *err, int code, const char *format, ...);

/* Like tg_fail(), and append ": " and strerror(-code) to the message. */
[[gnu::format(printf, 3, 4)]] int tg_fail_errno(struct tg_error *err, int code, const char *format, ...);
