#include "tests/support/frame.h"

#include "lib/net/sockets.h"

#include <glib.h>
#include <string.h>

#define MAX_TAGS 8
#define MAX_EXTENSIONS 16

struct tg_endpoint parse_endpoint(const char *text)
{
    struct tg_endpoint parsed;
    struct tg_error err;

    if (tg_endpoint_parse(text, &parsed, &err))
        g_error("%s", err.text);
    return parsed;
}

static void write_integer(uint8_t *position, uint32_t value, int size)
{
    for (int i = 0; i < size; i++)
        position[i] = value >> 8 * (size - 1 - i);
}

static uint32_t read_integer(const uint8_t *position, int size)
{
    uint32_t value = 0;

    for (int i = 0; i < size; i++)
        value = value << 8 | position[i];
    return value;
}

static uint16_t add_checksum(uint32_t total, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        total += i % 2 ? bytes[i] : bytes[i] << 8;
    while (total >> 16)
        total = (total & 0xffff) + (total >> 16);
    return total;
}

static uint16_t sum_pseudo_header(const struct packet *packet, int protocol, size_t size)
{
    return add_checksum(add_checksum(protocol + size, packet->from.address.s6_addr, 16),
                        packet->to.address.s6_addr, 16);
}

static size_t build_segment(uint8_t *position, const struct packet *packet, int protocol)
{
    size_t header = protocol == IPPROTO_TCP ? 20 + packet->options_size : 8,
           size = header + packet->payload_size;

    memset(position, 0, header);
    memset(position + header, 'x', packet->payload_size);
    write_integer(position, packet->from.port, 2);
    write_integer(position + 2, packet->to.port, 2);
    if (protocol == IPPROTO_TCP) {
        write_integer(position + 4, packet->seq, 4);
        write_integer(position + 8, packet->ack, 4);
        write_integer(position + 12, header / 4 << 12 | packet->flags, 2);
        memcpy(position + 20, packet->options, packet->options_size);
        write_integer(position + 14, 0xffff, 2);
    } else {
        write_integer(position + 4, size, 2);
    }

    uint16_t pseudo = sum_pseudo_header(packet, protocol, size),
             valid = ~add_checksum(pseudo, position, size);

    write_integer(position + (protocol == IPPROTO_TCP ? 16 : 6),
                  packet->checksum == CHECKSUM_VALID     ? valid
                  : packet->checksum == CHECKSUM_INVALID ? valid ^ 0x1234
                                                         : pseudo,
                  2);
    return size;
}

static size_t build_ipv4(uint8_t *position, const struct packet *packet, int protocol, size_t size, bool more)
{
    size_t header = 20 + 4 * packet->extension_count;

    memset(position, 0, 20);
    memset(position + 20, 1, header - 20);
    position[0] = 0x40 | header / 4;
    write_integer(position + 2, header + size, 2);
    write_integer(position + 4, packet->id, 2);
    write_integer(position + 6, more << 13 | packet->fragment_offset / 8, 2);
    position[8] = packet->ttl ?: 64;
    position[9] = protocol;
    memcpy(position + 12, packet->from.address.s6_addr + 12, 4);
    memcpy(position + 16, packet->to.address.s6_addr + 12, 4);
    write_integer(position + 10, (uint16_t)~add_checksum(0, position, header), 2);
    return header;
}

static size_t build_ipv6(uint8_t *position, const struct packet *packet, int protocol, size_t size, bool more)
{
    size_t header = 40 + 8 * (packet->extension_count + !!packet->fragment_size);
    uint8_t *next = position + 6, *extension = position + 40;

    memset(position, 0, header);
    position[0] = 0x60;
    write_integer(position + 4, header - 40 + size, 2);
    position[7] = packet->ttl ?: 64;
    memcpy(position + 8, &packet->from.address, 16);
    memcpy(position + 24, &packet->to.address, 16);
    for (int i = 0; i < packet->extension_count; i++, next = extension, extension += 8) {
        *next = i ? IPPROTO_DSTOPTS : IPPROTO_HOPOPTS;
        write_integer(extension + 2, 0x0104, 2); /* four bytes of padding */
    }
    if (packet->fragment_size) {
        *next = IPPROTO_FRAGMENT;
        write_integer(extension + 2, packet->fragment_offset | more, 2);
        write_integer(extension + 4, packet->id, 4);
        next = extension;
    }
    *next = protocol;
    return header;
}

void build_frame(struct frame *frame, const struct packet *packet)
{
    uint8_t segment[FRAME_MAX],
        *position = mempcpy(frame->bytes, (uint8_t[]){2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2}, 12);
    bool ipv4 = IN6_IS_ADDR_V4MAPPED(&packet->from.address);
    int protocol = packet->protocol ?: IPPROTO_TCP;
    size_t datagram = build_segment(segment, packet, protocol), size = packet->fragment_size ?: datagram;

    for (int tag = packet->vlan_tag_count; tag > 0; tag--, position += 4)
        write_integer(position, tag > 1 ? 0x88a80064 : 0x81000007, 4);
    write_integer(position, ipv4 ? 0x0800 : 0x86dd, 2);
    position += 2;
    position += (ipv4 ? build_ipv4 : build_ipv6)(position, packet, protocol, size,
                                                 packet->fragment_offset + size < datagram);
    position = mempcpy(position, segment + packet->fragment_offset, size);
    memset(position, 0, packet->padding);
    frame->size = position + packet->padding - frame->bytes;
}

struct cursor {
    const uint8_t *position, *end;
    int next;
    bool ipv6, fragment, later;
};

static bool read_ip(struct cursor *cursor, uint32_t type, struct packet *packet)
{
    const uint8_t *ip = cursor->position;
    size_t left = cursor->end - ip, ip_length;

    cursor->ipv6 = type == 0x86dd;
    if (cursor->ipv6 ? left < 40 : type != 0x0800 || left < 20 || (ip[0] & 15) < 5)
        return false;
    packet->from.address =
        tg_address_from_bytes(cursor->ipv6 ? AF_INET6 : AF_INET, ip + (cursor->ipv6 ? 8 : 12));
    packet->to.address =
        tg_address_from_bytes(cursor->ipv6 ? AF_INET6 : AF_INET, ip + (cursor->ipv6 ? 24 : 16));
    cursor->next = ip[cursor->ipv6 ? 6 : 9];
    cursor->position += cursor->ipv6 ? 40 : (ip[0] & 15) * 4;
    ip_length = read_integer(ip + (cursor->ipv6 ? 4 : 2), 2);
    if (ip_length)
        cursor->end = ip + MIN(left, ip_length + (cursor->ipv6 ? 40 : 0));
    if (!cursor->ipv6) {
        cursor->fragment = read_integer(ip + 6, 2) & 0x3fff;
        cursor->later = read_integer(ip + 6, 2) & 0x1fff;
        packet->checksum =
            add_checksum(0, ip, cursor->position - ip) == 0xffff ? CHECKSUM_VALID : CHECKSUM_INVALID;
    }
    return true;
}

static enum frame_kind read_segment(const struct cursor *cursor, struct packet *packet)
{
    ptrdiff_t size = cursor->end - cursor->position;

    if (cursor->next != IPPROTO_TCP && cursor->next != IPPROTO_UDP)
        return FRAME_OTHER;
    if (size < 8)
        return cursor->fragment ? FRAME_HIDDEN : FRAME_OTHER;
    packet->protocol = cursor->next;
    packet->from.port = read_integer(cursor->position, 2);
    packet->to.port = read_integer(cursor->position + 2, 2);
    if (add_checksum(sum_pseudo_header(packet, cursor->next, size), cursor->position, size) != 0xffff)
        packet->checksum = CHECKSUM_INVALID;
    if (cursor->next == IPPROTO_UDP)
        return FRAME_PORTS;
    if (size < 20)
        return FRAME_NO_FLAGS;
    packet->seq = read_integer(cursor->position + 4, 4);
    packet->ack = read_integer(cursor->position + 8, 4);
    packet->flags = cursor->position[13];
    packet->options_size = CLAMP(MIN((cursor->position[12] >> 4) * 4, size) - 20, 0, 40);
    memcpy(packet->options, cursor->position + 20, packet->options_size);
    packet->payload_size = MAX(size - (cursor->position[12] >> 4) * 4, 0);
    return FRAME_PORTS;
}

static bool is_extension(const struct cursor *cursor)
{
    return cursor->next == 51 || (cursor->ipv6 && (cursor->next == 0 || cursor->next == 43 ||
                                                   cursor->next == 44 || cursor->next == 60));
}

enum frame_kind parse_frame(const struct frame *frame, struct packet *packet)
{
    struct cursor cursor = {.position = frame->bytes + 12, .end = frame->bytes + frame->size};

    *packet = (struct packet){};
    for (; cursor.position + 2 <= cursor.end &&
           (read_integer(cursor.position, 2) == 0x8100 || read_integer(cursor.position, 2) == 0x88a8);
         cursor.position += 4)
        if (packet->vlan_tag_count++ == MAX_TAGS)
            return FRAME_HIDDEN;
    cursor.position += 2;
    if (cursor.position > cursor.end || !read_ip(&cursor, read_integer(cursor.position - 2, 2), packet))
        return FRAME_OTHER;
    while (!cursor.later && is_extension(&cursor)) {
        const uint8_t *header = cursor.position;

        if (packet->extension_count++ == MAX_EXTENSIONS)
            return FRAME_HIDDEN;
        if (header + 8 > cursor.end)
            return cursor.fragment ? FRAME_HIDDEN : FRAME_OTHER;
        if (cursor.next == IPPROTO_FRAGMENT) {
            cursor.fragment |= !!(read_integer(header + 2, 2) & 0xfff9);
            cursor.later = read_integer(header + 2, 2) & 0xfff8;
        }
        cursor.position += cursor.next == IPPROTO_FRAGMENT ? 8
                           : cursor.next == IPPROTO_AH     ? 4 * header[1] + 8
                                                           : 8 * header[1] + 8;
        cursor.next = header[0];
    }
    return cursor.later ? FRAME_LATER : read_segment(&cursor, packet);
}
