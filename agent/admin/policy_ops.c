/* The admin operations that change the policy, export it, or read its history. */
#include "agent/admin/ops.h"
#include "agent/admin/params.h"
#include "agent/config/key_ownership.h"

#include <errno.h>

#define NAMED_REMOVALS_MAX 5

struct policy_ops {
    const struct tg_config *config;
    struct tg_config_updater *updater;
    const char *state_dir;
};

/* A session's state: the objects of the next `apply`, and the first error among them. */
struct staging {
    struct tg_change *change;
    int status;
    struct tg_error err;
};

/* A request's state. Its rows are the edits of update.change. */
struct policy_update {
    struct tg_config_update update;
    struct tg_admin_request *request;
    const struct tg_config *config;
    struct tg_change *delta;                /* what `apply` or `rollback` rebases onto the active policy */
    char displaced_tenant[TG_NAME_MAX + 1]; /* one whose keys a rollback would retire, or "" */
};

static void free_policy_update(void *data)
{
    struct policy_update *state = data;

    tg_config_update_clear(&state->update);
    g_clear_pointer(&state->delta, tg_change_free);
    g_free(state);
}

static struct policy_update *create_policy_update(struct tg_admin_request *request)
{
    struct policy_update state = {.request = request,
                                  .config = ((struct policy_ops *)request->context)->config};

    request->free_state = free_policy_update;
    return request->state = g_memdup2(&state, sizeof(state));
}

static enum tg_stream_state write_edit_row(struct tg_admin_request *request, GString *out)
{
    const struct tg_change *change = ((struct policy_update *)request->state)->update.change;

    if (request->rows.cursor == change->edits->len)
        return TG_STREAM_DONE;

    const struct tg_edit *edit = tg_change_get_edit(change, request->rows.cursor++);

    tg_json_string(out, "kind", tg_kind_names[edit->kind]);
    tg_json_string(out, "name", edit->name);
    tg_object_write_json(out, "before", edit->before, NULL);
    tg_object_write_json(out, "after", edit->after, NULL);
    return TG_STREAM_MORE;
}

static int compare_edits(gconstpointer a, gconstpointer b)
{
    const struct tg_edit *first = a, *second = b;

    return (int)first->kind - (int)second->kind ?: strcmp(first->name, second->name);
}

/* Write the counts of the edits as the result, and with `list_edits` send the edits as rows. */
static void write_change_result(struct policy_update *state, int64_t version, bool list_edits)
{
    const struct tg_change *change = state->update.change;
    GString *out = state->request->result;
    int64_t added = 0, removed = 0;

    for (guint i = 0; i < change->edits->len; i++) {
        added += !tg_change_get_edit(change, i)->before;
        removed += !tg_change_get_edit(change, i)->after;
    }
    tg_json_int(out, "version", version);
    tg_json_int(out, "added", added);
    tg_json_int(out, "changed", change->edits->len - added - removed);
    tg_json_int(out, "removed", removed);
    if (state->update.changed_key_count)
        tg_json_int(out, "keys_changed", state->update.changed_key_count);
    if (list_edits) {
        g_array_sort(change->edits, compare_edits);
        state->request->rows.write_next = write_edit_row;
    }
}

static void finish_update(struct tg_config_update *update, int status)
{
    struct policy_update *state = (struct policy_update *)update;

    if (status == 0)
        write_change_result(state, state->config->policy_version, update->dry_run);
    tg_admin_request_finish(state->request, status);
}

static int submit_update(struct policy_update *state, int (*prepare)(struct tg_config_update *update))
{
    struct tg_admin_request *request = state->request;

    state->update.prepare = prepare;
    state->update.done = finish_update;
    state->update.user = request->session->user;
    state->update.dry_run = tg_json_get_int(request->params, "dry_run");
    state->update.err = &request->err;
    tg_config_updater_submit(((struct policy_ops *)request->context)->updater, &state->update);
    return TG_ADMIN_PENDING;
}

/* Add the object that `params` describes to `change`. With a `policy`, its fields override the current ones.
 */
static int put_object(json_object *params, const struct tg_policy *policy, struct tg_change *change,
                      struct tg_error *err)
{
    const char *name = tg_json_get_string(params, "name");
    int kind = tg_admin_parse_kind(params, err);

    if (kind < 0)
        return kind;

    const struct tg_policy_object *current = policy ? tg_policy_find(policy, kind, kind == TG_HOST ? "" : name ?: "") : NULL;
    g_autoptr(tg_policy_object) object = current ? tg_object_copy(current) : NULL;

    if ((!object && tg_object_new(kind, name, &object, err)) ||
        tg_object_set_json(object, json_object_object_get(params, "fields"), err))
        return -EINVAL;
    return tg_change_put(change, object, err);
}

static int prepare_set(struct tg_config_update *update)
{
    struct policy_update *state = (struct policy_update *)update;
    int status = put_object(state->request->params, state->config->policy, update->change, update->err);

    if (status)
        return status;

    const struct tg_edit *edit = tg_change_get_edit(update->change, 0);

    update->description = g_strchomp(g_strdup_printf("%s set %s", tg_kind_names[edit->kind], edit->name));
    return 0;
}

static int run_set(struct tg_admin_request *request)
{
    return submit_update(create_policy_update(request), prepare_set);
}

static int prepare_remove(struct tg_config_update *update)
{
    struct policy_update *state = (struct policy_update *)update;
    int kind = tg_admin_parse_kind(state->request->params, update->err);

    if (kind < 0)
        return kind;

    struct tg_policy_object *object =
        tg_admin_find_object(state->request, state->config->policy, kind, "name");

    if (!object)
        return -ENOENT;
    if (tg_policy_is_permanent(object))
        return tg_fail(update->err, -EINVAL,
                       "the %s %s always exists; unset its fields with key=", tg_kind_names[kind],
                       object->name);
    tg_change_remove(update->change, object);
    update->description = g_strdup_printf("%s rm %s", tg_kind_names[kind], object->name);
    return 0;
}

static int run_remove(struct tg_admin_request *request)
{
    return submit_update(create_policy_update(request), prepare_remove);
}

static void free_staging(void *staging)
{
    tg_change_free(((struct staging *)staging)->change);
    g_free(staging);
}

static struct staging *get_staging(struct tg_admin_session *session)
{
    if (!session->state)
        session->state = g_memdup2(&(struct staging){.change = tg_change_new()}, sizeof(struct staging));
    session->free_state = free_staging;
    return session->state;
}

/* Add one object to the session's next `apply`, which reports any error. */
static int run_stage(struct tg_admin_request *request)
{
    struct staging *staging = get_staging(request->session);

    if (staging->status == 0)
        staging->status = put_object(request->params, NULL, staging->change, &staging->err);
    return 0;
}

static int prepare_apply(struct tg_config_update *update)
{
    struct policy_update *state = (struct policy_update *)update;
    bool prune = tg_json_get_int(state->request->params, "prune");

    tg_store_rebase(state->delta, state->config->policy, update->change);
    if (prune)
        tg_change_prune(update->change, state->config->policy);
    update->description = g_strdup(prune ? "apply --prune" : "apply");
    return 0;
}

static int run_apply(struct tg_admin_request *request)
{
    g_autofree struct staging *staging = get_staging(request->session);
    struct policy_update *state = create_policy_update(request);
    int64_t expected_count = tg_json_get_int(request->params, "count");

    request->session->state = NULL;
    state->delta = staging->change;
    if (staging->status)
        return tg_fail(&request->err, staging->status, "%s", staging->err.text);
    /* A `stage` that the transport refused never arrived, and pruning would delete its object. */
    if (state->delta->edits->len != expected_count)
        return tg_fail(&request->err, -EINVAL,
                       "some objects did not arrive: count is %ld, but %u were staged", expected_count,
                       state->delta->edits->len);
    return submit_update(state, prepare_apply);
}

static int load_rollback(struct tg_config_update *update, struct tg_db *store)
{
    struct policy_update *state = (struct policy_update *)update;
    g_autoptr(GPtrArray) keys = tg_keys_list_for_rollback(store, update->rollback_version);
    const struct tg_api_key *first = keys->len ? keys->pdata[0] : NULL; /* keys to retire come first */

    update->changes_keys = first != NULL;
    g_strlcpy(state->displaced_tenant, first && !first->revoked_at ? first->tenant : "",
              sizeof(state->displaced_tenant));
    g_clear_pointer(&state->delta, tg_change_free);
    state->delta = tg_change_new();
    return tg_store_read_undo(store, update->rollback_version, state->delta, update->err);
}

/* Fail, naming the first few, if the rollback removes objects or gives a tenant's name back to an earlier
 * tenant. */
static int check_rollback_removals(const struct policy_update *state, struct tg_error *err)
{
    const struct tg_change *change = state->update.change;
    g_autoptr(GString) names = g_string_new(NULL);
    int count = 0;

    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);

        if (edit->after)
            continue;
        if (count < NAMED_REMOVALS_MAX)
            g_string_append_printf(names, "%s%s %.60s", count ? ", " : "", tg_kind_names[edit->kind],
                                   edit->name);
        count++;
    }
    if (count > NAMED_REMOVALS_MAX)
        g_string_append_printf(names, " and %d more (--dry-run lists them)", count - NAMED_REMOVALS_MAX);
    if (count == 0 && *state->displaced_tenant)
        g_string_printf(names, "the API keys issued since tenant %s was recreated", state->displaced_tenant);
    if (names->len == 0)
        return 0;
    return tg_fail(err, -EEXIST, "the rollback would remove %s; confirm with --prune", names->str);
}

static int prepare_rollback(struct tg_config_update *update)
{
    struct policy_update *state = (struct policy_update *)update;

    tg_store_rebase(state->delta, state->config->policy, update->change);
    /* keys_for_rollback.sql recognises a rollback by this description. */
    update->description = g_strdup_printf("rollback to %ld", update->rollback_version);
    if (update->dry_run || tg_json_get_int(state->request->params, "prune"))
        return 0;
    return check_rollback_removals(state, update->err);
}

static int run_rollback(struct tg_admin_request *request)
{
    struct policy_update *state = create_policy_update(request);

    state->update.load = load_rollback;
    state->update.is_rollback = true;
    state->update.rollback_version = tg_json_get_int(request->params, "version");
    return submit_update(state, prepare_rollback);
}

/* On a thread: list the versions, or the edits of params.version. */
static int read_history(struct tg_admin_request *request)
{
    int64_t version = tg_json_get_int(request->params, "version");
    g_autoptr(tg_db) store = NULL;
    int status = tg_db_open(((struct policy_ops *)request->context)->state_dir, &tg_policy_schema, false,
                            &store, &request->err);

    if (status)
        return status;
    if (!json_object_object_get(request->params, "version")) {
        request->rows =
            (struct tg_admin_rows){tg_admin_write_prepared_row, .items = tg_store_list_versions(store)};
        return tg_db_check(store, &request->err);
    }

    struct policy_update *state = create_policy_update(request);

    status = tg_store_read_version(store, version, state->update.change = tg_change_new(), &request->err);
    if (status == 0)
        write_change_result(state, version, true);
    return status;
}

static int run_history(struct tg_admin_request *request)
{
    return tg_admin_request_run_on_thread(request, read_history);
}

static enum tg_stream_state write_export_row(struct tg_admin_request *request, GString *out)
{
    const struct tg_policy_object *object = tg_admin_request_next_item(request);

    if (!object)
        return TG_STREAM_DONE;
    if (object->field_mask || object->kind != TG_TENANT || strcmp(object->name, TG_DEFAULT_TENANT) != 0) {
        tg_json_string(out, "kind", tg_kind_names[object->kind]);
        tg_json_string(out, "name", object->name);
        tg_object_write_json(out, "fields", object, NULL);
    }
    return TG_STREAM_MORE;
}

static int run_export(struct tg_admin_request *request)
{
    const struct policy_ops *ops = request->context;

    request->rows =
        (struct tg_admin_rows){write_export_row, .items = tg_policy_list_all(ops->config->policy)};
    return 0;
}

void tg_policy_ops_register(struct tg_admin *admin, const struct tg_config *config,
                            struct tg_config_updater *updater, const char *state_dir)
{
    static const struct tg_admin_op ops[] = {
        {"stage", run_stage, .no_reply = true},
        {"apply", run_apply, .needs_user = true},
        {"set", run_set, .needs_user = true},
        {"remove", run_remove, .needs_user = true},
        {"rollback", run_rollback, .needs_user = true},
        {"history", .run = run_history},
        {"export", .run = run_export},
        {},
    };
    struct policy_ops context = {config, updater, state_dir};

    tg_admin_register(admin, ops, g_memdup2(&context, sizeof(context)), g_free);
}
