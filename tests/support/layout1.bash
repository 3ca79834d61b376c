# shellcheck shell=bash
# Pinned maps in the format of layout 1. The offsets are those of its maps.h, and must never change.

# pack_fields SIZE:VALUE...: print the bytes of little-endian integers. A VALUE of 0 may have any SIZE.
pack_fields() {
    local field index
    for field; do
        for ((index = 0; index < ${field%:*}; index++)); do printf '%d ' $((${field#*:} >> 8 * index & 255)); done
    done
}

pack_name() { { printf %s "$1" && head -c $((64 - ${#1})) /dev/zero; } | od -An -v -tu1 | xargs; }

# pin_layout1_maps: the tenant acme has counters and 3 packet tokens, and keyed is bound to the flow from 10.2.0.1:30000.
pin_layout1_maps() {
    local maps=/sys/fs/bpf/tollgate/maps acme=4 keyed=5 slot_count=6 first_slot_limiter=65536 now_ns
    local mapped_prefix='10:0 2:0xffff' open_phase=3 bound_flag=1
    now_ns=$(/usr/bin/python3 -c 'import time; print(time.monotonic_ns())')
    on_server mkdir -p $maps
    # shellcheck disable=SC2086 # mapped_prefix is two fields
    on_server bpftool batch file - <<END
map create $maps/layout type array key 4 value 40 entries 1 name layout
map create $maps/tenants type hash key 4 value 312 entries $slot_count name tenants
map create $maps/buckets type array key 4 value 24 entries $(((first_slot_limiter + slot_count) * 4)) name buckets
map create $maps/flows type hash key 40 value 56 entries 16 name flows
map create $maps/totals type percpu_array key 4 value 72 entries 1 name totals
map update pinned $maps/layout key 0 0 0 0 value $(pack_fields 4:1 4:$slot_count 4:16 4:8192 4:1 4:4000000 8:1 8:2)
map update pinned $maps/tenants key $(pack_fields 4:$acme) value $(pack_name acme) $(pack_fields 112:0 8:7 16:0 8:500 96:0 8:9)
map update pinned $maps/tenants key $(pack_fields 4:$keyed) value $(pack_name keyed) $(pack_fields 248:0)
map update pinned $maps/buckets key $(pack_fields 4:$(((first_slot_limiter + acme) * 4))) value $(pack_fields 8:0 8:$((3 * 3600)) "8:$now_ns")
map update pinned $maps/flows key $(pack_fields $mapped_prefix) 10 2 0 1 $(pack_fields $mapped_prefix) 192 0 2 1 $(pack_fields 2:30000 2:8000 4:0) \
value $(pack_fields 4:$((first_slot_limiter + keyed)) 2:0 1:$open_phase 1:$bound_flag 48:0)
map update pinned $maps/totals key 0 0 0 0 value $(pack_fields 8:0 8:1 56:0)
END
}
