#include "agent/metering/handler.h"

#include "agent/admission/digest_key.h"
#include "agent/admission/precheck.h"
#include "agent/metering/reply_writer.h"
#include "agent/metering/request_parser.h"

#define LOOKUP_BYTES_MAX (32 << 20)
#define LOOKUP_OVERHEAD_BYTES 512

struct tg_metering {
    struct tg_metering_options options;
    GQueue acks;         /* in the ledger's order */
    size_t lookup_bytes; /* of all pending lookups */
    GString *scratch;
};

/* The state of one request while it is handled. */
struct exchange {
    struct tg_metering *metering;
    struct tg_admission *admission;
    struct tg_metering_client *client;
    enum tg_op op;
    struct tg_parsed_request parsed;
    struct tg_now now;
    struct tg_admission_result result;
};

/* A reply that is sent once ledger entry `seq` is durable. */
struct ack {
    GList link;
    struct tg_connection *connection;
    int64_t seq;
    const char *op, *call;
    size_t length;
    char reply[];
};

/* A request that is handled again after its call has been looked up in the ledger. */
struct pending_lookup {
    struct tg_metering *metering;
    struct tg_metering_client *client;
    size_t length;
    char line[];
};

enum lookup_state {
    LOOKUP_NONE,
    LOOKUP_DONE,
    LOOKUP_FAILED,
};

static void refuse_unavailable(struct tg_refusal *refusal, const char *cause)
{
    tg_refuse(refusal, TG_UNAVAILABLE, TG_SCOPE_GLOBAL, "ledger",
              "the charge is not stored yet, so repeat the request with the same call: %s", cause);
    refusal->retry_after_ms = TG_DEFAULT_RETRY_MS;
}

/*
 * A process may have a third as many replies pending as the ledger's backlog has room left: a quarter of it
 * if alone. So several together never fill it, and one with none pending is served.
 */
static bool has_ack_capacity(const struct exchange *exchange)
{
    return exchange->client->connection->peer->pending_replies * 3 <
           TG_LEDGER_BACKLOG_MAX - exchange->metering->acks.length;
}

static void send_queued_result(struct tg_waiter *waiter, const struct tg_admission_result *result)
{
    tg_reply_write_result(tg_connection_get_output(((struct tg_metering_client *)waiter)->connection),
                          tg_op_names[TG_OP_RESERVE], result, tg_reply_write_reservation);
}

/* Also for a call that is then refused: those are the connections that the kernel must attribute. */
static bool bind_connection(struct exchange *exchange)
{
    struct tg_flow_binder *binder = exchange->metering->options.flow_binder;

    return !binder || tg_flow_binder_bind(binder, &exchange->parsed, exchange->now, &exchange->result);
}

static enum tg_admission_status run_reserve(struct exchange *exchange)
{
    if (!bind_connection(exchange))
        return TG_ADMISSION_DONE;
    exchange->client->waiter.send_result = send_queued_result;
    return tg_admission_reserve(exchange->admission, &exchange->parsed.request, &exchange->client->waiter,
                                exchange->now, &exchange->result);
}

static enum tg_admission_status run_progress(struct exchange *exchange)
{
    return tg_admission_report_progress(exchange->admission, &exchange->parsed.request, exchange->now,
                                        &exchange->result);
}

static enum tg_admission_status run_settle(struct exchange *exchange)
{
    const char *outage = tg_ledger_status(exchange->metering->options.ledger)->outage;

    if (!outage && has_ack_capacity(exchange))
        return tg_admission_settle(exchange->admission, &exchange->parsed.request, exchange->now,
                                   &exchange->result);
    refuse_unavailable(&exchange->result.refusal, outage ?: "too many settles are waiting for a commit");
    return TG_ADMISSION_DONE;
}

static enum tg_admission_status run_cancel(struct exchange *exchange)
{
    return tg_admission_cancel(exchange->admission, &exchange->parsed.request, exchange->now,
                               &exchange->result);
}

static enum tg_admission_status run_identify(struct exchange *exchange)
{
    struct tg_admission_result *result = &exchange->result;
    struct tg_account *account =
        tg_admission_identify(exchange->admission, &exchange->parsed.request, exchange->now, result);

    if (account && exchange->parsed.precheck && bind_connection(exchange))
        tg_admission_precheck(exchange->admission, account, &exchange->parsed.request, exchange->now, result);
    if (account)
        result->digest_key = tg_admission_get_digest_key(exchange->admission, account->name);
    return TG_ADMISSION_DONE;
}

static enum tg_admission_status run_ping(struct exchange *)
{
    return TG_ADMISSION_DONE;
}

/* An account is shown only for its own key or address, never for its name. */
static enum tg_admission_status run_account_op(struct exchange *exchange)
{
    struct tg_request *request = &exchange->parsed.request;
    struct tg_refusal *refusal = &exchange->result.refusal;

    if (!exchange->parsed.api_key)
        request->labels.tenant = NULL;

    struct tg_account *account =
        tg_admission_identify(exchange->admission, request, exchange->now, &exchange->result);

    if (account && !request->labels.tenant && strcmp(account->name, TG_DEFAULT_TENANT) == 0)
        tg_refuse(refusal, TG_UNKNOWN_TENANT, TG_SCOPE_TENANT, "api_key",
                  "the API key is missing or not valid");

    struct tg_account_request account_request = {exchange->op, exchange->result.labels.call,
                                                 exchange->client->connection, account,
                                                 exchange->parsed.api_key};

    if (!refusal->code &&
        tg_account_ops_handle(exchange->metering->options.account_ops, &account_request, refusal))
        return TG_ADMISSION_QUEUED;
    return TG_ADMISSION_DONE;
}

static const struct {
    enum tg_admission_status (*run)(struct exchange *exchange);
    tg_reply_body_writer *write_body;
    bool requires_call;
    bool key_overrides_tenant; /* if the request has both */
} ops[TG_OP_COUNT] = {
    [TG_OP_RESERVE] = {run_reserve, tg_reply_write_reservation, .requires_call = true,
                       .key_overrides_tenant = true},
    [TG_OP_SETTLE] = {run_settle, tg_reply_write_charge, .requires_call = true},
    [TG_OP_PROGRESS] = {run_progress, tg_reply_write_progress, .requires_call = true},
    [TG_OP_CANCEL] = {run_cancel, tg_reply_write_charge, .requires_call = true},
    [TG_OP_IDENTIFY] = {run_identify, tg_reply_write_identity, .key_overrides_tenant = true},
    [TG_OP_USAGE] = {run_account_op, .key_overrides_tenant = true},
    [TG_OP_STATEMENT] = {run_account_op, .key_overrides_tenant = true},
    [TG_OP_PING] = {run_ping, .write_body = tg_reply_write_identity},
};

/* Returns TG_OP_COUNT if `name` is NULL or unknown. */
static enum tg_op find_op(const char *name)
{
    enum tg_op op = name ? 0 : TG_OP_COUNT;

    while (op < TG_OP_COUNT && strcmp(tg_op_names[op], name) != 0)
        op++;
    return op;
}

/* The tenant is that of the API key, or the one named, or else the one that matches the client's address. */
static void authenticate_request(struct exchange *exchange)
{
    struct tg_parsed_request *parsed = &exchange->parsed;
    union tg_labels *labels = &parsed->request.labels;

    if (parsed->api_key && (ops[exchange->op].key_overrides_tenant || !labels->tenant)) {
        const struct tg_api_key *key = tg_api_keys_find(exchange->metering->options.keys, parsed->api_key);

        labels->tenant = key ? key->tenant : NULL;
        labels->key_id = key ? key->id : NULL;
    } else if (parsed->client.port) {
        parsed->request.client = &parsed->client;
    }
}

static void enqueue_ack(struct exchange *exchange, int64_t seq)
{
    GString *reply = g_string_truncate(exchange->metering->scratch, 0);
    const char *op = tg_op_names[exchange->op], *call = exchange->result.labels.call;
    size_t call_size = strlen(call) + 1;

    tg_reply_write_result(reply, op, &exchange->result, ops[exchange->op].write_body);

    struct ack *ack = g_malloc(sizeof(*ack) + reply->len + call_size);

    *ack = (struct ack){{.data = ack}, exchange->client->connection, seq, op, .length = reply->len};
    ack->call = memcpy(mempcpy(ack->reply, reply->str, reply->len), call, call_size);
    g_queue_push_tail_link(&exchange->metering->acks, &ack->link);
    tg_connection_ref(ack->connection);
    if (!exchange->parsed.defer_commit)
        tg_ledger_request_commit(exchange->metering->options.ledger);
}

static void send_or_defer_reply(struct exchange *exchange)
{
    const struct tg_ledger_status *ledger = tg_ledger_status(exchange->metering->options.ledger);
    struct tg_connection *connection = exchange->client->connection;
    struct tg_admission_result *result = &exchange->result;
    bool is_charged_cancel = exchange->op == TG_OP_CANCEL && result->charged;
    /* A repeated settle waits too, since the original entry may not be durable yet. */
    bool defers =
        (exchange->op == TG_OP_SETTLE || is_charged_cancel) && ledger->added_seq > ledger->durable_seq;

    if (defers && is_charged_cancel && (ledger->outage || !has_ack_capacity(exchange)))
        refuse_unavailable(&result->refusal, ledger->outage ?: "too many charges are waiting for a commit");
    if (defers && !result->refusal.code)
        enqueue_ack(exchange, ledger->added_seq);
    else
        tg_reply_write_result(tg_connection_get_output(connection), tg_op_names[exchange->op], result,
                              ops[exchange->op].write_body);
}

static bool handle_line(struct tg_metering *metering, struct tg_metering_client *client, const char *line,
                        size_t length, enum lookup_state lookup_state);

static void finish_lookup(void *context, const GPtrArray *entries)
{
    g_autofree struct pending_lookup *lookup = context;

    lookup->metering->lookup_bytes -= lookup->length + LOOKUP_OVERHEAD_BYTES;
    lookup->client->connection->peer->pending_bytes -= lookup->length + LOOKUP_OVERHEAD_BYTES;
    if (entries)
        tg_admission_restore_call(lookup->metering->options.admission, entries);
    handle_line(lookup->metering, lookup->client, lookup->line, lookup->length,
                entries ? LOOKUP_DONE : LOOKUP_FAILED);
    tg_connection_unref(lookup->client->connection);
}

/* Returns false if this process's lookups take more of LOOKUP_BYTES_MAX than is left. */
static bool start_lookup(struct exchange *exchange, const char *line, size_t length)
{
    const struct tg_admission_result *result = &exchange->result;
    struct tg_metering *metering = exchange->metering;
    struct tg_peer *peer = exchange->client->connection->peer;

    if (metering->lookup_bytes + peer->pending_bytes >= LOOKUP_BYTES_MAX)
        return false;

    struct pending_lookup *lookup = g_malloc(sizeof(*lookup) + length);

    *lookup = (struct pending_lookup){metering, exchange->client, length};
    memcpy(lookup->line, line, length);
    metering->lookup_bytes += length + LOOKUP_OVERHEAD_BYTES;
    peer->pending_bytes += length + LOOKUP_OVERHEAD_BYTES;
    tg_connection_ref(exchange->client->connection);
    tg_ledger_lookup_call(metering->options.ledger, result->labels.tenant, result->labels.call,
                          result->lookup_since, finish_lookup, lookup);
    return true;
}

static bool handle_line(struct tg_metering *metering, struct tg_metering_client *client, const char *line,
                        size_t length, enum lookup_state lookup_state)
{
    struct exchange exchange; /* too large to clear for each request */
    struct tg_refusal *refusal = &exchange.result.refusal;
    enum tg_admission_status status = TG_ADMISSION_DONE;

    tg_admission_result_init(&exchange.result, NULL);

    bool valid = tg_parse_request(line, length, &exchange.parsed, refusal);

    exchange.metering = metering;
    exchange.admission = metering->options.admission;
    exchange.client = client;
    exchange.op = find_op(exchange.parsed.op);
    exchange.result.labels.call = exchange.parsed.request.labels.call;
    exchange.parsed.request.ledger_searched = lookup_state == LOOKUP_DONE;
    if (exchange.op == TG_OP_COUNT && exchange.parsed.op && client->has_admin_ops)
        return false;
    if (exchange.op == TG_OP_COUNT && (valid || exchange.parsed.op)) {
        tg_refuse(refusal, TG_INVALID_REQUEST, TG_SCOPE_GLOBAL, "op",
                  "op must be reserve, progress, settle, cancel, identify, usage, statement or ping");
    } else if (valid && (ops[exchange.op].requires_call || exchange.parsed.precheck) &&
               !exchange.result.labels.call) {
        tg_refuse(refusal, TG_INVALID_REQUEST, TG_SCOPE_GLOBAL, "call", "call is missing");
    } else if (valid) {
        exchange.now = tg_now();
        /* After a lookup, the connection may be closed. */
        if (exchange.parsed.owner && lookup_state == LOOKUP_NONE)
            tg_owners_bind(metering->options.owners, &client->owner, exchange.parsed.owner);
        exchange.parsed.request.owner = client->owner;
        authenticate_request(&exchange);
        status = ops[exchange.op].run(&exchange);
        tg_admission_timer_rearm(metering->options.timer, exchange.now);
    }
    if (status == TG_NEEDS_LEDGER_LOOKUP &&
        (lookup_state == LOOKUP_FAILED || !start_lookup(&exchange, line, length)))
        refuse_unavailable(refusal, "the call cannot be looked up in the ledger");
    if (exchange.op == TG_OP_COUNT || refusal->code)
        tg_reply_write_result(tg_connection_get_output(client->connection), exchange.parsed.op,
                              &exchange.result, NULL);
    else if (status == TG_ADMISSION_DONE)
        send_or_defer_reply(&exchange);
    return true;
}

bool tg_metering_handle_line(struct tg_metering *metering, struct tg_metering_client *client,
                             const char *line, size_t length)
{
    return handle_line(metering, client, line, length, LOOKUP_NONE);
}

void tg_metering_remove_client(struct tg_metering *metering, struct tg_metering_client *client)
{
    struct tg_now now = tg_now();

    tg_admission_remove_waiter(metering->options.admission, &client->waiter, now);
    tg_owners_bind(metering->options.owners, &client->owner, NULL);
    tg_admission_timer_rearm(metering->options.timer, now);
}

static void refuse_acks(struct tg_metering *metering, const char *cause)
{
    struct tg_refusal refusal;

    refuse_unavailable(&refusal, cause);
    while (metering->acks.head) {
        g_autofree struct ack *ack = g_queue_pop_head_link(&metering->acks)->data;

        tg_reply_write_refusal(tg_connection_get_output(ack->connection), ack->op, ack->call, &refusal);
        tg_connection_unref(ack->connection);
    }
}

void tg_metering_handle_ledger_change(struct tg_metering *metering)
{
    const struct tg_ledger_status *ledger = tg_ledger_status(metering->options.ledger);

    tg_admission_set_outage(metering->options.admission, ledger->outage);
    while (metering->acks.head && ((struct ack *)metering->acks.head->data)->seq <= ledger->durable_seq) {
        g_autofree struct ack *ack = g_queue_pop_head_link(&metering->acks)->data;

        g_string_append_len(tg_connection_get_output(ack->connection), ack->reply, ack->length);
        tg_connection_unref(ack->connection);
    }
    if (ledger->outage)
        refuse_acks(metering, ledger->outage);
}

struct tg_metering *tg_metering_new(const struct tg_metering_options *options)
{
    return g_memdup2(&(struct tg_metering){*options, .scratch = g_string_new(NULL)},
                     sizeof(struct tg_metering));
}

void tg_metering_stop(struct tg_metering *metering)
{
    refuse_acks(metering, TG_STOPPING_MESSAGE);
}

void tg_metering_free(struct tg_metering *metering)
{
    g_string_free(metering->scratch, true);
    g_free(metering);
}
