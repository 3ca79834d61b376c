/* Writes the replies of the control protocol. */
#pragma once

#include "agent/admission/request.h"
#include "lib/json/writer.h"

/* Start a reply, which tg_json_end_line() ends. `op` and `call` may be NULL. */
void tg_reply_open(GString *out, const char *op, const char *call, bool ok);

/* Write a complete reply with only an error. */
void tg_reply_write_refusal(GString *out, const char *op, const char *call, const struct tg_refusal *refusal);

/* Writes the members that are specific to an op. */
typedef void tg_reply_body_writer(GString *out, const struct tg_admission_result *result);
tg_reply_body_writer tg_reply_write_identity, tg_reply_write_reservation, tg_reply_write_progress,
    tg_reply_write_charge;

/* Write a complete reply. `write_body` is not called if `result` is a refusal. */
void tg_reply_write_result(GString *out, const char *op, const struct tg_admission_result *result,
                           tg_reply_body_writer *write_body);
