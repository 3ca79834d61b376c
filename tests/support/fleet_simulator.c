#include "tests/support/fleet_simulator.h"

struct simulator sim;

static bool sample_event(double rate_per_second)
{
    return g_rand_double(sim.rng) < rate_per_second * STEP_MS / 1000;
}

int random_between(int min, int max)
{
    return g_rand_int_range(sim.rng, min, max + 1);
}

struct tg_now get_host_time(const struct host *host)
{
    return (struct tg_now){(sim.now_ms - MIDNIGHT + DAY_MS) * TG_MILLISECOND, sim.now_ms + host->skew_ms};
}

static int64_t get_period_start(int period)
{
    return MIDNIGHT + (period - 1) * DAY_MS;
}

static void on_event(void *host, const struct tg_call_event *event)
{
    if (event->type != TG_EVENT_LEDGER_ENTRY)
        return;

    const struct tg_ledger_entry *entry = event->entry;

    ((struct host *)host)->used[entry->period_start >= MIDNIGHT] += entry->charged;
}

static void on_due(void *)
{
}

static void on_result(struct tg_waiter *waiter, const struct tg_admission_result *result)
{
    struct host *host = (struct host *)waiter;
    struct running_call call = {sim.now_ms + random_between(10, 300),
                                .max_tokens = MAX(result->max_tokens, 0)};

    call.output = random_between(0, call.max_tokens);
    REQUIRE(!host->disconnected || result->refusal.code != TG_QUOTA_EXCEEDED,
            "a disconnected host returned quota_exceeded");
    sim.result_counts[result->refusal.code]++;
    if (result->refusal.code)
        return;
    if (sim.client.admitted)
        sim.client.admitted(result, &call);
    g_strlcpy(call.id, result->labels.call, sizeof(call.id));
    g_queue_push_tail(&host->calls, g_memdup2(&call, sizeof(call)));
    host->admitted++;
}

static void check_database(void)
{
    struct tg_error err;

    REQUIRE(tg_pg_check(sim.pg, &err) == 0, "%s", err.text);
}

/* Start from the state that a host has on disk. */
static void start_host(struct host *host)
{
    static const uint8_t secret[TG_SECRET_SIZE];
    static struct tg_call_observer observers[G_N_ELEMENTS(sim.hosts)];
    struct tg_call_observer *observer = &observers[host - sim.hosts];

    *observer = (struct tg_call_observer){on_event, .context = host};
    host->admission = tg_admission_new(sim.policy, secret, 1024, get_host_time(host));
    tg_admission_add_observer(host->admission, observer);
    tg_leases_start(host->admission, on_due, host);
    for (int i = 0; i < PERIODS; i++) {
        struct tg_balance balance = {get_period_start(i), get_period_start(i + 1), get_period_start(i),
                                     .used = host->used[i]};

        tg_admission_restore_balance(host->admission, sim.tenant, &balance);
    }
    for (int i = 0; i < PERIODS; i++)
        tg_leases_restore(host->admission, sim.tenant, get_period_start(i), get_period_start(i + 1),
                          host->stored[i].end ? &host->stored[i] : NULL, get_host_time(host));
    host->reply_ms = 0;
    host->disconnected = false;
}

static void crash_host(struct host *host)
{
    json_object_put(g_steal_pointer(&host->heartbeat.recalled));
    tg_admission_free(host->admission);
    g_queue_clear_full(&host->calls, g_free);
}

void send_call(struct host *host, int64_t input, int64_t max_tokens)
{
    struct tg_request request = TG_REQUEST_INIT;
    struct tg_admission_result result;
    char id[24];

    g_snprintf(id, sizeof(id), "%ld", sim.calls++);
    request.labels.tenant = sim.tenant;
    request.labels.call = id;
    request.tokens.input = input;
    request.max_tokens = max_tokens;
    tg_admission_result_init(&result, id);
    if (tg_admission_reserve(host->admission, &request, &host->waiter, get_host_time(host), &result) ==
        TG_ADMISSION_DONE)
        on_result(&host->waiter, &result);
}

static void settle_call(struct host *host, const struct running_call *call)
{
    struct tg_request request = TG_REQUEST_INIT;
    struct tg_admission_result result;

    request.labels.tenant = sim.tenant;
    request.labels.call = call->id;
    request.tokens.output = call->output;
    tg_admission_result_init(&result, call->id);
    tg_admission_settle(host->admission, &request, get_host_time(host), &result);
    if (sim.client.settled)
        sim.client.settled(call);
}

static void make_calls(struct host *host)
{
    for (GList *link = host->calls.head, *next; link; link = next) {
        struct running_call *call = link->data;

        next = link->next;
        if (call->ends_ms > sim.now_ms)
            continue;
        settle_call(host, call);
        g_queue_delete_link(&host->calls, link);
        g_free(call);
    }
    for (int tries = 0; host->calls_per_second > 0 && tries < 10; tries++)
        if (sample_event(host->calls_per_second / 10)) {
            int input = random_between(1, 200);

            send_call(host, input, random_between(1, 400));
        }
}

static void finish_heartbeat(struct host *host)
{
    struct tg_heartbeat *heartbeat = &host->heartbeat;

    for (int i = 0; host->replied && i < heartbeat->request_count; i++)
        host->stored[heartbeat->requests[i].start >= MIDNIGHT] =
            heartbeat->replies[i].closed ? (struct tg_lease_reply){} : heartbeat->replies[i];
    host->disconnected = !host->replied;
    host->reply_ms = 0;
    tg_leases_set_disconnected(host->admission, host->disconnected, HOSTS, get_host_time(host));
    tg_heartbeat_finish(heartbeat, host->replied, host->admission, get_host_time(host));
}

/* With sim.faults, the request or the reply may be lost. */
static void start_heartbeat(struct host *host)
{
    bool arrives = sim.now_ms >= host->partitioned_until_ms;
    struct tg_error err;

    tg_heartbeat_collect(&host->heartbeat, host->admission, get_host_time(host));
    host->heartbeat.simulated_at = sim.now_ms;
    host->heartbeat.sequence++;
    REQUIRE(!arrives || tg_heartbeat_send(sim.pg, &host->heartbeat, &err) == 0, "%s", err.text);
    host->replied = arrives && !(sim.faults && random_between(1, 20) == 1);
    host->reply_ms = sim.now_ms + (!host->replied ? 500 : sim.faults ? random_between(1, 60) : 1);
    host->next_heartbeat_ms = sim.now_ms + TG_LEASE_TICK / TG_MILLISECOND;
}

static void replicate_usage(struct host *host)
{
    for (int i = 0; i < PERIODS; i++)
        if (host->replicated[i] != host->used[i])
            tg_pg_run(sim.pg,
                      "INSERT INTO tollgate.balances VALUES ($1, $2, $3, $4, $5, 0)"
                      " ON CONFLICT ON CONSTRAINT balances_pkey DO UPDATE SET used = $5",
                      "tiiii", sim.tenant, get_period_start(i), host->heartbeat.host_id,
                      get_period_start(i + 1), host->replicated[i] = host->used[i]);
    check_database();
}

static void step_host(struct host *host)
{
    if (sim.faults && sample_event(0.1))
        host->partitioned_until_ms = sim.now_ms + random_between(100, 6000);
    if (sim.faults && sample_event(0.1)) {
        crash_host(host);
        start_host(host);
    }
    if (sim.faults && sample_event(0.3))
        host->calls_per_second = random_between(0, 2) ? random_between(0, 60) : 0;
    tg_admission_expire(host->admission, get_host_time(host));
    make_calls(host);
    if (sim.client.step && host == sim.hosts)
        sim.client.step();
    if (host->reply_ms && sim.now_ms >= host->reply_ms)
        finish_heartbeat(host);
    if (!host->reply_ms && (sim.now_ms >= host->next_heartbeat_ms ||
                            tg_leases_get_next_due(host->admission) <= get_host_time(host).mono))
        start_heartbeat(host);
    if (sim.now_ms >= host->partitioned_until_ms && sample_event(2))
        replicate_usage(host);
}

static struct tg_account *get_account(const struct host *host)
{
    return tg_admission_find_account(host->admission, sim.tenant);
}

int64_t get_charged_and_held(int period)
{
    int64_t sum = 0;

    for (struct host *host = sim.hosts; host < sim.hosts + HOSTS; host++)
        sum += host->used[period] + tg_account_get_period(get_account(host), get_period_start(period))->held;
    return sum;
}

int64_t run_for(int seconds)
{
    const struct tg_account *limits = get_account(sim.hosts);
    int64_t max_in_flight = limits->limiter.max_in_flight, admitted = sim.result_counts[TG_OK];
    bool has_quota = tg_account_get_field(limits, TG_F_QUOTA)->text;

    for (int64_t until = sim.now_ms + seconds * 1000L; sim.now_ms < until; sim.now_ms += STEP_MS)
        for (struct host *host = sim.hosts; host < sim.hosts + HOSTS; host++) {
            int64_t in_flight = 0;

            step_host(host);
            for (int i = 0; has_quota && i < PERIODS; i++)
                REQUIRE(get_charged_and_held(i) <= QUOTA, "%ld is charged or held in period %d",
                        get_charged_and_held(i), i);
            for (struct host *other = sim.hosts; other < sim.hosts + HOSTS; other++)
                in_flight += other->calls.length;
            REQUIRE(max_in_flight == TG_UNSET || in_flight <= max_in_flight, "%ld in flight", in_flight);
        }
    return sim.result_counts[TG_OK] - admitted;
}

void set_load(double first, double second, double third)
{
    sim.hosts[0].calls_per_second = first;
    sim.hosts[1].calls_per_second = second;
    sim.hosts[2].calls_per_second = third;
}

static struct tg_change *set_fields(const char *fields)
{
    g_autoptr(json_object) json = json_tokener_parse(fields);
    struct tg_change *change = tg_change_new();
    g_autoptr(tg_policy_object) tenant = NULL;
    struct tg_error err;

    REQUIRE(!tg_object_new(TG_TENANT, sim.tenant, &tenant, &err) && !tg_object_set_json(tenant, json, &err) &&
                !tg_change_put(change, tenant, &err) && !tg_policy_apply(sim.policy, change, &err),
            "%s", err.text);
    return change;
}

void edit_tenant(const char *fields)
{
    g_autoptr(tg_change) change = set_fields(fields);

    for (struct host *host = sim.hosts; host < sim.hosts + HOSTS; host++)
        tg_admission_configure(host->admission, change, get_host_time(host));
}

void start_simulation(const char *scenario, const char *fields, int skew_ms)
{
    g_snprintf(sim.tenant, sizeof(sim.tenant), "%s-%d", scenario, sim.seed);
    g_rand_set_seed(sim.rng, sim.seed);
    memset(sim.result_counts, 0, sizeof(sim.result_counts));
    sim.policy = tg_policy_new(1);
    sim.started_ms = sim.now_ms = MIDNIGHT - 20000;
    tg_change_free(set_fields(fields));
    for (struct host *host = sim.hosts; host < sim.hosts + HOSTS; host++) {
        *host = (struct host){.waiter.send_result = on_result, .skew_ms = random_between(-skew_ms, skew_ms)};
        host->heartbeat.host_id = tg_pg_run(
            sim.pg, "INSERT INTO tollgate.hosts (name, state) VALUES ('simulated', 'active') RETURNING id",
            "");
        start_host(host);
    }
    check_database();
}

/* Check that every lease is returned once calls stop. */
void finish_simulation(void)
{
    sim.client = (struct client){};
    set_load(0, 0, 0);
    run_for(TG_LEASE_IDLE_TIMEOUT / TG_SECOND + 6);
    REQUIRE(!tg_pg_run(sim.pg, "SELECT count(*) FROM tollgate.leases WHERE tenant = $1", "t", sim.tenant),
            "a lease was kept");
    for (struct host *host = sim.hosts; host < sim.hosts + HOSTS; host++)
        crash_host(host);
    tg_policy_free(sim.policy);
}
