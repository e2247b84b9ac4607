#!/bin/sh
# usage: test.sh SUITE=BUILD...
# Runs suites of tests, each on a build's folder, and ends with the totals. SPEC names other Lua tests to run.
# For a build of another platform, MOTH_RUNNER is the command that runs its programs, and MOTH_CPATH finds its lfs.
# MOTH_MODULES is the folder of busted's modules.
#   c            the C tests; those that MOTH_SKIP names are reported as skipped
#   lua          the Lua tests, folder by folder, with the JIT compiler on and off; a bare BUILD means this
#   once         the Lua tests, all in one state, with the JIT compiler on
#   main         those but the matrix and the other long sweeps, and less those that MOTH_SKIP names
#   core         a few of those, for an emulated processor
#   native       the Lua tests of native libraries, with the JIT compiler on and off
#   commands     the launcher, the fuzzer of calls, and the Lua examples of the manual
#   manual       every block and link of the README and docs/
#   builds       the selective build, and the public names
#   hosts        examples/engine, also under the sanitizers; the packages; and the Makefile and its set-up
#   game         examples/love, headless and under Xvfb
#   distributed  ranks under mpirun
#   models       the examples that train, or run on real weights
#   lockstep     the recorded hash, on each SIMD level
#   windows      the zip, under Wine
#   emulator     the tests of the emulated GPU itself
#   cuda         the Lua tests that need a GPU, real or emulated
#   cuda-host    those in C
#   chunks       those that have the GPU divide its work finely
#   kit          the folder of `make gpu-kit`, for the emulated GPU
set -u

log=$(mktemp)
trap 'rm -f "$log"' EXIT
passed=0 failed=0 skipped=0

# run TITLE COMMAND...: counts the command's TAP output. A crash, or a run of no tests, is a failure too.
run() {
    title=$1
    shift
    started=$(date +%s%N)
    "$@" >"$log" 2>&1
    status=$?
    tenths=$((($(date +%s%N) - started) / 100000000))
    skips=$(grep -aciE '^(not )?ok .*# skip' "$log")
    good=$(grep -aviE '# skip' "$log" | grep -ac '^ok ')
    bad=$(grep -aviE '# skip' "$log" | grep -ac '^not ok ')
    if [ "$bad" = 0 ] && { [ "$status" != 0 ] || [ "$good" = 0 ]; }; then
        bad=1
        echo "$title: ended with status $status after $good tests"
    fi
    [ "$bad" = 0 ] || grep -av '^ok ' "$log"
    grep -aiE '^(not )?ok .*# skip' "$log"
    printf '%-38s %4d of %-4d %4d.%d s\n' "$title" "$good" $((good + bad)) $((tenths / 10)) $((tenths % 10))
    passed=$((passed + good)) failed=$((failed + bad)) skipped=$((skipped + skips))
}

# Where Debian keeps busted, which a LuaJIT from elsewhere does not search.
modules=${MOTH_MODULES:-/usr/share/lua/5.1}
export LUA_PATH="$modules/?.lua;$modules/?/init.lua;;"
LUA_CPATH="${MOTH_CPATH:-/usr/lib/$(cc -dumpmachine)/lua/5.1/?.so};;"
export LUA_CPATH CMOCKA_MESSAGE_OUTPUT=TAP

# A test that wants generated loops names its own compiler and cache.
export MOTH_CC=

# Up to GCC 13 and LLVM 16, LeakSanitizer misreads a loaded library's thread-local block if that happens to lie 16 bytes
# into a page, and crashes. It finds those blocks anyway, as allocations of the dynamic linker.
export LSAN_OPTIONS="intercept_tls_get_addr=0:${LSAN_OPTIONS:-}"

# specs TITLE JIT FILE...: busted's patch for LuaJIT caches ffi.typeof by its first argument, which gives wrong types.
specs() {
    title=$1 jit=$2
    shift 2
    # shellcheck disable=SC2086
    run "$title" ${MOTH_RUNNER:-} "$MOTH_BUILD/moth" ${MOTH_CPATH:+-e "dofile('spec/support/foreign.lua')"} \
        -e 'package.loaded["busted.luajit"] = function() end' \
        -e "jit.$jit() require('moth').configure({})" "$(command -v busted)" --output=TAP ${SPEC:-$*}
}

# Sets `chosen` to the files, less those that MOTH_SKIP names without an extension, which it reports as skipped.
choose() {
    chosen=''
    for file; do
        case " ${MOTH_SKIP:-} " in
        *" ${file%.*} "*) echo "$file # SKIP it does not run on this platform" && skipped=$((skipped + 1)) ;;
        *) chosen="$chosen $file" ;;
        esac
    done
}

lua_specs="$(find spec -mindepth 1 -maxdepth 1 -type d ! -name system ! -name support | sort) $(echo spec/system/*_spec.lua)"
lua_parts=$lua_specs
[ -z "${SPEC:-}" ] || lua_parts=spec
main_specs=$(printf '%s\n' spec/*/*_spec.lua | grep -vE '/(matrix|system)/|(properties|samples|nests|writes|graph_files)_spec')
core_specs=$(echo spec/internal/*_spec.lua)

# shellcheck disable=SC2086
for suite; do
    export MOTH_BUILD="${suite#*=}"
    case $suite in
    c=*)
        choose tests/*_test.c
        for source in $chosen; do run "$source" ${MOTH_RUNNER:-} "$MOTH_BUILD/${source%.c}"; done
        ;;
    native=*) for jit in on off; do specs "spec/system/native, JIT $jit" "$jit" spec/system/native; done ;;
    commands=* | builds=* | hosts=* | distributed=* | game=* | manual=* | lockstep=* | windows=* | kit=*)
        specs "spec/system/${suite%%=*}" on "spec/system/${suite%%=*}"
        ;;
    models=*) specs spec/system/models on spec/system/models/*_case.lua ;;
    emulator=*) run tests/cuda/emulator_test.cu "$MOTH_BUILD/tests/cuda/emulator_test" ;;
    cuda-host=*) run tests/cuda/host_test.cu "$MOTH_BUILD/tests/cuda/host_test" ;;
    cuda=*) specs "${SPEC:-spec/system/cuda}" on spec/system/cuda ;;
    chunks=*)
        export MOTH_CUDNN=0 MOTH_CUDA_PROCESSORS=2 MOTH_EMULATED_PROCESSORS=132
        specs 'spec/system/cuda, in chunks' on spec/system/cuda/chunks_case.lua
        unset MOTH_CUDNN MOTH_CUDA_PROCESSORS MOTH_EMULATED_PROCESSORS
        ;;
    main=*) choose $main_specs && specs 'spec, the main part' on $chosen ;;
    core=*) specs 'spec, the core' on $core_specs ;;
    once=*) specs spec on $lua_specs ;;
    # Many tests run a whole collection, which takes longer for each test that the state has loaded.
    *) for jit in on off; do for part in $lua_parts; do specs "$part, JIT $jit" "$jit" $part; done; done ;;
    esac
done

echo "$passed passed, $failed failed$([ "$skipped" = 0 ] || echo ", $skipped skipped")"
[ "$failed" = 0 ]
