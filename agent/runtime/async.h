/* Types shared by the asynchronous operations of the event loop. */
#pragma once

/* The error of an operation that is cancelled by shutdown. */
#define TG_STOPPING_MESSAGE "the agent is stopping"

/* Resumes an operation on the event loop. `error` is NULL on success. */
typedef void tg_continuation(void *context, const char *error);

/* The state of a reply that is produced incrementally, as its client reads it. */
enum tg_stream_state {
    TG_STREAM_MORE, /* call the producer again */
    TG_STREAM_WAIT, /* the producer wakes its consumer when it has more */
    TG_STREAM_DONE,
};
