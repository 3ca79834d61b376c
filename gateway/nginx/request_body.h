/*
 * Passes a request body to the session as it arrives, so that it never reaches a temporary file, and in
 * slices that do not delay other requests.
 */
#pragma once

#include "gateway/nginx/context.h"

/* Consume the buffers of `in`. Returns true if it held the last one. */
bool tg_request_body_consume(struct tg_http_context *ctx, ngx_chain_t *in);

/* Pass on a body that nginx has already read, for `client_body_early_read` or for another module. */
[[nodiscard]] ngx_int_t tg_request_body_import(struct tg_http_context *ctx);

/* Make the session's body, with its edits, the one that nginx sends upstream. */
[[nodiscard]] ngx_int_t tg_request_body_forward(struct tg_http_context *ctx);

/* Free the body. Call it only when nothing can send it any more. */
void tg_request_body_release(struct tg_http_context *ctx);
