#!/usr/bin/env bash
# Prints the directory of a build of the last release, and makes it from git first if need be.
# THRONG_RELEASED names such a directory instead. Exits 3 if this copy of the project lacks the release's commit.
set -euo pipefail
COMMIT=7d0264a

if [[ -n ${THRONG_RELEASED:-} ]]; then
    if [[ ! -x $THRONG_RELEASED/bin/throngd ]]; then
        echo "THRONG_RELEASED must name a build directory, but there is no $THRONG_RELEASED/bin/throngd" >&2
        exit 1
    fi
    realpath "$THRONG_RELEASED"
    exit
fi

cd "$(dirname "$0")/../.."
build_directory=$PWD/build/released-$COMMIT
mkdir -p "$build_directory"
exec 9>"$build_directory/lock" # tests run in parallel
flock 9
if [[ ! -e $build_directory/done ]]; then
    if ! git cat-file -e "$COMMIT^{commit}" 2>/dev/null; then
        echo "The last release is commit $COMMIT, which this copy lacks: it is a shallow clone, or has no history." \
            "Run git fetch --unshallow, or set THRONG_RELEASED to a build of that commit." >&2
        exit 3
    fi
    echo "==> Building the last release in $build_directory" >&2
    mkdir -p "$build_directory/source"
    git archive "$COMMIT" | tar -x -C "$build_directory/source"
    cmake -S "$build_directory/source" -B "$build_directory" -G Ninja -DCMAKE_BUILD_TYPE=Release >/dev/null
    cmake --build "$build_directory" >&2
    touch "$build_directory/done"
fi
echo "$build_directory"
