#include "gateway/meter/api.h"

#include <glib.h>
#include <string.h>

static bool has_suffix(const char *path, size_t length, const char *suffix)
{
    size_t suffix_length = strlen(suffix);

    return length >= suffix_length && memcmp(path + length - suffix_length, suffix, suffix_length) == 0;
}

enum tg_api tg_api_from_path(const char *path, size_t length)
{
    /* Without /v1, llama.cpp serves /completions and /embeddings in its own format, which has no usage. */
    static const char *const suffixes[] = {
        [TG_API_CHAT] = "/chat/completions",    [TG_API_COMPLETIONS] = "/v1/completions",
        [TG_API_EMBEDDINGS] = "/v1/embeddings", [TG_API_RESPONSES] = "/v1/responses",
        [TG_API_MESSAGES] = "/v1/messages",
    };

    for (size_t api = TG_API_CHAT; api < G_N_ELEMENTS(suffixes); api++)
        if (has_suffix(path, length, suffixes[api]))
            return api;
    return TG_API_NONE;
}

bool tg_api_is_free_path(const char *path, size_t length)
{
    static const char *const suffixes[] = {"/v1/models", "/health", "/healthz", "/ping"};
    static const char model_prefix[] = "/v1/models/";

    for (size_t i = 0; i < G_N_ELEMENTS(suffixes); i++)
        if (has_suffix(path, length, suffixes[i]))
            return true;
    return memmem(path, length, model_prefix, strlen(model_prefix)) != NULL;
}
