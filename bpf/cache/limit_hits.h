// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Counting limit hits, and sending a sample of them to the agent. */
#pragma once

#include "bpf/cache/cpu_cache.h"
#include "bpf/limit/token_bucket.h"

#define TG_EVENT_NS (TG_NS_PER_SECOND / 100) /* between samples, over all tenants */
#define TG_EVENT_BURST 20
#define TG_TENANT_EVENT_NS (TG_NS_PER_SECOND / 10) /* between samples of one tenant */
#define TG_TENANT_EVENT_BURST 10

TG_GLOBAL_FUNC int tg_emit_event(const struct tg_packet *packet, __u32 dimension, bool host_limit,
                                 bool observed)
{
    struct tg_shared_state *shared = tg_array_lookup(&state, 0);

    if (!packet || !shared)
        return 0;

    __u32 slot = tg_get_counted_slot(packet->slot);
    struct tg_limiter_state *limiter = tg_array_lookup(&accounts, TG_SLOT_LIMITER(slot));
    __u64 now_ns = tg_get_coarse_time();

    if (!limiter ||
        !tg_gcra_allow(&limiter->next_event_ns, now_ns, TG_TENANT_EVENT_NS, TG_TENANT_EVENT_BURST) ||
        !tg_gcra_allow(&shared->next_event_ns, now_ns, TG_EVENT_NS, TG_EVENT_BURST))
        return 0;

    struct tg_kernel_event event = {bpf_ktime_get_ns(), packet->tuple,   slot, dimension, host_limit,
                                    observed,           packet->protocol};

    if (bpf_ringbuf_output(&events, &event, sizeof(event), 0))
        TG_INCREMENT_COUNTER(events_lost);
    return 0;
}

/* Count a limit hit of `packet` in `counted`. Returns true if the limit is enforced. */
static __always_inline bool tg_record_limit_hit(struct tg_cpu_cache *counted, const struct tg_packet *packet,
                                                __u32 dimension)
{
    const struct tg_shared_state *shared = tg_array_lookup(&state, 0);
    bool observed = counted->flags & TG_CACHE_OBSERVE;

    tg_count_limit_hit(counted, dimension, packet->packet_count);
    /* Check the global sample rate first, to avoid a cache miss on each tenant's limiter. */
    if (shared &&
        tg_gcra_would_allow(shared->next_event_ns, tg_get_coarse_time(), TG_EVENT_NS, TG_EVENT_BURST))
        tg_emit_event(packet, dimension, tg_limiter_get_slot(counted->limiter) == TG_SLOT_HOST, observed);
    return !observed;
}
