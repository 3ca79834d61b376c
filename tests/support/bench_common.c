#include "tests/support/bench_common.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <stdio.h>

static struct bpf_object *baselines;

void load_baselines(const char *object)
{
    baselines = object ? bpf_object__open(object) : NULL;
    if (!baselines || bpf_object__load(baselines))
        g_error("cannot load the baseline programs: pass the path of peers.bpf.o, and run as root");
}

int get_baseline_program(const char *name)
{
    return bpf_program__fd(bpf_object__find_program_by_name(baselines, name));
}

int get_baseline_map(const char *name)
{
    return bpf_object__find_map_fd_by_name(baselines, name);
}

struct tg_endpoint get_tenant_address(uint32_t tenant, bool ipv6)
{
    struct tg_endpoint address = parse_endpoint(ipv6 ? "[2001:db8::1]:5000" : "10.0.0.1:5000");

    address.address.s6_addr32[ipv6 ? 1 : 3] = htonl(get_tenant_source(tenant));
    return address;
}

static struct tg_prefix get_tenant_prefix(uint32_t tenant, bool ipv6)
{
    struct tg_prefix network = {get_tenant_address(tenant, ipv6).address, ipv6 ? 64 : 96 + 26};

    network.address.s6_addr[15]--;
    return network;
}

void configure_baselines(uint32_t tenants, uint32_t sources, uint32_t ns_per_token)
{
    static uint32_t known;

    for (; known < tenants; known++) {
        for (int ipv6 = 0; ipv6 < 2; ipv6++) {
            struct tg_prefix network = get_tenant_prefix(known, ipv6);
            struct peer_prefix key = {.length = network.length - (ipv6 ? 0 : 96)};

            memcpy(key.address, network.address.s6_addr + (ipv6 ? 0 : 12), ipv6 ? 16 : 4);
            bpf_map_update_elem(get_baseline_map(ipv6 ? "trie6" : "trie4"), &key, &known, BPF_ANY);
        }
    }
    bpf_map_update_elem(get_baseline_map(".bss"), &(uint32_t){},
                        &(struct peer_settings){sources, ns_per_token}, BPF_ANY);
}

struct tg_datapath_limits make_high_limits(void)
{
    struct tg_datapath_rate packets = make_rate(1000000000, 1, -1), bytes = make_rate(1000000000000, 1, -1);

    return (struct tg_datapath_limits){
        TG_ENFORCE, {packets, bytes, make_rate(10000000, 1, -1), bytes}, 1000000};
}

void open_with_tenants(struct fixture *fixture, const char *interface, uint32_t count,
                       struct tg_datapath_limits limits)
{
    g_autofree struct tg_datapath_tenant *tenants = g_new(struct tg_datapath_tenant, count);
    g_autofree struct tg_prefix *prefixes = g_new(struct tg_prefix, 2 * count);
    g_autoptr(GStringChunk) names = g_string_chunk_new(65536);

    for (uint32_t i = 0; i < count; i++) {
        char name[16];

        snprintf(name, sizeof(name), "t%u", i);
        prefixes[2 * i] = get_tenant_prefix(i, false);
        prefixes[2 * i + 1] = get_tenant_prefix(i, true);
        tenants[i] = (struct tg_datapath_tenant){
            g_string_chunk_insert(names, name), limits, &prefixes[2 * i], 2, NULL, 0};
    }
    fixture_open(fixture, interface, MAX(count, 4096), 262144, tenants, count);
    fixture_set_host(fixture, make_high_limits());
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double sort_and_get_median(double *values, size_t count)
{
    qsort(values, count, sizeof(*values), compare_doubles);
    return values[count / 2];
}

void print_heading(const char *title, const char *unit)
{
    printf("\n%s (%s)\n%-46s %9s  %-22s %9s %7s  %s\n", title, unit, "case", "Tollgate", "against", "",
           "ratio", "target");
}

void print_row(const char *name, double measured, const char *baseline_name, double baseline, double target,
               double tolerance)
{
    printf("%-46s %9.1f  %-22s %9.1f %7.3f", name, measured, baseline_name, baseline, measured / baseline);
    if (target != NO_TARGET)
        printf("  %.3f %s", target,
               measured <= target * baseline               ? "met"
               : measured <= target * baseline + tolerance ? "met within 3 ns"
                                                           : "MISSED");
    printf("\n");
    fflush(stdout);
}
