/* Registers the module's phase handler, filters and variables, and starts each worker's agent connections. */
#include "gateway/nginx/agent_connection.h"
#include "gateway/nginx/compatibility.h"
#include "gateway/nginx/driver.h"
#include "gateway/nginx/filter.h"

enum variable {
    CALL,
    MODEL,
    TENANT
};

static ngx_int_t get_variable(ngx_http_request_t *r, ngx_http_variable_value_t *value, uintptr_t variable)
{
    const struct tg_http_context *ctx = tg_driver_find_context(r->main);
    const char *text = NULL;

    if (ctx)
        text =
            (const char *[]){ctx->session.id, ctx->session.call.model, ctx->session.reply.tenant}[variable];
    *value = (ngx_http_variable_value_t){.data = (u_char *)text, .len = text ? strlen(text) : 0, .valid = 1};
    value->not_found = value->len == 0;
    return NGX_OK;
}

static ngx_int_t add_variables(ngx_conf_t *cf)
{
    static ngx_str_t names[] = {
        [CALL] = ngx_string("tollgate_call"),
        [MODEL] = ngx_string("tollgate_model"),
        [TENANT] = ngx_string("tollgate_tenant"),
    };

    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        ngx_http_variable_t *variable = ngx_http_add_variable(cf, &names[i], NGX_HTTP_VAR_NOCACHEABLE);
        if (!variable)
            return NGX_ERROR;
        variable->get_handler = get_variable;
        variable->data = i;
    }
    return NGX_OK;
}

static ngx_int_t add_hooks(ngx_conf_t *cf)
{
    ngx_http_core_main_conf_t *core = ngx_http_conf_get_module_main_conf(cf, ngx_http_core_module);
    ngx_http_handler_pt *handler = ngx_array_push(&core->phases[NGX_HTTP_PRECONTENT_PHASE].handlers);

    if (!handler || sodium_init() < 0)
        return NGX_ERROR;
    *handler = tg_driver_handle_request;
    tg_filter_install();
    /* Generated once in the master process, so every worker inherits it, also after a reload. */
    if (sodium_is_zero(tg_gateway_worker.digest_secret.key, sizeof(tg_gateway_worker.digest_secret.key)))
        tg_digest_secret_generate(&tg_gateway_worker.digest_secret);
    return tg_compatibility_install(cf);
}

/* NULL without an `http` block, and in helper processes such as the cache manager. */
static ngx_http_tollgate_main_conf_t *get_worker_conf(ngx_cycle_t *cycle)
{
    if (ngx_process == NGX_PROCESS_HELPER)
        return NULL;
    return ngx_http_cycle_get_module_main_conf(cycle, ngx_http_tollgate_module);
}

static ngx_int_t start_worker(ngx_cycle_t *cycle)
{
    ngx_http_tollgate_main_conf_t *conf = get_worker_conf(cycle);

    if (!conf)
        return NGX_OK;
    tg_gateway_worker.memory.limit_bytes = conf->body_memory;
    tg_gateway_worker.memory.on_evicted = tg_driver_schedule_eviction;
    tg_gateway_worker.output = g_string_new(NULL);
    for (ngx_uint_t i = 0; i < conf->agents.nelts; i++)
        tg_agent_connection_start(((struct tg_agent_connection **)conf->agents.elts)[i], cycle->log);
    return NGX_OK;
}

static void stop_worker(ngx_cycle_t *cycle)
{
    ngx_http_tollgate_main_conf_t *conf = get_worker_conf(cycle);

    for (ngx_uint_t i = 0; conf && i < conf->agents.nelts; i++)
        tg_agent_connection_stop(((struct tg_agent_connection **)conf->agents.elts)[i]);
}

static ngx_http_module_t context = {.preconfiguration = add_variables,
                                    .postconfiguration = add_hooks,
                                    .create_srv_conf = tg_compatibility_create_srv_conf};

ngx_module_t ngx_http_tollgate_filter_module = {NGX_MODULE_V1, .ctx = &context, .type = NGX_HTTP_MODULE,
                                                .init_process = start_worker, .exit_process = stop_worker};
