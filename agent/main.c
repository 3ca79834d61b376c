/* tollgated: lock the directories, open the agent, and run the event loop until SIGTERM or SIGINT. */
#include "agent/agent.h"
#include "agent/systemd_notify.h"
#include "lib/base/log.h"
#include "lib/base/version.h"
#include "lib/net/netns_helper.h"

#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <malloc.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

/* Create `directory` if it is missing, and hold the lock file `lock_name` in it until the process exits. */
static int lock_directory(const char *directory, mode_t mode, const char *lock_name, struct tg_error *err)
{
    g_autofree char *path = g_build_filename(directory, lock_name, NULL),
                    *parent = g_path_get_dirname(directory);
    bool exists = g_mkdir_with_parents(parent, 0755) == 0 && (mkdir(directory, mode) == 0 || errno == EEXIST);
    int fd = exists ? open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600) : -1;

    if (fd < 0)
        return tg_fail_errno(err, -errno, "cannot use %s", directory);
    if (flock(fd, LOCK_EX | LOCK_NB))
        return tg_fail(err, -EBUSY, "%s is in use by another tollgated", directory);
    return 0;
}

static int prepare_process(const struct tg_options *options, struct tg_error *err)
{
    struct rlimit files;

    if (sodium_init() < 0)
        return tg_fail(err, -ENOTRECOVERABLE, "cannot initialise libsodium");
    /* The write that would raise either signal fails with an errno instead. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    /* The buffer of a long line is then unmapped when it is freed, and does not fragment the heap. */
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    umask(022);

    int status = lock_directory(options->run_dir, 0755, "run.lock", err);

    if (status == 0)
        status = lock_directory(options->state_dir, 0700, "state.lock", err);
    umask(077);
    return status;
}

static void on_signal(evutil_socket_t, short, void *loop)
{
    event_base_loopbreak(loop);
}

static int run_agent(const struct tg_options *options, struct tg_error *err)
{
    struct event_base *loop = event_base_new();
    struct event *terminate = evsignal_new(loop, SIGTERM, on_signal, loop);
    struct event *interrupt = evsignal_new(loop, SIGINT, on_signal, loop);
    struct tg_agent *agent;

    event_add(terminate, NULL);
    event_add(interrupt, NULL);

    int status = prepare_process(options, err);

    if (status == 0)
        status = tg_agent_open(options, loop, &agent, err);
    if (status == 0) {
        struct event *watchdog = tg_systemd_notify_ready(loop);

        event_base_dispatch(loop);
        tg_systemd_notify_stopping(watchdog);
        tg_agent_close(agent);
    }
    event_free(terminate);
    event_free(interrupt);
    event_base_free(loop);
    return status;
}

int main(int, char **argv)
{
    struct tg_options options;
    struct tg_error err;

    setlocale(LC_CTYPE, "");
    if (tg_options_parse(argv, &options, &err)) {
        tg_log(LOG_ERR, "%s", err.text);
        return 2;
    }
    if (options.show_version)
        return puts("tollgated " TG_VERSION) < 0;

    bool failed = (options.datapath.interfaces && tg_netns_helper_start(&err)) || run_agent(&options, &err);

    if (failed)
        tg_log(LOG_ERR, "%s", err.text);
    tg_netns_helper_stop();
    return failed;
}
