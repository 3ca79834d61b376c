/*
 * A thread that reconciles the flow table with the machine's sockets. Packets alone do not show a connection
 * that ends without a FIN or reset, is idle for hours, or was opened before the programs were attached.
 */
#pragma once

#include "agent/datapath/loader.h"

struct tg_reconciler;

/* `bpf` must outlive the reconciler; `protected_ports` is copied. */
struct tg_reconciler *tg_reconciler_start(const struct tg_bpf_object *bpf,
                                          const struct tg_port_range *protected_ports, size_t port_count);

/* Join the thread and free `reconciler`. */
void tg_reconciler_stop(struct tg_reconciler *reconciler);
