/* Attach a pinned program first on TC ingress, like another tool: attach_other_tc INTERFACE PROGRAM
 * PIN_DIR. */
#include "tests/support/veth_fixture.h"

#include <bpf/bpf.h>
#include <net/if.h>

#define TCX_INGRESS 46

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    if (!bpf_prog_query(if_nametoindex(argv[1]), TCX_INGRESS, 0, &(uint32_t){}, NULL, &(uint32_t){}))
        return !!tg_hook_attach(argv[3], if_nametoindex(argv[1]), TG_HOOK_INGRESS, bpf_obj_get(argv[2]));
    run_shell("tc qdisc add dev %s clsact && tc filter add dev %s ingress pref 1 bpf direct-action pinned %s",
              argv[1], argv[1], argv[2]);
    return 0;
}
