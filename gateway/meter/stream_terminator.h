/* Synthesizes the final events of a stream, as if it had reached its output limit. */
#pragma once

#include "gateway/meter/token_usage.h"

/* Whether the stream has started, and is not about to end by itself. */
bool tg_stream_can_terminate(const struct tg_response_parser *parser);

/* Append the events to `out`. The last has "tollgate":{"stopped":reason}; `reason` must need no escaping. */
void tg_stream_write_terminator(const struct tg_response_parser *parser, const char *reason, GString *out);
