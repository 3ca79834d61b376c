/* The token counts of an admitted call. docs/nginx.md lists the rules. */
#pragma once

#include "gateway/session/session.h"

/* The usage that the response shows so far. */
struct tg_token_usage tg_pricing_get_observed_usage(const struct tg_session *session);

/* The usage to settle a call that reached the server with. It also trains the estimator, so call it once. */
struct tg_token_usage tg_pricing_compute_usage(struct tg_session *session, enum tg_outcome outcome,
                                               int64_t now_ms);
