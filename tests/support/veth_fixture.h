/* Two unnamed network namespaces joined by a veth pair. The server is 192.0.2.1 on `server0`, and
 * 10.0.0.0/8 is routed to the client. The namespaces end with the process. */
#pragma once

#include "lib/bpf/hooks.h"
#include "tests/support/bench_common.h"

struct veth {
    int server_netns, client_netns; /* file descriptors */
    int packet_socket;              /* bound to the client's interface */
    char pin_dir[32];
    struct fixture fixture;
};

/* Leaves the thread in the server's namespace. */
void veth_open(struct veth *veth);
void veth_close(struct veth *veth);

void enter_netns(int namespace);

/* Run a shell command in the thread's namespace. Aborts if it fails. */
void run_shell(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Attach the baseline `program` to hook `point` of server0. */
void veth_attach(struct veth *veth, enum tg_hook_point point, const char *program);

/* Load a table with one chain, on the hook that `hook` names, with `sets` declared before its `rules`. */
void veth_load_nft(struct veth *veth, const char *family, const char *hook, const char *sets,
                   const char *rules);

/* Frames ready to be sent. */
struct frame_batch {
    size_t count, size;
    uint8_t *bytes;
};

/* Calls `make` for each index. All frames must have the same size. */
struct frame_batch build_frame_batch(size_t count, struct packet (*make)(uint32_t index, void *context),
                                     void *context);

/* Returns the CPU time of one frame in ns, including the receiver's: a veth receives on the sending CPU. */
double veth_send_batch(const struct veth *veth, const struct frame_batch *frame_batch);

/* Listen on port 8000. Leaves the thread in the server's namespace. */
int veth_listen(const struct veth *veth);

/* Connect to the server from the address of `from`, in the thread's namespace. `flags` go to socket(). */
int connect_to_server(struct tg_endpoint from, int flags);
