/* A response's token counts: the server's where they cover the call, and otherwise an estimate. */
#pragma once

#include "gateway/meter/response_parser.h"

struct tg_token_usage {
    int64_t input, cached, output; /* `cached` is included in `input` */
    bool estimated;
};

/* The usage of the documents parsed so far. */
struct tg_token_usage tg_token_usage_compute(const struct tg_response_parser *parser);
