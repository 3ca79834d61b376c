/* Encodes a call as an OpenTelemetry span in OTLP/JSON. A span has names and counts, never a prompt, response
 * or key. */
#pragma once

#include "agent/admission/call_events.h"

#include <glib.h>

/* Whether `event` is the first to end its call: a charge, an enforced refusal or a cancellation. */
bool tg_event_ends_span(const struct tg_call_event *event);

/* Build a request body with one open, any number of writes, and one close. */
void tg_span_open_request(GString *out, const char *host_name);
void tg_span_write(GString *out, const struct tg_admission *admission, const struct tg_call_event *event);
void tg_span_close_request(GString *out);
