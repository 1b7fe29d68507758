"""`throngd events` and events.file."""

import json
import os
import signal
import subprocess

import pytest
from harness import wait_for
from peer import expect_refusal
from peer_topics import FETCH, KEEP, LIVE, Status, connect_topic_client
from programs import build_command, run
from traffic import send_invalid_hellos


def list_events(relay, *flags):
    return [json.loads(line) for line in relay.throngd("events", "--json", *flags).stdout.splitlines()]


def summarize_events(rows):
    return [(row["event"], row["name"], row["proved"], row["reason"]) for row in rows]


def read_events_file(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.threads
@pytest.mark.parametrize("transport", ["tcp", "udp", "gateway"])
def test_events_report_why_client_cannot_connect(clients, transport):
    relay, meter = clients.relay, clients.enroll("meter", "--group", "plant")
    session = clients.connect(meter, transport)
    source = "{}:{}".format(*session.peer.link.socket.getsockname())
    clients.connect("other")
    relay.throngd("revoke", "meter", "--group", "plant")
    session.expect_close("revoked") if transport != "gateway" else session.peer.session.expect_close("revoked")
    wait_for(lambda: len(list_events(relay, "--name", "meter")) == 2)
    with expect_refusal("revoked"):
        clients.connect(meter, transport)
    rows = list_events(relay, "--name", "METER")
    assert summarize_events(rows) == [
        ("connected", "meter", True, None),
        ("departed", "meter", True, "revoked"),
        ("refused", "meter", True, "revoked"),
    ]
    assert (rows[1]["group"], rows[1]["source"]) == ("plant", source)
    assert rows[0]["transport"] == ("udp" if transport == "udp" else "tcp") and rows[0]["time"] <= rows[2]["time"]
    assert "revoked: the credential has been revoked" in relay.throngd("events").stdout
    relay.wait_for_log("of meter in group plant: the credential has been revoked")


def test_unverified_name_is_marked_not_proved(clients, make_clients):
    alice, foreign_profile = clients.enroll("alice"), make_clients().enroll("alice")
    for profile, reason in (
        (foreign_profile.copy_with(relay_key=alice.relay_key), "unknown_authority"),
        (alice.copy_with(secret=foreign_profile.secret), "bad_credential"),
        (foreign_profile, "bad_handshake"),
    ):
        with expect_refusal(reason):
            clients.connect(profile)
    assert summarize_events(list_events(clients.relay)) == [
        ("refused", "alice", False, "unknown_authority"),
        ("refused", "alice", False, "bad_credential"),
        ("refused", None, False, "bad_handshake"),
    ]
    result = clients.relay.throngd("events", "--name", "alice")
    assert "alice (not proved)" in result.stdout and "1 refusals have no name" in result.stderr


def test_repeated_events_are_counted_and_evict_no_other_clients_events(make_clients):
    clients = make_clients({"events.recent": 16})
    relay, names = clients.relay, [f"quiet{i}" for i in range(14)]
    for name in [*names, "noisy"]:
        clients.profile(name)
    relay.throngd("revoke", "--batch", "-", input="\n".join([*names, "noisy"]))
    for name in names + ["noisy"] * 60:
        with expect_refusal("revoked"):
            clients.connect(name, "udp")
    send_invalid_hellos(relay, 1000, version=9)
    for _ in range(20):
        clients.connect("flapper").close()
    rows = [row for row in list_events(relay) if row["reason"] == "revoked"]
    assert [row["name"] for row in rows] == [*names, "noisy", "noisy"]
    assert sum(1 + row["repeats"] for row in rows) == 14 + 60
    dropped = 14 + 60 + 1000 + 40 - 3 * 16
    relay.wait_for_metric("throng_events_dropped_total", dropped, **{"from": "memory"})
    assert f"{dropped} events were evicted" in relay.throngd("events").stderr


def test_last_refusal_survives_eviction_and_restart(make_clients):
    clients = make_clients({"events.recent": 16})
    relay, names = clients.relay, [f"meter{i}" for i in range(40)]
    foreign = make_clients().enroll("foreign").copy_with(relay_key=clients.profile(names[0]).relay_key)
    for name in names:
        clients.profile(name)
    relay.throngd("revoke", "--batch", "-", input="\n".join(names))
    with expect_refusal("unknown_authority"):
        clients.connect(foreign)
    for name in names:
        with expect_refusal("revoked"):
            clients.connect(name, "udp")
    send_invalid_hellos(relay, 100, version=9)
    assert "events.file is not set" in relay.throngd("events").stderr
    for _ in range(2):
        assert summarize_events(list_events(relay, "--name", "foreign")) == [
            ("refused", "foreign", False, "unknown_authority")
        ]
        for name in (names[0], names[-1]):
            assert summarize_events(list_events(relay, "--name", name)) == [("refused", name, True, "revoked")]
        relay.restart()


def test_denied_requests_make_rate_limited_events(clients):
    relay, flags = clients.relay, ("--send-to", "office", "--store", "none")
    meter = connect_topic_client(clients, clients.enroll("meter", *flags))
    for _ in range(200):
        meter.send_publish("forbidden")
    assert {meter.receive_published().status for _ in range(200)} == {Status.TOPIC_NOT_ALLOWED}
    assert {meter.subscribe("forbidden", action) for action in (LIVE, KEEP, FETCH)} == {Status.TOPIC_NOT_ALLOWED}
    denials = [
        (row["request"], row["reason"]) for row in list_events(relay, "--name", "meter") if row["event"] == "denied"
    ]
    assert set(denials) == {("publish", "topic_not_allowed"), ("subscribe", "topic_not_allowed")} and len(denials) < 6
    profile = relay.enroll("sensor", *flags)
    clients.profile("other")
    for arguments in (("send", "other", "x"), ("send", "other", "x", "--keep"), ("put", "key", "x")):
        run("throng", "-p", profile, *arguments, code=1)
    output = relay.throngd("events", "--name", "sensor").stdout
    for expected in ("not_allowed (send): ", "may_not_send (keep): ", "not_allowed (store): "):
        assert expected in output


def test_alternating_denials_of_one_client_are_limited_per_window(make_clients):
    clients = make_clients({"events.file": "audit.jsonl", "relay.drain_timeout": 0})
    meter = connect_topic_client(clients, clients.enroll("meter", "--send-to", "office"))
    for _ in range(100):
        assert meter.publish("forbidden").status == meter.subscribe("forbidden") == Status.TOPIC_NOT_ALLOWED
    clients.relay.stop()
    denial_count = sum(row["event"] == "denied" for row in read_events_file(clients.relay.dir / "audit.jsonl"))
    assert 7 <= denial_count <= 3 * 7  # The requests may span three windows.


def test_follow_prints_each_event_once_and_exits_with_reader_or_relay(clients, spawn):
    relay = clients.relay
    clients.connect("alice").close()
    follower = spawn("throngd", "events", "--follow", "--json", "--dir", relay.dir)
    follower.wait_for_lines(2)
    argv = build_command("throngd", "events", "--follow", "--dir", relay.dir)
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as piped:
        piped.stdout.readline()
        piped.stdout.close()
        assert piped.wait(30) == -signal.SIGPIPE
    clients.connect("bob").close()
    follower.wait_for_lines(4)
    relay.stop()
    assert [json.loads(line)["name"] for line in follower.wait(code=1).lines] == ["alice", "alice", "bob", "bob"]


@pytest.mark.threads
def test_events_file_is_complete_and_reopened_after_rotation(make_clients):
    clients = make_clients({"events.file": "audit.jsonl", "relay.drain_timeout": 0})
    path = clients.relay.dir / "audit.jsonl"
    for _ in range(40):
        clients.connect("alice").close()
    wait_for(lambda: len(read_events_file(path)) == 80)
    assert set(summarize_events(read_events_file(path))) == {
        ("connected", "alice", True, None),
        ("departed", "alice", True, "goodbye"),
    }
    path.rename(path.with_suffix(".1"))
    clients.connect("bob")
    clients.relay.stop()
    assert summarize_events(read_events_file(path)) == [
        ("connected", "bob", True, None),
        ("departed", "bob", True, "shutdown"),
    ]


def test_blocked_events_file_stalls_nothing_and_gets_dropped_count(make_clients, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    clients = make_clients({"events.file": pipe})
    send_invalid_hellos(clients.relay, 15_000, version=9)
    clients.connect("alice").close()
    dropped = clients.relay.metric("throng_events_dropped_total", **{"from": "file"})
    written, missed = [], 0
    with pipe.open() as reader:
        while len(written) + missed < 15_002:
            row = json.loads(reader.readline())
            missed += row.get("count", 0)
            written += [row["name"]] if row["event"] != "dropped" else []
        clients.relay.stop()
    assert missed == dropped > 0 and written.count("alice") == 2


def test_unwritable_events_file_is_reported(make_clients, make_relay):
    for subcommand in ("check", "serve"):
        assert "events.file" in make_relay({"events.file": "no/where"}, start=False).throngd(subcommand, code=1).stderr
    clients = make_clients({"events.file": "/dev/full"})
    clients.connect("alice").close()
    clients.relay.wait_for_metric("throng_events_dropped_total", 2, **{"from": "file"})
    clients.relay.wait_for_log("No space left on device")
