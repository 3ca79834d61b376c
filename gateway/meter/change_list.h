/* The value of the Tollgate-Changed response header: the fields and headers that the gateway changed or
 * removed. */
#pragma once

#include <stddef.h>

#define TG_CHANGE_NAME_MAX 64

struct tg_change_list {
    size_t length;
    char text[512]; /* names separated by ", "; "..." stands for those that did not fit */
};

static inline void tg_change_list_reset(struct tg_change_list *list)
{
    list->length = 0;
    list->text[0] = '\0';
}

/* Append `name` unless it is listed already. It is truncated, and each byte that is not safe in a header
 * becomes '?'. */
void tg_change_list_add(struct tg_change_list *list, const char *name, size_t length);
