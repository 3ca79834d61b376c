/* The response headers that the module adds, and the responses that it generates itself. */
#pragma once

#include "gateway/nginx/context.h"

/* Add the headers that describe an admitted call to the upstream's response. */
[[nodiscard]] ngx_int_t tg_response_add_grant_headers(struct tg_http_context *ctx);

/* Set the status and headers for `error`, and return the body. NULL if out of memory. */
ngx_buf_t *tg_response_prepare_error(struct tg_http_context *ctx, json_object *error);

/* These execute the TG_STEP_SEND_* steps, and return the code to finalize the request with. */
[[nodiscard]] ngx_int_t tg_response_send_error(struct tg_http_context *ctx);
[[nodiscard]] ngx_int_t tg_response_send_usage(struct tg_http_context *ctx);
[[nodiscard]] ngx_int_t tg_response_send_replay(struct tg_http_context *ctx);
