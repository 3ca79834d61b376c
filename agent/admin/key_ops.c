/* The admin operations on API keys. */
#include "agent/admin/ops.h"
#include "agent/admin/params.h"

#include <errno.h>

struct key_ops {
    const struct tg_config *config;
    struct tg_config_updater *updater;
};

struct key_update {
    struct tg_config_update update;
    struct tg_admin_request *request;
    const struct tg_config *config;
    char secret[TG_NEW_KEY_SIZE]; /* of a generated key, or "" */
};

static void finish_update(struct tg_config_update *update, int status)
{
    g_autofree struct key_update *state = (struct key_update *)update;

    if (status == 0) {
        tg_json_string(state->request->result, "id", update->key->id);
        tg_json_string_if(state->request->result, "key", *state->secret ? state->secret : NULL);
    }
    tg_admin_request_finish(state->request, status);
    tg_config_update_clear(update);
    explicit_bzero(state->secret, sizeof(state->secret));
}

static int submit_update(struct tg_admin_request *request, int (*prepare)(struct tg_config_update *update))
{
    const struct key_ops *ops = request->context;
    struct key_update state = {
        .update = {.prepare = prepare,
                   .done = finish_update,
                   .dry_run = tg_json_get_int(request->params, "dry_run"),
                   .err = &request->err},
        .request = request,
        .config = ops->config,
    };

    tg_config_updater_submit(ops->updater, g_memdup2(&state, sizeof(state)));
    return TG_ADMIN_PENDING;
}

static int prepare_add(struct tg_config_update *update)
{
    struct key_update *state = (struct key_update *)update;
    const char *imported = tg_json_get_string(state->request->params, "key");
    const struct tg_policy_object *tenant =
        tg_admin_find_object(state->request, state->config->policy, TG_TENANT, "tenant");

    if (!tenant)
        return -ENOENT;
    if (!imported)
        tg_api_keys_generate_secret(state->secret);
    return tg_api_keys_prepare_add(state->config->keys, tenant->name, imported ?: state->secret,
                                   tg_now().wall_ms, &update->key, &update->key_exists, update->err);
}

static int run_key_add(struct tg_admin_request *request)
{
    return submit_update(request, prepare_add);
}

static int prepare_revoke(struct tg_config_update *update)
{
    struct key_update *state = (struct key_update *)update;

    return tg_api_keys_prepare_revoke(state->config->keys,
                                      tg_json_get_string(state->request->params, "id") ?: "",
                                      tg_now().wall_ms, &update->key, update->err);
}

static int run_key_remove(struct tg_admin_request *request)
{
    return submit_update(request, prepare_revoke);
}

static enum tg_stream_state write_key_row(struct tg_admin_request *request, GString *out)
{
    const struct key_ops *ops = request->context;
    const struct tg_api_key *key = tg_admin_request_next_item(request);

    if (!key)
        return TG_STREAM_DONE;
    tg_json_string(out, "id", key->id);
    tg_json_string(out, "tenant", key->tenant);
    tg_json_int(out, "created_at", key->created_at);
    tg_json_bool(out, "active", tg_policy_find(ops->config->policy, TG_TENANT, key->tenant));
    return TG_STREAM_MORE;
}

static int run_key_list(struct tg_admin_request *request)
{
    const struct key_ops *ops = request->context;

    request->rows = (struct tg_admin_rows){write_key_row, .items = tg_api_keys_list(ops->config->keys)};
    return 0;
}

void tg_key_ops_register(struct tg_admin *admin, const struct tg_config *config,
                         struct tg_config_updater *updater)
{
    static const struct tg_admin_op ops[] = {
        {"key_add", .run = run_key_add},
        {"key_list", .run = run_key_list},
        {"key_remove", .run = run_key_remove},
        {},
    };

    tg_admin_register(admin, ops, g_memdup2(&(struct key_ops){config, updater}, sizeof(struct key_ops)),
                      g_free);
}
