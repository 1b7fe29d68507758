#!/usr/bin/env bash
# Runs this directory's example on loopback: three nodes over three NATS servers and PostgreSQL. Then kills a node and a
# NATS server.
# Usage: demo.sh BIN_DIRECTORY [FIRST_PORT]      It needs the 25 ports from FIRST_PORT on.
set -euo pipefail
bin=$1
base=${2:-7410}
here=$(dirname "$0")
work=$(mktemp -d)
data=$(mktemp -d)
PATH=$PATH:/usr/sbin:$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
unprivileged=(env --chdir=/) # PostgreSQL does not run as root
if ((EUID == 0)); then
    chown nobody "$data"
    unprivileged+=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
fi

clean_up() {
    local job
    for job in $(jobs -p); do kill "$job" 2>/dev/null || true; done
    wait
    rm -rf "$work" "$data"
}
trap clean_up EXIT

log_info() { printf '==> %s\n' "$*"; }
fail() { tail -n 5 "$work"/*.log >&2 && echo "demo: $*" >&2 && exit 1; }
run_quietly() { "$@" 2>"$work/command.log" || fail "${1##*/} failed"; }
generate_secret() { echo "s$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')"; }

# Waits until the log named $1 contains $2.
wait_for_log() {
    for _ in {1..400}; do
        ! grep -qs "$2" "$work/$1.log" || return 0
        sleep 0.05
    done
    fail "$1 never said \"$2\"; are the ports from $base on free?"
}

# The address that the example gives node $1 for its clients (0), metrics (1), NATS (2) or NATS routes (3).
get_address() { echo "127.0.0.1:$((base + 10 * ($1 - 1) + $2))"; }

log_info "Starting PostgreSQL, three NATS servers and three nodes"
NATS_PASSWORD=$(generate_secret) NATS_ROUTE_PASSWORD=$(generate_secret)
export NATS_PASSWORD NATS_ROUTE_PASSWORD
run_quietly "$bin/throngd" init "$work/template" --authority "$work/authority.key"
echo "$NATS_PASSWORD" >"$work/template/nats.password"
generate_secret | tee "$work/template/postgres.password" >"$data/password"
((EUID != 0)) || chown nobody "$data/password"
run_quietly "${unprivileged[@]}" initdb "$data/db" -U throng --pwfile "$data/password" --auth scram-sha-256 --no-locale \
    --no-sync >/dev/null
"${unprivileged[@]}" postgres -D "$data/db" -h 127.0.0.1 -p $((base + 24)) -k '' 2>"$work/postgres.log" &
wait_for_log postgres "ready to accept"
declare -a nats nodes
for n in 1 2 3; do
    routes=
    for other in 1 2 3; do
        ((other == n)) || routes+=${routes:+,}nats://route:$NATS_ROUTE_PASSWORD@$(get_address "$other" 3)
    done
    NATS_LISTEN=\"$(get_address "$n" 2)\" NATS_CLUSTER=\"$(get_address "$n" 3)\" \
        nats-server -c "$here/nats.conf" --routes "$routes" 2>"$work/nats$n.log" &
    nats[n]=$!
    cp -a "$work/template" "$work/node$n"
    sed -e "s/^listen = .*0$/listen = $(get_address "$n" 0)/; s/^listen = .*:7411$/listen = $(get_address "$n" 1)/" \
        -e "s/^public = .*/public = $(get_address 1 0), $(get_address 2 0), $(get_address 3 0)/" \
        -e "s|^url = nats.*|url = nats://$(get_address 1 2), nats://$(get_address 2 2), nats://$(get_address 3 2)|" \
        -e "s/:7434/:$((base + 24))/" "$here/throngd.conf" >"$work/node$n/throngd.conf"
    "$bin/throngd" serve --dir "$work/node$n" 2>"$work/node$n.log" &
    nodes[n]=$!
done
for n in 1 2 3; do wait_for_log "node$n" "peer count: 2" && wait_for_log "node$n" "admitting clients"; done
enroll() { run_quietly "$bin/throngd" enroll "$@" --dir "$work/node1" --authority "$work/authority.key" -o "$work/$1.profile"; }
enroll alice
enroll carol
enroll bob --store read
alice() { run_quietly "$bin/throng" -p "$work/alice.profile" --relay "$(get_address $((bob_node % 3 + 1)) 0)" "$@"; }

log_info "bob listens on whichever node he picks, and alice sends through another"
"$bin/throng" -p "$work/bob.profile" listen >"$work/heard.log" 2>"$work/bob.log" &
wait_for_log bob "listening as"
for n in 1 2 3; do
    [[ $("$bin/throngd" sessions --dir "$work/node$n" 2>&1) != *bob* ]] || bob_node=$n
done
alice send bob "Hello from another node."
echo "bob received: $(tail -n 1 "$work/heard.log")"

log_info "alice stores a value, and leaves a message for carol, who is offline"
alice put greeting "Kept in PostgreSQL."
alice send carol "Welcome back." --keep

for n in 1 2 3; do
    ! grep -q "serves the store" "$work/node$n.log" || victim=$n
done
log_info "Killing the node that serves the store ($victim), and a NATS server"
{ kill -KILL "${nodes[victim]}" "${nats[victim]}" && wait "${nodes[victim]}" "${nats[victim]}"; } 2>/dev/null || true
run_as() { run_quietly "$bin/throng" -p "$work/$1.profile" "${@:2}"; }
run_as alice send bob "Still here." --retry --timeout 30s
echo "bob received: $(tail -n 1 "$work/heard.log")"
echo "carol received: $(run_as carol listen --count 1)"
echo "bob read: $(run_as bob get alice/greeting)"
