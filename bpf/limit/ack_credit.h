// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* ACK credit keeps an admitted response flowing when its tenant's buckets are empty: each outbound segment
 * exempts some ACKs and small payloads. Egress writes only the credit, and ingress only the debit. */
#pragma once

#include "bpf/parse/packet.h"

#define TG_ACKS_PER_SEGMENT 2 /* its ACK and a window update */
#define TG_MAX_ACK_CREDIT 512
#define TG_BYTES_PER_REPLY_BYTE 4
#define TG_MAX_BYTE_CREDIT 1024
#define TG_SMALL_PAYLOAD 128 /* HTTP/2 window updates under TLS fit; an HTTP request with a key does not */
#define TG_SMALL_FRAME 320

static __always_inline __u16 tg_add_capped_credit(__u16 credit, __u16 debit, __u32 extra, __u32 max_count)
{
    __s32 balance = (__s16)(credit - debit);

    return debit + MIN(MAX(balance, 0) + extra, max_count);
}

static __always_inline void tg_add_ack_credit(struct tg_flow *flow, const struct tg_packet *packet)
{
    if (packet->payload_size || packet->flags & (TCP_SYN | TCP_FIN)) {
        flow->ack_credit = tg_add_capped_credit(
            flow->ack_credit, flow->ack_debit, packet->packet_count * TG_ACKS_PER_SEGMENT, TG_MAX_ACK_CREDIT);
        flow->byte_credit =
            tg_add_capped_credit(flow->byte_credit, flow->byte_debit,
                                 packet->payload_size / TG_BYTES_PER_REPLY_BYTE, TG_MAX_BYTE_CREDIT);
    } else if (flow->ack_credit == flow->ack_debit) {
        flow->ack_credit++; /* for the reply to a keepalive or window probe; does not accumulate */
    }
}

static __always_inline bool tg_is_small_ack(const struct tg_packet *packet)
{
    return tg_is_ack(packet) && packet->payload_size <= TG_SMALL_PAYLOAD &&
           packet->byte_count <= TG_SMALL_FRAME * packet->packet_count;
}

static __always_inline bool tg_debit_ack_credit(struct tg_flow *flow, const struct tg_packet *packet)
{
    if ((__s16)(flow->ack_credit - flow->ack_debit) < (__s32)packet->packet_count ||
        (__s16)(flow->byte_credit - flow->byte_debit) < (__s32)packet->payload_size)
        return false;
    flow->ack_debit += packet->packet_count;
    flow->byte_debit += packet->payload_size;
    return true;
}
