#!/usr/bin/env bash
# builds.sh [CHECK...]: makes the builds that packagers ask for, in build/options, and checks each.
set -euo pipefail
cd "$(dirname "$0")/../.."
top=$PWD/build/options
LIBRARIES=(libsodium libuv libprotobuf-c inih)

fail() { echo "FAILED: $*" >&2 && exit 1; }

# build NAME CMAKE_OPTION...
build() {
    echo "==> Building $top/$1" >&2
    cmake -S . -B "$top/$1" -G Ninja -DTHRONG_WERROR=ON "${@:2}" >/dev/null
    cmake --build "$top/$1" ${target:+--target "$target"} >&2
}

# Builds only libthrong, with pkg-config restricted to its four dependencies.
build_library() {
    mkdir -p "$top/pkgconfig"
    for library in "${LIBRARIES[@]}"; do
        cp "$(pkg-config --variable=pcfiledir "$library")/$library.pc" "$top/pkgconfig"
    done
    PKG_CONFIG_LIBDIR=$top/pkgconfig build "$@" -DTHRONG_RELAY=OFF -DTHRONG_CLI=OFF -DTHRONG_LOAD=OFF \
        -DTHRONG_DEVICE=OFF
}

# assert_fails_with TEXT COMMAND...
assert_fails_with() {
    local said
    if said=$("${@:2}" 2>&1) || [[ $said != *"$1"* ]]; then
        fail "${*:2} should have failed and named $1, but said: $said"
    fi
}

list_symbols() { nm -P "$@" | awk 'NF > 1 { sub(/@.*/, "", $1); print $1 }' | sort -u; }

check_static_library() {
    local archive=$top/$1/client/libthrong.a names
    names=$(list_symbols -g --defined-only "$archive")
    grep -qx throng_send <<<"$names" || fail "$archive lacks throng_send"
    ! grep -v '^throng_' <<<"$names" || fail "$archive shows the inner names above"
    # shellcheck disable=SC2046 # pkg-config's words are separate arguments
    cc -fno-lto -Iclient client/example/hello.c "$archive" $(pkg-config --libs "${LIBRARIES[@]}") -o "$top/$1/hello"
    [[ $("$top/$1/hello" 2>&1) == usage:* ]] || fail "the example does not run with $archive"
}

check_library() {
    build_library library -DCMAKE_C_FLAGS_RELEASE=-O1
    check_static_library library
}

# Ubuntu's flags, and the form whose objects hold no machine code.
check_lto() {
    for objects in fat no-fat; do
        build_library "lto-$objects" -DCMAKE_C_FLAGS="-g -flto=auto -f$objects-lto-objects" -DCMAKE_C_FLAGS_RELEASE=-O1
        check_static_library "lto-$objects"
    done
}

# Debian has no musl builds of the four libraries. So this compiles against their headers and musl's, and checks that
# musl or one of the four defines every name that the result needs.
check_musl() {
    local include=$top/musl-include multiarch header missing
    multiarch=$(cc -print-multiarch)
    mkdir -p "$include"
    for header in linux asm-generic "$multiarch/asm" sodium sodium.h uv uv.h protobuf-c ini.h; do
        ln -sfn "/usr/include/$header" "$include"
    done
    REALGCC=gcc target=throng_static build_library musl -DCMAKE_C_COMPILER=musl-gcc \
        -DCMAKE_C_FLAGS="-isystem $include" -DPKG_CONFIG_ARGN="--define-variable=includedir=$include" \
        -DCMAKE_C_FLAGS_RELEASE=-O1
    cc -r -nostdlib -o "$top/musl/whole.o" -u throng_send "$top/musl/client/libthrong.a" -lgcc
    missing=$(comm -23 <(list_symbols -u "$top/musl/whole.o") <(list_symbols -D --defined-only \
        "/usr/lib/${multiarch/gnu/musl}/libc.so" "/usr/lib/$multiarch"/lib{sodium,uv,protobuf-c,inih}.so))
    ! grep -vx -e _GLOBAL_OFFSET_TABLE_ -e '' <<<"$missing" || fail "musl lacks the names above"
}

# A setting or a command whose module was compiled out must fail and name the build option.
check_lean() {
    local bin=$top/lean/bin relay=$top/lean/relay
    build lean -DCMAKE_C_FLAGS_RELEASE=-O1 -DTHRONG_NATS=OFF -DTHRONG_POSTGRES=OFF -DTHRONG_SYSTEMD=OFF -DTHRONG_STUDY=OFF
    ! readelf -d "$bin/throngd" "$bin/throng-load" | grep -E 'lib(nats|pq|systemd|gcrypt)' ||
        fail "the libraries above are still needed"
    rm -rf "$relay"
    "$bin/throngd" init "$relay" --listen 127.0.0.1:0 --admin 127.0.0.1:0 2>/dev/null
    assert_fails_with THRONG_NATS "$bin/throngd" check --dir "$relay" --set backplane.url=127.0.0.1:1
    assert_fails_with THRONG_POSTGRES "$bin/throngd" check --dir "$relay" --set store.url=postgresql://127.0.0.1:1/throng
    assert_fails_with THRONG_STUDY "$bin/throng-load" modes
    "$bin/throng-load" run --scenario 4 --clients 10 --store-size 100K --warmup 0 --duration 100ms >/dev/null
}

checks=("$@")
((${#checks[@]})) || checks=(library lto musl lean)
for check in "${checks[@]}"; do
    "check_$check"
    echo "$check: passed"
done
