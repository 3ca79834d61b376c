#include "agent/datapath/loader.h"

#include "lib/base/clock.h"
#include "lib/base/fd.h"
#include "lib/bpf/pins.h"

#include <bpf/bpf.h>
#include <bpf/btf.h>
#include <bpf/libbpf.h>
#include <errno.h>
#include <sodium.h>
#include <string.h>
#include <sys/mman.h>

#include "tollgate.skel.h"

#define MAP_BATCH_SIZE 4096
#define LPM_ENTRIES_PER_TENANT 10 /* 4 prefixes at the hash tables' load factor */
#define LPM_EXTRA_ENTRIES 90112
#define LPM_ENTRIES_PER_PAGE 8192 /* of 64 kB, since each buffer is mapped separately */

static unsigned char tuple_hash_key[crypto_shorthash_KEYBYTES];

/* Installed only while loading, to show the verifier's log. */
static int print_warning(enum libbpf_print_level level, const char *format, va_list args)
{
    return level == LIBBPF_WARN ? vfprintf(stderr, format, args) : 0;
}

static struct tg_layout compute_layout(const char *maps_dir, uint32_t max_tenants, uint32_t max_flows)
{
    struct tg_layout layout;
    struct timespec jiffy;

    if (!tg_pins_read_layout(maps_dir, &layout))
        randombytes_buf(layout.seeds, sizeof(layout.seeds));
    clock_getres(CLOCK_MONOTONIC_COARSE, &jiffy);
    layout.version = TG_LAYOUT_VERSION;
    layout.slot_count = TG_SLOT_FIRST_TENANT + max_tenants;
    layout.max_flows = max_flows;
    layout.prefix_entry_count =
        (LPM_ENTRIES_PER_TENANT * max_tenants / LPM_ENTRIES_PER_PAGE + 1) * LPM_ENTRIES_PER_PAGE +
        LPM_EXTRA_ENTRIES;
    layout.cpu_count = libbpf_num_possible_cpus();
    layout.jiffy_ns = jiffy.tv_nsec;
    return layout;
}

static void set_map_sizes(struct tg_skeleton *skeleton, const struct tg_layout *layout)
{
    bpf_map__set_max_entries(skeleton->maps.limits, 2 * layout->slot_count);
    bpf_map__set_max_entries(skeleton->maps.prefixes, 2 * layout->prefix_entry_count);
    bpf_map__set_max_entries(skeleton->maps.buckets, TG_SLOT_LIMITER(layout->slot_count) * TG_RATE_COUNT);
    bpf_map__set_max_entries(skeleton->maps.accounts, TG_SLOT_LIMITER(layout->slot_count));
    bpf_map__set_max_entries(skeleton->maps.counters, layout->slot_count);
    bpf_map__set_max_entries(skeleton->maps.tenant_drops, 2 * layout->slot_count);
    bpf_map__set_max_entries(skeleton->maps.tenants, layout->slot_count);
    bpf_map__set_max_entries(skeleton->maps.cpu_caches, layout->cpu_count * TG_CPU_CACHE_SIZE);
    bpf_map__set_max_entries(skeleton->maps.source_drops, layout->cpu_count * TG_SOURCE_DROP_CACHE_SIZE);
    bpf_map__set_max_entries(skeleton->maps.flows,
                             layout->max_flows + TG_MAX_TRANSIENT_FLOWS(layout->max_flows));
}

/* Replace the placeholder calls in `program` with calls of the kfunc `btf_id`. */
static void link_kfunc(struct bpf_program *program, int btf_id)
{
    size_t count = bpf_program__insn_cnt(program);
    g_autofree struct bpf_insn *instructions =
        g_memdup2(bpf_program__insns(program), count * sizeof(*instructions));

    for (struct bpf_insn *call = instructions; call < instructions + count; call++) {
        if (call->code == (BPF_JMP | BPF_CALL) && !call->src_reg &&
            call->imm == TG_ASSIGN_REQSK_PLACEHOLDER) {
            call->src_reg = BPF_PSEUDO_KFUNC_CALL;
            call->imm = btf_id;
        }
    }
    bpf_program__set_insns(program, instructions, count);
}

/* Enable SYN cookies if the kernel's BTF has their kfunc. Otherwise the verifier removes that code. */
static void detect_features(struct tg_skeleton *skeleton)
{
    struct btf *btf = btf__parse_raw("/sys/kernel/btf/vmlinux");
    int btf_id = btf ? btf__find_by_name_kind(btf, "bpf_sk_assign_tcp_reqsk", BTF_KIND_FUNC) : -ENOENT;
    struct bpf_program *program;

    if (btf_id > 0) {
        skeleton->rodata->features = (struct tg_kernel_features){
            .has_assign_reqsk = true,
            .has_mptcp = btf__find_by_name_kind(btf, "mptcp_sock", BTF_KIND_STRUCT) > 0};
        bpf_object__for_each_program (program, skeleton->obj)
            link_kfunc(program, btf_id);
    }
    btf__free(btf);
}

/* Whether every map is pinned with the expected type and sizes. With `reuse`, also bind `skeleton` to them.
 */
static bool match_pinned_maps(struct tg_skeleton *skeleton, const char *maps_dir, bool reuse)
{
    struct bpf_map *map;

    bpf_object__for_each_map (map, skeleton->obj) {
        if (bpf_map__is_internal(map))
            continue;

        TG_AUTO_CLOSE int pinned_fd = tg_pin_open(maps_dir, bpf_map__name(map));
        struct bpf_map_info info;

        if (!tg_map_get_info(pinned_fd, &info) || info.type != bpf_map__type(map) ||
            info.key_size != bpf_map__key_size(map) || info.value_size != bpf_map__value_size(map) ||
            info.max_entries != bpf_map__max_entries(map) || (reuse && bpf_map__reuse_fd(map, pinned_fd)))
            return false;
    }
    return true;
}

static size_t get_limits_size(const struct tg_bpf_object *bpf)
{
    return sizeof(*bpf->limits) * 2 * bpf->layout.slot_count;
}

static void *mmap_map(const struct tg_bpf_object *bpf, const char *name, size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, tg_bpf_get_map_fd(bpf, name), 0);

    return memory == MAP_FAILED ? NULL : memory;
}

int tg_bpf_load(struct tg_bpf_object *bpf, const char *maps_dir, uint32_t max_tenants, uint32_t max_flows,
                struct tg_error *err)
{
    struct tg_layout pinned;

    bpf->skeleton = tg_skeleton__open();
    if (!bpf->skeleton || sodium_init() < 0)
        return tg_fail_errno(err, -errno, "cannot open the embedded BPF object");
    crypto_shorthash_keygen(tuple_hash_key);
    bpf->layout = compute_layout(maps_dir, max_tenants, max_flows);
    bpf->skeleton->rodata->load_config = bpf->layout;
    set_map_sizes(bpf->skeleton, &bpf->layout);
    detect_features(bpf->skeleton);
    bpf->has_syn_cookies = bpf->skeleton->rodata->features.has_assign_reqsk;
    bpf->maps_reused = tg_pins_read_layout(maps_dir, &pinned) && pinned.version == TG_LAYOUT_VERSION &&
                       match_pinned_maps(bpf->skeleton, maps_dir, false);
    if (bpf->maps_reused && !match_pinned_maps(bpf->skeleton, maps_dir, true))
        return tg_fail_errno(err, -errno, "cannot reuse the maps in %s", maps_dir);

    libbpf_set_print(print_warning);

    int status = tg_skeleton__load(bpf->skeleton);

    libbpf_set_print(NULL);
    if (status)
        return tg_fail_errno(err, status,
                             "cannot load the BPF programs and maps (Linux 6.1 or later is required)");
    bpf->control_fd = tg_bpf_get_program_fd(bpf, "tg_control");
    bpf->settings = mmap_map(bpf, "settings", sizeof(*bpf->settings));
    bpf->limits = mmap_map(bpf, "limits", get_limits_size(bpf));
    if (!bpf->settings || !bpf->limits ||
        bpf_map_update_elem(tg_bpf_get_map_fd(bpf, "layout"), &(uint32_t){0}, &bpf->layout, BPF_ANY))
        return tg_fail_errno(err, -errno, "cannot access the BPF maps settings, limits and layout");
    if (!bpf->maps_reused)
        randombytes_buf(bpf->settings->syn_secrets, sizeof(bpf->settings->syn_secrets));
    return 0;
}

void tg_bpf_unload(struct tg_bpf_object *bpf)
{
    if (bpf->settings)
        munmap(bpf->settings, sizeof(*bpf->settings));
    if (bpf->limits)
        munmap(bpf->limits, get_limits_size(bpf));
    tg_skeleton__destroy(bpf->skeleton);
}

int tg_bpf_pin(const struct tg_bpf_object *bpf, const char *dir, struct tg_error *err)
{
    int status = tg_pin_create(bpf->control_fd, dir, "control");
    struct bpf_map *map;

    bpf_object__for_each_map (map, bpf->skeleton->obj)
        if (!status && !bpf_map__is_internal(map))
            status = tg_pin_create(bpf_map__fd(map), dir, bpf_map__name(map));
    return status ? tg_fail_errno(err, status, "cannot pin the maps in %s", dir) : 0;
}

int tg_bpf_get_map_fd(const struct tg_bpf_object *bpf, const char *name)
{
    return bpf_object__find_map_fd_by_name(bpf->skeleton->obj, name);
}

int tg_bpf_get_program_fd(const struct tg_bpf_object *bpf, const char *name)
{
    return bpf_program__fd(bpf_object__find_program_by_name(bpf->skeleton->obj, name));
}

int tg_bpf_exchange_message(int control_fd, struct tg_kernel_message *message)
{
    LIBBPF_OPTS(bpf_test_run_opts, run, .data_in = message, .data_size_in = sizeof(*message),
                .data_out = message, .data_size_out = sizeof(*message));
    int status;

    while ((status = bpf_prog_test_run_opts(control_fd, &run)) == -EINTR)
        ;
    return status ? status : (int)run.retval;
}

int tg_bpf_send_request(int control_fd, struct tg_kernel_request request)
{
    return tg_bpf_exchange_message(control_fd, &(struct tg_kernel_message){.request = request});
}

int tg_bpf_refresh_view(int control_fd, uint32_t slot, struct tg_tenant_view *view)
{
    struct tg_kernel_message message = {.request = {.op = TG_KERNEL_PUBLISH, .slot = slot}};
    int status = tg_bpf_exchange_message(control_fd, &message);

    if (view)
        *view = message.view;
    return status;
}

uint64_t tg_bpf_get_jiffies(int control_fd)
{
    struct tg_kernel_message message = {.request.op = TG_KERNEL_GET_JIFFIES};

    tg_bpf_exchange_message(control_fd, &message);
    return message.request.flow.seen_at;
}

int tg_map_for_each(int map_fd, bool (*visit)(const void *key, const void *value, void *context),
                    void *context)
{
    struct bpf_map_info info;
    uint64_t position;
    int status = 0;

    if (!tg_map_get_info(map_fd, &info))
        return -EBADF;

    g_autofree char *keys = g_malloc_n(MAP_BATCH_SIZE, info.key_size);
    g_autofree char *values = g_malloc_n(MAP_BATCH_SIZE, info.value_size);

    for (uint64_t *start = NULL; status != -ENOENT; start = &position) {
        uint32_t count = MAP_BATCH_SIZE;

        status = bpf_map_lookup_batch(map_fd, start, &position, keys, values, &count, NULL);
        if (status && status != -ENOENT)
            return status;
        for (size_t i = 0; i < count; i++)
            if (!visit(keys + i * info.key_size, values + i * info.value_size, context))
                return 0;
    }
    return 0;
}

struct tg_tuple tg_tuple_from_endpoints(const struct tg_endpoint *client, const struct tg_endpoint *server)
{
    struct tg_tuple tuple = {.client_port = client->port, .server_port = server ? server->port : 0};

    memcpy(&tuple.client, &client->address, sizeof(tuple.client));
    if (server)
        memcpy(&tuple.server, &server->address, sizeof(tuple.server));
    return tuple;
}

void tg_tuple_to_endpoints(const struct tg_tuple *tuple, struct tg_endpoint *client,
                           struct tg_endpoint *server)
{
    memcpy(&client->address, &tuple->client, sizeof(client->address));
    memcpy(&server->address, &tuple->server, sizeof(server->address));
    client->port = tuple->client_port;
    server->port = tuple->server_port;
}

int tg_tuple_equal(const void *a, const void *b)
{
    return !memcmp(a, b, sizeof(struct tg_tuple));
}

static unsigned hash_tuple(const void *tuple)
{
    unsigned hash[crypto_shorthash_BYTES / sizeof(unsigned)];

    crypto_shorthash((unsigned char *)hash, tuple, sizeof(struct tg_tuple), tuple_hash_key);
    return hash[0];
}

GHashTable *tg_tuple_table_new(void)
{
    return g_hash_table_new_full(hash_tuple, tg_tuple_equal, g_free, NULL);
}
