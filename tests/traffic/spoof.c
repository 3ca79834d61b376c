/* Floods and spoofed packets. */
#include "tests/traffic/traffic.h"

#include "lib/base/fd.h"
#include "tests/support/frame.h"

#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <stdio.h>

static bool send_spoofed(int packet_socket, const struct packet *packet)
{
    struct frame frame;

    build_frame(&frame, packet);
    return send(packet_socket, frame.bytes, frame.size, 0) > 0;
}

/* The source is one of --sources consecutive IPv4 addresses or IPv6 /64s, in a pseudo-random permutation. */
static struct packet build_flood_packet(uint32_t index)
{
    bool syn = g_str_equal(options.type, "syn");
    struct packet packet = {options.from,
                            options.to,
                            syn ? IPPROTO_TCP : IPPROTO_UDP,
                            syn ? SYN : 0,
                            .seq = index * 2246822519U,
                            .payload_size = options.size};
    uint32_t *word = &packet.from.address.s6_addr32[IN6_IS_ADDR_V4MAPPED(&options.from.address) ? 3 : 1];

    *word = htonl(ntohl(*word) + index * UINT64_C(2654435761) % options.source_count);
    packet.from.port = 1024 + index % 20000; /* below the ephemeral range */
    return packet;
}

/* Send --count packets if that is set, or else for --seconds; at --rate, or as fast as possible. */
int run_flood(void)
{
    static char payload[65000];
    bool use_socket = g_str_equal(options.type, "socket");
    TG_AUTO_CLOSE int fd = use_socket ? open_connection(SOCK_DGRAM) : open_packet_socket();
    double start = get_seconds();
    int attempt_count = 0, sent = 0;

    if (options.segment_size)
        setsockopt(fd, IPPROTO_UDP, UDP_SEGMENT, &options.segment_size, sizeof(options.segment_size));
    for (; options.count > 1 ? attempt_count < options.count : get_seconds() < start + options.seconds;
         attempt_count++) {
        struct packet packet = build_flood_packet(attempt_count);

        if (options.rate)
            sleep_until(start + (double)attempt_count / options.rate);
        if (use_socket) /* clear the ICMP error caused by the previous datagram */
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &(int){}, &(socklen_t){sizeof(int)});
        sent += use_socket ? send(fd, payload, options.size, 0) > 0 : send_spoofed(fd, &packet);
    }
    printf("{\"sent\":%d,\"seconds\":%.3f}\n", sent, get_seconds() - start);
    return 0;
}

static uint32_t get_next_sequence(int fd, int queue)
{
    uint32_t number = 0;

    setsockopt(fd, IPPROTO_TCP, TCP_REPAIR_QUEUE, &queue, sizeof(queue));
    getsockopt(fd, IPPROTO_TCP, TCP_QUEUE_SEQ, &number, &(socklen_t){sizeof(number)});
    return number;
}

/* Spoof invalid FINs and resets for an open connection from a fixed port. At SIGTERM, check that it works. */
int run_spoof_close(void)
{
    TG_AUTO_CLOSE int fd = open_connection(SOCK_STREAM), packet_socket = open_packet_socket();
    struct packet valid_reset = {options.from, options.to, .flags = RST}, spoofed[7];
    char reply[8];

    setsockopt(fd, IPPROTO_TCP, TCP_REPAIR, &(int){TCP_REPAIR_ON}, sizeof(int));
    valid_reset.seq = get_next_sequence(fd, TCP_SEND_QUEUE);
    valid_reset.ack = get_next_sequence(fd, TCP_RECV_QUEUE);
    setsockopt(fd, IPPROTO_TCP, TCP_REPAIR, &(int){TCP_REPAIR_OFF_NO_WP}, sizeof(int));
    for (size_t i = 0; i < G_N_ELEMENTS(spoofed); i++)
        spoofed[i] = valid_reset;
    spoofed[0].checksum = spoofed[1].checksum = CHECKSUM_INVALID;
    spoofed[1].flags = spoofed[2].flags = FIN | ACK;
    spoofed[2].seq += 1U << 30;
    spoofed[3].seq -= 1000;
    spoofed[4].flags = SYN;
    spoofed[5].seq += 100;
    spoofed[6].seq += 200;
    for (size_t i = 0; i < G_N_ELEMENTS(spoofed); i++)
        send_spoofed(packet_socket, &spoofed[i]);
    block_sigterm();
    puts("{\"spoofed\":true}");
    wait_for_sigterm();
    return send(fd, "ping", 4, 0) != 4 || recv(fd, reply, sizeof(reply), 0) != 5;
}
