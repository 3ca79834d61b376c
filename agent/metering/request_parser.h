/* Parses a control protocol request in one pass and in fixed memory. */
#pragma once

#include "agent/admission/request.h"

/* The strings point into `text`, apart from request.result, which points into the line. */
struct tg_parsed_request {
    struct tg_request request;
    const char *op, *api_key, *owner;
    bool proxied, forwarded, defer_commit, precheck;
    struct tg_endpoint client, server, peer; /* port 0 if absent */
    int64_t connection_id;                   /* 0 if absent */
    size_t text_used;
    char text[17 * (TG_ID_MAX + 1) + 3 * (TG_KEY_MAX + 1)];
};

/*
 * Returns false with a `refusal` that names the invalid field; the other fields are then still set. A NULL
 * `line` stands for one that was too long.
 */
bool tg_parse_request(const char *line, size_t length, struct tg_parsed_request *parsed,
                      struct tg_refusal *refusal);
