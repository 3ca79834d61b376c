/* The definition of struct tg_datapath, for this directory and for tests. */
#pragma once

#include "agent/datapath/interfaces.h"
#include "agent/datapath/reconcile.h"
#include "agent/datapath/slots.h"

#define TG_BINDING_CACHE_SIZE 2048

/* A TG_KERNEL_BIND_FLOW request that was sent recently. */
struct tg_binding_cache_entry {
    struct tg_tuple tuple;
    uint32_t slot, epoch;
    int64_t connection_id;
    tg_time expires_at;
};

struct tg_datapath {
    int lock_fd; /* the locked pin directory */
    struct tg_bpf_object bpf;
    struct tg_slots *slots;
    struct tg_interfaces *interfaces;
    struct tg_reconciler *reconciler;

    struct event_base *loop;
    struct ring_buffer *sample_ring;
    struct event *sample_event;
    void (*sample_handler)(const struct tg_drop_sample *sample, void *context);
    void *sample_context;

    struct tg_binding_cache_entry binding_cache[TG_BINDING_CACHE_SIZE]; /* indexed by a hash of the client */
};
