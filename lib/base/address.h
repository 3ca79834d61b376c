/* Addresses, prefixes and ports, with parsers and formatters. IPv4 is stored as an IPv4-mapped IPv6 address
 * throughout. */
#pragma once

#include "lib/base/error.h"

#include <netinet/in.h>
#include <stdint.h>

#define TG_ADDRESS_TEXT_SIZE 56 /* fits any formatted prefix or endpoint */
#define TG_V4_OFFSET 96         /* bits before an IPv4 address */

struct tg_prefix {
    struct in6_addr address;
    uint32_t length; /* of the 128 bits: 10.0.0.0/8 has 104 */
};

struct tg_endpoint {
    struct in6_addr address;
    uint16_t port;
};

struct tg_port_range {
    uint16_t first, last;
};

/* Parse "10.0.0.0/8", "2001:db8::/32" or a bare address. Host bits must be zero. */
[[nodiscard]] int tg_prefix_parse(const char *text, struct tg_prefix *prefix, struct tg_error *err);
char *tg_prefix_format(const struct tg_prefix *prefix, char text[TG_ADDRESS_TEXT_SIZE]);

/* Parse "10.0.0.1:443" or "[2001:db8::1]:443". */
[[nodiscard]] int tg_endpoint_parse(const char *text, struct tg_endpoint *endpoint, struct tg_error *err);
char *tg_endpoint_format(const struct tg_endpoint *endpoint, char text[TG_ADDRESS_TEXT_SIZE]);

/* Parse "8000" or "9000-9100". */
[[nodiscard]] int tg_port_range_parse(const char *text, struct tg_port_range *range, struct tg_error *err);

/* Return whether any port of `range` is in one of `ranges`. */
bool tg_ports_overlap(const struct tg_port_range *ranges, size_t count, struct tg_port_range range);

/* Convert an address in network byte order: 4 bytes if `family` is AF_INET, else 16. */
struct in6_addr tg_address_from_bytes(int family, const void *bytes);
