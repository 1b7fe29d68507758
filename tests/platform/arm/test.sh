#!/usr/bin/env bash
# Cross-builds for 64-bit ARM, and tests the ciphers and a relay under qemu-user. Called by `./run test-arm`, with the
# libraries' Debian packages as arguments. They are unpacked in build/arm-root and never installed.
set -euo pipefail
cd "$(dirname "$0")/../../.."
root=$PWD/build/arm-root

unpack_libraries() {
    local state=$PWD/build/arm-apt package link
    rm -rf "$root" "$state"
    mkdir -p "$root" "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$state"
        -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o Debug::NoLocking=true)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends --yes "$@"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --extract "$package" "$root"
    done
    find "$root" -type l -lname '/*' | while read -r link; do
        ln -sfn "$root$(readlink "$link")" "$link"
    done
    rm -rf "$state"
    echo "$*" >"$root/packages"
}

[[ -f $root/packages && $(<"$root/packages") == "$*" ]] || unpack_libraries "$@"
cmake --preset arm >/dev/null
cmake --build build/arm --target crypto/all throngd throng >&2
ctest --test-dir build/arm --tests-regex '^crypto_' --no-tests=error -j "$(nproc)" --output-on-failure

# The relay and the command are ARM's. The load generator is this machine's, so each checks the other's records.
programs=build/arm/emulated/bin
mkdir -p $programs
for program in throngd throng; do
    printf '#!/usr/bin/env bash\nexec qemu-aarch64 -L %q %q "$@"\n' "$root" "$PWD/build/arm/bin/$program" >$programs/$program
    chmod +x $programs/$program
done
ln -sfn "$PWD/build/check/bin/throng-load" $programs/throng-load
THRONG_BUILD=build/arm/emulated build/venv/bin/python -m pytest -q tests/platform/arm/round_trip.py
