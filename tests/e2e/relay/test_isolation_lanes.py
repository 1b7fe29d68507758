"""Queues to other workers, the store and other nodes: a blocked queue throttles only its heaviest user."""

import contextlib
import signal
import threading

import pytest
from harness import wait_for
from peer import assert_message_delivered
from peer_records import Kind, Notice, Suite
from shims import HELD_DISK, HELD_WORKER, make_preload_environment

LARGEST = bytes(32768)
STORE, OK, BUSY = 20, 0, 11


@contextlib.contextmanager
def block_shim(directory):
    (directory / "hold").touch()
    try:
        yield lambda: wait_for((directory / "held").exists)
    finally:
        (directory / "hold").unlink()


def write_until_paused(session, frames):
    """Writes on a thread, which it returns once the relay has stopped reading and the kernel's buffers are full."""
    written = []

    def write():
        for frame in frames:
            session.write(frame)
            written.append(frame)

    thread, count = threading.Thread(target=write), -1
    thread.start()
    while count != (count := len(written)) or count < 100:
        thread.join(0.3)
    assert thread.is_alive()
    return thread


def seal_put(session, id, value):
    session.queues.setdefault(STORE, session.queues[Kind.ACK])
    return session.key.seal(STORE, id.to_bytes(4) + bytes([1, 1, 0]) + b"k" + value)


def receive_store_status(session):
    """Returns a store response's id and status, which the peer parses as the start of an address."""
    response = session.receive(STORE).address
    return int.from_bytes(response[:4]), response[4]


def test_blocked_disk_pauses_only_heavy_writer(make_clients, tmp_path):
    clients = make_clients({"relay.workers": 1}, env=make_preload_environment(tmp_path, HELD_DISK))
    writer, alice = clients.connect(clients.enroll("writer", "--group", "red")), clients.connect("alice")
    alice.write(seal_put(alice, 1, b"small"))
    assert receive_store_status(alice) == (1, OK)
    with block_shim(tmp_path):
        thread = write_until_paused(writer, [seal_put(writer, id, LARGEST) for id in range(500)])
        alice.write(seal_put(alice, 2, b"small"))
        assert_message_delivered(alice.sync(), alice)
    thread.join()
    assert receive_store_status(alice) == (2, OK)
    assert [receive_store_status(writer) for _ in range(500)] == [(id, OK) for id in range(500)]


def test_udp_heavy_writer_gets_busy_and_leaves_store_queue_capacity(make_clients, tmp_path):
    clients = make_clients(
        {"relay.workers": 1, "relay.max_datagram": 65000}, env=make_preload_environment(tmp_path, HELD_DISK)
    )
    writer, alice = clients.connect("writer", "udp"), clients.connect("alice", "udp")
    with block_shim(tmp_path):
        for id in range(300):
            writer.write(seal_put(writer, id, LARGEST))
            writer.sync()
        assert receive_store_status(writer)[1] == BUSY
        alice.write(seal_put(alice, 1, LARGEST))
        alice.sync()
    assert receive_store_status(alice) == (1, OK)


@pytest.mark.release_only
def test_blocked_worker_pauses_only_flooding_client(make_clients, tmp_path):
    clients = make_clients(
        {"relay.workers": 2, "limits.queue": "64M"}, env=make_preload_environment(tmp_path, HELD_WORKER)
    )
    flooder, remote_receiver, alice = (
        clients.connect(name) for name in ("flooder", "far", "alice")
    )  # assigned round-robin
    with block_shim(tmp_path) as wait_until_blocked:
        alice.send(remote_receiver, bytes(1500))
        wait_until_blocked()
        thread = write_until_paused(flooder, [flooder.seal_message(remote_receiver, LARGEST, id) for id in range(600)])
        alice.send(remote_receiver, b"meanwhile")
        assert_message_delivered(alice.sync(), alice)
    thread.join()
    payloads = [remote_receiver.receive().payload for _ in range(602)]
    assert payloads.count(LARGEST) == 600 and b"meanwhile" in payloads


@pytest.mark.threads
@pytest.mark.parametrize("flood", ["whois", "acks", "messages"])
def test_search_flood_does_not_starve_other_clients(cluster, flood):
    (nats,) = cluster.add_nats()
    a, b = cluster.add_nodes(2, {"backplane.timeout": "1m"})
    flooder, alice, bob = a.connect("flooder", suite=Suite.CHACHA), a.connect("alice"), b.connect("bob")
    nats.process.freeze()
    try:
        if flood == "whois":
            flooder.write(b"".join(flooder.seal_control(whois={"hash": hash}) for hash in range(1, 33000)))
        elif flood == "acks":
            flooder.write(b"".join(flooder.seal_message(n.to_bytes(12), kind=Kind.ACK) for n in range(33000)))
        else:
            flooder.write(b"".join(flooder.seal_message(bytes(12), LARGEST) for _ in range(520)))
        flooder.send(b"\xff" * 12, LARGEST, id=1)
        while (notice := flooder.receive_notice())[0] != 1:
            pass
        assert notice == (1, Notice.BUSY)
        searches = a.relay.metric("throng_backplane_searches_total")
        alice.control(whois={"hash": int.from_bytes(bob.address[:8])})
        alice.send(bob, LARGEST)
        a.relay.wait_for(
            lambda: a.relay.metric("throng_backplane_searches_total") >= searches + 2, "alice's searches", 10
        )
    finally:
        nats.process.signal(signal.SIGCONT)
    assert alice.expect("whois").name == b"bob"
    assert bob.receive().payload == LARGEST


@pytest.mark.threads
def test_flood_to_other_node_leaves_capacity_for_other_clients(cluster):
    (nats,) = cluster.add_nats()
    a, b = cluster.add_nodes(2, {"limits.queue": "256K", "backplane.timeout": "1m"})
    flooder, alice, bob, carol = a.connect("flooder"), a.connect("alice"), b.connect("bob"), b.connect("carol")
    searches = -1
    while searches != (searches := a.relay.metric("throng_backplane_searches_total")):  # until their node is known
        assert_message_delivered(alice, bob)
        assert_message_delivered(alice, carol)
    nats.process.freeze()
    try:
        for id in range(300):
            flooder.send(bob, bytes(1000), id=id)
        while flooder.receive_notice() != (299, Notice.BUSY):
            pass
        for id in range(10):
            alice.send(carol, bytes(1000), id=id)
        alice.sync()
        a.relay.metrics()  # the cluster thread has then run one loop iteration
    finally:
        nats.process.signal(signal.SIGCONT)
    assert [carol.receive().id for _ in range(10)] == list(range(10))
