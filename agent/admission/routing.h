/* Chooses a call's model and output limit, and so its reservation. */
#pragma once

#include "agent/admission/call.h"

/* Returns false, with `refusal`, if the tenant is removed, or it or the host is suspended. */
bool tg_check_tenant_active(const struct tg_admission *admission, const struct tg_account *account,
                            struct tg_refusal *refusal);

/* Set `call->reservation`. `fallback`, if not NULL, replaces the requested model. Returns false, with
 * `refusal`, if the tenant is removed or suspended, or may not use the model or call type. */
[[nodiscard]] bool tg_route_call(const struct tg_admission *admission, struct tg_call *call,
                                 struct tg_model *fallback, struct tg_refusal *refusal);

/* Lower the reserved output to `output_limit` tokens over all choices, or to a cost of `cost_limit`, and name
 * `field` as the cause. They return false, and change nothing, if a choice would get no token. */
bool tg_call_fit_output(struct tg_call *call, int64_t output_limit, enum tg_field field);
bool tg_call_fit_cost(struct tg_call *call, int64_t cost_limit, enum tg_field field);

/* Refuse a call for `name`, which is not a model of the policy. Returns false. */
bool tg_refuse_unknown_model(struct tg_refusal *refusal, const char *name);
