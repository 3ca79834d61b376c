// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The TCP options that a SYN cookie preserves. */
#pragma once

#include "bpf/parse/packet.h"

#define TG_MAX_TCP_OPTIONS 12 /* including NOPs; later ones are ignored */
#define TG_NO_WSCALE 15

struct tg_tcp_options {
    __u8 bytes[48]; /* at most 40, and zeroes that make any read at an option's offset safe */
    __u32 tsval, tsecr;
    __u16 mss;
    __u8 wscale, has_sack, has_timestamps;
    __u8 offset;
    __u8 padding[2];
};

static __always_inline __u32 tg_read_be32(const __u8 *bytes)
{
    return bpf_ntohl(*(const __be32 *)bytes);
}

/* Parse `bytes` into the other fields. */
TG_GLOBAL_FUNC int tg_parse_tcp_options(struct tg_tcp_options *options)
{
    if (!options)
        return 0;
#pragma unroll
    for (int count = 0; count < TG_MAX_TCP_OPTIONS; count++) {
        __u64 offset = READ_ONCE(options->offset); /* in memory, so that the verifier merges the paths */

        barrier_var(offset);
        if (offset > 38)
            break;

        const __u8 *option = &options->bytes[offset];
        __u32 kind = option[0], length = kind == TCPOPT_NOP ? 1 : option[1];

        if (kind == TCPOPT_EOL || !length || length > 40)
            break;
        if (kind == TCPOPT_MSS)
            options->mss = option[2] << 8 | option[3];
        else if (kind == TCPOPT_WINDOW)
            options->wscale = MIN(option[2], TCP_MAX_WSCALE);
        else if (kind == TCPOPT_SACK_PERM)
            options->has_sack = true;
        else if (kind == TCPOPT_TIMESTAMP) {
            options->has_timestamps = true;
            options->tsval = tg_read_be32(option + 2);
            options->tsecr = tg_read_be32(option + 6);
        }
        WRITE_ONCE(options->offset, offset + length);
    }
    return 0;
}

/* Read the 20 bytes of options in place if they are in Linux's order: MSS, SACK, timestamps, window scale. */
static __always_inline bool tg_read_linux_syn_options(struct tg_tcp_options *options, struct xdp_md *ctx,
                                                      const struct tg_packet *packet)
{
    const __u8 *bytes = (__u8 *)(long)ctx->data + (packet->l4 & 0xff) + sizeof(struct tcp_header);

    barrier_var(bytes);
    if (packet->l4 > 0xff || bytes + 20 > (__u8 *)(long)ctx->data_end ||
        tg_read_be32(bytes) >> 16 != 0x0204 || tg_read_be32(bytes + 4) != 0x0402080a ||
        tg_read_be32(bytes + 16) >> 8 != 0x010303)
        return false;
    options->mss = tg_read_be32(bytes);
    options->tsval = tg_read_be32(bytes + 8);
    options->tsecr = tg_read_be32(bytes + 12);
    options->wscale = MIN(bytes[19], TCP_MAX_WSCALE);
    options->has_sack = options->has_timestamps = true;
    return true;
}

static __always_inline void tg_load_tcp_options(struct tg_tcp_options *options, void *ctx, enum tg_hook hook,
                                                const struct tg_packet *packet)
{
    __u64 size = packet->tcp_header_size - sizeof(struct tcp_header);

    if (hook == TG_XDP && size == 20 && tg_read_linux_syn_options(options, ctx, packet))
        return;
    *options = (struct tg_tcp_options){.wscale = TG_NO_WSCALE};
    barrier_var(size);
    if (size < 4)
        return;
    barrier_var(size);
    if (size <= 40 && !tg_load_bytes(ctx, hook, packet->l4 + sizeof(struct tcp_header), options->bytes, size))
        tg_parse_tcp_options(options);
}
