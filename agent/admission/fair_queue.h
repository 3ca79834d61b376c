/* A model's weighted fair queue. Each tenant has a FIFO, and the one with the lowest virtual time goes
 * next. Virtual time advances by cost over weight, so tenants get tokens by weight whatever the size of
 * their calls. */
#pragma once

#include <glib.h>
#include <stdint.h>

struct tg_fair_queue {
    GHashTable *tenant_queues; /* by tenant */
    GSequence *order;          /* the non-empty tenant queues, next first */
    double virtual_time;       /* of the tenant dispatched last; a tenant that joins starts no lower */
    uint64_t last_sequence;
    int64_t length;
};

void tg_fair_queue_init(struct tg_fair_queue *queue);
void tg_fair_queue_clear(struct tg_fair_queue *queue);

/* `tenant` is an opaque key. The caller owns `link`, whose data is the call. */
void tg_fair_queue_push(struct tg_fair_queue *queue, const void *tenant, GList *link, bool at_front);
void tg_fair_queue_remove(struct tg_fair_queue *queue, const void *tenant, GList *link);

/* The next call, or NULL. */
void *tg_fair_queue_peek(const struct tg_fair_queue *queue);

/* The estimated position of `link`, from 1. */
int64_t tg_fair_queue_get_position(const struct tg_fair_queue *queue, const void *tenant, GList *link);

/* Advance the virtual time of `tenant`: for a dispatched call if `starting`, else as a correction. */
void tg_fair_queue_add_cost(struct tg_fair_queue *queue, const void *tenant, double virtual_cost,
                            bool starting);

/* Reset every tenant's virtual time to 0. Call only when no call is queued or running. */
void tg_fair_queue_reset(struct tg_fair_queue *queue);
