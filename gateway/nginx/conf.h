/* The module's directives, and the defaults that it gives nginx's own directives where `tollgate` is on. */
#pragma once

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

typedef struct {
    ngx_array_t agents; /* of struct tg_agent_connection *, one for each socket path */
    size_t body_memory;
} ngx_http_tollgate_main_conf_t;

typedef struct {
    struct tg_agent_connection *agent; /* NULL where the module is off */
    ngx_array_t *unmetered_paths;
    const char **pass_fields, **pass_headers; /* NULL, or NULL-terminated */
    ngx_msec_t timeout;
    ngx_msec_t hold_ttl;
    ngx_flag_t fail_open;

    ngx_uint_t explicit_mask; /* a bit for each overridden default that this or an outer block sets */
} ngx_http_tollgate_loc_conf_t;

extern ngx_module_t ngx_http_tollgate_module;

static inline ngx_http_tollgate_loc_conf_t *tg_conf_get(ngx_http_request_t *r)
{
    return ngx_http_get_module_loc_conf(r, ngx_http_tollgate_module);
}

/* Whether `tollgate_unmetered` lists `path`. */
bool tg_conf_is_unmetered(const ngx_http_tollgate_loc_conf_t *conf, const ngx_str_t *path);
