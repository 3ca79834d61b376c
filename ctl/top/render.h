/* Renders one frame of `tollctl top`: a summary, the models and the tenants. */
#pragma once

#include "ctl/top/table.h"

#define TG_TOP_FILTER_MAX 64

struct tg_top_view {
    int width, height; /* a height of 0 means unlimited, and omits the help line */
    enum tg_top_order order;
    char filter[TG_TOP_FILTER_MAX];
    bool editing_filter;
    int64_t first_row;      /* the first tenant shown; rendering clamps it */
    int page_size;          /* the number of tenants that fit; set by rendering */
    const char *last_error; /* why the last sample failed, or NULL */
};

/* `write_text` receives "\n" after each line. */
void tg_top_render(const struct tg_top_state *state, struct tg_top_view *view, tg_write_fn *write_text);
