/* The state of one tollctl run (options and arguments), and its client for the agent's admin socket. */
#pragma once

#include "lib/json/writer.h"
#include "lib/policy/fields.h"
#include "lib/policy/time_parse.h"

#include <errno.h>

#define TG_USAGE_ERROR (-EDOM) /* the error code that makes tollctl exit with 2 */

struct tg_ctl_context {
    char *run_dir, *pin_dir, *state_dir, *tenant;
    gboolean json, dry_run, version;
    enum tg_object_kind kind; /* of a command such as `tenant show` */
    char **args;              /* after the command's words; ends with NULL */
    struct tg_client *client;
    GString *request;
    json_object *reply;
    json_object *result; /* of the last request */
    struct tg_error err;
};

/* Connect to the admin socket unless already connected. Returns -ECONNREFUSED if no agent is running. */
[[nodiscard]] int tg_ctl_connect(struct tg_ctl_context *ctl);

/* Start a request for `op`. Returns the buffer to which the caller appends its other JSON members. */
GString *tg_ctl_begin_request(struct tg_ctl_context *ctl, const char *op);

/* Finish a request that gets no reply. It is buffered until the next send, or until 64 KiB accumulate. */
[[nodiscard]] int tg_ctl_queue_request(struct tg_ctl_context *ctl);

/* Send the request, pass each row of the reply to `visit` (may be NULL), and set ctl->result. Returns
 * -EREMOTEIO if the agent replied with an error. */
typedef void tg_row_fn(json_object *row, void *context);
[[nodiscard]] int tg_ctl_send_request(struct tg_ctl_context *ctl, tg_row_fn *visit, void *context);

/* Like tg_ctl_send_request(), but passes each row as unparsed JSON, which is faster for long lists. */
typedef void tg_raw_row_fn(const char *row, size_t length, void *context);
[[nodiscard]] int tg_ctl_send_request_raw(struct tg_ctl_context *ctl, tg_raw_row_fn *visit, void *context);

/* Cut `argument` at its '=' and return the value. Returns NULL, with ctl->err set, if there is no '='. */
char *tg_ctl_split_key_value(struct tg_ctl_context *ctl, char *argument);

[[nodiscard]] int tg_ctl_parse_range(struct tg_ctl_context *ctl, const char *text, struct tg_range *range);

/* Split each of `arguments` (may be NULL) at commas. The caller frees the array of trimmed strings. */
GPtrArray *tg_ctl_split_lists(char *const *arguments);

void tg_ctl_clear(struct tg_ctl_context *ctl);
