/* Loads the BPF object, on new maps or on those that a previous agent pinned, and gives access to them. */
#pragma once

#include "include/tollgate/maps.h"
#include "lib/base/address.h"
#include "lib/base/error.h"

#include <glib.h>

struct tg_bpf_object {
    struct tg_skeleton *skeleton;
    struct tg_layout layout;
    struct tg_kernel_settings *settings; /* mmap of the `settings` map */
    struct tg_kernel_limits *limits;     /* mmap of the `limits` map */
    int control_fd;                      /* the program that handles struct tg_kernel_request */
    bool has_syn_cookies;                /* the kernel supports them; otherwise SYNs are only challenged */
    bool maps_reused;
};

/* Load the programs without attaching them. Reuses the maps in `maps_dir` if their layout and sizes match. */
[[nodiscard]] int tg_bpf_load(struct tg_bpf_object *bpf, const char *maps_dir, uint32_t max_tenants,
                              uint32_t max_flows, struct tg_error *err);
void tg_bpf_unload(struct tg_bpf_object *bpf);

/* Pin every map and the control program in `dir`. */
[[nodiscard]] int tg_bpf_pin(const struct tg_bpf_object *bpf, const char *dir, struct tg_error *err);

/* `bpf` owns the returned descriptors. */
int tg_bpf_get_map_fd(const struct tg_bpf_object *bpf, const char *name);
int tg_bpf_get_program_fd(const struct tg_bpf_object *bpf, const char *name);

/* Requests to a control program, from any thread. The reply overwrites `message`. Return 0 or -errno. */
int tg_bpf_exchange_message(int control_fd, struct tg_kernel_message *message);
int tg_bpf_send_request(int control_fd, struct tg_kernel_request request);

/* Update the `tenants` entry of `slot`, and copy it to `view` unless that is NULL. */
int tg_bpf_refresh_view(int control_fd, uint32_t slot, struct tg_tenant_view *view);
uint64_t tg_bpf_get_jiffies(int control_fd);

/* Call `visit` for each element of the map, until it returns false. Returns 0 or -errno. */
int tg_map_for_each(int map_fd, bool (*visit)(const void *key, const void *value, void *context),
                    void *context);

/* `server` may be NULL. */
struct tg_tuple tg_tuple_from_endpoints(const struct tg_endpoint *client, const struct tg_endpoint *server);
void tg_tuple_to_endpoints(const struct tg_tuple *tuple, struct tg_endpoint *client,
                           struct tg_endpoint *server);
int tg_tuple_equal(const void *a, const void *b);

/* A table that owns keys starting with a struct tg_tuple. Its hash is keyed, since clients choose tuples. */
GHashTable *tg_tuple_table_new(void);
