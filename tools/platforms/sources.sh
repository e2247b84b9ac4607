#!/bin/sh
# usage: sources.sh PACKAGE...
# Unpacks Debian's source of each package into a folder of its name, here. The system's own mirrors are asked, with a list
# and a state of their own, so its settings stay as they are.
set -eu

apt_for_sources() {
    apt-get -qq -o APT::Sandbox::User="$(id -un)" -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" "$@" >/dev/null
}

mkdir -p lists/partial
# shellcheck disable=SC2016
apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Identifier: Packages' 'Origin: Debian' |
    sort -u >sources.list
apt_for_sources update
apt_for_sources source "$@"
for name; do mv "$name"-*/ "$name"; done
