#!/bin/sh
# Names what the build needs and lacks. It installs nothing.
set -u

missing=''
lacks() {
    echo "Moth needs $1." >&2
    missing="$missing $2"
}

command -v "${CC%% *}" >/dev/null || lacks "a C compiler ($CC)" 'gcc libc6-dev'
command -v "$PKG_CONFIG" >/dev/null || lacks pkg-config pkg-config
"$PKG_CONFIG" --exists luajit 2>/dev/null || lacks "LuaJIT's headers and library" libluajit2-5.1-dev
[ -z "$BLAS" ] || "$PKG_CONFIG" --exists openblas 2>/dev/null || lacks OpenBLAS libopenblas-openmp-dev

if [ -n "$missing" ]; then
    echo "On Debian: apt-get install$missing" >&2
    echo "Or run 'make demo' or 'make test', which install what they need." >&2
    exit 1
fi
