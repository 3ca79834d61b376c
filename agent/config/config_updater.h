/*
 * Serialises updates of the policy and the API keys. Each is validated on the event loop, committed on a
 * worker thread, and only then activated, in the kernel and in admission together. In a fleet the updater
 * also applies the other hosts' updates, and fetches them before each local one.
 */
#pragma once

#include "agent/config/config.h"
#include "agent/datapath/datapath.h"
#include "agent/fleet/fleet.h"

struct tg_config_updater;

struct tg_config_update {
    /* Optional: read `store` on the worker thread, before each call of `prepare`. */
    int (*load)(struct tg_config_update *update, struct tg_db *store);
    /* Fill `change` and `description`, or set `key`. Called again if another host commits first. */
    int (*prepare)(struct tg_config_update *update);
    /* With status 0, `change` has the edits that altered something. */
    void (*done)(struct tg_config_update *update, int status);
    const char *user;
    bool dry_run;
    bool is_rollback; /* skips the sanity checks, since the values were active before */
    int64_t rollback_version;
    bool changes_keys; /* of a rollback, which is then committed even if it has no edits */
    struct tg_error *err;

    int64_t changed_key_count; /* retired or restored with a policy change; set for `done` */
    struct tg_change *change;
    char *description;
    struct tg_api_key *key;
    bool key_exists; /* so there is nothing to commit */
};

/* Free `change`, `description` and `key`. The submitter calls it after `done`. */
void tg_config_update_clear(struct tg_config_update *update);

/* Everything is borrowed. */
struct tg_config_updater_options {
    struct tg_config *config;
    struct tg_db *store;          /* from now on, only the updater's thread may use it */
    struct tg_datapath *datapath; /* NULL with no interface */
    struct tg_fleet *fleet;       /* NULL on a standalone host, like `fleet_uri` */
    const char *fleet_uri;
    /* `change` is committed, and applied to config->policy and the kernel. */
    void (*on_policy_change)(void *context, const struct tg_change *change);
    void *context;
};

/* Starts a thread. */
struct tg_config_updater *tg_config_updater_new(struct event_base *loop,
                                                const struct tg_config_updater_options *options);

/* Finish the update that is being committed, and fail the others with -ECANCELED. */
void tg_config_updater_stop(struct tg_config_updater *updater);
void tg_config_updater_free(struct tg_config_updater *updater);

/* `update` must stay valid until its `done` is called, which may be before this returns. */
void tg_config_updater_submit(struct tg_config_updater *updater, struct tg_config_update *update);

/* After each heartbeat: fetch if the fleet's `version` differs from the store's, or if `reconnected`. */
void tg_config_updater_handle_heartbeat(struct tg_config_updater *updater, struct tg_config_version version,
                                        bool reconnected);
