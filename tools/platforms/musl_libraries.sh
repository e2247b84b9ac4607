#!/bin/sh
# usage: musl_libraries.sh FOLDER
# Compiles what the tests need for musl into FOLDER, from Debian's sources, and installs nothing.
set -eu

root=$(realpath -m "$1")
here=$(dirname "$(realpath "$0")")
stamp=$(cksum <"$0")
[ "$(cat "$root/.built" 2>/dev/null)" != "$stamp" ] || exit 0

sources='luajit2 jansson libzip zlib nanopb cmocka lua-filesystem'
echo "Building from Debian's sources, for musl, into $root: $sources"
rm -rf "$root"
mkdir -p "$root/work"
cd "$root/work"
# shellcheck disable=SC2086
"$here/sources.sh" $sources

compile() { musl-gcc -O2 -w -fPIC "$@"; }

# The unwinder of Debian's GCC needs glibc.
make -s -j"$(nproc)" -C luajit2/src HOST_CC=cc CC=musl-gcc CCDEBUG= XCFLAGS=-DLUAJIT_NO_UNWIND BUILDMODE=dynamic libluajit.so >/dev/null
cp luajit2/src/libluajit.so ../libluajit-5.1.so.2
ln -s libluajit-5.1.so.2 ../libluajit-5.1.so

sed 's/@json_inline@/inline/; s/@json_[a-z_]*@/1/' jansson/src/jansson_config.h.in >jansson/src/jansson_config.h
touch jansson/src/jansson_private_config.h
compile -shared -DHAVE_STDINT_H -DHAVE_UNISTD_H -DHAVE_ATOMIC_BUILTINS -Ijansson/src jansson/src/*.c -o ../libjansson.so.4

compile -shared -DHAVE_UNISTD_H zlib/*.c -o ../libz.so.1
# shellcheck disable=SC2046
cmake -S libzip -B libzip/build -Wno-dev --log-level=ERROR -DCMAKE_C_COMPILER=musl-gcc -DCMAKE_C_FLAGS='-O2 -w' \
    -DZLIB_INCLUDE_DIR="$PWD/zlib" -DZLIB_LIBRARY="$root/libz.so.1" \
    $(printf -- '-DENABLE_%s=OFF ' COMMONCRYPTO GNUTLS MBEDTLS OPENSSL WINDOWS_CRYPTO BZIP2 LZMA) >/dev/null
make -s -j"$(nproc)" -C libzip/build zip >/dev/null
cp libzip/build/lib/libzip.so.? ..

compile -c nanopb/pb_*.c
ar rcs ../libprotobuf-nanopb.a pb_*.o
compile -shared -DHAVE_MALLOC_H -DHAVE_INTTYPES_H -DHAVE_SIGNAL_H -DHAVE_STRINGS_H -DHAVE_GCC_THREAD_LOCAL_STORAGE -Icmocka/include \
    cmocka/src/cmocka.c -o ../libcmocka.so
compile -shared -Iluajit2/src lua-filesystem/src/lfs.c -o ../lfs.so

cd ..
rm -rf work
echo "$stamp" >.built
