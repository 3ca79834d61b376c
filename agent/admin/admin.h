/*
 * The registry and dispatcher of admin operations, independent of any transport. An operation takes a JSON
 * object and produces any number of rows, then a result object or an error with a code. The operations are
 * not a stable interface: tollctl's --json output is. Everything here runs on the event loop.
 */
#pragma once

#include "agent/runtime/async.h"
#include "lib/json/writer.h"

#include <sys/types.h>

struct event_base;
struct tg_admin;
struct tg_admin_request;

/* Rows are produced one at a time, as the client reads them. */
struct tg_admin_rows {
    /* Append the members of one row to `out`, or nothing to skip a row. */
    enum tg_stream_state (*write_next)(struct tg_admin_request *request, GString *out);
    GPtrArray *items; /* unreferenced with the request; may be NULL */
    int64_t cursor;
};

/* One client's state between its requests. Reference-counted: each request holds it. */
struct tg_admin_session {
    uid_t uid;
    char *user;                  /* the name of `uid`, once an operation has needed it */
    void (*wake)(void *context); /* tg_admin_request_read_row() may make progress; NULL once closed */
    void *context;
    void *state; /* left by one operation for the next; freed with `free_state` */
    GDestroyNotify free_state;
};

struct tg_admin_request {
    /* For operations. All stay valid until the request is finished, even if its client disconnects. */
    void *context; /* as given to tg_admin_register() */
    json_object *params;
    struct tg_admin_session *session;
    GString *result; /* an open JSON object, to append members to */
    struct tg_admin_rows rows;
    struct tg_error err;
    void *state; /* the operation's own; passed to `free_state` when the request is freed */
    GDestroyNotify free_state;

    /* For transports, once tg_admin_request_read_row() has returned TG_STREAM_DONE: 0 or -errno. */
    int status;
};

/* An operation returns this if it calls tg_admin_request_finish() itself, before or after returning. */
#define TG_ADMIN_PENDING INT_MAX

struct tg_admin_op {
    const char *name;
    int (*run)(struct tg_admin_request *request); /* returns 0, TG_ADMIN_PENDING, or -errno with `err` set */
    bool needs_user;                              /* session->user is looked up first, on a thread */
    bool no_reply;
};

/* Starts two threads. */
struct tg_admin *tg_admin_new(struct event_base *loop);

/* Join the threads; jobs that have not started fail. Call it before what the operations use is stopped. */
void tg_admin_stop(struct tg_admin *admin);
void tg_admin_free(struct tg_admin *admin);

/* Add `ops`, which ends with an empty element. `admin` frees `context` with `free_context`. */
void tg_admin_register(struct tg_admin *admin, const struct tg_admin_op *ops, void *context,
                       GDestroyNotify free_context);

/* For operations. */

/* `status` is 0, or -errno with request->err set. The errno selects the error code. */
void tg_admin_request_finish(struct tg_admin_request *request, int status);

/* A tg_continuation: finish the request `context` with success if `error` is NULL, and otherwise as
 * `unavailable`. */
void tg_admin_request_resume(void *context, const char *error);

/* Run `run` on a thread, and finish the request with its result. Returns TG_ADMIN_PENDING. */
int tg_admin_request_run_on_thread(struct tg_admin_request *request,
                                   int (*run)(struct tg_admin_request *request));

/* Have the transport call rows.write_next again after it returned TG_STREAM_WAIT. */
void tg_admin_request_wake(struct tg_admin_request *request);

/* Advance rows.cursor and return that element of rows.items, or NULL at the end. */
void *tg_admin_request_next_item(struct tg_admin_request *request);

/* A rows.write_next for `items` that are strings with a row's members. */
enum tg_stream_state tg_admin_write_prepared_row(struct tg_admin_request *request, GString *out);

/* For transports. */

struct tg_admin_session *tg_admin_session_open(uid_t uid, void (*wake)(void *context), void *context);
void tg_admin_session_close(struct tg_admin_session *session);

/* Start operation `op_name`. It takes a reference to `params`. Returns NULL if the operation has no reply. */
struct tg_admin_request *tg_admin_start_request(struct tg_admin *admin, const char *op_name,
                                                json_object *params, struct tg_admin_session *session);

/* Append the members of at most one row to `out`. After TG_STREAM_DONE, read `status`, `result` and `err`. */
enum tg_stream_state tg_admin_request_read_row(struct tg_admin_request *request, GString *out);

/* The client has its reply or has disconnected. A pending operation continues. */
void tg_admin_request_release(struct tg_admin_request *request);

/* The error code for a failed request's `status`: invalid_request, not_found, conflict or unavailable. */
const char *tg_admin_get_error_code(int status);
