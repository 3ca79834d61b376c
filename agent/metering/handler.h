/* The server side of the control protocol, which docs/protocol.md specifies. It runs on the event loop. */
#pragma once

#include "agent/config/api_keys.h"
#include "agent/metering/account_ops.h"
#include "agent/metering/flow_binder.h"
#include "agent/metering/owners.h"

struct tg_metering;

/* Everything is borrowed. */
struct tg_metering_options {
    struct tg_admission *admission;
    struct tg_admission_timer *timer;
    const struct tg_api_keys *keys;
    struct tg_ledger *ledger;
    struct tg_flow_binder *flow_binder; /* NULL with no interface */
    struct tg_account_ops *account_ops;
    struct tg_owners *owners;
};

/* The state of one connection. It must live as long as the connection. */
struct tg_metering_client {
    struct tg_waiter waiter;
    struct tg_connection *connection;
    struct tg_call_owner *owner; /* NULL until a request names one */
    bool has_admin_ops;          /* so an unknown op is not refused here */
};

struct tg_metering *tg_metering_new(const struct tg_metering_options *options);

/* Refuse every reply that still waits for a commit. Call it after the ledger has stopped. */
void tg_metering_stop(struct tg_metering *metering);
void tg_metering_free(struct tg_metering *metering);

/*
 * Reply to `line`, now or later; NULL stands for a line that was too long. Returns false, having done
 * nothing, for an unknown op from a client with `has_admin_ops`.
 */
bool tg_metering_handle_line(struct tg_metering *metering, struct tg_metering_client *client,
                             const char *line, size_t length);

/* The client has disconnected: remove its calls from the queues. */
void tg_metering_remove_client(struct tg_metering *metering, struct tg_metering_client *client);

/* Send the replies whose entries are now durable, and during a ledger outage refuse the others. */
void tg_metering_handle_ledger_change(struct tg_metering *metering);
