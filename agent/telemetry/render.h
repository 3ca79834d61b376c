/* Renders the /metrics response in small steps, so that the event loop is never blocked for long. */
#pragma once

#include "agent/telemetry/exposition.h"
#include "agent/telemetry/telemetry.h"

struct tg_renderer {
    struct tg_telemetry *telemetry;
    struct tg_exposition out; /* the caller drains out.text */
    int section, family;
    guint item;
    GPtrArray *models;
    struct tg_tenant_snapshot *tenants;
};

struct tg_renderer *tg_renderer_new(struct tg_telemetry *telemetry);
void tg_renderer_free(struct tg_renderer *renderer);

/* Render for a few microseconds, which may append no text. Returns false when the response is complete. */
bool tg_renderer_advance(struct tg_renderer *renderer);

/* The sections. Each renders one step, starting at renderer->family and ->item, and returns what comes next.
 */
enum tg_render_next {
    TG_RENDER_SAME_FAMILY,
    TG_RENDER_NEXT_FAMILY,
    TG_RENDER_NEXT_SECTION,
};

enum tg_render_next tg_render_agent(struct tg_renderer *renderer);
enum tg_render_next tg_render_models(struct tg_renderer *renderer);
enum tg_render_next tg_render_snapshot_tenants(struct tg_renderer *renderer);
enum tg_render_next tg_render_limit_hits(struct tg_renderer *renderer);
enum tg_render_next tg_render_tenants(struct tg_renderer *renderer);
void tg_tenant_snapshot_free(struct tg_tenant_snapshot *snapshot);
