#!/bin/sh
# usage: gather.sh KIT OPENBLAS BUILD PROGRAM...
# Makes the folder KIT of the build's programs, the tests, the benchmark, and all that those need from Debian.
set -eu

kit=$1 blas=$2 build=$3
shift 3
system=/usr/lib/$(cc -dumpmachine)

rm -rf "$kit"
mkdir -p "$kit/bin" "$kit/lib" "$kit/modules" "$kit/licenses"
for program; do install -Ds "$build/$program" "$kit/build/$program"; done
cp -r --parents .busted bench docs/ops.md spec tools/test.sh "$kit"
cp LICENSE "$kit/licenses/moth"
cp "$(command -v busted)" "$kit/bin"
for module in busted cliargs dkjson luassert mediator pl say; do cp -rL "/usr/share/lua/5.1/$module"* "$kit/modules"; done

# The C and C++ libraries, and CUDA's, are the machine's own.
opened="$blas $system/libjansson.so.4 $system/lua/5.1/lfs.so"
# shellcheck disable=SC2086
linked=$(cd "$build" && ldd "$@" $opened | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cu.*|moth.*)\.so/ { print $3 }' | sort -u)
# shellcheck disable=SC2086
cp -L $opened $linked "$kit/lib"
# shellcheck disable=SC2046,SC2086
for package in $(dpkg-query -S $(realpath $opened $linked) | cut -d: -f1) \
    lua-busted lua-cliargs lua-dkjson lua-luassert lua-mediator lua-penlight lua-say; do
    cp -L "/usr/share/doc/$package/copyright" "$kit/licenses/$package"
done

cp tools/gpu_kit/run "$kit"
