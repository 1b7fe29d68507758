#!/usr/bin/env bash
# Builds the example meter in build/firmware, with Debian's sources of Mbed TLS and nanopb.
set -euo pipefail
cd "$(dirname "$0")/../../.."
sources=$PWD/build/firmware/sources

# Uses this machine's mirrors with a private apt state directory, so it needs no root and changes nothing.
fetch_sources() {
    local state=$sources/apt package
    rm -rf "$sources"
    mkdir -p "$state/lists/partial" "$state/parts"
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Created-By: Packages' 'Origin: Debian' |
        sort -u >"$state/sources.list"
    local apt=(apt-get -qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/parts"
        -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state" -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    for package in mbedtls nanopb; do
        (cd "$state" && "${apt[@]}" source --only-source "$package" >/dev/null)
        mv "$state/$package"-*/ "$sources/$package"
    done
    rm -rf "$state"
}

[[ -d $sources/nanopb ]] || fetch_sources
make -s -j "$(nproc)" -f client/device/example/Makefile MBEDTLS="$sources/mbedtls" NANOPB="$sources/nanopb" \
    OUT=build/firmware
