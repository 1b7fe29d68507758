"""The time of a client's last record, in `throngd clients` and `throngd sessions`."""

import contextlib
import json
import sqlite3
import time
from datetime import datetime

import pytest
from harness import FakeClock, wait_for
from peer_tickets import SLEEPER

HOUR = 3600


def list_clients(relay, *flags, **options):
    rows = map(json.loads, relay.throngd("clients", "--json", *flags, **options).stdout.splitlines())
    return {row["name"]: row for row in rows}


def get_last_seen(row):
    return datetime.fromisoformat(row["last_seen_at"]).timestamp()


def send_record(session):
    """Returns the earliest and the latest timestamp that the record may be given."""
    start = time.time()
    session.sync()
    return start - 1.1, time.time() + 0.1


@pytest.mark.parametrize("kind", ["tcp", "udp", "sleeper"])
def test_last_record_time_is_shown_while_connected_and_after_restart(make_clients, kind):
    clients = make_clients({"relay.awake_time": "100ms"})
    relay = clients.relay
    clients.enroll("unused")
    meter = clients.connect("meter", "tcp" if kind == "tcp" else "udp", features=SLEEPER * (kind == "sleeper"))
    wait_for(lambda: "meter" in list_clients(relay, "--idle", "2s"))
    earliest, latest = send_record(meter)
    assert earliest <= get_last_seen(list_clients(relay)["meter"]) <= latest
    wait_for(lambda: json.loads(relay.throngd("sessions", "--json").stdout)[0]["idle_ms"] > 1200)
    (session,) = json.loads(relay.throngd("sessions", "--json").stdout)
    assert earliest <= get_last_seen(session) <= latest
    clients.close()
    relay.restart()
    rows = list_clients(relay)
    assert earliest <= get_last_seen(rows["meter"]) <= latest
    assert rows["meter"]["last_seen"] == rows["meter"]["last_seen_at"][:10]
    assert rows["meter"]["last_seen_at"] in relay.throngd("clients").stdout
    assert rows["unused"]["last_seen_at"] is None
    assert list(list_clients(relay, "--idle", "1h")) == ["unused"]


@pytest.mark.release_only
@pytest.mark.parametrize("asleep", [False, True], ids=["awake", "asleep"])
def test_dead_sleeper_is_idle_for_30_hours_also_after_crash(make_clients, tmp_path, asleep):
    clock = FakeClock(tmp_path / "clock", monotonic=True)
    clients = make_clients({"relay.awake_time": "100ms" if asleep else "1m"}, env=clock.environment)
    relay = clients.relay
    earliest, latest = send_record(clients.connect("meter", "udp", features=SLEEPER))
    relay.wait_for_metric("throng_sleepers_asleep", asleep)
    clock.set_offset(30 * HOUR)
    (session,) = json.loads(relay.throngd("sessions", "--json").stdout)
    assert 30 * HOUR <= session["idle_ms"] / 1000 + 0.1 <= 30 * HOUR + 60
    assert earliest <= get_last_seen(session) <= latest
    clients.connect("active", "udp", features=SLEEPER)
    assert list(list_clients(relay, "--idle", "24h", env=clock.environment)) == ["meter"]
    assert not list_clients(relay, "--idle", "31h", env=clock.environment)
    relay.kill()
    assert earliest <= get_last_seen(list_clients(relay)["meter"]) <= latest


def test_date_only_row_is_not_idle_until_its_whole_day_is(clients):
    relay = clients.relay
    clients.connect("meter").close()
    relay.stop()
    yesterday = int(time.time()) // (24 * HOUR) - 1
    with contextlib.closing(sqlite3.connect(relay.dir / "seen.db")) as database, database:
        database.execute("UPDATE sightings SET day = ?", [yesterday])  # as release 0.2 wrote it
    assert get_last_seen(list_clients(relay)["meter"]) == yesterday * 24 * HOUR
    assert not list_clients(relay, "--idle", "1445m")


def test_idle_fails_without_last_seen_times(make_relay):
    relay = make_relay({"events.last_seen": "off"}, start=False)
    relay.enroll("meter")
    assert "events.last_seen" in relay.throngd("clients", "--idle", "24h", code=1).stderr
    relay.configure({"events.last_seen": None})
    (relay.dir / "seen.db").write_bytes(b"x" * 4096)
    assert "seen.db" in relay.throngd("clients", "--idle", "24h", code=1).stderr
    assert "meter" in relay.throngd("clients").stdout


@pytest.mark.threads
def test_client_of_another_node_is_not_idle(cluster):
    cluster.add_nats()
    first, second = cluster.add_nodes(2)
    profiles = {name: first.enroll(name) for name in ("connected", "departed", "unused")}
    second.connect(profiles["connected"])
    second.connect(profiles["departed"]).close()
    wait_for(lambda: list(list_clients(first.relay, "--idle", "1h")) == ["unused"])
