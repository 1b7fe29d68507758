#!/usr/bin/env bash
# Installs throng as users do, and uses it: from a clone into a prefix, and from dist/ into a fresh Debian root.
# The second needs root and Debian's archive. Name one of them, `prefix` or `packages`, to run only that.
set -euo pipefail
cd "$(dirname "$0")/../.."

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT

check_prefix() {
    git clone -q "file://$PWD" "$work/clone"
    cmake -S "$work/clone" -B "$work/build" -G Ninja -DCMAKE_BUILD_TYPE=Release >/dev/null
    cmake --build "$work/build" >/dev/null
    cmake --install "$work/build" --prefix "$work/prefix" >/dev/null
    rm -rf "$work/clone" "$work/build"
    PATH=$work/prefix/bin:$PATH bash deploy/tests/use.sh prefix "$work"
}

check_packages() {
    local root=$work/root
    deploy/tests/bare_root.sh "$root"
    mkdir "$root/packages"
    cp dist/*.deb deploy/tests/use.sh "$root/packages"
    dpkg-deb -R dist/throngd_*.deb "$work/next"
    sed -i 's/^Version: .*/&+next/' "$work/next/DEBIAN/control"
    dpkg-deb -b "$work/next" "$root/next.deb" >/dev/null
    # Its own process namespace, so that nothing which it starts or mounts outlives it.
    unshare --pid --fork --kill-child --mount-proc="$root/proc" chroot "$root" bash /packages/use.sh packages
}

[[ ${1:-} == packages ]] || check_prefix
[[ ${1:-} == prefix ]] || check_packages
