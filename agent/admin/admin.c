#include "agent/admin/admin.h"

#include "agent/runtime/worker.h"

#include <errno.h>
#include <pwd.h>

struct op_group {
    const struct tg_admin_op *ops;
    void *context;
    GDestroyNotify free_context;
};

struct tg_admin {
    GArray *groups;
    struct tg_worker *user_worker; /* separate, so that a slow operation cannot delay a policy change */
    struct tg_worker *worker;
};

/* Reference-counted: the transport holds it until it releases it, and the operation until it finishes. */
struct request_state {
    struct tg_admin_request request;
    struct tg_job job;
    struct tg_admin *admin;
    int (*run)(struct tg_admin_request *request);
    char *user; /* from the lookup thread */
    bool finished;
};

static struct request_state *get_job_state(struct tg_job *job)
{
    return (struct request_state *)((char *)job - offsetof(struct request_state, job));
}

struct tg_admin *tg_admin_new(struct event_base *loop)
{
    struct tg_admin admin = {g_array_new(false, false, sizeof(struct op_group)), tg_worker_new(loop),
                             tg_worker_new(loop)};

    return g_memdup2(&admin, sizeof(admin));
}

void tg_admin_stop(struct tg_admin *admin)
{
    tg_worker_free(admin->user_worker);
    tg_worker_free(admin->worker);
}

void tg_admin_free(struct tg_admin *admin)
{
    for (guint i = 0; i < admin->groups->len; i++) {
        const struct op_group *group = &g_array_index(admin->groups, struct op_group, i);

        group->free_context(group->context);
    }
    g_array_unref(admin->groups);
    g_free(admin);
}

void tg_admin_register(struct tg_admin *admin, const struct tg_admin_op *ops, void *context,
                       GDestroyNotify free_context)
{
    g_array_append_vals(admin->groups, &(struct op_group){ops, context, free_context}, 1);
}

struct tg_admin_session *tg_admin_session_open(uid_t uid, void (*wake)(void *context), void *context)
{
    struct tg_admin_session *session = g_rc_box_new(struct tg_admin_session);

    *session = (struct tg_admin_session){.uid = uid, .wake = wake, .context = context};
    return session;
}

static void clear_session(void *data)
{
    struct tg_admin_session *session = data;

    if (session->state)
        session->free_state(session->state);
    g_free(session->user);
}

void tg_admin_session_close(struct tg_admin_session *session)
{
    session->wake = NULL;
    g_rc_box_release_full(session, clear_session);
}

static void clear_request(void *data)
{
    struct tg_admin_request *request = data;

    if (request->state)
        request->free_state(request->state);
    g_clear_pointer(&request->rows.items, g_ptr_array_unref);
    json_object_put(request->params);
    g_string_free(request->result, true);
    g_rc_box_release_full(request->session, clear_session);
}

void tg_admin_request_release(struct tg_admin_request *request)
{
    g_rc_box_release_full(request, clear_request);
}

void tg_admin_request_wake(struct tg_admin_request *request)
{
    if (request->session->wake)
        request->session->wake(request->session->context);
}

void tg_admin_request_finish(struct tg_admin_request *request, int status)
{
    request->status = MIN(status, 0);
    tg_json_close(request->result, '}');
    ((struct request_state *)request)->finished = true;
    tg_admin_request_wake(request);
    tg_admin_request_release(request);
}

void tg_admin_request_resume(void *context, const char *error)
{
    struct tg_admin_request *request = context;

    tg_admin_request_finish(request, error ? tg_fail(&request->err, -ECANCELED, "%s", error) : 0);
}

static int run_job(struct tg_job *job)
{
    struct request_state *state = get_job_state(job);
    int status = state->run(&state->request);

    job->err = state->request.err;
    return status;
}

static void finish_job(struct tg_job *job)
{
    struct tg_admin_request *request = &get_job_state(job)->request;

    request->err = job->err;
    tg_admin_request_finish(request, job->status);
}

int tg_admin_request_run_on_thread(struct tg_admin_request *request,
                                   int (*run)(struct tg_admin_request *request))
{
    struct request_state *state = (struct request_state *)request;

    state->run = run;
    state->job = (struct tg_job){run_job, .done = finish_job};
    tg_worker_post(state->admin->worker, &state->job);
    return TG_ADMIN_PENDING;
}

void *tg_admin_request_next_item(struct tg_admin_request *request)
{
    struct tg_admin_rows *rows = &request->rows;

    return rows->cursor < rows->items->len ? rows->items->pdata[rows->cursor++] : NULL;
}

enum tg_stream_state tg_admin_write_prepared_row(struct tg_admin_request *request, GString *out)
{
    const char *members = tg_admin_request_next_item(request);

    if (members)
        g_string_append(out, members);
    return members ? TG_STREAM_MORE : TG_STREAM_DONE;
}

enum tg_stream_state tg_admin_request_read_row(struct tg_admin_request *request, GString *out)
{
    if (!((struct request_state *)request)->finished)
        return TG_STREAM_WAIT;
    return request->status == 0 && request->rows.write_next ? request->rows.write_next(request, out)
                                                            : TG_STREAM_DONE;
}

static void run_operation(struct request_state *state)
{
    int status = state->run(&state->request);

    if (status != TG_ADMIN_PENDING)
        tg_admin_request_finish(&state->request, status);
}

/* NSS may query a directory server, so this must not run on the event loop. */
static int look_up_user(struct tg_job *job)
{
    struct request_state *state = get_job_state(job);
    uid_t uid = state->request.session->uid;
    struct passwd entry, *found = NULL;
    char buffer[16384];

    getpwuid_r(uid, &entry, buffer, sizeof(buffer), &found);
    state->user = found ? g_strdup(found->pw_name) : g_strdup_printf("uid %u", uid);
    return 0;
}

static void on_user_found(struct tg_job *job)
{
    struct request_state *state = get_job_state(job);
    g_autofree char *user = state->user;

    if (job->status) {
        finish_job(job);
        return;
    }
    if (!state->request.session->user)
        state->request.session->user = g_steal_pointer(&user);
    run_operation(state);
}

static int reject_unknown_op(struct tg_admin_request *request)
{
    return tg_fail(&request->err, -EINVAL,
                   "unknown admin operation '%.60s'; is tollgated older than tollctl?",
                   tg_json_get_string(request->params, "op") ?: "");
}

static const struct tg_admin_op *find_op(const struct tg_admin *admin, const char *name, void **context)
{
    static const struct tg_admin_op unknown = {.run = reject_unknown_op};

    for (guint i = 0; i < admin->groups->len; i++) {
        const struct op_group *group = &g_array_index(admin->groups, struct op_group, i);

        *context = group->context;
        for (const struct tg_admin_op *op = group->ops; op->name; op++)
            if (strcmp(op->name, name) == 0)
                return op;
    }
    return &unknown;
}

struct tg_admin_request *tg_admin_start_request(struct tg_admin *admin, const char *op_name,
                                                json_object *params, struct tg_admin_session *session)
{
    struct request_state *state = g_rc_box_new(struct request_state);
    void *context = NULL;
    const struct tg_admin_op *op = find_op(admin, op_name, &context);
    struct tg_admin_request *request = op->no_reply ? NULL : g_rc_box_acquire(&state->request);

    *state = (struct request_state){
        .request = {context, json_object_get(params), g_rc_box_acquire(session), .result = g_string_new("{")},
        .job = {look_up_user, .done = on_user_found},
        .admin = admin,
        .run = op->run,
    };
    if (op->needs_user && !session->user)
        tg_worker_post(admin->user_worker, &state->job);
    else
        run_operation(state);
    return request;
}

const char *tg_admin_get_error_code(int status)
{
    switch (-status) {
    case EINVAL:
    case ERANGE:
    case E2BIG:
        return "invalid_request";
    case ENOENT:
    case ENODEV:
        return "not_found";
    case EEXIST:
    case EAGAIN:
        return "conflict";
    default:
        return "unavailable";
    }
}
