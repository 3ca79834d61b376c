#include "agent/telemetry/render.h"

static enum tg_render_next (*const sections[])(struct tg_renderer *renderer) = {
    tg_render_agent, tg_render_models, tg_render_snapshot_tenants, tg_render_limit_hits, tg_render_tenants,
};

struct tg_renderer *tg_renderer_new(struct tg_telemetry *telemetry)
{
    struct tg_renderer *renderer = g_new0(struct tg_renderer, 1);

    renderer->telemetry = telemetry;
    renderer->out.text = g_string_new(NULL);
    renderer->models = tg_policy_list(telemetry->sources.policy, TG_MODEL);
    return renderer;
}

void tg_renderer_free(struct tg_renderer *renderer)
{
    g_clear_pointer(&renderer->tenants, tg_tenant_snapshot_free);
    g_ptr_array_unref(renderer->models);
    g_string_free(renderer->out.text, true);
    g_free(renderer);
}

bool tg_renderer_advance(struct tg_renderer *renderer)
{
    enum tg_render_next next = sections[renderer->section](renderer);

    if (next != TG_RENDER_SAME_FAMILY) {
        renderer->item = 0;
        renderer->family = next == TG_RENDER_NEXT_FAMILY ? renderer->family + 1 : 0;
        renderer->section += next == TG_RENDER_NEXT_SECTION;
    }
    return renderer->section < (int)G_N_ELEMENTS(sections);
}
