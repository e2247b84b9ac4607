#!/bin/sh
# usage: windows_libraries.sh FOLDER
# Cross-compiles the libraries that Moth uses on Windows, from Debian's sources, and installs nothing. FOLDER gets bin
# (what is shipped), licenses, lib, and tests (what only the tests need). The headers are the system's own.
set -eu

root=$(realpath -m "$1")
here=$(dirname "$(realpath "$0")")
stamp=$(cksum <"$0")
[ "$(cat "$root/.built" 2>/dev/null)" != "$stamp" ] || exit 0

sources='luajit2 jansson libzip nanopb cmocka lua-filesystem'
target=x86_64-w64-mingw32
echo "Building from Debian's sources, for Windows, into $root: $sources"
rm -rf "$root"
mkdir -p "$root/work" "$root/bin" "$root/licenses" "$root/lib" "$root/tests"
cd "$root/work"
# shellcheck disable=SC2086
"$here/sources.sh" $sources
for name in luajit2 jansson libzip nanopb; do cp "$name/debian/copyright" "../licenses/$name.txt"; done

compile() { $target-gcc -O2 -w -s -static-libgcc "$@"; }

make -s -j"$(nproc)" -C luajit2/src CROSS=$target- TARGET_SYS=Windows CCDEBUG= TARGET_SHLDFLAGS='-s -static-libgcc' lua51.dll >/dev/null
cp luajit2/src/lua51.dll ../bin

sed 's/@json_inline@/inline/; s/@json_[a-z_]*@/1/' jansson/src/jansson_config.h.in >jansson/src/jansson_config.h
touch jansson/src/jansson_private_config.h
compile -shared -DHAVE_STDINT_H -DHAVE_ATOMIC_BUILTINS -DUSE_WINDOWS_CRYPTOAPI -Ijansson/src jansson/src/*.c jansson/src/jansson.def \
    -o ../bin/jansson.dll

# shellcheck disable=SC2046
cmake -S libzip -B libzip/build -Wno-dev --log-level=ERROR -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_C_COMPILER=$target-gcc -DCMAKE_FIND_ROOT_PATH=/usr/$target \
    -DCMAKE_C_FLAGS='-O2 -w -s -static-libgcc -D_FILE_OFFSET_BITS=64' \
    $(printf -- '-DENABLE_%s=OFF ' COMMONCRYPTO GNUTLS MBEDTLS OPENSSL WINDOWS_CRYPTO BZIP2 LZMA) >/dev/null
make -s -j"$(nproc)" -C libzip/build zip >/dev/null
cp libzip/build/lib/*zip.dll ../bin/zip.dll
cp /usr/$target/lib/zlib1.dll ../bin
cp /usr/share/doc/libz-mingw-w64/copyright ../licenses/zlib.txt

compile -c nanopb/pb_*.c
$target-ar rcs ../lib/libprotobuf-nanopb.a pb_*.o

compile -c -DHAVE_MALLOC_H -DHAVE_INTTYPES_H -DHAVE_SIGNAL_H -DHAVE_GCC_THREAD_LOCAL_STORAGE -Icmocka/include cmocka/src/cmocka.c
$target-ar rcs ../lib/libcmocka.a cmocka.o
compile -shared -Iluajit2/src lua-filesystem/src/lfs.c ../bin/lua51.dll -o ../tests/lfs.dll

# conda-forge's OpenBLAS is built by Microsoft's compiler, and needs its runtime, whose terms do not let the zip hold it.
manager=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo 'OpenBLAS for Windows comes from conda-forge, which needs micromamba, mamba or conda.' >&2
    exit 1
}
CONDA_SUBDIR=win-64 CONDA_OVERRIDE_WIN=10 "$manager" create -q -y --no-deps -p "$PWD/conda" --override-channels -c conda-forge 'libopenblas=*=pthreads*'
cp conda/Library/bin/openblas.dll ../bin
cp -r "$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' conda/conda-meta/libopenblas-*.json)/info/licenses" ../licenses/openblas

cd ..
rm -rf work
echo "$stamp" >.built
