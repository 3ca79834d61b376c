// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Classification: the slot of the longest prefix that contains the source, or else that of the port. */
#pragma once

#include "bpf/parse/packet.h"

/* Returns TG_SLOT_NONE for an unprotected port, and TG_SLOT_DEFAULT for one that no tenant has. */
static __always_inline __u32 tg_get_port_slot(__u16 port, __u32 epoch)
{
    const struct tg_port *entry = tg_array_lookup(&ports, port);

    return entry ? entry->slot[(epoch & TG_EPOCH_MATCH) >> 1] : TG_SLOT_NONE;
}

/* Returns the next table and slot of the entry for `address` in `table` (never both 0), or 0 on a miss. */
static __always_inline __u32 tg_lpm_lookup(const struct tg_length_table *table,
                                           const struct tg_address *address)
{
    __u64 hash = tg_lpm_hash_address(table, address);
    __u32 bucket = table->first_entry + tg_lpm_get_bucket(table, hash);

#pragma nounroll
    for (__u32 probe = 0; probe < TG_LPM_MAX_PROBES; probe++) {
        const __u64 *entry = tg_array_lookup(&prefixes, bucket + probe);

        if (!entry || !*entry)
            return 0;

        __u64 value = *entry ^ hash << TG_LPM_VALUE_BITS;

        if (likely(!(value >> TG_LPM_VALUE_BITS)))
            return value;
    }
    return 0;
}

/* One step of the search. `position` and the result are (next table << TG_SLOT_BITS | best slot). */
static __always_inline __u32 tg_lpm_step(const struct tg_kernel_settings *config, __u32 epoch,
                                         const struct tg_address *address, __u32 position)
{
    const struct tg_length_table *table =
        &config->length_tables[position >> TG_SLOT_BITS & 0xff][(epoch & TG_EPOCH_MATCH) >> 1];
    __u32 found = tg_lpm_lookup(table, address);

    return found ?: table->shorter << TG_SLOT_BITS | (position & TG_SLOT_MASK);
}

TG_GLOBAL_FUNC int tg_lpm_continue(__u64 high, __u64 low, __u32 epoch, __u32 position)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    if (!config)
        return TG_SLOT_NONE;
#pragma unroll /* the Linux 6.1 verifier rejects the loop form */
    for (int depth = 2; depth < TG_LPM_MAX_DEPTH; depth++)
        if (position >> TG_SLOT_BITS)
            position = tg_lpm_step(config, epoch, &(struct tg_address){{high, low}}, position);
    return position & TG_SLOT_MASK;
}

static __always_inline __u32 tg_classify_source(const struct tg_kernel_settings *config, __u32 epoch,
                                                const struct tg_address *address, bool ipv6, __u32 port_slot)
{
    __u32 slot = tg_lpm_step(config, epoch, address, (TG_LENGTH_TABLE_IPV4_ROOT + ipv6) << TG_SLOT_BITS);

    if (slot >> TG_SLOT_BITS)
        slot = tg_lpm_step(config, epoch, address, slot);
    if (unlikely(slot >> TG_SLOT_BITS))
        slot = tg_lpm_continue(address->half[0], address->half[1], epoch, slot);
    return likely(slot >= TG_SLOT_FIRST_TENANT) || (slot && port_slot == TG_SLOT_DEFAULT) ? slot : port_slot;
}

/* The same for a parsed packet, as a call. */
TG_GLOBAL_FUNC int tg_classify_packet(const struct tg_packet *packet)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    return packet && config
               ? tg_classify_source(config, packet->epoch, &packet->tuple.client, packet->ipv6, packet->slot)
               : TG_SLOT_NONE;
}

/* Classify a flow. Returns TG_SLOT_NONE if its port is not protected. */
TG_GLOBAL_FUNC int tg_classify_tuple(const struct tg_tuple *tuple)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    if (!tuple || !config)
        return TG_SLOT_NONE;

    __u32 epoch = READ_ONCE(config->epoch), slot = tg_get_port_slot(tuple->server_port, epoch);

    return slot ? tg_classify_source(config, epoch, &tuple->client, !tg_is_ipv4(&tuple->client), slot)
                : TG_SLOT_NONE;
}
