/*
 * One cycle: [fetch, validate, commit the fleet's updates] -> [load] -> prepare and validate -> commit.
 * The *_job functions run on the worker thread, and each on_* function runs on the event loop after its job.
 */
#include "agent/config/config_updater.h"

#include "agent/config/kernel_policy.h"
#include "agent/config/key_ownership.h"
#include "agent/fleet/config_sync.h"
#include "agent/runtime/async.h"
#include "agent/runtime/worker.h"
#include "lib/base/log.h"
#include "lib/policy/sanity_checks.h"
#include "lib/storage/postgres/schema.h"

#include <errno.h>
#include <stdio.h>

#define POSTGRES_TIMEOUT_MS 60000
#define ATTEMPTS_MAX 50                         /* of one update, when other hosts commit first */
#define REJECTED_RETRY_INTERVAL (5 * TG_SECOND) /* of a fleet version that this host cannot apply */

struct tg_config_updater {
    struct tg_job job;
    struct tg_config_updater_options options;
    struct tg_worker *worker;
    GQueue queue;
    bool busy, stopping, needs_fetch, connected;
    int attempt_count;
    struct tg_config_version fleet_version;
    int64_t rejected_version;
    tg_time rejected_at;
    struct tg_error rejection;                /* "" while the active policy is the fleet's */
    struct tg_datapath_change *kernel_policy; /* while the datapath is prepared */

    /* The worker thread owns the rest while `job` is posted. */
    struct tg_pg *pg;                   /* NULL on a standalone host */
    struct tg_config_version committed; /* in the store */
    struct tg_config_version base;      /* everything after this is new in the open transaction */
    struct tg_config_update *update;    /* NULL in a cycle that only fetches */
    enum tg_fetch_mode fetch_mode;
    struct tg_change *fetched_change;
    bool fetched_is_valid;
    GPtrArray *changed_keys;
};

static void start_next_cycle(struct tg_config_updater *updater);
static void start_fetch(struct tg_config_updater *updater);

static void post_job(struct tg_config_updater *updater, int (*run)(struct tg_job *),
                     void (*done)(struct tg_job *))
{
    updater->job = (struct tg_job){run, .done = done};
    tg_worker_post(updater->worker, &updater->job);
}

/* Phase one: do everything that can fail, and leave the old policy active. `update` is NULL for a fetch. */
static int validate_change(struct tg_config_updater *updater, struct tg_change *change,
                           const struct tg_config_update *update, struct tg_error *err)
{
    struct tg_policy *policy = updater->options.config->policy;
    int status = tg_policy_apply(policy, change, err);

    if (status)
        return status;
    if (update && !update->is_rollback)
        status = tg_policy_check_sanity(policy, change, err);
    if (status == 0 && updater->options.datapath && !(update && update->dry_run) && change->edits->len) {
        updater->kernel_policy = tg_kernel_policy_new(policy, change);
        status = tg_datapath_prepare(updater->options.datapath, updater->kernel_policy, err);
    }
    if (status)
        g_clear_pointer(&updater->kernel_policy, tg_kernel_policy_free);
    tg_policy_revert(policy, change);
    return status;
}

/* Phase two: activate a validated change and the changed keys, or discard them if they were not committed. */
static void activate_or_discard(struct tg_config_updater *updater, const struct tg_change *change,
                                bool committed)
{
    struct tg_config *config = updater->options.config;
    g_autoptr(GPtrArray) keys = g_steal_pointer(&updater->changed_keys);

    if (updater->kernel_policy)
        (committed ? tg_datapath_commit : tg_datapath_abort)(updater->options.datapath);
    g_clear_pointer(&updater->kernel_policy, tg_kernel_policy_free);
    if (!committed)
        return;
    config->policy_version = updater->committed.version;
    tg_api_keys_update(config->keys, keys, updater->base.revision == 0);
    if (change->edits->len) {
        tg_policy_redo(config->policy, change);
        updater->options.on_policy_change(updater->options.context, change);
    }
}

static int commit_transaction(struct tg_config_updater *updater, struct tg_error *err)
{
    struct tg_db *store = updater->options.store;
    struct tg_config_version version = tg_store_get_version(store);

    updater->changed_keys = tg_api_keys_read(store, updater->base.revision);

    int status = tg_db_commit(store, err);

    if (status == 0)
        updater->committed = version;
    tg_store_preallocate(store);
    return status;
}

static void finish_cycle(struct tg_config_updater *updater, int status, const struct tg_error *err)
{
    struct tg_config_update *update = g_steal_pointer(&updater->update);
    const struct tg_config *config = updater->options.config;

    if (updater->options.fleet)
        tg_fleet_set_policy(updater->options.fleet, config->policy, config->policy_version,
                            updater->rejection.text);
    if (update && status && err != update->err)
        *update->err = *err;
    if (update)
        update->done(update, status);
    updater->busy = false;
    start_next_cycle(updater);
}

static bool creates_tenant(const struct tg_change *change)
{
    for (guint i = 0; i < change->edits->len; i++)
        if (tg_change_get_edit(change, i)->kind == TG_TENANT && !tg_change_get_edit(change, i)->before)
            return true;
    return false;
}

static void write_policy_update(struct tg_db *store, struct tg_config_update *update)
{
    int64_t now_ms = tg_now().wall_ms;

    tg_store_write(store, update->change,
                   &(struct tg_change_metadata){now_ms, update->user, update->description});
    if (update->is_rollback)
        update->changed_key_count = tg_keys_roll_back(store, update->rollback_version, now_ms);
    else
        update->changed_key_count =
            creates_tenant(update->change) ? tg_keys_retire_for_reused_names(store, now_ms) : 0;
}

static int commit_update_job(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;
    struct tg_config_update *update = updater->update;
    struct tg_db *store = updater->options.store;

    updater->base = updater->committed;
    tg_db_begin(store);
    if (update->key)
        tg_api_keys_write(store, update->key);
    else
        write_policy_update(store, update);

    int status = updater->pg ? tg_config_sync_publish(updater->pg, store, updater->base, &job->err) : 0;

    if (status == 0)
        return commit_transaction(updater, &job->err);
    tg_store_rollback(store);
    if (status == -EIO)
        return tg_fail(&job->err, status, "the fleet may or may not have the change: %s", job->err.text);
    return status;
}

static void on_update_committed(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;

    activate_or_discard(updater, updater->update->change, job->status == 0);
    if (job->status == -EAGAIN && updater->pg && updater->attempt_count < ATTEMPTS_MAX)
        start_fetch(updater);
    else
        finish_cycle(updater, job->status, &job->err);
}

void tg_config_update_clear(struct tg_config_update *update)
{
    g_clear_pointer(&update->change, tg_change_free);
    g_clear_pointer(&update->description, g_free);
    g_clear_pointer(&update->key, g_rc_box_release);
}

static void prepare_update(struct tg_config_updater *updater)
{
    struct tg_config_update *update = updater->update;

    tg_config_update_clear(update);
    update->change = tg_change_new();
    updater->attempt_count++;

    int status = update->prepare(update);

    if (status == 0 && !update->key && *updater->rejection.text)
        status = tg_fail(update->err, -EBUSY, "%s; make the change on another host", updater->rejection.text);
    if (status == 0)
        status = validate_change(updater, update->change, update, update->err);
    if (status || update->dry_run ||
        (update->key ? update->key_exists : !update->change->edits->len && !update->changes_keys))
        finish_cycle(updater, status, update->err);
    else
        post_job(updater, commit_update_job, on_update_committed);
}

static int load_update_job(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;
    int status = updater->update->load(updater->update, updater->options.store);

    if (status)
        job->err = *updater->update->err;
    return status;
}

static void on_update_loaded(struct tg_job *job)
{
    if (job->status)
        finish_cycle((struct tg_config_updater *)job, job->status, &job->err);
    else
        prepare_update((struct tg_config_updater *)job);
}

static void start_update(struct tg_config_updater *updater)
{
    if (updater->update->load)
        post_job(updater, load_update_job, on_update_loaded);
    else
        prepare_update(updater);
}

/* Write the fleet's updates in a transaction, which stays open while the event loop validates them. */
static int fetch_job(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;
    struct tg_db *store = updater->options.store;

    tg_db_begin(store);

    int status = tg_config_sync_fetch(updater->pg, store, updater->fetch_mode, &updater->base, &job->err);

    if (status) {
        tg_store_rollback(store);
        return status;
    }
    updater->fetched_change = tg_change_new();
    updater->fetched_is_valid =
        tg_store_read_since(store, updater->base.version, updater->fetched_change, &job->err) == 0;
    return 0;
}

static int commit_fetch_job(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;

    if (updater->fetched_is_valid)
        return commit_transaction(updater, &job->err);
    tg_store_rollback(updater->options.store);
    return 0;
}

static void on_fetch_committed(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;
    g_autoptr(tg_change) change = g_steal_pointer(&updater->fetched_change);

    activate_or_discard(updater, change, updater->fetched_is_valid && job->status == 0);
    if (job->status == 0 && !updater->fetched_is_valid && updater->fetch_mode == TG_FETCH_ALL) {
        /* Key revocations must take effect even if the policy is rejected. */
        updater->fetch_mode = TG_FETCH_KEYS;
        start_fetch(updater);
    } else if (job->status == 0 && updater->update) {
        start_update(updater);
    } else {
        finish_cycle(updater, job->status, &job->err);
    }
}

static void reject_fleet_version(struct tg_config_updater *updater, const struct tg_error *cause)
{
    struct tg_error rejection;

    snprintf(rejection.text, sizeof(rejection.text),
             "this host cannot apply the fleet's policy, and stays at version %ld: %.400s",
             updater->committed.version, cause->text);
    if (strcmp(rejection.text, updater->rejection.text) != 0)
        tg_log(LOG_ERR, "%s", rejection.text);
    updater->rejection = rejection;
    updater->rejected_version = updater->fleet_version.version;
    updater->rejected_at = tg_now().mono;
}

static void on_fetched(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;
    const struct tg_policy *policy = updater->options.config->policy;
    g_autoptr(tg_change) delta = g_steal_pointer(&updater->fetched_change);

    if (job->status) {
        finish_cycle(updater,
                     tg_fail(&job->err, job->status,
                             "nothing was changed, as the fleet's policy cannot be read (to serve meanwhile: "
                             "`tollctl fleet overdraw`): %s",
                             job->err.text),
                     &job->err);
        return;
    }
    tg_store_rebase(delta, policy, updater->fetched_change = tg_change_new());
    if (updater->base.version == 0)
        tg_change_prune(updater->fetched_change, policy);
    if (updater->fetched_is_valid)
        updater->fetched_is_valid = validate_change(updater, updater->fetched_change, NULL, &job->err) == 0;
    if (!updater->fetched_is_valid)
        reject_fleet_version(updater, &job->err);
    else if (updater->fetch_mode == TG_FETCH_ALL)
        *updater->rejection.text = '\0';
    post_job(updater, commit_fetch_job, on_fetch_committed);
}

static void start_fetch(struct tg_config_updater *updater)
{
    updater->needs_fetch = false;
    post_job(updater, fetch_job, on_fetched);
}

/* Updates are too rare to keep a third PostgreSQL connection open per host. */
static int disconnect_job(struct tg_job *job)
{
    tg_pg_disconnect(((struct tg_config_updater *)job)->pg);
    return 0;
}

static void on_disconnected(struct tg_job *job)
{
    struct tg_config_updater *updater = (struct tg_config_updater *)job;

    updater->busy = updater->connected = false;
    start_next_cycle(updater);
}

static void start_next_cycle(struct tg_config_updater *updater)
{
    bool has_work =
        updater->queue.head || (!updater->stopping && (updater->needs_fetch || updater->connected));

    if (updater->busy || !has_work)
        return;
    updater->busy = true;
    updater->update = g_queue_pop_head(&updater->queue);
    updater->attempt_count = 0;
    updater->fetch_mode = TG_FETCH_ALL;
    if (updater->stopping) {
        finish_cycle(updater, -ECANCELED, &(struct tg_error){.text = TG_STOPPING_MESSAGE});
    } else if (!updater->pg) {
        start_update(updater);
    } else if (updater->update || updater->needs_fetch) {
        updater->connected = true;
        start_fetch(updater);
    } else {
        post_job(updater, disconnect_job, on_disconnected);
    }
}

void tg_config_updater_submit(struct tg_config_updater *updater, struct tg_config_update *update)
{
    g_queue_push_tail(&updater->queue, update);
    start_next_cycle(updater);
}

void tg_config_updater_handle_heartbeat(struct tg_config_updater *updater, struct tg_config_version version,
                                        bool reconnected)
{
    bool recently_rejected = *updater->rejection.text && version.version == updater->rejected_version &&
                             tg_now().mono - updater->rejected_at < REJECTED_RETRY_INTERVAL;

    updater->fleet_version = version;
    updater->needs_fetch |= reconnected;
    if (updater->busy)
        return;
    updater->needs_fetch |= version.revision != updater->committed.revision ||
                            (version.version != updater->committed.version && !recently_rejected);
    start_next_cycle(updater);
}

struct tg_config_updater *tg_config_updater_new(struct event_base *loop,
                                                const struct tg_config_updater_options *options)
{
    struct tg_config_updater updater = {
        .options = *options,
        .worker = tg_worker_new(loop),
        .pg = options->fleet ? tg_pg_new(options->fleet_uri, POSTGRES_TIMEOUT_MS) : NULL,
        .committed = tg_store_get_version(options->store),
    };

    tg_store_preallocate(options->store);
    if (options->fleet)
        tg_fleet_set_policy(options->fleet, options->config->policy, options->config->policy_version, NULL);
    return g_memdup2(&updater, sizeof(updater));
}

void tg_config_updater_stop(struct tg_config_updater *updater)
{
    updater->stopping = true;
    tg_worker_free(updater->worker);
}

void tg_config_updater_free(struct tg_config_updater *updater)
{
    g_clear_pointer(&updater->pg, tg_pg_free);
    g_free(updater);
}
