#include "agent/feedback/rate_scaler.h"

#include <event2/event.h>

#define SCALE_TTL                                                                                            \
    (10 * TG_SECOND) /* the kernel restores the configured rates if the agent stops refreshing */
#define TICK_US 100000
#define MIN_TENANTS_PER_TICK 500
#define MAX_TICKS_PER_CYCLE 50

struct tg_rate_scaler {
    struct tg_admission *admission;
    struct tg_datapath *datapath;
    GHashTable *scaled_accounts;
    GQueue refresh_queue; /* the same accounts, least recently refreshed first */
    struct event *timer;
};

static void write_scale(struct tg_rate_scaler *scaler, const struct tg_account *account,
                        const struct tg_rate_scale *scale)
{
    if (account->tenant)
        tg_datapath_scale_rates(scaler->datapath, account->name, scale->factor, scale->retry_storm,
                                SCALE_TTL);
}

static void on_tick(evutil_socket_t, short, void *context)
{
    struct tg_rate_scaler *scaler = context;
    guint length = scaler->refresh_queue.length;
    guint batch_size = MIN(length, MAX(MIN_TENANTS_PER_TICK, length / MAX_TICKS_PER_CYCLE));
    struct tg_now now = tg_now();

    for (guint i = 0; i < batch_size; i++) {
        struct tg_account *account = g_queue_pop_head(&scaler->refresh_queue);
        struct tg_rate_scale scale = tg_admission_get_rate_scale(scaler->admission, account, now);

        write_scale(scaler, account, &scale);
        if (scale.reason)
            g_queue_push_tail(&scaler->refresh_queue, account);
        else
            g_hash_table_remove(scaler->scaled_accounts, account);
    }
    if (scaler->refresh_queue.length == 0)
        event_del(scaler->timer);
}

struct tg_rate_scaler *tg_rate_scaler_new(struct event_base *loop, struct tg_admission *admission,
                                          struct tg_datapath *datapath)
{
    struct tg_rate_scaler *scaler = g_new(struct tg_rate_scaler, 1);

    *scaler = (struct tg_rate_scaler){admission, datapath, g_hash_table_new(NULL, NULL), G_QUEUE_INIT,
                                      event_new(loop, -1, EV_PERSIST, on_tick, scaler)};
    return scaler;
}

void tg_rate_scaler_free(struct tg_rate_scaler *scaler)
{
    event_free(scaler->timer);
    g_queue_clear(&scaler->refresh_queue);
    g_hash_table_unref(scaler->scaled_accounts);
    g_free(scaler);
}

void tg_rate_scaler_apply(struct tg_rate_scaler *scaler, struct tg_account *account,
                          const struct tg_rate_scale *scale)
{
    write_scale(scaler, account, scale);
    if (!scale->reason || !g_hash_table_add(scaler->scaled_accounts, account))
        return;
    if (scaler->refresh_queue.length == 0)
        event_add(scaler->timer, &(struct timeval){.tv_usec = TICK_US});
    g_queue_push_tail(&scaler->refresh_queue, account);
}

void tg_rate_scaler_recompute(struct tg_rate_scaler *scaler, const GPtrArray *tenants)
{
    struct tg_now now = tg_now();

    for (guint i = 0; i < tenants->len; i++) {
        const struct tg_policy_object *tenant = tenants->pdata[i];
        struct tg_account *account = tg_admission_find_account(scaler->admission, tenant->name);
        struct tg_rate_scale scale = tg_admission_get_rate_scale(scaler->admission, account, now);

        tg_rate_scaler_apply(scaler, account, &scale);
    }
}
