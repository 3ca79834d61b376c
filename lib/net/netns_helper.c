#include "lib/net/netns_helper.h"

#include "lib/base/fd.h"
#include "lib/base/log.h"
#include "lib/net/capabilities.h"

#include <errno.h>
#include <fcntl.h>
#include <glib.h>
#include <glob.h>
#include <ifaddrs.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

/* What the helper sends to the agent. */
struct record {
    enum {
        SOCKET,
        ADDRESS,
        END_COMPLETE,
        END_INCOMPLETE
    } kind;
    struct tg_socket socket; /* for ADDRESS, only local.address is set */
};

static struct {
    pid_t pid;
    clockid_t clock;
    FILE *stream; /* NULL if the helper is not running */
} helper;

int tg_netns_visit_current(const struct tg_netns_visitor *visitor)
{
    struct ifaddrs *addresses;
    int status = tg_sockets_for_each(visitor->state_mask, visitor->on_socket, visitor->context);

    if (status)
        return status;
    if (getifaddrs(&addresses))
        return -errno;
    for (const struct ifaddrs *entry = addresses; entry; entry = entry->ifa_next) {
        int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;

        if (family != AF_INET && family != AF_INET6)
            continue;

        struct in6_addr address = tg_address_from_bytes(
            family, family == AF_INET ? (const void *)&((struct sockaddr_in *)entry->ifa_addr)->sin_addr
                                      : &((struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr);

        visitor->on_address(&address, visitor->context);
    }
    freeifaddrs(addresses);
    return 0;
}

static void write_record(struct record record, FILE *stream)
{
    fwrite(&record, sizeof(record), 1, stream);
}

static void write_socket(const struct tg_socket *socket, void *stream)
{
    write_record((struct record){SOCKET, *socket}, stream);
}

static void write_address(const struct in6_addr *address, void *stream)
{
    write_record((struct record){ADDRESS, {.local.address = *address}}, stream);
}

/* Returns whether every namespace that could be entered was listed completely. */
static bool visit_other_namespaces(int own_netns_fd, const struct tg_netns_visitor *visitor)
{
    g_autoptr(GHashTable) visited_inodes = g_hash_table_new(NULL, NULL);
    glob_t paths = {};
    struct stat file;
    bool complete = true;

    if (own_netns_fd < 0 || fstat(own_netns_fd, &file) || setns(own_netns_fd, CLONE_NEWNET))
        return true;
    g_hash_table_add(visited_inodes, GSIZE_TO_POINTER(file.st_ino));
    glob("{/run/netns/*,/proc/[0-9]*/ns/net}", GLOB_BRACE | GLOB_NOSORT, NULL, &paths);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        if (stat(paths.gl_pathv[i], &file) ||
            !g_hash_table_add(visited_inodes, GSIZE_TO_POINTER(file.st_ino)))
            continue;

        TG_AUTO_CLOSE int netns_fd = open(paths.gl_pathv[i], O_RDONLY | O_CLOEXEC);

        if (netns_fd >= 0 && !setns(netns_fd, CLONE_NEWNET))
            complete &= tg_netns_visit_current(visitor) == 0;
    }
    globfree(&paths);
    /* Staying in a container's namespace would keep it alive. */
    return !setns(own_netns_fd, CLONE_NEWNET) && complete;
}

/* Ignores the signals sent to the process group, and exits when the agent closes `stream`. */
[[noreturn]] static void run_helper(FILE *stream)
{
    struct tg_netns_visitor visitor = {0, write_socket, write_address, stream};
    int own_netns_fd = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);

    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    prctl(PR_SET_NAME, "tollgate-scout");
    tg_restrict_capabilities(TG_CAPABILITY(SYS_ADMIN) | TG_CAPABILITY(SYS_PTRACE));
    while (stream && recv(fileno(stream), &visitor.state_mask, sizeof(visitor.state_mask), MSG_WAITALL) ==
                         sizeof(visitor.state_mask)) {
        write_record((struct record){.kind = visit_other_namespaces(own_netns_fd, &visitor) ? END_COMPLETE
                                                                                            : END_INCOMPLETE},
                     stream);
        fflush(stream);
    }
    _exit(0);
}

int tg_netns_helper_start(struct tg_error *err)
{
    int fds[2];

    helper.pid = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) ? -1 : fork();
    if (helper.pid < 0)
        return tg_fail_errno(err, -errno, "cannot start tollgate-scout");
    close(fds[helper.pid != 0]);
    if (helper.pid == 0)
        run_helper(fdopen(fds[1], "w"));
    helper.stream = fdopen(fds[0], "r");
    clock_getcpuclockid(helper.pid, &helper.clock);
    return 0;
}

void tg_netns_helper_stop(void)
{
    if (!helper.stream)
        return;
    fclose(g_steal_pointer(&helper.stream));
    waitpid(helper.pid, NULL, 0);
}

int tg_netns_visit_others(const struct tg_netns_visitor *visitor)
{
    struct record record;

    if (!helper.stream)
        return 0;
    send(fileno(helper.stream), &visitor->state_mask, sizeof(visitor->state_mask), MSG_NOSIGNAL);
    while (fread(&record, sizeof(record), 1, helper.stream) == 1) {
        if (record.kind == SOCKET)
            visitor->on_socket(&record.socket, visitor->context);
        else if (record.kind == ADDRESS)
            visitor->on_address(&record.socket.local.address, visitor->context);
        else
            return record.kind == END_COMPLETE ? 0 : -ENODATA;
    }
    tg_log(LOG_ERR, "tollgate-scout has died: until a restart, connections to containers are tracked by "
                    "their packets alone");
    tg_netns_helper_stop();
    return -EPIPE;
}

tg_time tg_netns_helper_get_cpu_time(void)
{
    return helper.stream ? tg_read_clock(helper.clock) : 0;
}
