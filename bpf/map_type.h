// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The struct type that declares a map to libbpf. */
#pragma once

#include "vmlinux/vmlinux.h"

#define TG_MAP(kind, key_type, value_type, entries, flags)                                                   \
    struct {                                                                                                 \
        __uint(type, BPF_MAP_TYPE_##kind);                                                                   \
        __type(key, key_type);                                                                               \
        __type(value, value_type);                                                                           \
        __uint(max_entries, entries);                                                                        \
        __uint(map_flags, flags);                                                                            \
    }
