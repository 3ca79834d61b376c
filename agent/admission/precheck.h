/* The checks that need only a call's tenant, so that a gateway can make them before it reads a request body.
 */
#pragma once

#include "agent/admission/call.h"

/* The account of the tenant that `request` authenticates as, or NULL. It counts nothing. */
struct tg_account *tg_admission_find_tenant(struct tg_admission *admission, const struct tg_request *request);

/* Note a refusal by a connection limit, for retry storm detection. The kernel has counted the limit hit. */
void tg_admission_record_connection_refusal(struct tg_admission *admission, struct tg_account *account,
                                            const struct tg_refusal *refusal, struct tg_now now);

/*
 * Refuse `request` if `account` could run no call at all: it or the host is suspended or has a limit of 0, or
 * its quota is spent. The refusal is counted like that of a reserve. Passing promises nothing.
 */
void tg_admission_precheck(struct tg_admission *admission, struct tg_account *account,
                           const struct tg_request *request, struct tg_now now,
                           struct tg_admission_result *result);
