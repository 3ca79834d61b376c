#pragma once

#include "lib/storage/sqlite/policy_store.h"

/* The strings must outlive the fleet. */
struct tg_fleet_options {
    const char *uri, *host_name, *state_dir;
    uint32_t max_tenants;
};

/* Callbacks on the event loop. */
struct tg_fleet_hooks {
    /* After each successful heartbeat. `reconnected` is set for the first one, and after an outage. */
    void (*on_heartbeat)(void *context, struct tg_config_version fleet_version, bool reconnected);
    void (*on_admission_changed)(void *context); /* admission may have an earlier deadline */
    void *context;
};
