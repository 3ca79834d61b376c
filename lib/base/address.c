#include "lib/base/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <glib.h>
#include <stdio.h>
#include <string.h>

struct in6_addr tg_address_from_bytes(int family, const void *bytes)
{
    struct in6_addr address = {.s6_addr32[2] = htonl(0xffff)};

    if (family == AF_INET)
        memcpy(&address.s6_addr32[3], bytes, sizeof(struct in_addr));
    else
        memcpy(&address, bytes, sizeof(address));
    return address;
}

/* Returns the offset of the address in 128 bits: TG_V4_OFFSET for IPv4, 0 for IPv6, or -1 if invalid. */
static int parse_address(const char *text, size_t length, struct in6_addr *address)
{
    char copy[INET6_ADDRSTRLEN] = "";
    int family = memchr(text, ':', length) ? AF_INET6 : AF_INET;

    if (length >= sizeof(copy))
        return -1;
    memcpy(copy, text, length);
    if (inet_pton(family, copy, address) != 1)
        return -1;
    *address = tg_address_from_bytes(family, address);
    return family == AF_INET ? TG_V4_OFFSET : 0;
}

static const char *format_address(const struct in6_addr *address, char text[INET6_ADDRSTRLEN])
{
    if (IN6_IS_ADDR_V4MAPPED(address))
        return inet_ntop(AF_INET, &address->s6_addr32[3], text, INET6_ADDRSTRLEN);
    return inet_ntop(AF_INET6, address, text, INET6_ADDRSTRLEN);
}

static struct in6_addr mask_address(struct in6_addr address, uint32_t length)
{
    for (uint32_t byte = length / 8; byte < 16; byte++)
        address.s6_addr[byte] &= byte == length / 8 ? 0xff00 >> length % 8 : 0;
    return address;
}

static bool parse_port(const char *text, uint16_t *port)
{
    guint64 value = 0;
    bool ok = g_ascii_string_to_unsigned(text, 10, 1, UINT16_MAX, &value, NULL);

    *port = value;
    return ok;
}

int tg_prefix_parse(const char *text, struct tg_prefix *prefix, struct tg_error *err)
{
    const char *slash = strchrnul(text, '/');
    struct in6_addr address;
    int offset = parse_address(text, slash - text, &address);
    guint64 length = 128 - offset;
    char suggestion[TG_ADDRESS_TEXT_SIZE];

    if (offset < 0)
        return tg_fail(err, -EINVAL, "'%.60s' is not an IPv4 or IPv6 prefix, such as 192.0.2.0/24", text);
    if (*slash && !g_ascii_string_to_unsigned(slash + 1, 10, 0, 128 - offset, &length, NULL))
        return tg_fail(err, -EINVAL, "'%.60s': the prefix length must be 0 to %d", text, 128 - offset);

    struct tg_prefix parsed = {mask_address(address, length + offset), length + offset};

    if (!IN6_ARE_ADDR_EQUAL(&parsed.address, &address))
        return tg_fail(err, -EINVAL, "'%.60s' has bits set past its length (did you mean %s?)", text,
                       tg_prefix_format(&parsed, suggestion));
    *prefix = parsed;
    return 0;
}

char *tg_prefix_format(const struct tg_prefix *prefix, char text[TG_ADDRESS_TEXT_SIZE])
{
    char address[INET6_ADDRSTRLEN];
    uint8_t length = prefix->length - (IN6_IS_ADDR_V4MAPPED(&prefix->address) ? TG_V4_OFFSET : 0);

    snprintf(text, TG_ADDRESS_TEXT_SIZE, "%s/%u", format_address(&prefix->address, address), length);
    return text;
}

int tg_endpoint_parse(const char *text, struct tg_endpoint *endpoint, struct tg_error *err)
{
    const char *colon = strrchr(text, ':');
    bool bracketed = colon && text[0] == '[' && colon[-1] == ']';
    struct tg_endpoint parsed;

    if (!colon || !parse_port(colon + 1, &parsed.port) ||
        parse_address(text + bracketed, colon - text - 2 * bracketed, &parsed.address) !=
            (bracketed ? 0 : TG_V4_OFFSET))
        return tg_fail(err, -EINVAL,
                       "'%.60s' is not an address and port, such as 192.0.2.1:443 or [2001:db8::1]:443",
                       text);
    *endpoint = parsed;
    return 0;
}

char *tg_endpoint_format(const struct tg_endpoint *endpoint, char text[TG_ADDRESS_TEXT_SIZE])
{
    char address[INET6_ADDRSTRLEN];

    snprintf(text, TG_ADDRESS_TEXT_SIZE, IN6_IS_ADDR_V4MAPPED(&endpoint->address) ? "%s:%u" : "[%s]:%u",
             format_address(&endpoint->address, address), endpoint->port);
    return text;
}

int tg_port_range_parse(const char *text, struct tg_port_range *range, struct tg_error *err)
{
    g_auto(GStrv) ends = g_strsplit(text, "-", 2);
    struct tg_port_range parsed;

    if (!ends[0] || !parse_port(g_strstrip(ends[0]), &parsed.first) ||
        !parse_port(g_strstrip(ends[1] ? ends[1] : ends[0]), &parsed.last) || parsed.first > parsed.last)
        return tg_fail(err, -EINVAL,
                       "'%.60s' is not a port (1 to 65535) or a rising range, such as 9000-9100", text);
    *range = parsed;
    return 0;
}

bool tg_ports_overlap(const struct tg_port_range *ranges, size_t count, struct tg_port_range range)
{
    for (size_t i = 0; i < count; i++)
        if (ranges[i].first <= range.last && range.first <= ranges[i].last)
            return true;
    return false;
}
