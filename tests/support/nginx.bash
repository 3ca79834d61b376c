# shellcheck shell=bash
# A private nginx with the module loaded, for tests, benchmarks and the demo.

NGINX_MODULE=${NGINX_MODULE:-$(realpath -m "${BUILD:-build}/ngx_http_tollgate_module.so")}

# nginx_configure DIR [MAIN_DIRECTIVES] <HTTP_DIRECTIVES: write DIR/nginx.conf, with every path inside DIR.
nginx_configure() {
    mkdir -p "$1/temp"
    cat >"$1/nginx.conf" <<CONF
${2:-}
load_module $NGINX_MODULE;
user $(id -un) $(id -gn);
pid nginx.pid;
error_log error.log warn;
worker_rlimit_nofile 20000;
events { worker_connections 8192; }
http {
    access_log off;
    client_body_temp_path temp/body;
    proxy_temp_path temp/proxy;
    fastcgi_temp_path temp/fastcgi;
    uwsgi_temp_path temp/uwsgi;
    scgi_temp_path temp/scgi;
$(cat)
}
CONF
}

# nginx_run DIR [OPTIONS]: start it, which returns once it listens; or signal it with -s, or check it with -t.
nginx_run() {
    nginx -p "$1" -c nginx.conf "${@:2}" 3>&-
}

nginx_workers() {
    pgrep -P "$(cat "$1/nginx.pid")"
}

nginx_stop() {
    local pid
    pid=$(cat "$1/nginx.pid" 2>/dev/null) || return 0
    kill "$pid"
    for _ in {1..250}; do
        [[ -e $1/nginx.pid ]] || return 0
        sleep 0.02
    done
    return 1
}
