#include "agent/metering/owners.h"

#include <event2/event.h>

struct tg_owners {
    struct event_base *loop;
    struct tg_admission *admission;
    struct tg_admission_timer *timer;
    GHashTable *by_name;
};

struct owner {
    struct tg_call_owner base;
    struct tg_owners *owners;
    char *name;
    int connection_count;
    struct event *timeout; /* pending while it has no connection */
};

static void free_owner(void *data)
{
    struct owner *owner = data;

    while (owner->base.calls.head)
        tg_call_set_owner(owner->base.calls.head->data, NULL);
    event_free(owner->timeout);
    g_free(owner->name);
    g_free(owner);
}

static void on_owner_timeout(evutil_socket_t, short, void *context)
{
    struct owner *owner = context;
    struct tg_owners *owners = owner->owners;
    struct tg_now now = tg_now();

    tg_admission_interrupt_calls(owners->admission, &owner->base, now);
    g_hash_table_remove(owners->by_name, owner->name);
    tg_admission_timer_rearm(owners->timer, now);
}

static struct owner *acquire_owner(struct tg_owners *owners, const char *name)
{
    struct owner *owner = g_hash_table_lookup(owners->by_name, name);

    if (!owner) {
        owner = g_new(struct owner, 1);
        *owner = (struct owner){.owners = owners,
                                .name = g_strdup(name),
                                .timeout = evtimer_new(owners->loop, on_owner_timeout, owner)};
        g_hash_table_insert(owners->by_name, owner->name, owner);
    }
    owner->connection_count++;
    evtimer_del(owner->timeout);
    return owner;
}

static void release_owner(struct owner *owner)
{
    if (--owner->connection_count)
        return;
    if (owner->base.calls.head)
        event_add(owner->timeout,
                  &(struct timeval){TG_OWNER_TIMEOUT_MS / 1000, TG_OWNER_TIMEOUT_MS % 1000 * 1000});
    else
        g_hash_table_remove(owner->owners->by_name, owner->name);
}

void tg_owners_bind(struct tg_owners *owners, struct tg_call_owner **owner, const char *name)
{
    struct owner *previous = (struct owner *)*owner;

    *owner = name ? &acquire_owner(owners, name)->base : NULL;
    if (previous)
        release_owner(previous);
}

struct tg_owners *tg_owners_new(struct event_base *loop, struct tg_admission *admission,
                                struct tg_admission_timer *timer)
{
    struct tg_owners owners = {loop, admission, timer,
                               g_hash_table_new_full(g_str_hash, g_str_equal, NULL, free_owner)};

    return g_memdup2(&owners, sizeof(owners));
}

void tg_owners_free(struct tg_owners *owners)
{
    g_hash_table_unref(owners->by_name);
    g_free(owners);
}
