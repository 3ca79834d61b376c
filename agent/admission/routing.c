#include "agent/admission/routing.h"

#include "agent/admission/internal.h"
#include "lib/policy/cost.h"

#define FALLBACK_MAX_TOKENS 4096 /* for a call that requires a max_tokens, if nothing else sets one */

static bool is_model_allowed(const struct tg_policy *policy, const struct tg_call *call,
                             const struct tg_model *model)
{
    const struct tg_value *allowed = tg_account_get_field(call->account, TG_F_MODELS);

    for (uint32_t i = 0; i < allowed->count; i++)
        if (model ? tg_policy_find_model(policy, allowed->names[i]) == model->object
                  : g_strcmp0(allowed->names[i], call->labels.model) == 0)
            return true;
    return allowed->count == 0;
}

bool tg_check_tenant_active(const struct tg_admission *admission, const struct tg_account *account,
                            struct tg_refusal *refusal)
{
    if (!account->tenant)
        return tg_refuse(refusal, TG_UNKNOWN_TENANT, TG_SCOPE_TENANT, "tenant", "tenant %s was removed",
                         account->name);
    if (admission->mode == TG_SUSPENDED)
        return tg_refuse(refusal, TG_FORBIDDEN, TG_SCOPE_GLOBAL, "mode", "the host is suspended");
    if (tg_account_get_field(account, TG_F_MODE)->number == TG_SUSPENDED)
        return tg_refuse(refusal, TG_FORBIDDEN, TG_SCOPE_TENANT, "mode", "the tenant is suspended");
    return true;
}

bool tg_refuse_unknown_model(struct tg_refusal *refusal, const char *name)
{
    return tg_refuse(refusal, TG_INVALID_REQUEST, TG_SCOPE_MODEL, "models", "there is no model named %s",
                     name);
}

static bool check_model(const struct tg_policy *policy, const struct tg_call *call,
                        struct tg_refusal *refusal)
{
    const struct tg_model *model = call->reservation.model;
    const char *name = model ? model->name : call->labels.model;

    if (!model && name && tg_policy_count(policy, TG_MODEL))
        tg_refuse_unknown_model(refusal, name);
    else if (!is_model_allowed(policy, call, model))
        tg_refuse(refusal, TG_FORBIDDEN, TG_SCOPE_TENANT, "models", "the tenant may not use %s",
                  name ?: "a model without naming it");
    else
        return true;
    refusal->suggestion = "use_another_model";
    return false;
}

/* Reserve `per_choice` output tokens. If that changes the call's max_tokens, `cause` is reported. */
static void set_output(struct tg_call *call, int64_t per_choice, const char *cause)
{
    struct tg_reservation *reservation = &call->reservation;

    if (reservation->max_tokens != TG_UNSET && reservation->max_tokens != per_choice) {
        reservation->max_tokens = per_choice;
        reservation->lowered_by = cause;
    }
    reservation->output = per_choice * call->choice_count;
    reservation->cost = tg_compute_cost(&reservation->weights,
                                        &(struct tg_tokens){call->tokens.input, 0, reservation->output});
}

bool tg_call_fit_output(struct tg_call *call, int64_t output_limit, enum tg_field field)
{
    if (output_limit >= call->reservation.output)
        return true;
    if (output_limit < call->choice_count)
        return false;
    set_output(call, output_limit / call->choice_count, tg_fields[field].name);
    return true;
}

bool tg_call_fit_cost(struct tg_call *call, int64_t cost_limit, enum tg_field field)
{
    struct tg_tokens tokens = {call->tokens.input, 0, call->reservation.output};

    return call->reservation.cost <= cost_limit ||
           tg_call_fit_output(call, tg_compute_max_output(&call->reservation.weights, &tokens, cost_limit),
                              field);
}

/* Price `call` on `model`, within the output limits of its call type. */
static bool price_call(const struct tg_policy *policy, struct tg_call *call, struct tg_model *model,
                       const char *rerouted_by, struct tg_refusal *refusal)
{
    const struct tg_policy_object *type =
        tg_policy_find(policy, TG_TYPE, call->labels.type) ?: tg_policy_find(policy, TG_TYPE, "chat");
    int64_t default_max_tokens = tg_object_get_number(type, TG_F_DEFAULT_MAX_TOKENS),
            max_tokens = tg_object_get_number(type, TG_F_MAX_TOKENS);

    tg_call_price_as_requested(call, model);
    call->reservation.rerouted_by = rerouted_by;
    call->reservation.stop_repetition = tg_object_get_number(type, TG_F_STOP_REPETITION);
    if (max_tokens == 0 && call->reservation.max_tokens != 0)
        return tg_refuse(refusal, TG_FORBIDDEN, TG_SCOPE_GLOBAL, "max_tokens",
                         "calls of type %s may have no output", call->labels.type);
    if (call->reservation.max_tokens == TG_UNSET &&
        (default_max_tokens != TG_UNSET || max_tokens != TG_UNSET || call->requires_max_tokens)) {
        call->reservation.max_tokens = INT64_MAX;
        if (default_max_tokens == TG_UNSET && max_tokens != TG_UNSET)
            set_output(call, max_tokens, "max_tokens");
        else
            set_output(call, default_max_tokens == TG_UNSET ? FALLBACK_MAX_TOKENS : default_max_tokens,
                       "default_max_tokens");
    }
    if (max_tokens != TG_UNSET && call->reservation.max_tokens > max_tokens)
        set_output(call, max_tokens, "max_tokens");
    return true;
}

/* The light_model that should serve `call`, or NULL. */
static struct tg_model *find_light_model(const struct tg_admission *admission, const struct tg_call *call)
{
    const struct tg_policy_object *object = call->reservation.model ? call->reservation.model->object : NULL;
    const char *name = tg_object_get(object, TG_F_LIGHT_MODEL)->text;
    int64_t output = call->reservation.max_tokens == TG_UNSET ? 0 : call->reservation.output;

    if (!name || call->tokens.input + output >= tg_object_get_number(object, TG_F_LIGHT_BELOW) ||
        strcmp(call->labels.type, "embedding") == 0) /* embeddings of different models are incompatible */
        return NULL;

    struct tg_model *light = tg_admission_resolve_model(admission, name);

    return is_model_allowed(admission->policy, call, light) ? light : NULL;
}

bool tg_route_call(const struct tg_admission *admission, struct tg_call *call, struct tg_model *fallback,
                   struct tg_refusal *refusal)
{
    const struct tg_policy *policy = admission->policy;
    const char *name = call->labels.model, *rerouted_by = NULL;
    struct tg_model *model = fallback ?: tg_admission_resolve_model(admission, name);

    if (fallback)
        rerouted_by = "fallback";
    else if (model && name && !tg_policy_find_model(policy, name))
        rerouted_by = "default_model";
    if (!price_call(policy, call, model, rerouted_by, refusal) ||
        !tg_check_tenant_active(admission, call->account, refusal) || !check_model(policy, call, refusal))
        return false;

    struct tg_model *light = fallback ? NULL : find_light_model(admission, call);

    return !light || price_call(policy, call, light, "light_model", refusal);
}
