// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* TCP connection tracking. Client packets are untrusted: a FIN counts once the server acknowledges it, and
 * an RST only if the server must accept it. */
#pragma once

#include "bpf/conntrack/flows.h"
#include "bpf/limit/ack_credit.h"

#define TG_MAX_UNACKED_BYTES (1U << 20) /* the largest plausible seq of an RST beyond server_ack */
#define TG_MAX_WINDOW (1U << 25)

/* Stop counting `flow`. It stays in the table briefly, if there is capacity, in case the server continues. */
TG_GLOBAL_FUNC int tg_flow_reset(struct tg_flow *flow, const struct tg_tuple *tuple)
{
    if (!flow)
        return 0;

    bool keep = flow->has_server_ack && tg_has_transient_capacity(TG_KEEP_ENDED);

    flow->unverified_reset_at = flow->client_end = 0;
    if (flow->state.phase == TG_FLOW_OPEN) {
        flow->seen_at = bpf_jiffies64();
        tg_flow_set_phase(flow, tuple, TG_PHASE(OPEN), keep ? TG_FLOW_RESET : TG_FLOW_DELETED);
    } else {
        tg_flow_set_phase(flow, tuple, TG_PHASE(OPENING), keep ? TG_FLOW_HANDSHAKE_EXPIRED : TG_FLOW_DELETED);
    }
    return 0;
}

/* Whether `packet` is an RST with the exact next sequence number, which ends the connection (RFC 5961). */
static __always_inline bool tg_reset_is_exact(const struct tg_flow *flow, const struct tg_packet *packet)
{
    return packet->valid_reset && flow->has_server_ack &&
           tg_is_in_phase(flow->state, TG_PHASE(OPENING) | TG_PHASE(OPEN)) &&
           (packet->seq == flow->server_ack ||
            (flow->state.flags & TG_FLOW_CLIENT_FIN_ACKED && packet->seq + 1 == flow->server_ack));
}

/* Whether `packet` is near the server's receive window. A forged one that guessed the tuple rarely is. */
static __always_inline bool tg_is_in_window(const struct tg_flow *flow, const struct tg_packet *packet)
{
    return !flow->has_server_ack || !packet->flags ||
           packet->seq - flow->server_ack + TG_MAX_UNACKED_BYTES <= TG_MAX_WINDOW;
}

/* Track an inbound packet that has passed the limits. */
TG_GLOBAL_FUNC int tg_track_inbound(struct tg_flow *flow, const struct tg_packet *packet)
{
    if (!flow || !packet)
        return 0;
    if (tg_reset_is_exact(flow, packet))
        return tg_flow_reset(flow, &packet->tuple);
    if (flow->state.phase != TG_FLOW_OPEN)
        return 0;
    if (packet->flags & TCP_RST) {
        /* It may follow unacknowledged data. The server's next segment, or a timeout, decides. */
        if (packet->valid_reset && !flow->distrust_resets &&
            (!flow->has_server_ack || packet->seq - flow->server_ack <= TG_MAX_UNACKED_BYTES)) {
            flow->client_end = packet->seq;
            flow->unverified_reset_at = bpf_jiffies64() | 1;
        }
        return 0;
    }
    if (packet->flags & TCP_FIN && !flow->unverified_reset_at)
        flow->client_end = packet->seq + packet->payload_size + 1;
    if (packet->flags & TCP_ACK && flow->state.flags & TG_FLOW_SERVER_FIN && packet->ack == flow->server_next)
        tg_flow_set_flags(flow, &packet->tuple, TG_FLOW_SERVER_FIN_ACKED);
    return 0;
}

/* Track a SYN-ACK. On an open flow it means that the tuple is reused for a new connection. */
static __always_inline void tg_track_syn_ack(struct tg_flow *flow, const struct tg_packet *packet)
{
    struct tg_shared_state *shared = tg_array_lookup(&state, 0);

    if (shared && !shared->has_seen_syn_ack)
        shared->has_seen_syn_ack = true;
    flow->server_next = packet->seq + 1;
    flow->has_syn_ack = true;
    if (tg_is_in_phase(flow->state, TG_HANDSHAKE_PHASES))
        return;
    flow->opened_at = flow->seen_at = bpf_jiffies64();
    flow->unverified_reset_at = flow->client_end = flow->distrust_resets = flow->syn_budget = 0;
    tg_flow_apply_transition(flow, &packet->tuple,
                             &(struct tg_flow_transition){.from_phases = TG_PHASE(OPEN) | TG_PHASE(RESET),
                                                          .to_phase = TG_FLOW_OPENING,
                                                          .clear_flags = 0xff & ~TG_FLOW_TRANSLATED,
                                                          .reassign = flow->state.flags & TG_FLOW_BOUND,
                                                          .limiter = TG_SLOT_LIMITER(TG_SLOT_DEFAULT)});
}

/* Track any other outbound segment, which proves the socket exists. `advanced`: it acknowledges new data. */
static __always_inline void tg_track_segment(struct tg_flow *flow, const struct tg_packet *packet,
                                             bool advanced)
{
    if (flow->unverified_reset_at) {
        /* This acknowledges the data before the client's RST, which the server processes next. */
        if (packet->ack == flow->client_end) {
            tg_flow_reset(flow, &packet->tuple);
            return;
        }
        if (!advanced)
            tg_flow_distrust_resets(flow);
    }
    /* During a handshake, a pure ACK may come from the previous connection with this tuple. */
    if (flow->state.phase != TG_FLOW_OPEN &&
        (packet->payload_size || packet->flags & TCP_FIN || flow->state.phase == TG_FLOW_RESET))
        tg_flow_set_phase(flow, &packet->tuple, TG_ALL_PHASES, TG_FLOW_OPEN);
    if (flow->state.phase != TG_FLOW_OPEN)
        return;
    flow->seen_at = bpf_jiffies64();

    __u8 flags = flow->client_end && packet->ack == flow->client_end ? TG_FLOW_CLIENT_FIN_ACKED : 0;

    if (packet->flags & TCP_FIN) {
        flow->server_next = packet->seq + packet->payload_size + 1;
        flags |= TG_FLOW_SERVER_FIN;
    }
    if (flags & ~flow->state.flags)
        tg_flow_set_flags(flow, &packet->tuple, flags);
}

static __always_inline void tg_record_server_ack(struct tg_flow *flow, const struct tg_packet *packet)
{
    flow->server_ack = packet->ack;
    flow->has_server_ack = true;
    tg_add_ack_credit(flow, packet);
}

static __always_inline bool tg_is_plain_ack(const struct tg_packet *packet)
{
    return (packet->flags & (TCP_ACK | TCP_SYN | TCP_FIN | TCP_RST)) == TCP_ACK;
}

/* Adopt the connection of an untracked outbound segment. Only data proves that it is open. */
TG_GLOBAL_FUNC int tg_adopt_outbound(const struct tg_packet *packet)
{
    struct tg_flow found = {.state.phase = TG_FLOW_OPEN};

    if (!packet)
        return 0;
    found.state.limiter = tg_get_flow_limiter(packet->slot, &packet->tuple.client);
    tg_record_server_ack(&found, packet);
    return tg_flow_adopt(&packet->tuple, &found);
}

/* Track an outbound packet that may change the state of `flow`. */
TG_GLOBAL_FUNC int tg_track_change(struct tg_flow *flow, const struct tg_packet *packet)
{
    if (!flow || !packet)
        return 0;
    if (packet->flags & TCP_RST)
        return tg_flow_reset(flow, &packet->tuple);
    if (!(packet->flags & TCP_ACK))
        return 0;

    bool advanced = flow->has_server_ack && (__s32)(packet->ack - flow->server_ack) > 0;

    tg_record_server_ack(flow, packet); /* first, because a transition may delete the flow */
    if (packet->flags & TCP_SYN)
        tg_track_syn_ack(flow, packet);
    else
        tg_track_segment(flow, packet, advanced);
    return 0;
}

static __always_inline void tg_track_outbound(struct tg_flow *flow, const struct tg_packet *packet)
{
    if (!flow) {
        if (packet->payload_size && tg_is_plain_ack(packet))
            tg_adopt_outbound(packet);
    } else if (likely(tg_is_plain_ack(packet) && flow->state.phase == TG_FLOW_OPEN &&
                      !flow->unverified_reset_at && !flow->client_end)) {
        flow->seen_at = bpf_jiffies64();
        tg_record_server_ack(flow, packet);
    } else {
        tg_track_change(flow, packet);
    }
}
