/* Compresses a response into text that the agent stores, so that a retry can be sent the same bytes. */
#pragma once

#include <glib.h>

#define TG_STORED_RESPONSE_MAX_BYTES (8 * 1024 * 1024) /* uncompressed; the text is at most TG_RESULT_MAX */

struct tg_stored_response;

/* NULL if out of memory. */
struct tg_stored_response *tg_stored_response_new(void);
void tg_stored_response_free(struct tg_stored_response *response);

/* Returns -E2BIG past either limit, after which `response` can only be freed. */
[[nodiscard]] int tg_stored_response_append(struct tg_stored_response *response, const void *data,
                                            size_t length);

/* The text, for g_free(), or NULL if it is too large. */
char *tg_stored_response_encode(struct tg_stored_response *response);

/* The bytes that were appended, or NULL if `text` is not a stored response. */
GString *tg_stored_response_decode(const char *text);
