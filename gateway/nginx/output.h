/* Sends a session's output to the client, by way of its backlog while the client is behind. */
#pragma once

#include "gateway/nginx/context.h"

/* The body filter after this module's. */
extern ngx_http_output_body_filter_pt tg_next_body_filter;

/* Send the worker's output and truncate it. `last` ends the response. Returns as a body filter does. */
[[nodiscard]] ngx_int_t tg_output_send(struct tg_http_context *ctx, bool last);

/* Send as much of the earlier output as the client accepts. */
[[nodiscard]] ngx_int_t tg_output_flush(struct tg_http_context *ctx);

/* Close the upstream connection, and make nginx treat its response as complete. */
void tg_output_close_upstream(struct tg_http_context *ctx);
