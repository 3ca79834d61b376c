/* The latency from a cost hint to a running agent's pinned map: bench_feedback CONTROL_SOCKET MAPS_DIR. */
#include "agent/datapath/loader.h"
#include "lib/bpf/pins.h"
#include "tests/support/bench_common.h"

#include <bpf/bpf.h>
#include <stdio.h>
#include <sys/un.h>

#define HINTS 500 /* one for each of the tenants t0, t1, ..., which have a token_rate */
#define TARGET_MS 10

static bool record_slot(const void *slot, const void *view, void *slots)
{
    g_hash_table_insert(slots, g_strdup(((const struct tg_tenant_view *)view)->name),
                        GUINT_TO_POINTER(*(const uint32_t *)slot));
    return true;
}

static double time_hint(int control, int views, const char *tenant, uint32_t slot)
{
    tg_time start = tg_read_clock(CLOCK_MONOTONIC), taken;
    struct tg_tenant_view view;
    char reply[256];

    dprintf(
        control,
        "{\"op\":\"settle\",\"call\":\"c\",\"tenant\":\"%s\",\"input_tokens\":9000,\"output_tokens\":0}\n",
        tenant);
    do {
        int status = bpf_map_lookup_elem(views, &slot, &view);

        taken = tg_read_clock(CLOCK_MONOTONIC) - start;
        if (status || taken > TG_SECOND)
            g_error("the rates of %s were not scaled within 1 s", tenant);
    } while (view.share_percent == 100);
    if (recv(control, reply, sizeof(reply), 0) <= 0)
        g_error("the agent did not reply");
    return (double)taken / TG_MILLISECOND;
}

int main(int argc, char **argv)
{
    g_autoptr(GHashTable) slots = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int control = socket(AF_UNIX, SOCK_STREAM, 0), views = argc == 3 ? tg_pin_open(argv[2], "tenants") : -1;
    double times[HINTS];

    if (views < 0 || !g_strlcpy(address.sun_path, argv[1], sizeof(address.sun_path)) ||
        connect(control, (struct sockaddr *)&address, sizeof(address)) ||
        tg_map_for_each(views, record_slot, slots))
        g_error("usage: bench_feedback CONTROL_SOCKET MAPS_DIR, of a running agent");
    for (int i = 0; i < HINTS; i++) {
        g_autofree char *tenant = g_strdup_printf("t%d", i);

        times[i] = time_hint(control, views, tenant, GPOINTER_TO_UINT(g_hash_table_lookup(slots, tenant)));
    }

    double middle = sort_and_get_median(times, HINTS), worst = times[HINTS - 1];

    printf("\nFrom a hint to the budget in the map (ms)\nmedian %.2f, worst of %d %.2f  under %d %s\n",
           middle, HINTS, worst, TARGET_MS, worst < TARGET_MS ? "met" : "MISSED");
    return 0;
}
