#!/usr/bin/env bash
# What install.sh does with each installed copy.
set -euo pipefail
trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR
set -E

as_relay=()
relay=''
trap '[[ -z $relay ]] || kill "$relay"' EXIT

start() {
    "${as_relay[@]}" throngd serve --dir "$dir" --set relay.listen=127.0.0.1:0 --set admin.listen=off &
    relay=$!
    until [[ -e $dir/running ]]; do
        kill -0 "$relay"
        sleep 0.05
    done
}

stop() {
    kill "$relay"
    wait "$relay"
    relay=''
}

alice() { throng -p "$profile" --relay "$(sed -n 's/^listen = //p' "$dir/running")" "$@"; }

check_first_use() {
    start
    throngd enroll alice --dir "$dir" -o "$profile"
    alice put colour green
    stop
}

check_data_persists() {
    start
    [[ $(alice get colour) == green ]]
    stop
}

run_apt() { DEBIAN_FRONTEND=noninteractive apt-get -y -qq --no-install-recommends "$@" >/dev/null; }

if [[ $1 == prefix ]]; then
    dir=$2/relay profile=$2/alice.profile
    throngd init "$dir"
    check_first_use
    check_data_persists
else
    dir=/var/lib/throng profile=/root/alice.profile
    as_relay=(setpriv --reuid throng --regid throng --clear-groups)
    run_apt install /packages/*.deb
    [[ $(stat -c '%U %a' "$dir/relay.key") == 'throng 600' ]]
    [[ $(stat -c '%U %a' "$dir/authority.key") == 'root 600' ]]
    [[ $(stat -c '%U %a' "$dir/authorities") == 'root 644' ]]
    [[ -L /etc/systemd/system/multi-user.target.wants/throngd.service ]]
    check_first_use
    throngd revoke bob --force --dir "$dir"
    throngd backup --dir "$dir" -o /root/backup.mdb
    throngd backup --all --dir "$dir" -o /root/backup.tar
    [[ $(find "$dir" ! -user throng ! -name authorities) == "$dir/authority.key" ]]
    throng-load run --scenario 1 --clients 100 --warmup 0 --duration 200ms >/dev/null
    run_apt install /next.deb
    [[ $(dpkg-query -W -f '${Version}' throngd) == *+next ]]
    check_data_persists
    run_apt purge throngd
    [[ ! -e /usr/bin/throngd ]]
    run_apt install /packages/throngd_*.deb
    check_data_persists
fi
echo "ok: $1"
