"""The write-ahead log under store.mdb, through real processes. wal_test.c enumerates the crash points."""

import json

import pytest
from programs import run

LINES = [f"reading {number}" for number in range(200)]


def list_segments(relay):
    return sorted(relay.dir.glob("store.wal-*"))


def send_durable(profile, lines):
    run("throng", "-p", profile, "send", "bob", "--keep", input="\n".join(lines))


def count_messages(relay):
    return sum(json.loads(line)["messages"] for line in relay.throngd("mailboxes", "--json").stdout.splitlines())


@pytest.fixture
def crashed_relay(relay):
    """A killed relay whose log holds LINES for bob, in several transactions."""
    alice = relay.enroll("alice")
    for first in range(0, len(LINES), 50):
        send_durable(alice, LINES[first : first + 50])
    relay.kill()
    return relay


def test_commands_and_next_start_see_writes_that_only_the_log_has(crashed_relay, tmp_path):
    relay = crashed_relay
    assert count_messages(relay) == len(LINES)
    assert f"messages: {len(LINES)}" in relay.throngd("backup", "-o", tmp_path / "copy").stderr
    bob = relay.start().enroll("bob")
    assert run("throng", "-p", bob, "listen", "--count", len(LINES)).stdout.splitlines() == LINES
    relay.stop()
    assert list_segments(relay) == [] and count_messages(relay) == 0


def test_log_is_not_replayed_onto_restored_backup(relay, tmp_path):
    alice = relay.enroll("alice")
    send_durable(alice, ["before"])
    relay.throngd("backup", "-o", tmp_path / "copy")
    send_durable(alice, ["after"])
    relay.kill()
    (tmp_path / "copy").replace(relay.dir / "store.mdb")
    relay.start().wait_for_log("was not replayed")
    assert count_messages(relay) == 1
    assert [path.suffix for path in list_segments(relay)].count(".foreign") == 1


@pytest.mark.parametrize("fault", ["missing", "corrupt"])
def test_invalid_log_is_reported_until_loss_is_accepted(crashed_relay, fault):
    relay = crashed_relay
    (segment,) = list_segments(relay)
    if fault == "missing":
        segment.unlink()
    else:
        content = bytearray(segment.read_bytes())
        content[len(content.rstrip(b"\0")) // 2] ^= 1
        segment.write_bytes(content)
    assert f"is {fault}" in relay.throngd("check", code=1).stderr
    relay.start().wait_for_log("accept-loss store.wal")
    assert relay.metric("throng_store_healthy") == 0
    relay.stop()
    relay.throngd("accept-loss", "store.wal")
    assert relay.start().metric("throng_store_healthy") == 1
    assert count_messages(relay) in ([0] if fault == "missing" else range(1, len(LINES)))


@pytest.mark.threads
def test_checkpoints_bound_cache_and_log_while_backup_runs(make_relay, spawn, tmp_path):
    relay = make_relay({"store.cache": "1M"})
    lines = [f"{number:05}" * 200 for number in range(5000)]
    (tmp_path / "input").write_text("\n".join(lines))
    with (tmp_path / "input").open() as input_file:
        sender = spawn("throng", "-p", relay.enroll("alice"), "send", "bob", "--keep", stdin=input_file)
    relay.wait_for(lambda: relay.metric("throng_mail_messages") > 0)
    relay.throngd("backup", "-o", tmp_path / "copy")
    sender.wait()
    assert relay.metric("throng_store_checkpoint_seconds_count") > 1
    assert len(list_segments(relay)) <= 2
    relay.kill()
    bob = relay.start().enroll("bob")
    assert spawn("throng", "-p", bob, "listen", "--count", len(lines)).wait().lines == lines
    assert relay.metric("throng_store_cache_bytes") <= 4 << 20
