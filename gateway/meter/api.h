/* The inference APIs that the meter can parse, and the paths that cost a server nothing. */
#pragma once

#include "include/tollgate/protocol.h"
#include "lib/base/number.h"

#include <stddef.h>
#include <stdint.h>

enum tg_api {
    TG_API_NONE,
    TG_API_CHAT,
    TG_API_COMPLETIONS,
    TG_API_EMBEDDINGS,
    TG_API_RESPONSES,
    TG_API_MESSAGES,
};

/* The API of the normalized `path`. Only its suffix is matched, so a server can be mounted under a prefix. */
enum tg_api tg_api_from_path(const char *path, size_t length);

/* Whether a GET of `path` lists models or checks health. */
bool tg_api_is_free_path(const char *path, size_t length);

/* Whether responses have a `choices` array, and streams report usage only with `include_usage`. */
static inline bool tg_api_has_choices(enum tg_api api)
{
    return api == TG_API_CHAT || api == TG_API_COMPLETIONS;
}

/* Whether the HTTP `status` blames the request, and not the server, its load or the gateway's credentials. */
static inline bool tg_api_is_rejection(int64_t status)
{
    return status / 100 == 4 && status != 401 && status != 408 && status != 429;
}
