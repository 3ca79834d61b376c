/* The HTTP server for /metrics. A response is rendered as it is read, in time slices too short to delay a
 * call. */
#pragma once

#include "agent/runtime/time_slicer.h"
#include "agent/telemetry/telemetry.h"

struct tg_metrics_server;

/* Listen on `address`. Call tg_metrics_server_start() before the event loop runs. */
[[nodiscard]] int tg_metrics_server_open(struct event_base *loop, const struct tg_endpoint *address,
                                         struct tg_metrics_server **server, struct tg_error *err);
void tg_metrics_server_start(struct tg_metrics_server *server, struct tg_telemetry *telemetry,
                             struct tg_time_slicer *time_slicer);
void tg_metrics_server_close(struct tg_metrics_server *server);
