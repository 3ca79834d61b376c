#include "agent/datapath/slots.h"

#include "agent/datapath/classifier_maps.h"
#include "lib/base/log.h"

#include <bpf/bpf.h>
#include <errno.h>
#include <string.h>

#define HOST_NAME "(host)"
#define MAX_VIEW_REFRESHES 1000 /* in one commit; the BPF timer refreshes the other `tenants` entries */
#define INVALIDATION_RATIO 1.5  /* a smaller change of rate scale waits for the per-CPU caches to expire */

struct slot_tenant {
    struct tg_match_rules rules;
    struct tg_rate_scaling scaling;
    double cached_rate_scale; /* when the per-CPU caches were last invalidated for this tenant */
    uint32_t slot;
    bool retained; /* named by the full policy that is being prepared */
    char name[];
};

/* A tenant, or NULL, that the prepared change replaced in `slot`. */
struct undo_entry {
    uint32_t slot;
    struct slot_tenant *old;
};

struct tg_slots {
    struct tg_bpf_object *bpf;
    int views_fd;
    struct slot_tenant **staged; /* by slot, including the prepared change */
    struct slot_tenant **active; /* by slot, excluding it */
    GHashTable *by_name;         /* the active tenants, without the host */
    uint32_t used_count, first_free;
    GArray *protected_ports;

    GArray *undo_log;
    tg_time idle_timeout;
    bool full_policy, rules_changed, reclassify_flows;
};

static struct tg_kernel_limits *get_active_limits(const struct tg_slots *slots, uint32_t slot)
{
    return &slots->bpf->limits[2 * slot + (slots->bpf->settings->epoch & TG_EPOCH_LIMITS)];
}

static struct tg_kernel_limits *get_staged_limits(const struct tg_slots *slots, uint32_t slot)
{
    return &slots->bpf->limits[2 * slot + !(slots->bpf->settings->epoch & TG_EPOCH_LIMITS)];
}

/* Invalidate the per-CPU caches, and swap the buffers in `swap_mask`. */
static void advance_epoch(struct tg_slots *slots, uint32_t swap_mask)
{
    struct tg_kernel_settings *settings = slots->bpf->settings;

    __atomic_store_n(&settings->epoch, (settings->epoch + TG_EPOCH_STEP) ^ swap_mask, __ATOMIC_RELEASE);
}

static struct slot_tenant *create_tenant(const char *name, uint32_t slot)
{
    size_t length = strnlen(name, TG_DATAPATH_NAME_MAX);
    struct slot_tenant *tenant = g_malloc0(sizeof(*tenant) + length + 1);

    memcpy(tenant->name, name, length);
    tenant->slot = slot;
    tenant->scaling.rate_scale = tenant->cached_rate_scale = 1;
    return tenant;
}

static void free_tenant(struct slot_tenant *tenant)
{
    if (!tenant)
        return;
    g_free(tenant->rules.prefixes);
    g_free(tenant->rules.ports);
    g_free(tenant);
}

static void activate_tenant(struct tg_slots *slots, struct slot_tenant *tenant)
{
    slots->active[tenant->slot] = tenant;
    if (tenant->slot != TG_SLOT_HOST)
        g_hash_table_replace(slots->by_name, tenant->name, tenant);
}

static bool restore_tenant(const void *key, const void *value, void *context)
{
    struct tg_slots *slots = context;
    uint32_t slot = *(const uint32_t *)key;
    const struct tg_tenant_view *view = value;

    /* An agent that died during a commit may have named a slot without activating it. */
    if (slot >= slots->bpf->layout.slot_count || !get_active_limits(slots, slot)->generation ||
        g_hash_table_contains(slots->by_name, view->name))
        return true;

    struct slot_tenant *tenant = slots->staged[slot] = create_tenant(view->name, slot);

    tenant->scaling = tg_kernel_limits_get_scaling(get_active_limits(slots, slot));
    tenant->cached_rate_scale = tenant->scaling.rate_scale;
    slots->used_count = MAX(slots->used_count, slot + 1);
    activate_tenant(slots, tenant);
    return true;
}

struct tg_slots *tg_slots_new(struct tg_bpf_object *bpf, const struct tg_port_range *protected_ports,
                              size_t port_count)
{
    struct tg_slots *slots = g_new(struct tg_slots, 1);

    *slots = (struct tg_slots){
        .bpf = bpf,
        .views_fd = tg_bpf_get_map_fd(bpf, "tenants"),
        .staged = g_new0(struct slot_tenant *, bpf->layout.slot_count),
        .active = g_new0(struct slot_tenant *, bpf->layout.slot_count),
        .by_name = g_hash_table_new(g_str_hash, g_str_equal),
        .used_count = TG_SLOT_FIRST_TENANT,
        .first_free = TG_SLOT_FIRST_TENANT,
        .protected_ports = g_array_new(false, false, sizeof(*protected_ports)),
        .undo_log = g_array_new(false, false, sizeof(struct undo_entry)),
    };
    g_array_append_vals(slots->protected_ports, protected_ports, port_count);
    if (bpf->maps_reused)
        tg_map_for_each(slots->views_fd, restore_tenant, slots);
    return slots;
}

void tg_slots_free(struct tg_slots *slots)
{
    tg_slots_abort(slots);
    for (uint32_t slot = 0; slot < slots->used_count; slot++)
        free_tenant(slots->staged[slot]);
    g_free(slots->staged);
    g_free(slots->active);
    g_hash_table_destroy(slots->by_name);
    g_array_unref(slots->protected_ports);
    g_array_unref(slots->undo_log);
    g_free(slots);
}

uint32_t tg_slots_find(const struct tg_slots *slots, const char *name)
{
    const struct slot_tenant *tenant = g_hash_table_lookup(slots->by_name, name);

    return tenant ? tenant->slot : TG_SLOT_NONE;
}

const char *tg_slots_get_name(const struct tg_slots *slots, uint32_t slot)
{
    return slot < slots->used_count && slots->active[slot] ? slots->active[slot]->name : NULL;
}

uint32_t tg_slots_get_tenant_count(const struct tg_slots *slots)
{
    return g_hash_table_size(slots->by_name) - 1;
}

static struct tg_match_rules get_rules(const struct slot_tenant *tenant)
{
    return tenant ? tenant->rules : (struct tg_match_rules){};
}

static bool are_rules_equal(struct tg_match_rules a, struct tg_match_rules b)
{
    return a.prefix_count == b.prefix_count && a.port_count == b.port_count &&
           (!a.prefix_count || !memcmp(a.prefixes, b.prefixes, a.prefix_count * sizeof(*a.prefixes))) &&
           (!a.port_count || !memcmp(a.ports, b.ports, a.port_count * sizeof(*a.ports)));
}

/* Put `tenant`, or NULL, in the staged `slot`, and log the previous one for tg_slots_abort. */
static void replace_tenant(struct tg_slots *slots, uint32_t slot, struct slot_tenant *tenant)
{
    struct undo_entry undo = {slot, slots->staged[slot]};

    slots->rules_changed |= !are_rules_equal(get_rules(undo.old), get_rules(tenant));
    g_array_append_val(slots->undo_log, undo);
    slots->staged[slot] = tenant;
    slots->used_count = MAX(slots->used_count, slot + 1);
}

static void stage_removal(struct tg_slots *slots, uint32_t slot)
{
    if (slot < TG_SLOT_FIRST_TENANT || !slots->staged[slot])
        return;
    replace_tenant(slots, slot, NULL);
    *get_staged_limits(slots, slot) = (struct tg_kernel_limits){};
    slots->first_free = MIN(slots->first_free, slot);
    slots->reclassify_flows = true;
}

static void stage_slot(struct tg_slots *slots, uint32_t slot, const struct tg_datapath_tenant *policy)
{
    const struct slot_tenant *old = slots->staged[slot];
    struct slot_tenant *tenant = create_tenant(policy->name, slot);
    struct tg_kernel_limits *active = get_active_limits(slots, slot),
                            *staged = get_staged_limits(slots, slot);

    tenant->rules =
        (struct tg_match_rules){g_memdup2(policy->prefixes, policy->prefix_count * sizeof(*policy->prefixes)),
                                g_memdup2(policy->ports, policy->port_count * sizeof(*policy->ports)),
                                policy->prefix_count, policy->port_count};
    *staged = (struct tg_kernel_limits){.generation = active->generation};
    if (old) {
        tenant->scaling = old->scaling;
        tenant->cached_rate_scale = old->cached_rate_scale;
    } else {
        /* Derived from the epoch, so that it differs from the slot's earlier ones, also across restarts. */
        uint32_t generation = slots->bpf->settings->epoch / TG_EPOCH_STEP % (UINT16_MAX - 1) + 1;

        staged->generation = generation + (generation == active->generation);
    }
    tg_kernel_limits_set(staged, &policy->limits);
    tg_kernel_limits_scale(staged, &tenant->scaling);
    /* Connections are counted by source address only while `default` has max_connections. */
    slots->reclassify_flows |=
        slot == TG_SLOT_DEFAULT && (staged->max_connections < 0) != (active->max_connections < 0);
    replace_tenant(slots, slot, tenant);
}

/* Reject new ports of `policy` that are not protected, since they would match no packet. */
static int check_ports(const struct tg_slots *slots, const struct tg_datapath_tenant *policy,
                       struct tg_error *err)
{
    struct tg_match_rules old =
        get_rules(policy->port_count ? g_hash_table_lookup(slots->by_name, policy->name) : NULL);

    for (size_t i = 0; i < policy->port_count; i++)
        if (!tg_ports_overlap((struct tg_port_range *)slots->protected_ports->data,
                              slots->protected_ports->len, policy->ports[i]) &&
            !tg_ports_overlap(old.ports, old.port_count, policy->ports[i]))
            return tg_fail(err, -EINVAL,
                           "tenants.%s.ports: %u is not among the agent's --port, and so is not limited",
                           policy->name, policy->ports[i].first);
    return 0;
}

static int stage_tenant(struct tg_slots *slots, const struct tg_datapath_tenant *policy, bool at_startup,
                        struct tg_error *err)
{
    int status = check_ports(slots, policy, err);
    uint32_t slot =
        g_str_equal(policy->name, "default") ? TG_SLOT_DEFAULT : tg_slots_find(slots, policy->name);

    if (status && !at_startup)
        return status;
    if (status) /* a stored policy must not prevent startup */
        tg_log(LOG_WARNING, "%s", err->text);
    if (!slot) {
        while (slots->first_free < slots->used_count && slots->staged[slots->first_free])
            slots->first_free++;
        slot = slots->first_free;
        if (slot == slots->bpf->layout.slot_count)
            return tg_fail(err, -ENOSPC,
                           "cannot add tenant %s: the BPF maps hold %u tenants; raise --max-tenants",
                           policy->name, slot - TG_SLOT_FIRST_TENANT);
    }
    stage_slot(slots, slot, policy);
    return 0;
}

static void stage_host(struct tg_slots *slots, const struct tg_datapath_host *host)
{
    stage_slot(slots, TG_SLOT_HOST,
               &(struct tg_datapath_tenant){
                   HOST_NAME, host->limits, host->shared_sources, host->shared_source_count,
                   (struct tg_port_range *)slots->protected_ports->data, slots->protected_ports->len});
    slots->idle_timeout = host->idle_timeout;
}

static void stage_implicit_removals(struct tg_slots *slots, const struct tg_datapath_change *policy)
{
    for (size_t i = 0; i < policy->tenant_count; i++) {
        struct slot_tenant *tenant = g_hash_table_lookup(slots->by_name, policy->tenants[i].name);

        if (tenant)
            tenant->retained = true;
    }
    for (uint32_t slot = TG_SLOT_FIRST_TENANT; slot < slots->used_count; slot++)
        if (slots->staged[slot] && !slots->staged[slot]->retained)
            stage_removal(slots, slot);
}

static int stage_rules(struct tg_slots *slots, struct tg_error *err)
{
    g_autofree struct tg_match_rules *rules = g_new(struct tg_match_rules, slots->used_count);

    for (uint32_t slot = 0; slot < slots->used_count; slot++)
        rules[slot] = get_rules(slots->staged[slot]);
    return tg_classifier_maps_write(slots->bpf, !(slots->bpf->settings->epoch & TG_EPOCH_MATCH), rules,
                                    slots->used_count, err);
}

int tg_slots_prepare(struct tg_slots *slots, const struct tg_datapath_change *change, bool full_policy,
                     struct tg_error *err)
{
    int status = 0;

    slots->idle_timeout = slots->bpf->settings->idle_timeout_ns;
    slots->full_policy = slots->rules_changed = slots->reclassify_flows = full_policy;
    if (full_policy)
        stage_implicit_removals(slots, change);
    for (size_t i = 0; i < change->removed_count; i++)
        stage_removal(slots, tg_slots_find(slots, change->removed_names[i]));
    if (change->host)
        stage_host(slots, change->host);
    for (size_t i = 0; !status && i < change->tenant_count; i++)
        status = stage_tenant(slots, &change->tenants[i], full_policy, err);
    if (!status && (!slots->staged[TG_SLOT_HOST] || !slots->staged[TG_SLOT_DEFAULT]))
        status = tg_fail(err, -EINVAL, "the policy lacks the host or the tenant default");
    if (!status && slots->rules_changed)
        status = stage_rules(slots, err);
    if (status)
        tg_slots_abort(slots);
    return status;
}

void tg_slots_abort(struct tg_slots *slots)
{
    for (guint i = slots->undo_log->len; i-- > 0;) {
        const struct undo_entry *undo = &g_array_index(slots->undo_log, struct undo_entry, i);

        free_tenant(slots->staged[undo->slot]);
        slots->staged[undo->slot] = undo->old;
        *get_staged_limits(slots, undo->slot) = *get_active_limits(slots, undo->slot);
    }
    g_array_set_size(slots->undo_log, 0);
    slots->first_free = TG_SLOT_FIRST_TENANT;
}

/* Write the name and the prefixes of `tenant` to its `tenants` entry, which with `reset` loses its counters.
 */
static void write_view(const struct tg_slots *slots, const struct slot_tenant *tenant, bool reset)
{
    struct tg_tenant_view view = {};
    g_autoptr(GString) match = g_string_new(NULL);
    char text[TG_ADDRESS_TEXT_SIZE];

    for (uint32_t i = 0; i < tenant->rules.prefix_count && match->len < sizeof(view.match); i++)
        g_string_append_printf(match, "%s%s", i ? "," : "",
                               tg_prefix_format(&tenant->rules.prefixes[i], text));
    while (match->len >= sizeof(view.match)) /* end with "..." in place of the prefixes that do not fit */
        g_string_append(
            g_string_truncate(match, g_strrstr_len(match->str, sizeof(view.match) - 4, ",") - match->str),
            ",...");
    if (!reset)
        bpf_map_lookup_elem(slots->views_fd, &tenant->slot, &view);
    g_strlcpy(view.name, tenant->name, sizeof(view.name));
    memset(view.match, 0, sizeof(view.match));
    memcpy(view.match, match->str, match->len);
    bpf_map_update_elem(slots->views_fd, &tenant->slot, &view, BPF_ANY);
}

/* Reset or refill the buckets of `slot` before its staged limits apply. Returns whether the limits differ. */
static bool prepare_slot_state(struct tg_slots *slots, uint32_t slot)
{
    const struct tg_kernel_limits *active = get_active_limits(slots, slot),
                                  *staged = get_staged_limits(slots, slot);
    struct tg_kernel_request request = {
        .op = TG_KERNEL_REFILL, .slot = slot, .flow.generation = staged->generation};

    if (!slots->staged[slot]) {
        bpf_map_delete_elem(slots->views_fd, &slot);
        return false;
    }
    if (staged->generation != active->generation) {
        request.op = TG_KERNEL_RESET_SLOT;
        tg_bpf_send_request(slots->bpf->control_fd, request);
        write_view(slots, slots->staged[slot], true);
        return true;
    }
    if (slots->full_policy ||
        !are_rules_equal(get_rules(slots->staged[slot]), get_rules(slots->active[slot])))
        write_view(slots, slots->staged[slot], false);
    if (memcmp(staged->rates, active->rates, sizeof(active->rates)) != 0)
        tg_bpf_send_request(slots->bpf->control_fd, request);
    return memcmp(staged, active, sizeof(*active)) != 0;
}

void tg_slots_commit(struct tg_slots *slots)
{
    const struct undo_entry *undo = (struct undo_entry *)slots->undo_log->data;
    uint32_t changed_slots[MAX_VIEW_REFRESHES], changed_count = 0;

    for (guint i = 0; i < slots->undo_log->len; i++)
        if (prepare_slot_state(slots, undo[i].slot) && changed_count < MAX_VIEW_REFRESHES)
            changed_slots[changed_count++] = undo[i].slot;
    slots->bpf->settings->idle_timeout_ns = slots->idle_timeout;
    slots->bpf->settings->used_slot_count = slots->used_count;
    advance_epoch(slots, TG_EPOCH_LIMITS | (slots->rules_changed ? TG_EPOCH_MATCH : 0));

    for (guint i = 0; i < slots->undo_log->len; i++) {
        if (undo[i].old && undo[i].slot != TG_SLOT_HOST)
            g_hash_table_remove(slots->by_name, undo[i].old->name);
        slots->active[undo[i].slot] = NULL;
        free_tenant(undo[i].old);
    }
    for (guint i = 0; i < slots->undo_log->len; i++) {
        *get_staged_limits(slots, undo[i].slot) = *get_active_limits(slots, undo[i].slot);
        if (slots->staged[undo[i].slot])
            activate_tenant(slots, slots->staged[undo[i].slot]);
    }
    g_array_set_size(slots->undo_log, 0);

    if (slots->rules_changed || slots->reclassify_flows)
        tg_bpf_send_request(slots->bpf->control_fd,
                            (struct tg_kernel_request){.op = TG_KERNEL_COLLECT_FLOWS});
    for (uint32_t i = 0; i < changed_count; i++)
        tg_bpf_refresh_view(slots->bpf->control_fd, changed_slots[i], NULL);
}

void tg_slots_scale_rates(struct tg_slots *slots, uint32_t slot, const struct tg_rate_scaling *scaling)
{
    struct slot_tenant *tenant = slots->active[slot];

    if (!scaling->expires_at && !tenant->scaling.expires_at)
        return;

    struct tg_kernel_limits *active = get_active_limits(slots, slot),
                            *staged = get_staged_limits(slots, slot);
    bool was_scaled = tg_kernel_limits_get_scaling(active).expires_at;
    double cached_scale = was_scaled ? tenant->cached_rate_scale : 1;
    uint8_t old_percent = was_scaled ? active->rate_scale_percent : 100;
    bool invalidate =
        scaling->retry_storm != (was_scaled && tenant->scaling.retry_storm) ||
        (was_scaled && !scaling->expires_at) ||
        MAX(scaling->rate_scale / cached_scale, cached_scale / scaling->rate_scale) >= INVALIDATION_RATIO;

    tenant->scaling = *scaling;
    tenant->cached_rate_scale = invalidate ? scaling->rate_scale : cached_scale;
    tg_kernel_limits_scale(active, scaling);
    /* A prepared change may have freed the slot, or assigned it to another tenant. */
    if (staged->generation == active->generation) {
        slots->staged[slot]->scaling = *scaling;
        slots->staged[slot]->cached_rate_scale = tenant->cached_rate_scale;
        tg_kernel_limits_scale(staged, scaling);
    }
    if (invalidate)
        advance_epoch(slots, 0);
    if (invalidate || active->rate_scale_percent != old_percent)
        tg_bpf_refresh_view(slots->bpf->control_fd, slot, NULL);
}
