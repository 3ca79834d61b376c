#include "agent/telemetry/telemetry.h"

#include <event2/event.h>

#define TICK_MS 250

static void on_tick(evutil_socket_t, short, void *context)
{
    struct tg_telemetry *telemetry = context;
    struct tg_now now = tg_now();

    if (telemetry->timer_due)
        tg_histogram_add(&telemetry->loop_lag, &tg_time_bounds, MAX(now.mono - telemetry->timer_due, 0));
    telemetry->timer_due = now.mono + TICK_MS * TG_MILLISECOND;
    evtimer_add(telemetry->timer, &(struct timeval){.tv_usec = TICK_MS * 1000L});
    tg_call_metrics_expire_tasks(telemetry->calls, now.mono);
    if (telemetry->exporter)
        tg_otlp_exporter_tick(telemetry->exporter, now.mono);
}

struct tg_telemetry *tg_telemetry_new(struct event_base *loop, const struct tg_telemetry_sources *sources,
                                      const char *otlp_url, const char *host_name)
{
    struct tg_telemetry *telemetry = g_new0(struct tg_telemetry, 1);

    telemetry->sources = *sources;
    telemetry->calls = tg_call_metrics_new(sources->admission, sources->policy);
    if (otlp_url)
        telemetry->exporter =
            tg_otlp_exporter_new(loop, sources->admission, otlp_url, host_name ?: g_get_host_name());
    telemetry->timer = evtimer_new(loop, on_tick, telemetry);
    event_active(telemetry->timer, EV_TIMEOUT, 0);
    return telemetry;
}

void tg_telemetry_flush(struct tg_telemetry *telemetry)
{
    if (telemetry->exporter)
        tg_otlp_exporter_flush(telemetry->exporter);
}

void tg_telemetry_free(struct tg_telemetry *telemetry)
{
    event_free(telemetry->timer);
    g_clear_pointer(&telemetry->exporter, tg_otlp_exporter_free);
    tg_call_metrics_free(telemetry->calls);
    g_free(telemetry);
}
