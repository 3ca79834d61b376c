/*
 * The pin directory, which keeps maps and attachments alive without the agent:
 *
 *   maps/NAME         the active maps, and the control program
 *   next/NAME         those of an agent that is starting
 *   links/INTERFACE/  the links of that interface
 */
#pragma once

#include "include/tollgate/maps.h"
#include "lib/base/error.h"

#include <glib.h>

/* Fails with -ENOTSUP unless `pin_dir`, or its nearest existing parent, is on a BPF file system. */
[[nodiscard]] int tg_pins_check_bpffs(const char *pin_dir, struct tg_error *err);

/* Create and lock `pin_dir`. Returns the descriptor that holds the lock, or -errno. */
[[nodiscard]] int tg_pins_lock(const char *pin_dir, struct tg_error *err);

/* The path links/INTERFACE. The caller frees it. */
char *tg_pins_get_link_dir(const char *pin_dir, const char *interface);

/* The names of the interfaces under links/. The caller frees them. */
GStrv tg_pins_list_interfaces(const char *pin_dir);

/* Returns a descriptor of the object pinned as `name` in `dir`, or -errno. */
int tg_pin_open(const char *dir, const char *name);
[[nodiscard]] int tg_pin_create(int fd, const char *dir, const char *name);

/* Remove `name` in `dir`: a pin, or a directory of pins. */
void tg_pin_remove(const char *dir, const char *name);

/* Returns false unless `maps_dir` has maps of TG_LAYOUT_VERSION or an earlier one. */
bool tg_pins_read_layout(const char *maps_dir, struct tg_layout *layout);

/* Returns false if `map_fd` is not an open map. */
bool tg_map_get_info(int map_fd, struct bpf_map_info *info);
