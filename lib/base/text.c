#include "lib/base/text.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

bool tg_text_is_printable(const char *text, size_t length)
{
    const char *end = text + length;

    while (text < end && g_ascii_isprint(*text))
        text++;
    if (text < end && !g_utf8_validate_len(text, end - text, NULL))
        return false;
    for (; text < end; text = g_utf8_next_char(text))
        if (g_unichar_iscntrl(g_utf8_get_char(text)))
            return false;
    return true;
}

int tg_text_find(const char *const *names, int count, const char *name)
{
    for (int i = 0; name && i < count; i++)
        if (strcmp(names[i], name) == 0)
            return i;
    return -1;
}

int tg_text_get_edit_distance(const char *a, const char *b)
{
    int length = strlen(b);
    g_autofree int *row = g_new0(int, length + 1);

    for (int j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        int diagonal = row[0]++;

        for (int j = 1; j <= length; j++) {
            int replaced = diagonal + (*a != b[j - 1]);

            diagonal = row[j];
            row[j] = MIN(replaced, MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

char *tg_format_rfc3339(int64_t wall_ms, char text[TG_RFC3339_SIZE])
{
    time_t seconds = wall_ms / 1000;
    struct tm parts;
    size_t length = strftime(text, TG_RFC3339_SIZE, "%Y-%m-%dT%H:%M:%S", gmtime_r(&seconds, &parts));

    snprintf(text + length, TG_RFC3339_SIZE - length, ".%03dZ", (int)(wall_ms % 1000));
    return text;
}
