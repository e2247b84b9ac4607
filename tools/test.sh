#!/bin/sh
# usage: test.sh BUILD [C TEST PROGRAM]...
# Runs the C tests, then the Lua tests with the JIT compiler on and off, and ends with the totals.
# SPEC names the files or folders of Lua tests to run.
set -u

build=$1
shift
log=$(mktemp)
trap 'rm -f "$log"' EXIT
passed=0 failed=0 skipped=0

# run TITLE COMMAND...: counts the command's TAP output. A crash, or a run of no tests, is a failure too.
run() {
    title=$1
    shift
    "$@" >"$log" 2>&1
    status=$?
    skips=$(grep -aciE '^(not )?ok .*# skip' "$log")
    good=$(grep -aviE '# skip' "$log" | grep -ac '^ok ')
    bad=$(grep -aviE '# skip' "$log" | grep -ac '^not ok ')
    if [ "$bad" = 0 ] && { [ "$status" != 0 ] || [ "$good" = 0 ]; }; then
        bad=1
        echo "$title: ended with status $status after $good tests"
    fi
    [ "$bad" = 0 ] || grep -av '^ok ' "$log"
    grep -aiE '^(not )?ok .*# skip' "$log"
    printf '%-32s %d of %d\n' "$title" "$good" $((good + bad))
    passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + skips))
}

# Where Debian keeps busted, which a LuaJIT from elsewhere does not search.
export LUA_PATH="/usr/share/lua/5.1/?.lua;/usr/share/lua/5.1/?/init.lua;;"
LUA_CPATH="/usr/lib/$(cc -dumpmachine)/lua/5.1/?.so;;"
export LUA_CPATH MOTH_BUILD="$build" CMOCKA_MESSAGE_OUTPUT=TAP

for program; do
    run "tests/${program##*/}.c" "$program"
done

# busted's patch for LuaJIT caches ffi.typeof by its first argument, which gives wrong types.
for jit in on off; do
    # shellcheck disable=SC2086
    run "spec, JIT $jit" "$build/moth" -e 'package.loaded["busted.luajit"] = function() end' \
        -e "jit.$jit() require('moth').configure({})" "$(command -v busted)" --output=TAP ${SPEC:-spec}
done

echo "$passed passed, $failed failed$([ "$skipped" = 0 ] || echo ", $skipped skipped")"
[ "$failed" = 0 ]
