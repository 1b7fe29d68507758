"""Revocations among nodes: long lists, joining nodes, and files that cannot be written."""

import fcntl
import os
import threading

import pytest
from cluster import connect_when_admitted
from peer import assert_message_delivered, expect_refusal

REVOKED_UNTIL_US = 4_000_000_000_000_000  # later than any credential's issue


def write_revocations(relay, count, *names):
    lines = "".join(f"default {name} {REVOKED_UNTIL_US}\n" for name in (*(f"device-{n}" for n in range(count)), *names))
    (relay.dir / "revoked").write_text(f"format 1\n{lines}end\n")


def read_revocations(relay):
    return (relay.dir / "revoked").read_text()


@pytest.mark.threads
@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_joining_node_syncs_revocations_before_admitting_clients(cluster, count):
    cluster.add_nats()
    long_timeouts = {"backplane.timeout": "20s", "limits.handshake_timeout": "1m"}
    a, b, joining_node = (cluster.add_node(long_timeouts, start=False) for _ in range(3))
    joining_node.profile("eve"), joining_node.profile("alice")
    for node in (a, b):
        write_revocations(node.relay, count, "eve")
        cluster.start_relay(node.relay)
    cluster.wait_until_joined()
    joining_node.relay.start(wait_for_admission=False)
    with expect_refusal("revoked"):
        connect_when_admitted(joining_node, "eve")
    assert joining_node.relay.metric("throng_revoked_names") == count + 1
    assert read_revocations(joining_node.relay).count("\ndefault ") == count + 1
    joining_node.relay.wait_for(lambda: joining_node.relay.get("/healthz") == "ok\n", "health")

    alice = joining_node.connect("alice")
    assert_message_delivered(alice, alice)
    b.relay.throngd("revoke", "alice", "--force")
    alice.expect_close("revoked")
    for node in (a, b, joining_node):
        node.relay.wait_for_metric("throng_revoked_names", count + 2)
        node.relay.wait_for(lambda node=node: read_revocations(node.relay).count(" alice ") == 1)


def test_revocation_applies_while_directory_is_locked_and_is_saved_later(cluster):
    cluster.add_nats()
    a, b = cluster.add_nodes(2)
    eve = b.connect("eve")
    directory_fd = os.open(b.relay.dir, os.O_RDONLY)
    try:
        fcntl.flock(directory_fd, fcntl.LOCK_EX)
        a.relay.throngd("revoke", "eve", "--force")
        eve.expect_close("revoked")
        assert " eve " not in read_revocations(b.relay)
    finally:
        os.close(directory_fd)
    b.relay.wait_for(lambda: " eve " in read_revocations(b.relay))


def test_node_saves_applied_revocations_at_shutdown(cluster):
    cluster.add_nats()
    a, b = cluster.add_nodes(2)
    directory_fd = os.open(b.relay.dir, os.O_RDONLY)
    try:
        fcntl.flock(directory_fd, fcntl.LOCK_EX)  # delays the next save attempt by 1 s
        for count, name in enumerate(("eve", "mallory"), 1):
            a.relay.throngd("revoke", name, "--force")
            b.relay.wait_for_metric("throng_revoked_names", count)
    finally:
        os.close(directory_fd)
    b.relay.stop()
    assert read_revocations(b.relay).count(" eve ") == read_revocations(b.relay).count(" mallory ") == 1


def test_concurrent_revocations_reach_all_nodes(cluster):
    cluster.add_nats()
    relays = [node.relay for node in cluster.add_nodes(3)]

    def revoke_devices(number):
        for n in range(5):
            relays[number].throngd("revoke", f"device-{number}-{n}", "--force")

    threads = [threading.Thread(target=revoke_devices, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for relay in relays:
        relay.wait_for_metric("throng_revoked_names", 15)
        relay.wait_for(lambda relay=relay: read_revocations(relay).count(" device-") == 15)


@pytest.mark.parametrize("ending", ["end\n", "END\r\n\r\n"])
def test_reload_detects_appended_and_edited_revocations(make_relay, ending):
    relay = make_relay(start=False)
    (relay.dir / "revoked").write_text(
        f"format 1\ndefault bob {REVOKED_UNTIL_US}\ndefault eve {REVOKED_UNTIL_US}\n{ending}"
    )
    relay.start().throngd("revoke", "mallory", "--force")
    assert relay.metric("throng_revoked_names") == 3
    (relay.dir / "revoked").write_text(read_revocations(relay).replace(" bob ", " dan "))
    relay.reload()
    assert relay.metric("throng_revoked_names") == 4
