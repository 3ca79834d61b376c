#!/usr/bin/env bats
# What `make install` and `make deb` produce. tests/install/run goes on to install it under systemd.

# shellcheck disable=SC2016 # a name with $ in it is meant as text
load ../support/metering

PROJECT=$BATS_TEST_DIRNAME/../..

setup_file() {
    export ROOT=$BATS_FILE_TMPDIR/root
    make -s -C "$PROJECT" install DESTDIR="$ROOT" PREFIX=/opt/tollgate
    export INSTALLED=$ROOT/opt/tollgate
}

page() { MANWIDTH=2000 LC_ALL=C man --warnings -l "$INSTALLED"/share/man/man?/"$1"; }

# offers LINE: what bash would offer at the end of it.
offers() {
    # shellcheck disable=SC2016 # for the inner shell
    PATH=$INSTALLED/bin:$INSTALLED/sbin:$PATH COMP_LINE=$1 bash -c '
        source /usr/share/bash-completion/bash_completion
        read -ra COMP_WORDS <<<"${COMP_LINE//=/ = }"
        [[ $COMP_LINE != *" " ]] || COMP_WORDS+=("")
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMP_POINT=${#COMP_LINE}
        source "$INSTALLED/share/bash-completion/completions/$COMP_WORDS"
        "_$COMP_WORDS" "$COMP_WORDS"
        echo "${COMPREPLY[*]}"'
}

@test "make install keeps to its prefix, and what it installs meters a call" {
    assert_equal "$(find "$ROOT" -mindepth 2 -maxdepth 2)" "$INSTALLED"
    run -1 grep -rlI -e @PREFIX@ -e "$ROOT" "$ROOT"
    cd /
    AGENT_PROGRAM=$INSTALLED/sbin/tollgated agent_start --policy "$INSTALLED/share/doc/tollgate/docs/examples/policy.yaml"
    assert_equal "$("$INSTALLED/bin/tollctl" hint acme input_tokens=10 output_tokens=1)" 'charged 14'
}

@test "the packages are clean by lintian, and have the programs' version" {
    make -s -C "$PROJECT" deb
    lintian --allow-root --pedantic --fail-on error,warning,pedantic "$BUILD"/deb/*.changes
    local version
    version=$(dpkg-deb -f "$BUILD"/deb/tollgate_*.deb Version)
    assert_equal "$(tollctl --version) $("$BUILD/tollgated" --version)" "tollctl $version tollgated $version"
    [[ $(dpkg-deb -f "$BUILD"/deb/tollgate_*.deb Depends) != *nginx* ]]
    dpkg-deb -c "$BUILD"/deb/libnginx-mod-http-tollgate_*.deb | grep ngx_http_tollgate_module.so
    (cd "$PROJECT" && dpkg-checkbuilddeps)
}

@test "each binary is hardened" {
    local file
    for file in "$INSTALLED"/{sbin/tollgated,bin/tollctl,lib/libtollgate.so.2,lib/nginx/modules/*.so}; do
        run -0 readelf -W --file-header --program-headers --dynamic --dyn-syms "$file"
        [[ $output == *'DYN ('* && $output == *GNU_RELRO* && $output == *BIND_NOW* && $output == *__stack_chk_fail* ]]
        grep -qE 'GNU_STACK.* RW ' <<<"$output"
        [[ $file == *.so.1 || $output == *'_chk@'* ]]
    done
}

@test "systemd accepts the units, and rates the sandbox" {
    local units=$BATS_TEST_TMPDIR
    make -s -C "$PROJECT" install-agent install-service install-docs PREFIX="$units" UNITDIR="$units"
    MANPATH=$units/share/man run -0 systemd-analyze verify "$units"/*.service
    [[ $output != *tollgate* ]]
    systemd-analyze security --offline=true --threshold=30 "$units/tollgate.service"
}

@test "the agent says when it is ready, feeds the watchdog, and says when it stops" {
    local notices=$BATS_TEST_TMPDIR/notices
    socat -u "UNIX-RECV:$notices.sock" - >"$notices" 3>&- &
    # shellcheck disable=SC2034 # teardown reads it
    HELPER_PID=$!
    wait_for_output "$notices.sock" find "$BATS_TEST_TMPDIR" -type s
    NOTIFY_SOCKET=$notices.sock WATCHDOG_USEC=100000 agent_start
    wait_for_output 1 grep -c '^READY=1WATCHDOG=1WATCHDOG=1' "$notices"
    agent_stop
    wait_for_output 1 grep -c 'STOPPING=1$' "$notices"
}

@test "the manual pages have every command, option and field, and no warning" {
    local name
    for name in tollctl.1 tollgated.8 tollgate-policy.5; do
        assert_equal "$(page "$name" 2>&1 >"$BATS_TEST_TMPDIR/$name")" ''
    done
    # has_each PAGE <LINES
    has_each() {
        local lines line
        mapfile -t lines
        ((${#lines[@]} > 10))
        for line in "${lines[@]}"; do
            grep -qF -- "$line" "$BATS_TEST_TMPDIR/$1" || assert_equal "$1" "a page with $line"
        done
    }
    tollctl --help | sed -n '/^Commands:/,$s/^  \([a-z]\)/\1/p' | has_each tollctl.1
    "$BUILD/tollgated" --help | grep -oE -- '^  --[a-z-]+' | has_each tollgated.8
    for name in host tenant model type; do get_json_field '.[].name + "="' "$name" fields; done | has_each tollgate-policy.5
}

@test "docs/cli.md has every command, and every option of the agent" {
    local word
    for word in $(tollctl --complete '' | sort -u) $("$BUILD/tollgated" --help | grep -oE -- '^  --[a-z-]+'); do
        grep -qE -- "[\`|]$word\\b" "$PROJECT/docs/cli.md" || assert_equal docs/cli.md "a page with $word"
    done
}

@test "completion offers commands, options, fields and the agent's names" {
    assert_equal "$(offers 'tollctl ten')" tenant
    assert_equal "$(offers 'tollctl --json key ')" 'add import list rm'
    assert_equal "$(offers 'tollctl apply --p')" --prune
    assert_equal "$(offers 'tollctl status --p')" ''
    assert_equal "$(offers 'tollctl model set big queue_')" 'queue_depth= queue_timeout='
    assert_equal "$(offers 'tollctl host set mode=o')" observe
    assert_equal "$(offers 'tollctl hint acme in')" input_tokens=
    assert_equal "$(offers 'tollctl detach l')" lo
    assert_equal "$(offers 'tollctl tenant show ')" ''
    assert_equal "$(offers 'tollgated --max-')" '--max-tenants --max-flows'
    assert_equal "$(offers 'tollgated --mode t')" tc
    agent_start
    tollctl plan set pro
    tollctl tenant set 'a $(b)'
    assert_equal "$(offers 'tollctl tenant show ')" 'a\ \$\(b\) default'
    assert_equal "$(offers 'tollctl flows --tenant d')" default
    assert_equal "$(offers 'tollctl tenant set default plan=')" pro
}
