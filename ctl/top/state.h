/* The data of `tollctl top`: the last sample of each tenant and model, and the rates between samples. */
#pragma once

#include "ctl/context.h"
#include "lib/base/clock.h"

#define TG_TOP_HISTORY_LENGTH 60 /* samples */

/* A monotonic counter and its rate. */
struct tg_rate_counter {
    int64_t total;
    double rate;    /* per second, averaged over the last few samples */
    float *history; /* the rate at each sample, newest first; NULL while all are zero */
};

struct tg_top_drop {
    const char *limit; /* interned */
    struct tg_rate_counter counter;
};

/* A tenant, a model or the host. An unset limit is TG_UNSET. */
struct tg_top_row {
    char *name;
    int sample_count;  /* samples that included it */
    int64_t sample_id; /* the last such sample */
    int64_t in_flight, queued, slots, ceiling, call_ms, server_queue, quota, used, held, connections;
    double share;
    const char *server; /* interned; NULL with no metrics_url */
    struct tg_rate_counter calls, tokens, packets, refused, failed;
    GArray *drops; /* of struct tg_top_drop, fastest first; may be NULL */
    double drop_rate;
    double load; /* a tenant's fraction of all tokens plus its fraction of all drops */
};

enum tg_top_order {
    TG_TOP_BY_LOAD,
    TG_TOP_BY_TOKENS,
    TG_TOP_BY_CALLS,
    TG_TOP_BY_DROPS,
    TG_TOP_BY_QUOTA,
    TG_TOP_BY_NAME,
    TG_TOP_ORDER_COUNT,
};
extern const char *const tg_top_order_names[TG_TOP_ORDER_COUNT];

struct tg_top_state {
    GHashTable *tenants, *models; /* of struct tg_top_row, by name */
    struct tg_top_row host;
    double call_rate, token_rate, drop_rate; /* of all tenants */
    bool has_kernel, ledger_up;
    int64_t sample_id;
    tg_time sampled_at;
    double interval_s; /* between the last two samples */
};

void tg_top_state_init(struct tg_top_state *state);
void tg_top_state_clear(struct tg_top_state *state);

/* Request a sample from the agent and update the rates. */
int tg_top_state_sample(struct tg_top_state *state, struct tg_ctl_context *ctl);

/* The `rows` whose names contain `filter`, sorted by `order`. They are valid until the next sample. */
GPtrArray *tg_top_list_rows(GHashTable *rows, const char *filter, enum tg_top_order order);

/* The fraction of its quota that the tenant has used, or -1 if it has no quota. */
double tg_top_get_quota_fraction(const struct tg_top_row *row);
