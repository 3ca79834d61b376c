#include "agent/agent.h"

#include "agent/admin/ops.h"
#include "agent/admission/dedup_cache.h"
#include "agent/compensation/scheduler.h"
#include "agent/config/kernel_policy.h"
#include "agent/feedback/rate_scaler.h"
#include "agent/fleet/local_state.h"
#include "agent/recording/drop_recorder.h"
#include "agent/recording/policy_audit.h"
#include "agent/recording/refusal_log.h"
#include "agent/sockets.h"
#include "agent/telemetry/metrics_server.h"
#include "lib/base/log.h"
#include "lib/bpf/pins.h"
#include "lib/net/capabilities.h"
#include "lib/storage/postgres/connection.h"

struct tg_agent {
    const struct tg_options *options;
    struct event_base *loop;
    int64_t started_at;

    struct tg_metrics_server *metrics_server; /* NULL with --metrics off */
    struct tg_sockets *sockets;
    struct tg_db *store;
    struct tg_ledger *ledger;
    struct tg_fleet *fleet; /* NULL on a standalone host */
    struct tg_config config;
    struct tg_admission *admission;
    struct tg_call_observer observer;

    /* NULL with no interface. */
    struct tg_datapath *datapath;
    struct tg_rate_scaler *rate_scaler;
    struct tg_drop_recorder *drop_recorder;
    struct tg_flow_binder *flow_binder;

    struct tg_admission_timer *admission_timer;
    struct tg_time_slicer *time_slicer;
    struct tg_refusal_log *refusal_log;
    struct tg_policy_audit *policy_audit;
    struct tg_flush_barrier *flush_barrier;
    struct tg_async_reader *async_reader;
    struct tg_config_updater *config_updater;
    struct tg_scraper *scraper;
    struct tg_telemetry *telemetry;
    struct tg_account_ops *account_ops;
    struct tg_owners *owners;
    struct tg_metering *metering;
    struct tg_admin *admin;
    struct tg_kernel_ops *kernel_ops;
    struct tg_compensator_deps compensator_deps;
    struct tg_compensator *compensator;
};

static void on_admission_event(void *context, const struct tg_call_event *event)
{
    struct tg_agent *agent = context;

    if (event->type == TG_EVENT_LEDGER_ENTRY)
        tg_ledger_add_entry(agent->ledger, event->entry);
    else if (event->type == TG_EVENT_CHECKPOINT)
        tg_ledger_add_checkpoint(agent->ledger, event->checkpoint);
    else if (event->type == TG_EVENT_REFUSAL_COUNT)
        tg_ledger_count_refusal(agent->ledger, event->refusal_count);
    else if (event->type == TG_EVENT_RATE_SCALE && agent->rate_scaler)
        tg_rate_scaler_apply(agent->rate_scaler,
                             tg_admission_find_account(agent->admission, event->account->name),
                             event->rate_scale);
}

static void on_admission_change(void *agent)
{
    tg_admission_timer_rearm(((struct tg_agent *)agent)->admission_timer, tg_now());
}

static void on_ledger_change(void *context)
{
    struct tg_agent *agent = context;

    if (agent->metering)
        tg_metering_handle_ledger_change(agent->metering);
}

static void on_fleet_heartbeat(void *agent, struct tg_config_version version, bool reconnected)
{
    tg_config_updater_handle_heartbeat(((struct tg_agent *)agent)->config_updater, version, reconnected);
}

static void on_drop_sample(const struct tg_drop_sample *sample, void *context)
{
    struct tg_agent *agent = context;

    tg_drop_recorder_watch(agent->drop_recorder, sample->tenant);
    tg_kernel_ops_add_sample(agent->kernel_ops, sample);
}

/* A repeated settle is recognised by its entry, so no entry may be rolled up within the dedup window. */
static void update_retention(struct tg_agent *agent)
{
    const struct tg_policy_object *host = tg_policy_get_host(agent->config.policy);
    tg_time retention =
        MAX(tg_object_get_number(host, TG_F_RETENTION), tg_object_get_number(host, TG_F_DEDUP_WINDOW));

    tg_ledger_set_retention(agent->ledger, retention / TG_MILLISECOND);
}

static void on_policy_change(void *context, const struct tg_change *change)
{
    struct tg_agent *agent = context;

    tg_admission_configure(agent->admission, change, tg_now());
    tg_ledger_request_commit(agent->ledger);
    update_retention(agent);
    if (agent->rate_scaler) {
        g_autoptr(GPtrArray) tenants = tg_policy_list_affected_tenants(agent->config.policy, change);

        tg_rate_scaler_recompute(agent->rate_scaler, tenants);
    }
    on_admission_change(agent);
}

static void flush_recorders(void *context)
{
    struct tg_agent *agent = context;

    if (agent->drop_recorder)
        tg_drop_recorder_flush(agent->drop_recorder);
    tg_policy_audit_flush(agent->policy_audit);
}

static uint64_t count_admitted_calls(void *admission)
{
    return tg_admission_get_stats(admission).admitted;
}

static int open_listeners(struct tg_agent *agent, struct tg_error *err)
{
    const struct tg_options *options = agent->options;

    if (options->metrics.port &&
        tg_metrics_server_open(agent->loop, &options->metrics, &agent->metrics_server, err))
        return err->code;
    return tg_sockets_open(agent->loop, options->run_dir, &agent->sockets, err);
}

/* In a fleet, this also synchronises the policy store with the other hosts. */
static int open_databases(struct tg_agent *agent, struct tg_error *err)
{
    const struct tg_options *options = agent->options;
    struct tg_fleet_options fleet = {options->fleet_uri, options->host_name, options->state_dir,
                                     options->max_tenants};

    if (tg_db_open(options->state_dir, &tg_policy_schema, true, &agent->store, err) ||
        tg_ledger_open(options->state_dir, agent->loop, on_ledger_change, agent, &agent->ledger, err))
        return err->code;
    return options->fleet_uri ? tg_fleet_open(&fleet, agent->store, agent->ledger, &agent->fleet, err)
                              : tg_fleet_state_remove(options->state_dir, err);
}

static int open_admission(struct tg_agent *agent, struct tg_error *err)
{
    const uint8_t *secret =
        agent->fleet ? tg_fleet_get_secret(agent->fleet) : tg_ledger_get_secret(agent->ledger);

    if (!agent->config.policy_version && tg_ledger_status(agent->ledger)->durable_seq)
        tg_log(
            LOG_WARNING,
            "the ledger has entries, but policy.db is new or empty: no tenant or key from before is known");
    agent->admission = tg_admission_new(agent->config.policy, secret, TG_DEDUP_CACHE_CAPACITY, tg_now());
    agent->observer = (struct tg_call_observer){on_admission_event, .context = agent};
    tg_admission_add_observer(agent->admission, &agent->observer);

    int status = tg_ledger_restore(agent->ledger, agent->admission, tg_now(), err);

    return status == 0 && agent->fleet ? tg_fleet_restore(agent->fleet, agent->admission, err) : status;
}

static int open_datapath(struct tg_agent *agent, struct tg_error *err)
{
    const struct tg_datapath_options *options = &agent->options->datapath;

    if (!options->interfaces) {
        g_auto(GStrv) attached = tg_pins_list_interfaces(options->pin_dir);

        if (attached[0])
            tg_log(
                LOG_WARNING,
                "%s: an earlier agent's limits still hold there, and this one will not update them: give it "
                "--interface and --port, or run `tollctl detach`",
                attached[0]);
        return 0;
    }

    g_autoptr(tg_kernel_policy) policy = tg_kernel_policy_new(agent->config.policy, NULL);
    g_autoptr(GPtrArray) tenants = tg_policy_list(agent->config.policy, TG_TENANT);
    int status = tg_datapath_open(options, policy, agent->loop, &agent->datapath, err);

    if (status)
        return status;
    agent->rate_scaler = tg_rate_scaler_new(agent->loop, agent->admission, agent->datapath);
    tg_rate_scaler_recompute(agent->rate_scaler, tenants);
    agent->flow_binder = tg_flow_binder_new(agent->admission, agent->datapath);
    agent->drop_recorder =
        tg_drop_recorder_new(agent->loop, agent->admission, agent->ledger, agent->datapath);
    return 0;
}

/* The listeners come first and the kernel last, so that an agent that cannot start does not touch the kernel.
 */
static bool open_state(struct tg_agent *agent, struct tg_error *err)
{
    const struct tg_options *options = agent->options;
    g_autoptr(tg_change) seed = tg_change_new();

    return open_listeners(agent, err) == 0 && open_databases(agent, err) == 0 &&
           tg_config_load(&agent->config, agent->store, options->max_tenants, options->policy_file, seed,
                          err) == 0 &&
           open_admission(agent, err) == 0 && open_datapath(agent, err) == 0 &&
           tg_config_store_seed(&agent->config, agent->store, seed, err) == 0;
}

static void start_modules(struct tg_agent *agent)
{
    const struct tg_options *options = agent->options;
    struct event_base *loop = agent->loop;
    struct tg_config *config = &agent->config;

    update_retention(agent);
    tg_ledger_start(agent->ledger);
    agent->admission_timer = tg_admission_timer_new(loop, agent->admission, agent->ledger);
    agent->time_slicer = tg_time_slicer_new(loop, count_admitted_calls, agent->admission);
    agent->refusal_log = tg_refusal_log_new(agent->admission, agent->ledger);
    agent->policy_audit =
        tg_policy_audit_new(loop, agent->ledger, options->state_dir, &config->policy_version);
    agent->flush_barrier = tg_flush_barrier_new(loop, agent->ledger, flush_recorders, agent);
    agent->async_reader =
        tg_async_reader_new(loop, agent->flush_barrier, options->state_dir, options->fleet_uri);
    agent->config_updater = tg_config_updater_new(
        loop, &(struct tg_config_updater_options){config, agent->store, agent->datapath, agent->fleet,
                                                  options->fleet_uri, on_policy_change, agent});
    if (agent->fleet)
        tg_fleet_start(agent->fleet, loop,
                       &(struct tg_fleet_hooks){on_fleet_heartbeat, on_admission_change, agent});
    agent->scraper = tg_scraper_new(&(struct tg_scraper_options){
        loop, config->policy, &config->policy_version, agent->admission, on_admission_change, agent});
    agent->telemetry =
        tg_telemetry_new(loop,
                         &(struct tg_telemetry_sources){config->policy, &config->policy_version,
                                                        agent->admission, agent->ledger, agent->scraper,
                                                        agent->datapath, agent->fleet, agent->started_at},
                         options->otlp_url, options->host_name);
    if (agent->metrics_server)
        tg_metrics_server_start(agent->metrics_server, agent->telemetry, agent->time_slicer);
    agent->account_ops = tg_account_ops_new(agent->admission, agent->fleet, agent->async_reader);
    agent->owners = tg_owners_new(loop, agent->admission, agent->admission_timer);
    agent->metering = tg_metering_new(
        &(struct tg_metering_options){agent->admission, agent->admission_timer, config->keys, agent->ledger,
                                      agent->flow_binder, agent->account_ops, agent->owners});
    agent->admin = tg_admin_new(loop);
}

static int start_compensator(struct tg_agent *agent, struct tg_error *err)
{
    agent->compensator_deps = (struct tg_compensator_deps){
        .loop = agent->loop,
        .state_dir = agent->options->state_dir,
        .policy = agent->config.policy,
        .admission = agent->admission,
        .ledger = agent->ledger,
        .time_slicer = agent->time_slicer,
        .flush_barrier = agent->flush_barrier,
        .async_reader = agent->async_reader,
        .fleet = agent->fleet,
        .rate_scaler = agent->rate_scaler,
    };
    return tg_compensator_open(&agent->compensator_deps, &agent->compensator, err);
}

static void register_admin_ops(struct tg_agent *agent)
{
    struct tg_admin *admin = agent->admin;
    const struct tg_policy *policy = agent->config.policy;
    const char *state_dir = agent->options->state_dir;

    tg_policy_ops_register(admin, &agent->config, agent->config_updater, state_dir);
    tg_key_ops_register(admin, &agent->config, agent->config_updater);
    tg_object_ops_register(admin, policy, agent->admission, agent->datapath, agent->fleet);
    tg_ledger_ops_register(admin, policy, agent->admission, agent->ledger, agent->flush_barrier, agent->fleet,
                           state_dir);
    tg_compensation_ops_register(admin, agent->compensator, &agent->compensator_deps);
    tg_fleet_ops_register(admin, agent->fleet, agent->admission, agent->compensator);
    tg_status_op_register(admin, &agent->config, agent->admission, agent->ledger, agent->datapath,
                          agent->fleet, agent->started_at);
    tg_top_op_register(admin, policy, agent->admission, agent->ledger, agent->datapath, agent->time_slicer);
    agent->kernel_ops = tg_kernel_ops_register(admin, policy, agent->datapath, agent->flow_binder,
                                               agent->options->datapath.pin_dir);
    if (agent->datapath)
        tg_datapath_set_sample_handler(agent->datapath, on_drop_sample, agent);
}

/* Join the threads, and complete every pending operation while all modules still exist. */
static void stop_modules(struct tg_agent *agent)
{
    if (agent->fleet)
        tg_pg_interrupt_all();
    tg_admin_stop(agent->admin);
    tg_flush_barrier_stop(agent->flush_barrier);
    tg_time_slicer_stop(agent->time_slicer);
    tg_async_reader_stop(agent->async_reader);
    tg_config_updater_stop(agent->config_updater);
    if (agent->fleet)
        tg_fleet_stop(agent->fleet);
    tg_ledger_stop(agent->ledger);
    tg_metering_stop(agent->metering);
}

static void free_agent(struct tg_agent *agent)
{
    g_clear_pointer(&agent->metrics_server, tg_metrics_server_close);
    g_clear_pointer(&agent->sockets, tg_sockets_close);
    g_clear_pointer(&agent->compensator, tg_compensator_free);
    g_clear_pointer(&agent->admin, tg_admin_free);
    g_clear_pointer(&agent->metering, tg_metering_free);
    g_clear_pointer(&agent->owners, tg_owners_free);
    g_clear_pointer(&agent->account_ops, tg_account_ops_free);
    g_clear_pointer(&agent->telemetry, tg_telemetry_free);
    g_clear_pointer(&agent->scraper, tg_scraper_free);
    g_clear_pointer(&agent->config_updater, tg_config_updater_free);
    g_clear_pointer(&agent->async_reader, tg_async_reader_free);
    g_clear_pointer(&agent->flush_barrier, tg_flush_barrier_free);
    g_clear_pointer(&agent->policy_audit, tg_policy_audit_free);
    g_clear_pointer(&agent->refusal_log, tg_refusal_log_free);
    g_clear_pointer(&agent->time_slicer, tg_time_slicer_free);
    g_clear_pointer(&agent->flow_binder, tg_flow_binder_free);
    g_clear_pointer(&agent->drop_recorder, tg_drop_recorder_free);
    g_clear_pointer(&agent->rate_scaler, tg_rate_scaler_free);
    g_clear_pointer(&agent->datapath, tg_datapath_close);
    g_clear_pointer(&agent->fleet, tg_fleet_close);
    g_clear_pointer(&agent->admission_timer, tg_admission_timer_free);
    g_clear_pointer(&agent->ledger, tg_ledger_close);
    g_clear_pointer(&agent->admission, tg_admission_free);
    tg_config_clear(&agent->config);
    g_clear_pointer(&agent->store, tg_db_close);
    g_free(agent);
}

int tg_agent_open(const struct tg_options *options, struct event_base *loop, struct tg_agent **agent,
                  struct tg_error *err)
{
    struct tg_agent *opened = g_new(struct tg_agent, 1);

    *opened = (struct tg_agent){options, loop, .started_at = tg_now().wall_ms};
    if (!open_state(opened, err)) {
        free_agent(opened);
        return err->code;
    }
    /* Before any thread starts, since capabilities are per thread and inherited. */
    tg_drop_capabilities();
    start_modules(opened);

    int status = start_compensator(opened, err);

    register_admin_ops(opened);
    if (status == 0)
        status = tg_sockets_publish(opened->sockets, opened->metering, opened->admin, err);
    if (status) {
        stop_modules(opened);
        free_agent(opened);
        return status;
    }
    tg_log(LOG_INFO, "ready in %s, with policy version %ld", options->run_dir, opened->config.policy_version);
    *agent = opened;
    return 0;
}

void tg_agent_close(struct tg_agent *agent)
{
    tg_telemetry_flush(agent->telemetry);
    stop_modules(agent);
    free_agent(agent);
}
