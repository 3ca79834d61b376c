/* Removes Tollgate's programs and pins. It works without the agent, and leaves other programs attached. */
#pragma once

#include "lib/base/error.h"

#define TG_DEFAULT_PIN_DIR "/sys/fs/bpf/tollgate"

/* Detach from `interface`, or from all if it is NULL; the last one also unpins the maps. Returns the number
 * of interfaces detached, or -errno. */
[[nodiscard]] int tg_detach_programs(const char *pin_dir, const char *interface, struct tg_error *err);

/* The same, for a caller that holds the lock of `pin_dir`. */
[[nodiscard]] int tg_detach_programs_locked(const char *pin_dir, const char *interface, struct tg_error *err);

/* Detach from `interface`, and keep the maps. */
void tg_detach_hooks(const char *pin_dir, const char *interface);
