#include "gateway/nginx/conf.h"

#include "gateway/nginx/agent_connection.h"

#define MEGABYTE ((size_t)1024 * 1024)
#define UNIX_SCHEME "unix:"
#define BLOCKS (NGX_HTTP_MAIN_CONF | NGX_HTTP_SRV_CONF | NGX_HTTP_LOC_CONF)

/* nginx's own defaults refuse a long prompt, time out on a long prefill, and buffer bodies on disk. */
static const struct default_override {
    const char *directive;
    int64_t value;
} overrides[] = {
    {"client_max_body_size", 64 * MEGABYTE},
    {"proxy_read_timeout", 3600 * 1000},
    {"proxy_http_version", NGX_HTTP_VERSION_11},
    {"proxy_buffering", 0},
    {"proxy_request_buffering", 0},
};

/* Each of these settings is a 64-bit word that is -1 until it is set. */
static_assert(sizeof(off_t) == sizeof(int64_t) && sizeof(ngx_int_t) == sizeof(int64_t));

static int64_t *find_setting(ngx_conf_t *cf, void **block, const char *directive)
{
    for (ngx_module_t **module = cf->cycle->modules; *module; module++) {
        ngx_command_t *command = (*module)->type == NGX_HTTP_MODULE ? (*module)->commands : NULL;
        for (; command && command->name.len; command++)
            if (ngx_strcmp(command->name.data, directive) == 0)
                return (int64_t *)((char *)block[(*module)->ctx_index] + command->offset);
    }
    return NULL;
}

/* Record which settings this block sets explicitly. If `enabled`, override the defaults of the others. */
static void override_defaults(ngx_conf_t *cf, ngx_http_tollgate_loc_conf_t *conf, bool enabled)
{
    ngx_http_conf_ctx_t *block = cf->ctx;

    for (size_t i = 0; i < G_N_ELEMENTS(overrides); i++) {
        int64_t *setting = find_setting(cf, block->loc_conf, overrides[i].directive);
        if (setting && *setting != NGX_CONF_UNSET)
            conf->explicit_mask |= 1 << i;
        if (setting && enabled && !(conf->explicit_mask & 1 << i))
            *setting = overrides[i].value;
    }
}

static char *set_agent(ngx_conf_t *cf, ngx_command_t *, void *data)
{
    ngx_http_tollgate_main_conf_t *main_conf =
        ngx_http_conf_get_module_main_conf(cf, ngx_http_tollgate_module);
    ngx_http_tollgate_loc_conf_t *conf = data;
    const char *value = (char *)((ngx_str_t *)cf->args->elts)[1].data;

    if (conf->agent != NGX_CONF_UNSET_PTR)
        return "is duplicate";
    conf->agent = NULL;
    if (strcmp(value, "off") == 0)
        return NGX_CONF_OK;
    if (!g_str_has_prefix(value, UNIX_SCHEME "/"))
        return "takes \"unix:\" and the full path of the agent's control socket, or \"off\"";
    if (strlen(value) - strlen(UNIX_SCHEME) >= NGX_UNIX_ADDRSTRLEN - sizeof(UNIX_SCHEME) + 1)
        return "names a path that is too long for a socket";
    conf->agent = tg_agent_connection_find_or_add(&main_conf->agents, value + strlen(UNIX_SCHEME));
    return conf->agent ? NGX_CONF_OK : NGX_CONF_ERROR;
}

static char *add_unmetered(ngx_conf_t *cf, ngx_command_t *, void *data)
{
    ngx_http_tollgate_loc_conf_t *conf = data;
    ngx_str_t *paths = cf->args->elts;

    if (conf->unmetered_paths == NGX_CONF_UNSET_PTR)
        conf->unmetered_paths = ngx_array_create(cf->pool, 4, sizeof(ngx_str_t));
    for (ngx_uint_t i = 1; i < cf->args->nelts; i++) {
        ngx_str_t *path = conf->unmetered_paths ? ngx_array_push(conf->unmetered_paths) : NULL;
        if (!path)
            return NGX_CONF_ERROR;
        if (paths[i].data[0] != '/')
            return "takes paths that begin with \"/\"";
        *path = paths[i];
    }
    return NGX_CONF_OK;
}

/* Append the arguments to the NULL-terminated list at `command->offset`. */
static char *add_names(ngx_conf_t *cf, ngx_command_t *command, void *data)
{
    const char ***list = (const char ***)((char *)data + command->offset);
    const ngx_str_t *args = cf->args->elts;
    size_t count = *list ? g_strv_length((char **)*list) : 0;
    const char **names = ngx_pcalloc(cf->pool, (count + cf->args->nelts) * sizeof(*names));

    if (!names)
        return NGX_CONF_ERROR;
    for (size_t i = 0; i < count; i++)
        names[i] = (*list)[i];
    for (ngx_uint_t i = 1; i < cf->args->nelts; i++) {
        const char *name = (char *)args[i].data;

        if (args[i].len == 0 || strcspn(name, "*,") + 1 < args[i].len || strchr(name, ','))
            return "takes names separated by spaces, each of which may end with \"*\"";
        names[count++] = name;
    }
    *list = names;
    return NGX_CONF_OK;
}

bool tg_conf_is_unmetered(const ngx_http_tollgate_loc_conf_t *conf, const ngx_str_t *path)
{
    for (ngx_uint_t i = 0; conf->unmetered_paths && i < conf->unmetered_paths->nelts; i++) {
        const ngx_str_t *listed = (ngx_str_t *)conf->unmetered_paths->elts + i;
        bool prefix = listed->data[listed->len - 1] == '*';
        size_t length = listed->len - prefix;
        if ((prefix ? path->len >= length : path->len == length) &&
            memcmp(path->data, listed->data, length) == 0)
            return true;
    }
    return false;
}

static void *create_main_conf(ngx_conf_t *cf)
{
    ngx_http_tollgate_main_conf_t *main_conf = ngx_pcalloc(cf->pool, sizeof(*main_conf));

    if (!main_conf ||
        ngx_array_init(&main_conf->agents, cf->pool, 1, sizeof(struct tg_agent_connection *)) != NGX_OK)
        return NULL;
    main_conf->body_memory = NGX_CONF_UNSET_SIZE;
    return main_conf;
}

static char *init_main_conf(ngx_conf_t *cf, void *data)
{
    ngx_http_tollgate_main_conf_t *main_conf = data;

    ngx_conf_init_size_value(main_conf->body_memory, 512 * MEGABYTE);
    override_defaults(cf, ngx_http_conf_get_module_loc_conf(cf, ngx_http_tollgate_module), false);
    return NGX_CONF_OK;
}

static void *create_loc_conf(ngx_conf_t *cf)
{
    ngx_http_tollgate_loc_conf_t *conf = ngx_palloc(cf->pool, sizeof(*conf));

    if (conf)
        *conf = (ngx_http_tollgate_loc_conf_t){.agent = NGX_CONF_UNSET_PTR,
                                               .unmetered_paths = NGX_CONF_UNSET_PTR,
                                               .timeout = NGX_CONF_UNSET_MSEC,
                                               .hold_ttl = NGX_CONF_UNSET_MSEC,
                                               .fail_open = NGX_CONF_UNSET};
    return conf;
}

static char *merge_loc_conf(ngx_conf_t *cf, void *parent, void *child)
{
    ngx_http_tollgate_loc_conf_t *outer = parent, *conf = child;

    ngx_conf_merge_ptr_value(conf->agent, outer->agent, NULL);
    ngx_conf_merge_ptr_value(conf->unmetered_paths, outer->unmetered_paths, NULL);
    conf->pass_fields = conf->pass_fields ?: outer->pass_fields;
    conf->pass_headers = conf->pass_headers ?: outer->pass_headers;
    ngx_conf_merge_msec_value(conf->timeout, outer->timeout, 2000);
    ngx_conf_merge_msec_value(conf->hold_ttl, outer->hold_ttl, TG_TTL_DEFAULT_MS);
    ngx_conf_merge_value(conf->fail_open, outer->fail_open, 0);
    if (conf->hold_ttl < 1000 || conf->hold_ttl > TG_TTL_MAX_MS) {
        ngx_conf_log_error(NGX_LOG_EMERG, cf, 0, "\"tollgate_hold_ttl\" must be from 1s to 24h");
        return NGX_CONF_ERROR;
    }
    conf->explicit_mask = outer->explicit_mask;
    override_defaults(cf, conf, conf->agent != NULL);
    return NGX_CONF_OK;
}

static ngx_command_t commands[] = {
    {ngx_string("tollgate"), BLOCKS | NGX_CONF_TAKE1, set_agent, NGX_HTTP_LOC_CONF_OFFSET, 0, NULL},
    {ngx_string("tollgate_unmetered"), BLOCKS | NGX_CONF_1MORE, add_unmetered, NGX_HTTP_LOC_CONF_OFFSET, 0,
     NULL},
    {ngx_string("tollgate_pass_field"), BLOCKS | NGX_CONF_1MORE, add_names, NGX_HTTP_LOC_CONF_OFFSET,
     offsetof(ngx_http_tollgate_loc_conf_t, pass_fields), NULL},
    {ngx_string("tollgate_pass_header"), BLOCKS | NGX_CONF_1MORE, add_names, NGX_HTTP_LOC_CONF_OFFSET,
     offsetof(ngx_http_tollgate_loc_conf_t, pass_headers), NULL},
    {ngx_string("tollgate_timeout"), BLOCKS | NGX_CONF_TAKE1, ngx_conf_set_msec_slot,
     NGX_HTTP_LOC_CONF_OFFSET, offsetof(ngx_http_tollgate_loc_conf_t, timeout), NULL},
    {ngx_string("tollgate_hold_ttl"), BLOCKS | NGX_CONF_TAKE1, ngx_conf_set_msec_slot,
     NGX_HTTP_LOC_CONF_OFFSET, offsetof(ngx_http_tollgate_loc_conf_t, hold_ttl), NULL},
    {ngx_string("tollgate_fail_open"), BLOCKS | NGX_CONF_FLAG, ngx_conf_set_flag_slot,
     NGX_HTTP_LOC_CONF_OFFSET, offsetof(ngx_http_tollgate_loc_conf_t, fail_open), NULL},
    {ngx_string("tollgate_body_memory"), NGX_HTTP_MAIN_CONF | NGX_CONF_TAKE1, ngx_conf_set_size_slot,
     NGX_HTTP_MAIN_CONF_OFFSET, offsetof(ngx_http_tollgate_main_conf_t, body_memory), NULL},
    ngx_null_command,
};

static ngx_http_module_t context = {
    .create_main_conf = create_main_conf,
    .init_main_conf = init_main_conf,
    .create_loc_conf = create_loc_conf,
    .merge_loc_conf = merge_loc_conf,
};

ngx_module_t ngx_http_tollgate_module = {NGX_MODULE_V1, .ctx = &context, .commands = commands,
                                         .type = NGX_HTTP_MODULE};
