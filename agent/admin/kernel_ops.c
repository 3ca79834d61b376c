/* The admin operations that inspect the kernel datapath, or detach it. */
#include "agent/admin/ops.h"
#include "agent/admin/params.h"
#include "agent/metering/flow_binder.h"
#include "lib/bpf/detach.h"
#include "lib/doctor/doctor.h"

#include <errno.h>

#define SAMPLE_RING_SIZE 1024
#define MIN_PROXY_SHARE 0.1 /* of recent calls, for the doctor to report a proxy */

struct tg_kernel_ops {
    const struct tg_policy *policy;
    struct tg_datapath *datapath;
    const struct tg_flow_binder *flow_binder; /* NULL without a datapath */
    const char *pin_dir;
    char *samples[SAMPLE_RING_SIZE]; /* the latest dropped packets, each as a row's members */
    int64_t sample_count;
    GList *followers; /* the requests of `events --follow` */
};

static void write_endpoints(GString *out, const struct tg_endpoint *client, const struct tg_endpoint *server)
{
    char text[TG_ADDRESS_TEXT_SIZE];

    tg_json_string(out, "client", tg_endpoint_format(client, text));
    tg_json_string(out, "server", tg_endpoint_format(server, text));
}

static bool add_flow_row(const struct tg_datapath_flow *flow, void *rows)
{
    g_autoptr(GString) row = g_string_sized_new(200);

    tg_json_string(row, "tenant", flow->tenant);
    write_endpoints(row, &flow->client, &flow->server);
    tg_json_string(row, "state", flow->state);
    tg_json_bool(row, "learned", flow->bound);
    tg_json_int(row, "age_ms", flow->age / TG_MILLISECOND);
    tg_json_int(row, "idle_ms", flow->idle / TG_MILLISECOND);
    g_ptr_array_add(rows, g_strdup(row->str));
    return true;
}

static int run_flows(struct tg_admin_request *request)
{
    const struct tg_kernel_ops *ops = request->context;
    const char *tenant = tg_json_get_string(request->params, "tenant");

    if (tenant && !tg_admin_find_object(request, ops->policy, TG_TENANT, "tenant"))
        return -ENOENT;
    if (!ops->datapath)
        return 0;
    request->rows =
        (struct tg_admin_rows){tg_admin_write_prepared_row, .items = g_ptr_array_new_with_free_func(g_free)};
    return tg_datapath_list_flows(ops->datapath, tenant, add_flow_row, request->rows.items, &request->err);
}

void tg_kernel_ops_add_sample(struct tg_kernel_ops *ops, const struct tg_drop_sample *sample)
{
    char **slot = &ops->samples[ops->sample_count++ % SAMPLE_RING_SIZE];
    GString *row = g_string_new(NULL);

    tg_json_int(row, "at", sample->wall_time / TG_MILLISECOND);
    tg_json_string(row, "tenant", sample->tenant);
    tg_json_string(row, "scope", tg_scope_names[sample->global ? TG_SCOPE_GLOBAL : TG_SCOPE_TENANT]);
    tg_json_string(row, "dimension", tg_kernel_dimension_names[sample->dimension]);
    tg_json_string(row, "mode", tg_mode_names[sample->observed ? TG_OBSERVE : TG_ENFORCE]);
    tg_json_string(row, "protocol", sample->protocol);
    write_endpoints(row, &sample->client, &sample->server);
    g_free(*slot);
    *slot = g_string_free(row, false);
    for (GList *link = ops->followers; link; link = link->next)
        tg_admin_request_wake(link->data);
}

/* A reader that falls behind the ring misses the overwritten samples. */
static enum tg_stream_state write_sample_row(struct tg_admin_request *request, GString *out)
{
    const struct tg_kernel_ops *ops = request->context;
    int64_t *cursor = &request->rows.cursor;

    *cursor = MAX(*cursor, ops->sample_count - SAMPLE_RING_SIZE);
    if (*cursor == ops->sample_count)
        return tg_json_get_int(request->params, "follow") ? TG_STREAM_WAIT : TG_STREAM_DONE;
    g_string_append(out, ops->samples[(*cursor)++ % SAMPLE_RING_SIZE]);
    return TG_STREAM_MORE;
}

static void remove_follower(void *request)
{
    struct tg_kernel_ops *ops = ((struct tg_admin_request *)request)->context;

    ops->followers = g_list_remove(ops->followers, request);
}

static int run_events(struct tg_admin_request *request)
{
    struct tg_kernel_ops *ops = request->context;

    ops->followers = g_list_prepend(ops->followers, request);
    request->state = request;
    request->free_state = remove_follower;
    request->rows.write_next = write_sample_row;
    return 0;
}

/* On a thread, since the checks dump sockets and qdiscs over netlink. */
static int run_doctor_checks(struct tg_admin_request *request)
{
    const struct tg_kernel_ops *ops = request->context;
    json_object *names = json_object_object_get(request->params, "interfaces");
    size_t count = json_object_is_type(names, json_type_array) ? json_object_array_length(names) : 0;
    g_auto(GStrv) interfaces = g_new0(char *, count + 1);

    for (size_t i = 0; i < count; i++)
        interfaces[i] = g_strdup(json_object_get_string(json_object_array_get_idx(names, i)) ?: "");
    request->rows = (struct tg_admin_rows){tg_admin_write_prepared_row,
                                           .items = tg_doctor_run_checks_json(ops->pin_dir, interfaces)};
    if (request->state)
        tg_doctor_check_proxy(request->rows.items, request->state);
    if (!ops->datapath)
        tg_doctor_check_stale_programs(request->rows.items, ops->pin_dir);
    return 0;
}

static bool contains_address(const struct tg_prefix *prefix, const struct in6_addr *address)
{
    uint32_t bytes = prefix->length / 8, bits = prefix->length % 8;

    return memcmp(&prefix->address, address, bytes) == 0 &&
           (!bits || (prefix->address.s6_addr[bytes] ^ address->s6_addr[bytes]) >> (8 - bits) == 0);
}

/* The layer-7 proxy of recent calls, or NULL. The caller frees it. */
static struct tg_doctor_proxy *find_proxy(const struct tg_kernel_ops *ops)
{
    const struct tg_proxy_stats *stats =
        ops->flow_binder ? tg_flow_binder_get_proxy_stats(ops->flow_binder) : NULL;

    if (!stats || stats->share < MIN_PROXY_SHARE)
        return NULL;

    const struct tg_value *shared = tg_object_get(tg_policy_get_host(ops->policy), TG_F_SHARED_SOURCES);
    struct tg_doctor_proxy proxy = {stats->last_proxy.address, stats->share * 100, stats->trusted, false};

    for (size_t i = 0; i < shared->count; i++)
        proxy.declared |= contains_address(&shared->prefixes[i], &proxy.address);
    return g_memdup2(&proxy, sizeof(proxy));
}

static int run_doctor(struct tg_admin_request *request)
{
    request->state = find_proxy(request->context);
    request->free_state = g_free;
    return tg_admin_request_run_on_thread(request, run_doctor_checks);
}

static int run_detach(struct tg_admin_request *request)
{
    const struct tg_kernel_ops *ops = request->context;
    const char *interface = tg_json_get_string(request->params, "interface");
    int count = ops->datapath ? tg_datapath_detach(ops->datapath, interface, &request->err)
                              : tg_detach_programs(ops->pin_dir, interface, &request->err);

    tg_json_int(request->result, "detached", count);
    return MIN(count, 0);
}

static void free_kernel_ops(void *context)
{
    struct tg_kernel_ops *ops = context;

    for (int i = 0; i < SAMPLE_RING_SIZE; i++)
        g_free(ops->samples[i]);
    g_free(ops);
}

struct tg_kernel_ops *tg_kernel_ops_register(struct tg_admin *admin, const struct tg_policy *policy,
                                             struct tg_datapath *datapath,
                                             const struct tg_flow_binder *flow_binder, const char *pin_dir)
{
    static const struct tg_admin_op ops[] = {
        {"flows", .run = run_flows},
        {"events", .run = run_events},
        {"doctor", .run = run_doctor},
        {"detach", .run = run_detach},
        {},
    };
    struct tg_kernel_ops *context = g_new(struct tg_kernel_ops, 1);

    *context = (struct tg_kernel_ops){policy, datapath, flow_binder, .pin_dir = pin_dir};
    tg_admin_register(admin, ops, context, free_kernel_ops);
    return context;
}
