/* The ops `usage` (a tenant's account) and `statement` (that and its history, which is rate limited). */
#pragma once

#include "agent/fleet/fleet.h"
#include "agent/recording/async_reader.h"
#include "agent/runtime/line_server.h"
#include "lib/protocol/request.h"

struct tg_account_ops;

/* `fleet` is NULL on a standalone host. */
struct tg_account_ops *tg_account_ops_new(struct tg_admission *admission, struct tg_fleet *fleet,
                                          struct tg_async_reader *reader);
void tg_account_ops_free(struct tg_account_ops *ops);

struct tg_account_request {
    enum tg_op op;
    const char *call; /* may be NULL */
    struct tg_connection *connection;
    struct tg_account *account;
    bool has_api_key; /* any client of the socket can name an address, so the history requires a key */
};

/* Reply to `request`, now or later; or fill `refusal` and return false. */
bool tg_account_ops_handle(struct tg_account_ops *ops, const struct tg_account_request *request,
                           struct tg_refusal *refusal);
