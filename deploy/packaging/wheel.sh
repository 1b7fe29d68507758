#!/usr/bin/env bash
# Builds the Python package as a wheel that carries the libraries it links to, and leaves it in dist/.
set -euo pipefail
cd "$(dirname "$0")/../.."

work=build/wheel
if [[ ! -x $work/tools/bin/auditwheel ]]; then
    python3.15 -m venv "$work/tools"
    "$work/tools/bin/pip" install -q 'auditwheel>=6,<6.2' # Later ones need a newer patchelf than Debian 12 has.
fi

licences=''
for package in libuv1-dev libsodium-dev libprotobuf-c-dev libinih-dev; do
    licences+=${licences:+;}${package%-dev}=/usr/share/doc/$package/copyright
done
rm -rf "$work/plain"
"$work/tools/bin/pip" wheel -q --no-deps -w "$work/plain" \
    --config-settings "cmake.define.THRONG_CARRIED_LICENCES=$licences" ./client/python >&2
mkdir -p dist
rm -f dist/throng-*.whl
glibc=$(getconf GNU_LIBC_VERSION | tr -dc '0-9.' | tr . _)
"$work/tools/bin/auditwheel" repair --plat "manylinux_${glibc}_$(uname -m)" -w dist "$work"/plain/*.whl >&2
ls dist/*.whl
