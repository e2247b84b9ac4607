#!/bin/sh
# usage: wine.sh serve FOLDER COMMAND...    runs a command while Wine's server stays up, on a prefix of its own in FOLDER
#        wine.sh run PROGRAM ARGUMENT...    within that, runs PROGRAM.exe
set -eu

task=$1
target=$2
shift 2

case $task in
serve)
    # The overrides keep Wine from asking to install .NET and a browser. The locale decides how it reads the names of files.
    WINEPREFIX=$(realpath -m "$target") MOTH_SCRATCH=$(mktemp -d)
    export WINEPREFIX MOTH_SCRATCH WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,winedbg.exe=' LC_ALL=C.UTF-8
    unset DISPLAY
    mkdir -p "$WINEPREFIX"
    wineserver --persistent
    trap 'wineserver --kill; rm -r "$MOTH_SCRATCH"' EXIT
    wine wineboot >/dev/null 2>&1
    "$@"
    ;;
run) exec wine "$target.exe" "$@" ;;
*) echo "wine.sh: there is no task '$task'" >&2 && exit 2 ;;
esac
