# shellcheck shell=bash
# A PostgreSQL server in a temporary directory. Works in BATS and in plain scripts, as root or not.
#
#   postgres_create             create the directory, PG_DIR, with a user `tollgate` whose password is PG_PASSWORD
#   postgres_start [OPTION]...  start it, under the array PG_WRAPPER if that is set; it listens only in PG_DIR
#                               unless an option says otherwise
#   postgres_stop [MODE]        fast, or immediate for a crash
#   postgres_remove
#   postgres_database NAME      create a database, which `sql` then uses
#   sql STATEMENT               print its rows

PG_BIN=${PG_BIN:-$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)}
PG_PASSWORD=s3cret-of-the-fleet

# The server refuses to run as root.
as_postgres() {
    local become=()
    ((EUID != 0)) || become=(setpriv --reuid postgres --regid postgres --clear-groups)
    # shellcheck disable=SC2154 # the caller may set it
    "${PG_WRAPPER[@]}" "${become[@]}" env -C / "$PG_BIN/$1" "${@:2}" 3>&-
}

postgres_create() {
    PG_DIR=$(mktemp -d -t tollgate-pg.XXXXXX)
    ((EUID != 0)) || chown postgres: "$PG_DIR"
    as_postgres initdb -D "$PG_DIR/data" -U admin -E UTF8 --locale C -A trust --no-sync >/dev/null
    printf '%s\n' 'local all all trust' 'host all tollgate all scram-sha-256' >"$PG_DIR/data/pg_hba.conf"
    as_postgres postgres --single -F -D "$PG_DIR/data" -c exit_on_error=on -c log_checkpoints=off postgres >/dev/null \
        <<<"CREATE USER tollgate PASSWORD '$PG_PASSWORD'"
}

postgres_start() {
    as_postgres pg_ctl start -s -D "$PG_DIR/data" -l "$PG_DIR/log" -o "-k $PG_DIR -c listen_addresses= $*" </dev/null
}

postgres_stop() {
    [[ ! -e $PG_DIR/data/postmaster.pid ]] || as_postgres pg_ctl stop -s -D "$PG_DIR/data" -m "${1:-fast}"
}

postgres_remove() {
    [[ -n ${PG_DIR:-} ]] || return 0
    postgres_stop immediate
    rm -rf "$PG_DIR"
}

sql() { "$PG_BIN/psql" -XqAt -v ON_ERROR_STOP=1 -h "$PG_DIR" -U admin -d "${PG_DATABASE:-postgres}" -c "$1"; }

postgres_database() {
    PG_DATABASE=postgres sql "CREATE DATABASE $1 OWNER tollgate"
    PG_DATABASE=$1
}
