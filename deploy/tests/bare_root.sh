#!/usr/bin/env bash
# bare_root.sh DIRECTORY [--python]: creates a minimal Debian 12 there. THRONG_BARE_ROOT names one to copy, which is
# faster. Debian 12 has no Python 3.15, so --python copies this machine's to /opt/python.
set -euo pipefail

if [[ -n ${THRONG_BARE_ROOT:-} ]]; then
    cp -aT "$THRONG_BARE_ROOT" "$1"
else
    debootstrap --variant=minbase bookworm "$1" >/dev/null
fi
[[ ${2:-} != --python ]] || cp -aT "$(python3.15 -c 'import sys; print(sys.base_prefix)')/" "$1/opt/python"
