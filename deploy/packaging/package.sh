#!/usr/bin/env bash
# Builds the Debian packages from a copy of this tree, checks them with lintian, and leaves them in dist/.
set -euo pipefail
cd "$(dirname "$0")/../.."

work=build/package
rm -rf "$work"
mkdir -p "$work/throng" dist
tar -c --exclude=./build --exclude=./dist --exclude='./.*' . | tar -x -C "$work/throng"
cp -r deploy/packaging/debian "$work/throng/"
cp deploy/systemd/throngd.service "$work/throng/debian/"
for unit in throngd-renew.service throngd-renew.timer; do cp "deploy/systemd/$unit" "$work/throng/debian/throngd.$unit"; done
# On Debian 12 the compiler and CMake come from outside dpkg, so CMake checks the dependencies instead.
(cd "$work/throng" && dpkg-buildpackage --build=binary --no-sign --no-check-builddeps) >&2
lintian --allow-root --fail-on error "$work"/*.changes >&2
rm -f dist/*throng*.deb
mv "$work"/*.deb dist/
ls dist/*.deb
