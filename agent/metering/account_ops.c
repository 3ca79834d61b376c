#include "agent/metering/account_ops.h"

#include "agent/fleet/coordinator.h"
#include "agent/metering/account_json.h"
#include "agent/metering/reply_writer.h"
#include "lib/base/log.h"
#include "lib/report/statement.h"

#define STATEMENTS_PER_SECOND 5 /* of one tenant */
#define STATEMENT_BURST 30
#define STATEMENT_INTERVAL (TG_SECOND / STATEMENTS_PER_SECOND)
#define PENDING_PER_TENANT_MAX 8
#define PENDING_MAX 512
#define REFRESHES_PER_PEER_MAX 16384

struct tg_account_ops {
    struct tg_admission *admission;
    struct tg_fleet *fleet;
    struct tg_async_reader *reader;
    GHashTable *tenants; /* struct tenant_rate_state, by account */
    int pending_count;   /* of statements */
    bool failure_logged;
};

struct tenant_rate_state {
    tg_time full_at; /* when the whole burst is available again */
    int pending_count;
};

struct pending_request {
    struct tg_ledger_query_job query;
    struct tg_account_ops *ops;
    struct tg_account_request request; /* it owns `call` */
    struct tenant_rate_state *rate;    /* NULL unless the history is read */
    bool has_quota;
    GString *reply;
};

struct tg_account_ops *tg_account_ops_new(struct tg_admission *admission, struct tg_fleet *fleet,
                                          struct tg_async_reader *reader)
{
    struct tg_account_ops ops = {admission, fleet, reader,
                                 .tenants = g_hash_table_new_full(NULL, NULL, NULL, g_free)};

    return g_memdup2(&ops, sizeof(ops));
}

void tg_account_ops_free(struct tg_account_ops *ops)
{
    g_hash_table_unref(ops->tenants);
    g_free(ops);
}

static void send_reply(struct pending_request *pending)
{
    g_string_append_len(tg_connection_get_output(pending->request.connection), pending->reply->str,
                        pending->reply->len);
    tg_connection_unref(pending->request.connection);
    g_string_free(pending->reply, true);
    g_free((char *)pending->request.call);
    g_free(pending);
}

static int read_history(struct tg_ledger_query_job *query, struct tg_ledger_reader *reader)
{
    const struct pending_request *pending = (struct pending_request *)query;

    return tg_statement_write(reader, pending->request.account->name, pending->has_quota, tg_now().wall_ms,
                              pending->reply, &query->job.err);
}

static void finish_history(struct tg_ledger_query_job *query)
{
    struct pending_request *pending = (struct pending_request *)query;
    struct tg_refusal refusal;

    if (query->job.status) {
        /* The cause names the agent's files, so it goes to the log and not to the tenant. */
        if (!pending->ops->failure_logged)
            tg_log(LOG_ERR, "cannot read the history of tenant %s: %s", pending->request.account->name,
                   query->job.err.text);
        tg_refuse(&refusal, TG_UNAVAILABLE, TG_SCOPE_GLOBAL, "ledger",
                  "the history cannot be read from the ledger");
        refusal.retry_after_ms = TG_DEFAULT_RETRY_MS;
        tg_reply_write_refusal(g_string_truncate(pending->reply, 0), tg_op_names[TG_OP_STATEMENT],
                               pending->request.call, &refusal);
    } else {
        tg_json_end_line(pending->reply);
    }
    pending->ops->failure_logged = query->job.status;
    pending->ops->pending_count--;
    pending->rate->pending_count--;
    send_reply(pending);
}

/* If the refresh failed, the last known usage is shown. */
static void write_account(void *context, const char *)
{
    struct pending_request *pending = context;
    const struct tg_account_request *request = &pending->request;

    tg_reply_open(pending->reply, tg_op_names[request->op], request->call, true);
    tg_json_open(pending->reply, "account", '{');
    tg_account_write_json(pending->reply, pending->ops->admission, pending->ops->fleet, request->account);
    tg_json_close(pending->reply, '}');
    if (pending->rate) {
        pending->has_quota = tg_account_get_field(request->account, TG_F_QUOTA)->number != TG_UNSET;
        tg_async_reader_submit(pending->ops->reader, &pending->query);
        return;
    }
    tg_json_flag_if(pending->reply, "history_needs_key", request->op == TG_OP_STATEMENT);
    tg_json_end_line(pending->reply);
    send_reply(pending);
}

/* Count one pending statement of `account`, or return NULL with `refusal` set. */
static struct tenant_rate_state *admit_statement(struct tg_account_ops *ops, struct tg_account *account,
                                                 struct tg_refusal *refusal)
{
    struct tenant_rate_state *rate = g_hash_table_lookup(ops->tenants, account);
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);

    if (!rate)
        g_hash_table_insert(ops->tenants, account, rate = g_new0(struct tenant_rate_state, 1));
    if (rate->full_at - now > (STATEMENT_BURST - 1) * STATEMENT_INTERVAL ||
        rate->pending_count >= PENDING_PER_TENANT_MAX)
        tg_refuse(refusal, TG_RATE_LIMITED, TG_SCOPE_TENANT, "statements",
                  "statement rate limit exceeded: at most %d per second, and %d pending",
                  STATEMENTS_PER_SECOND, PENDING_PER_TENANT_MAX);
    else if (ops->pending_count >= PENDING_MAX)
        tg_refuse(refusal, TG_UNAVAILABLE, TG_SCOPE_GLOBAL, "statements",
                  "statement queue is full (%d pending requests)", PENDING_MAX);
    if (refusal->code) {
        refusal->retry_after_ms = TG_DEFAULT_RETRY_MS;
        return NULL;
    }
    rate->full_at = MAX(rate->full_at, now) + STATEMENT_INTERVAL;
    rate->pending_count++;
    ops->pending_count++;
    return rate;
}

bool tg_account_ops_handle(struct tg_account_ops *ops, const struct tg_account_request *request,
                           struct tg_refusal *refusal)
{
    bool reads_history = request->op == TG_OP_STATEMENT && request->has_api_key;
    struct tenant_rate_state *rate = reads_history ? admit_statement(ops, request->account, refusal) : NULL;

    if (reads_history && !rate)
        return false;

    struct pending_request *pending = g_new(struct pending_request, 1);
    g_autoptr(GPtrArray) tenants = g_ptr_array_new();

    *pending = (struct pending_request){{.read = read_history, .done = finish_history, .for_tenant = true},
                                        ops,
                                        *request,
                                        rate,
                                        .reply = g_string_new(NULL)};
    pending->request.call = g_strdup(request->call);
    g_ptr_array_add(tenants, request->account->tenant);
    tg_connection_ref(request->connection);
    if (request->connection->peer->pending_replies < REFRESHES_PER_PEER_MAX)
        tg_coordinator_refresh(ops->fleet, tenants, write_account, pending);
    else
        write_account(pending, NULL);
    return true;
}
