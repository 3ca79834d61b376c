// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Fragment tracking: only the first fragment has the ports, so they are stored for the others. */
#pragma once

#include "bpf/parse/packet.h"

#define TG_REASSEMBLY_NS (60 * TG_NS_PER_SECOND) /* the longer of the IPv4 and IPv6 reassembly timeouts */

/* A first fragment stores its ports and is charged for the fragments received before it. Any other loads
 * the ports, or records its size if they are unknown. Returns whether `packet` has its ports. */
TG_GLOBAL_FUNC int tg_track_fragment(struct tg_packet *packet, __u64 id, bool first)
{
    if (!packet)
        return false;

    __u64 key = tg_hash_mix(
        tg_hash_mix(packet->tuple.client.half[0] ^ load_config.seeds[0], packet->tuple.client.half[1]) ^ id,
        tg_hash_mix(packet->tuple.server.half[0] ^ load_config.seeds[1], packet->tuple.server.half[1]));
    struct tg_datagram *datagram = tg_array_lookup(&datagrams, (key >> 32) % TG_DATAGRAM_TABLE_SIZE);
    __u32 now = bpf_jiffies64();

    if (!datagram)
        return false;
    if (datagram->key != key || now - datagram->seen_at > tg_ns_to_jiffies(TG_REASSEMBLY_NS))
        *datagram = (struct tg_datagram){.key = key};
    datagram->seen_at = now;

    if (first) {
        packet->packet_count += datagram->early_packet_count;
        packet->byte_count += datagram->early_byte_count;
        datagram->early_packet_count = datagram->early_byte_count = 0;
        datagram->client_port = packet->tuple.client_port;
        datagram->server_port = packet->tuple.server_port;
        datagram->protocol = packet->protocol;
        return true;
    }
    if (!datagram->protocol) {
        /* Bounded by the largest datagram, so that forged fragments cannot inflate a real one's charge. */
        if (datagram->early_byte_count < 2 * 65536) {
            datagram->early_packet_count++;
            datagram->early_byte_count += packet->byte_count;
        }
        return false;
    }
    packet->tuple.client_port = datagram->client_port;
    packet->tuple.server_port = datagram->server_port;
    packet->protocol = datagram->protocol;
    return true;
}
