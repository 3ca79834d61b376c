/* Attaches the programs to the interfaces: at startup, and whenever an interface is recreated. */
#pragma once

#include "agent/datapath/loader.h"
#include "agent/datapath/types.h"

struct tg_interfaces;

/* Check that the interfaces in `options` exist, and subscribe to their changes. Attaches nothing. */
[[nodiscard]] int tg_interfaces_new(const struct tg_bpf_object *bpf,
                                    const struct tg_datapath_options *options, struct event_base *loop,
                                    struct tg_interfaces **result, struct tg_error *err);
void tg_interfaces_free(struct tg_interfaces *set);

/* Attach to the hooks that have no program of Tollgate's. On failure, those attachments are undone. */
[[nodiscard]] int tg_interfaces_attach_missing(struct tg_interfaces *set, struct tg_error *err);

/* Replace a previous agent's programs, and detach them from hooks and interfaces that are no longer used. */
[[nodiscard]] int tg_interfaces_replace_programs(struct tg_interfaces *set, struct tg_error *err);

/* As tg_datapath_detach. */
[[nodiscard]] int tg_interfaces_detach(struct tg_interfaces *set, const char *name, struct tg_error *err);

const struct tg_interface_status *tg_interfaces_get_status(const struct tg_interfaces *set, size_t *count);
