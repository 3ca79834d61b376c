/* Makes common nginx configurations work in front of an inference server. */
#pragma once

#include "gateway/nginx/conf.h"

/* The module that has this file's server configuration. */
extern ngx_module_t ngx_http_tollgate_filter_module;

void *tg_compatibility_create_srv_conf(ngx_conf_t *cf);

/* Call it at postconfiguration. */
[[nodiscard]] ngx_int_t tg_compatibility_install(ngx_conf_t *cf);
