#!/bin/sh
# usage: setup.sh TASK TOOLS
# Installs what a task of the Makefile lacks, and says so: Debian's packages on the system, and conda-forge's in
# the folder TOOLS.
set -eu

task=$1
tools=$2
platforms=${0%/*}/platforms

is_installed() {
    dpkg-query -W -f '${Status}\n' "$1" 2>/dev/null | grep -q 'ok installed'
}

debian() {
    command -v dpkg-query >/dev/null || {
        echo "This is not Debian, so nothing is installed. '$task' needs the like of: $*"
        return
    }
    missing=''
    for package; do
        is_installed "$package" || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    sudo=''
    [ "$(id -u)" = 0 ] || sudo=$(command -v sudo) || {
        echo "'$task' needs some packages, and there is no sudo. As root, run: apt-get install$missing" >&2
        exit 1
    }
    echo "Installing from Debian:$missing"
    $sudo apt-get update -qq
    # shellcheck disable=SC2086
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing >/dev/null
}

find_manager() {
    command -v micromamba || command -v mamba || command -v conda
}

# conda_forge NAME PACKAGE...: makes the environment TOOLS/NAME.
conda_forge() {
    prefix=$tools/$1
    shift
    [ "$(cat "$prefix/.packages" 2>/dev/null)" != "$*" ] || return 0
    manager=$(find_manager) || {
        echo "'$task' needs micromamba, mamba or conda, to install from conda-forge: $*" >&2
        exit 1
    }
    echo "Installing from conda-forge into $prefix: $*"
    rm -rf "$prefix"
    mkdir -p "$tools"
    "$manager" create -q -y -p "$(realpath -m "$prefix")" --override-channels -c conda-forge "$@"
    echo "$*" >"$prefix/.packages"
}

readers() {
    if find_manager >/dev/null; then
        conda_forge readers numpy safetensors onnx "onnxruntime=*=*cpu"
    else
        echo "The tests that NumPy, safetensors and ONNX Runtime read Moth's files will be skipped: they need micromamba, mamba or conda."
    fi
}

# conda-forge's llama.cpp has no AVX, so the benchmark's is compiled for this processor.
llama() {
    [ ! -d "$tools/llama/packages/llama_cpp" ] || return 0
    echo "Building from PyPI into $tools/llama: llama-cpp-python"
    CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' "$tools/torch/bin/python" -m pip install -q --no-binary llama-cpp-python \
        --target "$tools/llama/packages" llama-cpp-python gguf ml_dtypes
}

# Debian's luajit2 has fewer faults than its luajit. The two conflict, so a system that has the latter keeps it.
luajit=luajit2 headers=libluajit2-5.1-dev
! is_installed libluajit-5.1-2 || luajit=luajit headers=libluajit-5.1-dev

# Debian 12 has the header of pocketfft in gemmi-dev.
build="gcc g++ gemmi-dev libnanopb-dev libc6-dev binutils make pkg-config $headers libopenblas-openmp-dev"
data='dataset-fashion-mnist zlib1g lua-argparse libedit2'
models='ca-certificates curl libjansson4 libpcre2-8-0 libspng0 libturbojpeg0 lua-dkjson'
mpi='libopenmpi-dev openmpi-bin iproute2'
game='love xvfb xauth libgl1 libgl1-mesa-dri libglx-mesa0'
packages='ccache cmake git luarocks zip'
sources='cmake dpkg-dev'
mingw="gcc-mingw-w64-x86-64-win32 g++-mingw-w64-x86-64-win32 libz-mingw-w64-dev zip $sources"
tests="libcmocka-dev libdlpack-dev libzip-dev lua-busted $luajit bsdutils util-linux $models $mpi"

# shellcheck disable=SC2086
case $task in
demo) debian $build $data ;;
test) debian $build $data $tests $packages $game && readers ;;
fuzz) debian $build $tests clang libclang-rt-dev ;;
game) debian $build love ;;
test-cuda) debian $build $data $tests ;;
gpu-kit) debian $build $tests xz-utils ;;
test-luajit) conda_forge luajit luajit && readers && debian $build $data $tests ;;
test-arm) debian $build $tests gcc-aarch64-linux-gnu g++-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user && "$platforms/arm.sh" fetch "$tools/arm" ;;
windows) debian $build $mingw && "$platforms/windows_libraries.sh" "$tools/windows" ;;
test-windows) debian $build $data $tests $mingw unzip wine wine64 && "$platforms/windows_libraries.sh" "$tools/windows" ;;
test-clang) debian $build $data $tests clang && readers ;;
test-musl) debian $build $tests $sources musl-tools && "$platforms/musl_libraries.sh" "$tools/musl" ;;
macos) conda_forge zig zig && debian $build llvm ;;
lint) conda_forge lint stylua lua-language-server && debian $build $tests clang-format clang-tidy lua-check ;;
bench) conda_forge torch pytorch-cpu numpy safetensors onnx onnxruntime jax 'jaxlib=*=cpu*' numba && debian $build $data $models $mpi libzip-dev && llama ;;
*) echo "setup.sh: there is no task '$task'" >&2 && exit 2 ;;
esac
