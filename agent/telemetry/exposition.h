/* Writes the Prometheus text format. 10,000 tenants produce 100,000 lines, so samples avoid printf. */
#pragma once

#include "agent/telemetry/histogram.h"

#include <glib.h>

/* The output buffer, and the metric family being written. */
struct tg_exposition {
    GString *text;
    const char *name; /* without its prefix */
};

/* Start a family: a histogram if `bounds` is set, a counter if `name` ends in _total, otherwise a gauge. */
void tg_expose_family(struct tg_exposition *out, const char *name, const char *help,
                      const struct tg_histogram_bounds *bounds);

/* A NULL-terminated list of alternating label names and values. Values must have no control characters. */
#define TG_METRIC_LABELS(...) ((const char *const[]){__VA_ARGS__ __VA_OPT__(, ) NULL})

/* NAN writes nothing. */
void tg_expose_sample(struct tg_exposition *out, double value, const char *const *labels);
#define tg_expose(out, value, ...) tg_expose_sample(out, value, TG_METRIC_LABELS(__VA_ARGS__))

void tg_expose_histogram(struct tg_exposition *out, const struct tg_histogram *histogram,
                         const struct tg_histogram_bounds *bounds, const char *const *labels);
