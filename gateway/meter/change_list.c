#include "gateway/meter/change_list.h"

#include <glib.h>
#include <string.h>

#define SEPARATOR ", "
#define ELLIPSIS "..."

static bool contains_name(const struct tg_change_list *list, const char *name, size_t length)
{
    for (const char *match = list->text; (match = strstr(match, name)); match++)
        if ((match == list->text || match[-1] == ' ') && (match[length] == ',' || !match[length]))
            return true;
    return false;
}

void tg_change_list_add(struct tg_change_list *list, const char *name, size_t length)
{
    char safe[TG_CHANGE_NAME_MAX + 1] = "?";

    length = MIN(length, TG_CHANGE_NAME_MAX);
    for (size_t i = 0; i < length; i++)
        safe[i] = g_ascii_isalnum(name[i]) || (name[i] && strchr("_-.", name[i])) ? name[i] : '?';
    if (list->length + sizeof(SEPARATOR SEPARATOR ELLIPSIS) + strlen(safe) > sizeof(list->text))
        g_strlcpy(safe, ELLIPSIS, sizeof(safe));
    if (!contains_name(list, safe, strlen(safe)))
        list->length =
            stpcpy(stpcpy(list->text + list->length, list->length ? SEPARATOR : ""), safe) - list->text;
}
