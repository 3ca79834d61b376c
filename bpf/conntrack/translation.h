// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* NAT in another BPF program, such as Cilium's NodePort. Our egress program runs before that program restores
 * the server's address and port, so it learns the translation by matching a SYN-ACK with a recent SYN. */
#pragma once

#include "bpf/conntrack/flows.h"

static __always_inline __u64 tg_hash_client_syn(const struct tg_tuple *tuple, __u32 client_seq)
{
    return tg_hash_mix(tuple->client.half[0] ^ load_config.seeds[0],
                       (tuple->client.half[1] ^ load_config.seeds[1]) +
                           ((__u64)client_seq << 16 | tuple->client_port));
}

static __always_inline struct tg_server *tg_get_recent_syn(__u64 hash)
{
    return tg_array_lookup(&recent_syns, (hash >> 32) % TG_RECENT_SYN_TABLE_SIZE);
}

static __always_inline void tg_record_recent_syn(const struct tg_packet *syn)
{
    __u64 hash = tg_hash_client_syn(&syn->tuple, syn->seq);
    struct tg_server *entry = tg_get_recent_syn(hash);

    if (entry)
        *entry = (struct tg_server){syn->tuple.server, syn->tuple.server_port, hash};
}

/* Record that the server of `inner` appears on the wire as that of `wire`. */
TG_GLOBAL_FUNC int tg_add_translation(const struct tg_tuple *inner, const struct tg_tuple *wire)
{
    static const struct tg_translation empty;

    if (!inner || !wire)
        return 0;

    struct tg_tuple key = {.server = inner->server, .server_port = inner->server_port};
    struct tg_translation *translation = bpf_map_lookup_elem(&translations, &key);
    __u32 fingerprint = tg_hash_server(wire);

    if (!translation) {
        bpf_map_update_elem(&translations, &key, &empty, BPF_NOEXIST);
        translation = bpf_map_lookup_elem(&translations, &key);
    }
    if (!translation)
        return 0;
    tg_assign_bit(&nat_ports, inner->server_port, true);
#pragma unroll
    for (int way = 0; way < TG_TRANSLATION_WAYS; way++)
        if (translation->wire[way].fingerprint == fingerprint)
            return 0;
    translation->wire[translation->insert_count++ % TG_TRANSLATION_WAYS] =
        (struct tg_server){wire->server, wire->server_port, fingerprint};
    return 0;
}

/* If the untracked SYN-ACK `packet` answers the SYN of a flow that has no other answer, record that. */
TG_GLOBAL_FUNC int tg_learn_translation(const struct tg_packet *packet)
{
    if (!packet)
        return 0;

    __u64 hash = tg_hash_client_syn(&packet->tuple, packet->ack - 1);
    const struct tg_server *server = tg_get_recent_syn(hash);

    if (!server || server->fingerprint != (__u32)hash)
        return 0;

    struct tg_tuple wire = {packet->tuple.client, server->address, packet->tuple.client_port, server->port,
                            0};
    struct tg_flow *flow = bpf_map_lookup_elem(&flows, &wire);

    if (!flow || flow->has_syn_ack)
        return 0;
    flow->translated_server = tg_hash_server(&packet->tuple);
    tg_flow_apply_transition(flow, &wire,
                             &(struct tg_flow_transition){.from_phases = TG_HANDSHAKE_PHASES,
                                                          .keep_phase = true,
                                                          .set_flags = TG_FLOW_TRANSLATED});
    return tg_add_translation(&packet->tuple, &wire);
}

/* If the outbound `tuple` belongs to a translated flow, replace it with the flow's and return true. */
TG_GLOBAL_FUNC int tg_translate_tuple(struct tg_tuple *tuple)
{
    if (!tuple)
        return false;

    struct tg_tuple key = {.server = tuple->server, .server_port = tuple->server_port};
    const struct tg_translation *translation = bpf_map_lookup_elem(&translations, &key);

    if (!translation)
        return false;
    key = *tuple;
#pragma unroll
    for (int way = 0; way < TG_TRANSLATION_WAYS; way++) {
        key.server = translation->wire[way].address;
        key.server_port = translation->wire[way].port;

        const struct tg_flow *flow = key.server_port ? bpf_map_lookup_elem(&flows, &key) : NULL;

        if (flow && flow->state.flags & TG_FLOW_TRANSLATED &&
            flow->translated_server == (__u32)tg_hash_server(tuple)) {
            *tuple = key;
            return true;
        }
    }
    return false;
}
