#!/bin/sh
# usage: arm.sh fetch FOLDER             unpacks Debian's libraries for 64-bit Arm there, and installs nothing
#        arm.sh run FOLDER PROGRAM...    runs a program for 64-bit Arm on them, under qemu-user
set -eu

task=$1
root=$(realpath -m "$2")
shift 2

# The cross compiler brings the C library. These are unpacked, not installed, so the system gets no second architecture.
# OpenBLAS is its pthread build, so that the tests also meet the one that would start threads.
packages='libcmocka0 libcmocka-dev libluajit-5.1-2 libluajit-5.1-dev libopenblas0-pthread libgfortran5 libjansson4 lua-filesystem'
libraries=$root/usr/lib/aarch64-linux-gnu

apt_for_arm() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::Lists="$root/apt/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$root/apt" "$@"
}

case $task in
fetch)
    [ "$(cat "$root/.packages" 2>/dev/null)" != "$packages" ] || exit 0
    echo "Unpacking from Debian, for arm64, into $root: $packages"
    mkdir -p "$root/apt/lists/partial"
    cd "$root/apt"
    apt_for_arm update
    # shellcheck disable=SC2086
    apt_for_arm download $packages
    for package in ./*.deb; do dpkg-deb -x "$package" "$root"; done
    rm -r "$root/apt"
    echo "$packages" >"$root/.packages"
    ;;
run) exec qemu-aarch64 -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=$libraries:$libraries/openblas-pthread" "$@" ;;
*) echo "arm.sh: there is no task '$task'" >&2 && exit 2 ;;
esac
