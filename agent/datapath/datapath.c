/* Startup, shutdown and the functions that modify the datapath. */
#include "agent/datapath/datapath.h"

#include "agent/datapath/internal.h"
#include "agent/datapath/migrate.h"
#include "lib/base/fd.h"
#include "lib/base/log.h"
#include "lib/bpf/pins.h"

#include <bpf/libbpf.h>
#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <stdio.h>

#define BINDING_CACHE_TTL (100 * TG_MILLISECOND)

/* Apply the prepared policy and attach the programs. Reused maps are live, so they get the policy only after
 * the last step that the kernel may refuse. */
static int activate_programs(struct tg_datapath *datapath, const char *maps_dir, struct tg_error *err)
{
    g_autoptr(tg_migration_t) migration = NULL;
    int status;

    if (!datapath->bpf.maps_reused) {
        tg_slots_commit(datapath->slots);
        migration = tg_migration_begin(maps_dir, &datapath->bpf, datapath->slots);
        if (!migration && g_file_test(maps_dir, G_FILE_TEST_EXISTS))
            tg_log(LOG_WARNING, "the maps in %s have another layout; buckets and counters are reset",
                   maps_dir);
    }
    status = tg_interfaces_attach_missing(datapath->interfaces, err);
    if (status)
        return status;
    if (datapath->bpf.maps_reused)
        tg_slots_commit(datapath->slots);
    status = tg_interfaces_replace_programs(datapath->interfaces, err);
    if (status)
        return status;
    if (migration)
        tg_migration_finish(migration);
    status = tg_bpf_send_request(datapath->bpf.control_fd,
                                 (struct tg_kernel_request){.op = TG_KERNEL_START_TIMER});
    if (status)
        return tg_fail_errno(err, status, "cannot start the BPF garbage collection timer");
    if (renameat2(datapath->lock_fd, "next", datapath->lock_fd, "maps", RENAME_EXCHANGE) &&
        renameat(datapath->lock_fd, "next", datapath->lock_fd, "maps"))
        return tg_fail_errno(err, -errno, "cannot move the new pins to %s", maps_dir);
    return 0;
}

static int load_and_attach(struct tg_datapath *datapath, const struct tg_datapath_options *options,
                           const struct tg_datapath_change *policy, struct tg_error *err)
{
    g_autofree char *maps_dir = g_build_filename(options->pin_dir, "maps", NULL);
    g_autofree char *next_dir = g_build_filename(options->pin_dir, "next", NULL);
    int status = tg_bpf_load(&datapath->bpf, maps_dir, options->max_tenants, options->max_flows, err);

    if (status)
        return status;
    datapath->slots = tg_slots_new(&datapath->bpf, options->ports, options->port_count);
    status = tg_slots_prepare(datapath->slots, policy, true, err);
    if (!status)
        status = tg_bpf_pin(&datapath->bpf, next_dir, err);
    return status ? status : activate_programs(datapath, maps_dir, err);
}

static int start_datapath(struct tg_datapath *datapath, const struct tg_datapath_options *options,
                          const struct tg_datapath_change *policy, struct tg_error *err)
{
    int status = tg_interfaces_new(&datapath->bpf, options, datapath->loop, &datapath->interfaces, err);

    if (status)
        return status;
    datapath->lock_fd = tg_pins_lock(options->pin_dir, err);
    if (datapath->lock_fd < 0)
        return datapath->lock_fd;
    tg_pin_remove(options->pin_dir, "next");
    status = load_and_attach(datapath, options, policy, err);
    tg_pin_remove(options->pin_dir, "next");
    if (status) { /* remove the directories if they are empty */
        unlinkat(datapath->lock_fd, "links", AT_REMOVEDIR);
        rmdir(options->pin_dir);
    }
    return status;
}

int tg_datapath_open(const struct tg_datapath_options *options, const struct tg_datapath_change *policy,
                     struct event_base *loop, struct tg_datapath **result, struct tg_error *err)
{
    struct tg_datapath *datapath = g_new0(struct tg_datapath, 1);

    datapath->lock_fd = -1;
    datapath->loop = loop;

    int status = start_datapath(datapath, options, policy, err);

    if (status) {
        tg_datapath_close(datapath);
        return status;
    }
    if (options->interfaces[0])
        datapath->reconciler = tg_reconciler_start(&datapath->bpf, options->ports, options->port_count);
    *result = datapath;
    return 0;
}

void tg_datapath_close(struct tg_datapath *datapath)
{
    if (!datapath)
        return;
    g_clear_pointer(&datapath->sample_event, event_free);
    ring_buffer__free(datapath->sample_ring);
    g_clear_pointer(&datapath->reconciler, tg_reconciler_stop);
    g_clear_pointer(&datapath->interfaces, tg_interfaces_free);
    g_clear_pointer(&datapath->slots, tg_slots_free);
    tg_bpf_unload(&datapath->bpf);
    tg_close(&datapath->lock_fd);
    g_free(datapath);
}

int tg_datapath_prepare(struct tg_datapath *datapath, const struct tg_datapath_change *change,
                        struct tg_error *err)
{
    return tg_slots_prepare(datapath->slots, change, false, err);
}

void tg_datapath_commit(struct tg_datapath *datapath)
{
    tg_slots_commit(datapath->slots);
}

void tg_datapath_abort(struct tg_datapath *datapath)
{
    tg_slots_abort(datapath->slots);
}

void tg_datapath_scale_rates(struct tg_datapath *datapath, const char *tenant, double rate_scale,
                             bool retry_storm, tg_time duration)
{
    struct tg_rate_scaling scaling = {.rate_scale = 1};
    uint32_t slot = tg_slots_find(datapath->slots, tenant);

    if (rate_scale > 0 && rate_scale < 1)
        scaling =
            (struct tg_rate_scaling){rate_scale, retry_storm, tg_read_clock(CLOCK_MONOTONIC) + duration};
    if (slot)
        tg_slots_scale_rates(datapath->slots, slot, &scaling);
}

/* The cache saves a system call for each reserve, and behind DNAT a search of the flow table. */
bool tg_datapath_bind_flow(struct tg_datapath *datapath, const struct tg_binding *binding,
                           struct tg_binding_refusal *refusal)
{
    tg_time now = tg_read_clock(CLOCK_MONOTONIC_COARSE);
    struct tg_binding_cache_entry entry = {tg_tuple_from_endpoints(binding->client, binding->server),
                                           tg_slots_find(datapath->slots, binding->tenant),
                                           datapath->bpf.settings->epoch, binding->connection_id,
                                           now + BINDING_CACHE_TTL};
    uint64_t hash =
        tg_hash_mix(entry.tuple.client.half[0], entry.tuple.client.half[1] + binding->client->port);
    struct tg_binding_cache_entry *cached = &datapath->binding_cache[(hash >> 32) % TG_BINDING_CACHE_SIZE];

    if (entry.slot < TG_SLOT_FIRST_TENANT ||
        (now < cached->expires_at && cached->slot == entry.slot && cached->epoch == entry.epoch &&
         cached->connection_id == entry.connection_id && tg_tuple_equal(&cached->tuple, &entry.tuple)))
        return true;

    struct tg_kernel_message message = {.request = {.op = TG_KERNEL_BIND_FLOW,
                                                    .slot = entry.slot,
                                                    .tuple = entry.tuple,
                                                    .bind_flags = binding->flags}};
    int result = tg_bpf_exchange_message(datapath->bpf.control_fd, &message);

    if (result > 0)
        *refusal = (struct tg_binding_refusal){result - 1, message.request.retry_after_ns};
    else
        *cached = entry;
    return result <= 0;
}

int tg_datapath_detach(struct tg_datapath *datapath, const char *interface, struct tg_error *err)
{
    return tg_interfaces_detach(datapath->interfaces, interface, err);
}
