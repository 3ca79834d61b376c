// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The Internet checksum. */
#pragma once

#include "bpf/parse/packet.h"

/* Add `size` bytes, a multiple of four, to a ones' complement sum. */
static __always_inline __u64 tg_csum_add(__u64 sum, const void *data, __u32 size)
{
    for (__u32 word = 0; word < size / 4; word++)
        sum += ((const __u32 *)data)[word];
    return sum;
}

static __always_inline __u16 tg_csum_fold(__u64 sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

/* The IPv4-mapped prefix adds nothing to a ones' complement sum, so this serves both families. */
static __always_inline __u16 tg_csum_pseudo_header(const struct tg_packet *packet, __u32 length)
{
    return tg_csum_fold(tg_csum_add(bpf_htons(IPPROTO_TCP) + bpf_htons(length), &packet->tuple,
                                    2 * sizeof(struct tg_address)));
}
