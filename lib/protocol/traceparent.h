/* The `traceparent` header of W3C Trace Context. */
#pragma once

#include <stdint.h>

/* In a valid header, the trace id is this many lowercase hex digits at this offset. */
#define TG_TRACEPARENT_TRACE_OFFSET 3
#define TG_TRACEPARENT_TRACE_LENGTH 32
#define TG_TRACEPARENT_LENGTH 55 /* without the fields that a later version may append */

/* All zeros if there was no header. */
struct tg_traceparent {
    uint8_t trace[16], span[8];
};

/* Returns false, leaving `*parent` unchanged, if `text` is NULL or malformed. */
bool tg_traceparent_parse(const char *text, struct tg_traceparent *parent);
