// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The program entry points. Each connects the parser and the limit checks to one hook. */
#include "bpf/control.h"
#include "bpf/parse/parse_slow.h"
#include "bpf/path/egress.h"
#include "bpf/path/fast_path.h"
#include "bpf/path/slow_path.h"
#include "bpf/path/syn_path.h"
#include "bpf/path/tcp_reset.h"

char program_license[] SEC("license") = "Dual BSD/GPL";

/* XDP hands a frame to tg_reflect by setting the group bit of its source MAC, which no valid frame has. For a
 * reply, it also writes TG_REPLY_REQUEST + the verdict to the TCP urgent pointer. XDP metadata is not
 * available with every driver and kernel. */
#define TG_HANDOFF_MARK 1
#define TG_REPLY_REQUEST 0x7400

/* Per-CPU memory of the slow path. On the stack it would exceed the 512-byte limit. */
struct tg_scratch {
    struct tg_packet packet;
    struct tg_socket_request socket_request;
};

TG_MAP(PERCPU_ARRAY, __u32, struct tg_scratch, 1, 0) scratch SEC(".maps");

/* The verdict on a frame that the fast path could not decide. Leaves its packet in `scratch`. */
static __always_inline enum tg_verdict tg_run_slow_path(void *ctx, enum tg_hook hook, __u32 parse_flags,
                                                        long fast_result)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);
    struct tg_packet *packet = tg_array_lookup(&scratch, 0);
    __u32 slot = fast_result >> TG_RESULT_SLOT_SHIFT & TG_SLOT_MASK;

    if (!config || !packet)
        return TG_PASS;
    *packet =
        (struct tg_packet){.epoch = slot ? fast_result >> TG_RESULT_EPOCH_SHIFT : READ_ONCE(config->epoch)};

    enum tg_parse_result result = tg_parse_frame(packet, ctx, hook, parse_flags);

    if (result != TG_PARSED)
        return unlikely(result == TG_MALFORMED) ? tg_check_malformed() : TG_PASS;
    packet->slot = slot ?: (__u32)tg_classify_packet(packet);
    if (tg_is_syn(packet))
        return tg_check_syn(packet, config);

    __u64 hash = tg_hash_tuple(&packet->tuple);
    struct tg_flow *flow =
        packet->protocol == IPPROTO_TCP ? tg_flow_find_filtered(&packet->tuple, hash) : NULL;

    if (unlikely(packet->flags & TCP_RST) && flow)
        packet->valid_reset =
            hook == TG_XDP ? tg_xdp_reset_is_valid(ctx, packet) : tg_tc_reset_is_valid(ctx, packet);
    return tg_check_segment(packet, flow, hash, config, slot);
}

static __always_inline enum tg_verdict tg_process_ingress(void *ctx, enum tg_hook hook, __u32 parse_flags)
{
    long result = tg_run_fast_path(ctx, hook, parse_flags);

    return likely(result == TG_PASS || result == TG_DROP) ? result
                                                          : tg_run_slow_path(ctx, hook, parse_flags, result);
}

/* Carry out a verdict other than TG_PASS and TG_DROP, and return the XDP action. */
TG_GLOBAL_FUNC int tg_xdp_apply_verdict(struct xdp_md *ctx, __u32 verdict)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);
    const struct tg_packet *packet = tg_array_lookup(&scratch, 0);

    if (!config || !packet)
        return XDP_DROP;
    if (verdict != TG_PASS_COOKIE) {
        const struct tg_interface_traits *traits =
            config->any_reply_by_tc ? tg_array_lookup(&interfaces, ctx->ingress_ifindex) : NULL;
        __u16 request = TG_REPLY_REQUEST + verdict;

        if (!traits || !traits->reset_by_tc)
            return tg_make_reply(ctx, TG_XDP, packet, verdict) ? XDP_TX : XDP_DROP;
        if (tg_store_bytes(ctx, TG_XDP, packet->l4 + offsetof(struct tcp_header, urgent), &request,
                           sizeof(request)))
            return XDP_DROP;
    }

    struct ethhdr *link = (void *)(long)ctx->data;

    if ((void *)(link + 1) > (void *)(long)ctx->data_end)
        return XDP_DROP;
    link->h_source[0] |= TG_HANDOFF_MARK;
    return XDP_PASS;
}

/* The value of skb->cb[0] by which egress recognises our own replies. */
static __always_inline __u32 tg_get_reply_mark(void)
{
    return load_config.seeds[1] >> 32 | 1;
}

/* Carry out a verdict other than TG_PASS and TG_DROP, and return the TC action. */
static __always_inline int tg_tc_apply_verdict(struct __sk_buff *skb, enum tg_verdict verdict)
{
    struct tg_scratch *memory = tg_array_lookup(&scratch, 0);

    if (!memory)
        return TC_ACT_SHOT;
    if (verdict == TG_PASS_COOKIE) {
        tg_assign_request_socket(skb, &memory->packet, &memory->socket_request);
        return TC_ACT_UNSPEC;
    }
    if (!tg_tc_make_reply(skb, &memory->packet, verdict))
        return TC_ACT_SHOT;
    skb->cb[0] = tg_get_reply_mark();
    return bpf_redirect(skb->ifindex, 0);
}

/* TC_ACT_UNSPEC passes the packet to the next program on the hook. */
static __always_inline int tg_tc_process_ingress(struct __sk_buff *skb, __u32 parse_flags)
{
    enum tg_verdict verdict = tg_process_ingress(skb, TG_TC, parse_flags);

    return verdict == TG_PASS   ? TC_ACT_UNSPEC
           : verdict == TG_DROP ? TC_ACT_SHOT
                                : tg_tc_apply_verdict(skb, verdict);
}

static __always_inline int tg_tc_process_egress(struct __sk_buff *skb, __u32 parse_flags)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    if (!config || unlikely(skb->cb[0] == tg_get_reply_mark() && skb->ingress_ifindex == skb->ifindex))
        return TC_ACT_UNSPEC;

    struct tg_packet packet = {.epoch = READ_ONCE(config->epoch)};

    if (tg_parse_frame(&packet, skb, TG_TC, parse_flags | TG_OUTBOUND) == TG_MALFORMED ||
        tg_check_egress(skb, &packet, config))
        return TC_ACT_UNSPEC;
    return TC_ACT_SHOT;
}

SEC("xdp.frags")
int tg_xdp(struct xdp_md *ctx)
{
    enum tg_verdict verdict = tg_process_ingress(ctx, TG_XDP, 0);

    return verdict == TG_PASS ? XDP_PASS : verdict == TG_DROP ? XDP_DROP : tg_xdp_apply_verdict(ctx, verdict);
}

/* Runs on TC ingress after tg_xdp, and does what XDP cannot: it creates the sockets of SYN cookies, and sends
 * the replies on an interface with reset_by_tc. */
SEC("tc")
int tg_reflect(struct __sk_buff *skb)
{
    const struct ethhdr *link = (void *)(long)skb->data;

    if ((void *)(link + 1) > (void *)(long)skb->data_end || likely(!(link->h_source[0] & TG_HANDOFF_MARK)))
        return TC_ACT_UNSPEC;

    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);
    struct tg_packet *packet = tg_array_lookup(&scratch, 0);
    __u8 unmarked = link->h_source[0] & ~TG_HANDOFF_MARK;
    __u16 request;

    if (!config || !packet)
        return TC_ACT_UNSPEC;
    *packet = (struct tg_packet){.epoch = READ_ONCE(config->epoch)};
    if (tg_parse_frame(packet, skb, TG_TC, 0) != TG_PARSED || !packet->flags)
        return TC_ACT_UNSPEC;
    if (tg_store_bytes(skb, TG_TC, offsetof(struct ethhdr, h_source), &unmarked, 1) ||
        tg_load_bytes(skb, TG_TC, packet->l4 + offsetof(struct tcp_header, urgent), &request,
                      sizeof(request)))
        return TC_ACT_SHOT;

    /* A sender can imitate the handoff, so the verdict must fit the packet, and a cookie is checked again. */
    __u32 verdict = request - TG_REPLY_REQUEST;

    if (verdict == TG_RESET
            ? packet->flags & TCP_RST
            : !tg_is_syn(packet) || (verdict != TG_SYN_COOKIE && verdict != TG_SYN_CHALLENGE)) {
        if (!tg_is_ack(packet) || !tg_may_be_stateless_reply(packet, config, tg_hash_tuple(&packet->tuple)) ||
            !tg_has_valid_cookie(packet))
            return TC_ACT_SHOT;
        verdict = TG_PASS_COOKIE;
    }
    return tg_tc_apply_verdict(skb, verdict);
}

SEC("tc")
int tg_ingress(struct __sk_buff *skb)
{
    return tg_tc_process_ingress(skb, 0);
}

SEC("tc")
int tg_egress(struct __sk_buff *skb)
{
    return tg_tc_process_egress(skb, 0);
}

/* For devices with no Ethernet header, such as WireGuard and tun. */
SEC("tc")
int tg_ingress_ip(struct __sk_buff *skb)
{
    return tg_tc_process_ingress(skb, TG_BARE_IP);
}

SEC("tc")
int tg_egress_ip(struct __sk_buff *skb)
{
    return tg_tc_process_egress(skb, TG_BARE_IP);
}

/* Never attached: the agent runs it with BPF_PROG_TEST_RUN. */
SEC("xdp")
int tg_control(struct xdp_md *ctx)
{
    return tg_handle_request(ctx);
}
