/* The agent's Unix sockets: control.sock carries the control protocol, and admin.sock also admin operations.
 */
#pragma once

#include "agent/admin/admin.h"
#include "agent/metering/handler.h"

struct tg_sockets;

/* Listen under temporary names. Sets `*sockets` even on failure. */
[[nodiscard]] int tg_sockets_open(struct event_base *loop, const char *run_dir, struct tg_sockets **sockets,
                                  struct tg_error *err);

/* Give the sockets their real names, and route their requests. */
[[nodiscard]] int tg_sockets_publish(struct tg_sockets *sockets, struct tg_metering *metering,
                                     struct tg_admin *admin, struct tg_error *err);

/* Send the last replies, and unlink the sockets. */
void tg_sockets_close(struct tg_sockets *sockets);
