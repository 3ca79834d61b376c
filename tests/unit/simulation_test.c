/*
 * Random callers, edits, crashes and clock steps against the invariants of admission. A failure names its
 * seed; SEED=n runs that one alone, and SEEDS=n runs more of them.
 */
#include "lib/policy/cost.h"
#include "tests/support/admission_fixture.h"

#define STEPS 10000
#define CALLERS 24
#define PICK(array) (array)[random_below(G_N_ELEMENTS(array))]

static const char *const tenants[] = {"t", "u", "v"};
static const char *const models[] = {"big", "small", "alias", NULL};
static const char *const names[] = {"w", "x", "y", "z", NULL, NULL, NULL, NULL};

enum stage {
    IDLE,
    WAITING,
    RUNNING,
    SETTLED, /* and waits for the commit */
};

struct caller {
    enum stage stage;
    char call[16], model[8];
    struct tg_request request;
    int64_t charged;
};

static struct {
    GRand *rng;
    int seed, step, calls;
    int64_t clock_error_ms;
    struct caller callers[CALLERS];
    GArray *acknowledged; /* of struct caller */
    GHashTable *refused;  /* calls */
    GHashTable *sums;     /* the ledger's charges, by tenant and period */
    guint summed;
    uint64_t seen[TG_CODES], retry_checks, ledger_lookups, corrections, evictions, shared_inputs;
} sim;

#define check(condition)                                                                                     \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            fail_msg("seed %d, step %d: %s", sim.seed, sim.step, #condition);                                \
    } while (0)

static int random_below(int bound)
{
    return g_rand_int_range(sim.rng, 0, bound);
}

/* The state that a refusal must not change. */
struct limit_state {
    int64_t used, held, in_flight[4], requests[4], tokens[4];
};

static struct limit_state get_limit_state(const char *tenant)
{
    struct tg_limiter *limiters[] = {&get_account(tenant)->limiter,
                                     &tg_admission_find_model(fixture.admission, "big")->limiter,
                                     &tg_admission_find_model(fixture.admission, "small")->limiter,
                                     tg_admission_get_host_limiter(fixture.admission)};
    struct limit_state limit_state = {get_period(tenant)->balance.used, .held = get_period(tenant)->held};

    for (size_t i = 0; i < G_N_ELEMENTS(limiters); i++) {
        limit_state.in_flight[i] = limiters[i]->in_flight;
        limit_state.requests[i] = tg_bucket_refill(&limiters[i]->requests, fixture.now.mono);
        limit_state.tokens[i] = tg_bucket_refill(&limiters[i]->tokens, fixture.now.mono);
    }
    return limit_state;
}

static void handle_result(struct caller *caller, const struct tg_admission_result *result)
{
    struct tg_request *request = &caller->request;

    sim.seen[result->refusal.code]++;
    if (result->refusal.code) {
        g_hash_table_add(sim.refused, g_strdup(caller->call));
        caller->stage = IDLE;
        return;
    }
    /* No silent change. */
    check(result->max_tokens == request->max_tokens || result->lowered_by);
    check(request->max_tokens == TG_UNSET || result->max_tokens <= request->max_tokens);
    check(g_strcmp0(result->labels.model, request->labels.model) == 0 || result->rerouted_by ||
          g_strcmp0(request->labels.model, "alias") == 0);
    caller->stage = RUNNING;
    g_strlcpy(caller->model, result->labels.model ?: "", sizeof(caller->model));
    request->labels.model = result->labels.model ? caller->model : NULL;
    request->max_tokens = result->max_tokens;
    request->admitted_at = result->admitted_at;
    request->tokens.output = 0;
}

static void check_admitted(const char *tenant, const struct tg_admission_result *result)
{
    const struct tg_period *period = get_period(tenant);
    const struct tg_model *model = tg_admission_find_model(fixture.admission, result->labels.model);
    int64_t quota = tg_account_get_effective_quota(get_account(tenant), period);
    const struct tg_limiter *limiter = &get_account(tenant)->limiter;

    check(quota == TG_UNSET || result->held == 0 || period->balance.used + period->held <= quota);
    check(limiter->max_in_flight == TG_UNSET || limiter->in_flight <= limiter->max_in_flight);
    check(!model ||
          (uint64_t)model->running_count <= (uint64_t)tg_object_get_number(model->object, TG_F_SLOTS));
    check(tg_bucket_refill(&tg_admission_get_host_limiter(fixture.admission)->tokens, fixture.now.mono) >= 0);
}

/* After a refusal's retry time, the rate or the period no longer refuses the call. */
static void check_retry_time(struct caller *caller)
{
    const struct tg_refusal *refusal = &fixture.result.refusal;
    bool by_rate = g_str_has_suffix(refusal->dimension, "_rate"),
         by_period = refusal->code == TG_QUOTA_EXCEEDED;

    if (!refusal->retry_after_ms || !(by_rate || by_period) || random_below(by_period ? 400 : 20) ||
        caller->request.digest)
        return;
    sim.retry_checks++;
    advance_clock(refusal->retry_after_ms);
    if (by_period && get_period(caller->request.labels.tenant)->balance.used)
        return; /* an earlier clock step used the next period */
    send_request(RESERVE, &caller->request);
    check(refusal->code == TG_OK || refusal->code == TG_QUEUE_FULL ||
          (by_period && refusal->retry_after_ms && !g_str_has_suffix(refusal->dimension, "_rate") &&
           refusal->code == TG_RATE_LIMITED));
}

/* A full queue refuses a tenant only if no other has two calls more in it. Only `big` has a queue_depth. */
static void check_queue_share(const char *tenant)
{
    const struct tg_holder_table *queued = &tg_admission_find_model(fixture.admission, "big")->queued_calls;

    for (size_t i = 0; i < G_N_ELEMENTS(tenants); i++)
        check(tg_holder_table_get_size(queued, get_account(tenants[i])) <=
              tg_holder_table_get_size(queued, get_account(tenant)) + 1);
}

static void start_call(struct caller *caller)
{
    struct tg_request *request = &caller->request;

    g_snprintf(caller->call, sizeof(caller->call), "c%d", sim.calls++);
    *request = (struct tg_request)TG_REQUEST_INIT;
    request->labels = (union tg_labels){.call = caller->call,
                                        .tenant = PICK(tenants),
                                        .model = PICK(models),
                                        .session = PICK(names),
                                        .task = PICK(names)};
    request->tokens.input = random_below(8) ? random_below(200) : random_below(5000);
    request->max_tokens = random_below(4) ? random_below(300) : TG_UNSET;
    request->choice_count = random_below(8) ? 1 : 3;
    request->ttl_ms = 1 + random_below(20000);
    request->digest = random_below(3) ? NULL : PICK(names);
    request->idempotency_key = request->digest ? PICK(names) : NULL;
    request->retry = random_below(2);
    request->estimated = random_below(4) == 0;

    struct limit_state before = get_limit_state(request->labels.tenant);

    send_request(RESERVE, request);

    /* A reserve affects other calls only by evicting one from a queue. */
    bool evicted = g_hash_table_size(fixture.queued_results);

    sim.evictions += evicted;
    if (fixture.result.refusal.code && !evicted) {
        struct limit_state after = get_limit_state(request->labels.tenant);

        check(memcmp(&before, &after, sizeof(before)) == 0);
        check_retry_time(caller);
    }
    if (fixture.result.refusal.code == TG_QUEUE_FULL && !evicted)
        check_queue_share(request->labels.tenant);
    check(fixture.result.refusal.code != TG_CONTEXT_TOO_LONG || !request->estimated);
    caller->stage = WAITING;
    if (fixture.status == TG_ADMISSION_QUEUED)
        return;
    if (!fixture.result.refusal.code && !fixture.result.observe)
        check_admitted(request->labels.tenant, &fixture.result);
    handle_result(caller, &fixture.result);
}

static void send_settle(struct caller *caller)
{
    const struct tg_admission_result *result = send_request(SETTLE, &caller->request);

    check(result->refusal.code == TG_OK || strcmp(result->refusal.dimension, "retention") == 0);
    caller->charged = result->charged;
    caller->stage = result->refusal.code ? IDLE : SETTLED;
}

static void continue_call(struct caller *caller)
{
    struct tg_request *request = &caller->request;
    int action = random_below(20);

    request->tokens.output += random_below(100);
    if (action < 8) {
        check(send_request(PROGRESS, request)->refusal.code == TG_OK);
    } else if (action < 10) {
        if (action == 8)
            send_request(CANCEL, request);
        caller->stage = random_below(2) ? IDLE : RUNNING; /* it may die, or settle after all */
    } else {
        request->outcome = random_below(2) ? TG_COMPLETED : random_below(TG_OUTCOMES);
        request->tokens.cached = random_below(request->tokens.input + 1);
        send_settle(caller);
    }
}

static void step_caller(struct caller *caller)
{
    if (caller->stage == IDLE)
        start_call(caller);
    else if (caller->stage == RUNNING)
        continue_call(caller);
    else if (caller->stage == WAITING && random_below(10) == 0)
        send_request(CANCEL, &caller->request);
}

static void deliver_queued_results(void)
{
    for (struct caller *caller = sim.callers;
         g_hash_table_size(fixture.queued_results) && caller < sim.callers + CALLERS; caller++)
        if (caller->stage == WAITING && get_queued_result(caller->call)) {
            handle_result(caller, get_queued_result(caller->call));
            g_hash_table_remove(fixture.queued_results, caller->call);
        }
    check(g_hash_table_size(fixture.queued_results) == 0);
}

static void commit_settles(void)
{
    commit_ledger();
    for (struct caller *caller = sim.callers; caller < sim.callers + CALLERS; caller++)
        if (caller->stage == SETTLED) {
            g_array_append_vals(sim.acknowledged, caller, 1);
            caller->stage = IDLE;
        }
}

static void repeat_old_settle(void)
{
    if (sim.acknowledged->len == 0)
        return;

    struct caller old = g_array_index(sim.acknowledged, struct caller, random_below(sim.acknowledged->len));
    guint entries = fixture.entries->len;

    old.request.labels.call = old.call;
    old.request.labels.model = old.request.labels.model ? old.model : NULL;
    send_request(SETTLE, &old.request);
    check(fixture.entries->len == entries);
    check(fixture.result.refusal.code || fixture.result.charged == old.charged);
}

static void simulate_crash(void)
{
    advance_clock(random_below(3000));
    crash_and_restart();
    g_hash_table_remove_all(sim.sums);
    sim.summed = 0;
    for (struct caller *caller = sim.callers; caller < sim.callers + CALLERS; caller++)
        if (caller->stage == WAITING)
            caller->stage = IDLE;
        else if (caller->stage == SETTLED)
            send_settle(caller);
}

static void edit_policy(void)
{
    static const char *const tenant_edits[] = {"token_rate=20k/min",
                                               "token_rate=900/s",
                                               "token_rate=",
                                               "token_burst=500",
                                               "token_burst=",
                                               "request_rate=5/s",
                                               "request_rate=",
                                               "max_in_flight=4",
                                               "max_in_flight=",
                                               "quota=40k/day",
                                               "quota=90k/week",
                                               "quota=200k/month",
                                               "quota=",
                                               "timezone=Asia/Tokyo",
                                               "timezone=",
                                               "quota_anchor=2026-01-31T06:00",
                                               "mode=observe",
                                               "mode=suspended",
                                               "mode=",
                                               "mode=",
                                               "mode=",
                                               "mode=",
                                               "task_max_tokens=9k",
                                               "task_max_tokens=",
                                               "session_max_calls=50",
                                               "session_max_calls=",
                                               "allow_fallback=true",
                                               "weight=3",
                                               "plan=p",
                                               "plan="};
    static const char *const other_edits[] = {"model big slots=1",
                                              "model big slots=6",
                                              "model big token_slots=3000",
                                              "model big token_slots=",
                                              "model big queue_depth=2",
                                              "model big queue_depth=",
                                              "model big input_weight=2.5 cached_weight=0.1",
                                              "model big input_weight=1",
                                              "model big light_model=small light_below=150",
                                              "model big light_model=",
                                              "model small token_rate=4k/s",
                                              "model small slots=2",
                                              "model small slots=",
                                              "host token_rate=6k/s",
                                              "host token_rate=",
                                              "host max_in_flight=12",
                                              "host max_in_flight=",
                                              "plan p token_rate=2k/s",
                                              "plan p token_rate=",
                                              "type chat max_tokens=200",
                                              "-type chat"};

    if (random_below(2))
        set_policy("tenant %s %s", PICK(tenants), PICK(tenant_edits));
    else
        set_policy("%s", PICK(other_edits));
}

static void step_clock(void)
{
    int64_t error_ms = random_below(2) ? 0 : random_below(2 * DAY_MS) - DAY_MS;

    fixture.now.wall_ms += error_ms - sim.clock_error_ms;
    sim.clock_error_ms = error_ms;
}

static int64_t *get_period_sum(const char *tenant, int64_t period_start)
{
    void *key = GSIZE_TO_POINTER(period_start * 256 + tenant[0]);

    if (!g_hash_table_contains(sim.sums, key))
        g_hash_table_insert(sim.sums, key, g_new0(int64_t, 1));
    return g_hash_table_lookup(sim.sums, key);
}

static void check_usage_equals_ledger(void)
{
    for (; sim.summed < fixture.entries->len; sim.summed++) {
        const struct tg_ledger_entry *entry = fixture.entries->pdata[sim.summed];

        *get_period_sum(entry->labels.tenant, entry->period_start) += entry->charged;
    }

    const char *tenant = PICK(tenants);
    const struct tg_period *period = get_period(tenant);

    check(period->balance.used == *get_period_sum(tenant, period->balance.start));
    check(period->held >= 0 && (period->ref_count || period->held == 0));
}

static void run_step(void)
{
    int action = random_below(2000);

    if (action < 1500)
        step_caller(&sim.callers[random_below(CALLERS)]);
    else if (action < 1700)
        commit_settles();
    else if (action < 1900)
        advance_and_expire(random_below(100) ? random_below(800) : random_below(DAY_MS / 4));
    else if (action < 1950)
        repeat_old_settle();
    else if (action < 1997)
        edit_policy();
    else if (action < 1998)
        step_clock();
    else
        simulate_crash();
    deliver_queued_results();
    check_usage_equals_ledger();
}

static struct tg_ledger_entry sum_entries(const GPtrArray *entries)
{
    struct tg_ledger_entry total = *(struct tg_ledger_entry *)entries->pdata[entries->len - 1];

    for (guint i = 0; i < entries->len; i++) {
        const struct tg_ledger_entry *entry = entries->pdata[i];

        check(entry->correction == (i > 0));
        check(entry->provisional || i == entries->len - 1);
        if (i < entries->len - 1)
            tg_entry_add(&total, entry, 1);
    }
    sim.corrections += entries->len - 1;
    return total;
}

static void check_charged_once(void)
{
    GHashTableIter iter;
    void *call, *entries;
    int64_t grouped_charge = 0, grouped_cost = 0; /* of calls in retry groups */

    g_hash_table_iter_init(&iter, fixture.by_call);
    while (g_hash_table_iter_next(&iter, &call, &entries)) {
        struct tg_ledger_entry total = sum_entries(entries);

        check(!g_hash_table_contains(sim.refused, call));
        /* Output is never free, and an attempt's own entry never charges more than its cost. */
        if (((GPtrArray *)entries)->len == 1 && !tg_outcome_is_free(total.outcome)) {
            check(total.charged >=
                  tg_compute_cost(&total.weights, &(struct tg_tokens){.output = total.tokens.output}));
            check(total.charged == total.cost || (total.attempt > 1 && total.charged < total.cost));
            sim.shared_inputs += total.charged < total.cost;
        }
        if (total.attempt) {
            grouped_charge += total.charged;
            grouped_cost += tg_outcome_is_free(total.outcome) ? 0 : total.cost;
        } else {
            check(total.charged == (tg_outcome_is_free(total.outcome) ? 0 : total.cost));
        }
    }
    check(grouped_charge >= 0 && grouped_charge <= grouped_cost);
    for (guint i = 0; i < sim.acknowledged->len; i++) {
        const struct caller *caller = &g_array_index(sim.acknowledged, struct caller, i);

        entries = g_hash_table_lookup(fixture.by_call, caller->call);
        check(entries);

        struct tg_ledger_entry total = sum_entries(entries);

        check(!total.provisional && total.charged == caller->charged);
        check(memcmp(&total.tokens, &caller->request.tokens, sizeof(total.tokens)) == 0);
    }
}

static void check_nothing_held_when_idle(void)
{
    for (int i = 0; i < 2; i++) /* a queued call may start, and then expire */
        advance_and_expire(MINUTE_MS);
    check(tg_admission_get_next_deadline(fixture.admission) == INT64_MAX);
    check(tg_admission_get_host_limiter(fixture.admission)->in_flight == 0 &&
          tg_admission_get_host_limiter(fixture.admission)->tokens.held == 0);
    for (size_t i = 0; i < G_N_ELEMENTS(tenants); i++) {
        const struct tg_account *account = get_account(tenants[i]);

        check(account->limiter.in_flight == 0 && account->limiter.tokens.held == 0);
        for (const struct tg_period *period = account->periods; period; period = period->next)
            check(period->held == 0 && period->ref_count == 0);
    }
    for (int i = 0; i < 2; i++) {
        const struct tg_model *model = tg_admission_find_model(fixture.admission, models[i]);

        check(model->running_count == 0 && model->resident_tokens == 0 && model->queue.length == 0 &&
              model->limiter.tokens.held == 0);
    }
}

static void run_seed(int seed)
{
    g_autoptr(GRand) rng = sim.rng = g_rand_new_with_seed(sim.seed = seed);
    g_autoptr(GArray) acknowledged = sim.acknowledged = g_array_new(false, false, sizeof(struct caller));
    g_autoptr(GHashTable) refused = sim.refused =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autoptr(GHashTable) sums = sim.sums = g_hash_table_new_full(NULL, NULL, NULL, g_free);

    memset(sim.callers, 0, sizeof(sim.callers));
    sim.summed = sim.clock_error_ms = 0;
    fixture_setup(NULL);
    fixture.dedup_capacity = 32;
    crash_and_restart();
    set_policy("host dedup_window=3d retention=3d");
    set_policy("plan p request_rate=20/s");
    set_policy("tenant u");
    set_policy("tenant v");
    set_policy("model small output_weight=0.3");
    set_policy("model big aliases=alias slots=3 queue_timeout=2s fallback=small output_weight=4");
    for (sim.step = 0; sim.step < STEPS; sim.step++)
        run_step();
    check_nothing_held_when_idle();
    check_charged_once();
    sim.ledger_lookups += fixture.ledger_lookups;
    fixture_teardown(NULL);
}

static void the_invariants_hold_through_millions_of_steps(void **)
{
    if (g_getenv("SEED")) {
        run_seed(g_ascii_strtoll(g_getenv("SEED"), NULL, 10));
        return;
    }
    for (int seed = 0; seed < g_ascii_strtoll(g_getenv("SEEDS") ?: "200", NULL, 10); seed++)
        run_seed(seed);
    /* Check that the run covered each case. */
    for (int code = TG_OK; code <= TG_CONTEXT_TOO_LONG; code++)
        assert_true(sim.seen[code] > 100);
    assert_true(sim.retry_checks > 100 && sim.ledger_lookups > 1000 && sim.corrections > 1000);
    assert_true(sim.evictions > 100 && sim.shared_inputs > 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_invariants_hold_through_millions_of_steps)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
