/* A bit-by-bit prefix match, as the reference for the optimised tables. */
#pragma once

#include "lib/base/address.h"

/* An IPv6 prefix, even ::/0, contains no IPv4 address. */
static inline bool prefix_contains(const struct tg_prefix *prefix, const struct in6_addr *address)
{
    for (uint32_t bit = 0; bit < prefix->length; bit++)
        if ((prefix->address.s6_addr[bit / 8] ^ address->s6_addr[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return IN6_IS_ADDR_V4MAPPED(address) == IN6_IS_ADDR_V4MAPPED(&prefix->address);
}
