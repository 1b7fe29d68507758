"""Delivery guarantees of the client library: acknowledgements, deduplication and sender names."""

import json
import signal
import struct
import subprocess

import pytest
from link_emulator import Link
from peer import Clients, assert_message_delivered
from peer_records import WANT_ACK, Kind
from programs import BUILD, run
from soak import enroll_fleet

SENDER_NAMES, NAMED_MESSAGE, DECLINE, DECLINED = 0x01, 21, 22, 10


@pytest.mark.parametrize("ports", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_stalled_receiver_deduplicates_retransmissions_from_many_senders(make_relay, spawn, listen, ports):
    relay = make_relay({"limits.queue": "64M"})
    listener = listen(relay.enroll("bob"))
    listener.freeze()
    gateway = spawn(BUILD / "tests/gateway_sender", relay.enroll("fleet", "--sessions", ports), ports, "bob")
    gateway.wait_for(
        lambda: relay.metric("throng_messages_relayed_total") >= 2 * min(ports, 200_000), "retransmissions"
    )
    listener.signal(signal.SIGCONT)
    gateway.wait(timeout=120)
    assert sorted(map(int, listener.stop().lines)) == list(range(ports))


def make_endpoints(cluster, make_clients, topology):
    if topology == "nodes":
        cluster.add_nats()
        return cluster.add_nodes(2)
    return [make_clients({"relay.workers": 4})] * 2


def connect_with_sender_names(clients, name, transport):
    session = clients.connect(name, transport, features=SENDER_NAMES)
    session.queues[NAMED_MESSAGE] = session.queues[Kind.MESSAGE]
    return session


@pytest.mark.threads
@pytest.mark.parametrize("topology", ["workers", "nodes"])
def test_sender_name_is_attached_only_when_feature_is_requested(cluster, make_clients, topology):
    local, remote = make_endpoints(cluster, make_clients, topology)
    named_receivers = [
        connect_with_sender_names(remote, transport, transport) for transport in ("tcp", "udp", "gateway")
    ]
    others = [remote.connect("tcp", port=1), remote.connect("other")]
    for number in range(6):
        name = f"sender-{number}"
        sender = local.connect(name)
        for other in others:
            assert_message_delivered(sender, other)
        sender.write(
            b"".join(sender.seal_message(named_receiver, b"hi", id=number) for named_receiver in named_receivers)
        )
        sender.close()
        for named_receiver in named_receivers:
            assert named_receiver.receive() == (sender.address, number, b"hi" + name.encode() + bytes([len(name)]), 0)
    sender = local.connect("n" * 63)
    assert_message_delivered(sender, named_receivers[1], bytes(1140))  # It fits in a datagram only without the name.
    sender.send(named_receivers[0], bytes(32768))
    assert named_receivers[0].receive().payload == bytes(32768) + b"n" * 63 + bytes([63])


@pytest.mark.threads
@pytest.mark.parametrize("topology", ["workers", "nodes"])
def test_decline_needs_no_permission_and_reaches_sender_as_notice(cluster, make_clients, topology):
    local, remote = make_endpoints(cluster, make_clients, topology)
    bob = remote.connect(remote.enroll("bob", "--send-to", "nobody"))
    for number, transport in enumerate(("tcp", "udp", "gateway", "tcp")):
        alice = local.connect("alice", transport, port=number)
        alice.send(bob, b"hi", id=number, flags=WANT_ACK)
        assert bob.receive().id == number
        bob.send(bob.address_of("absent"), id=number, kind=DECLINE)
        bob.send(alice, id=number, kind=DECLINE, flags=0xFF)
        assert alice.receive(Kind.NOTICE) == (bob.address, number, bytes([DECLINED]), 0)
    bob.sync()
    assert not bob.queues[Kind.NOTICE]


def test_listen_prints_name_of_disconnected_sender(clients, listen):
    listener = listen(clients.relay.enroll("bob"), "--json")
    listener.freeze()
    alice = clients.connect("alice")
    alice.send(alice.address_of("bob"), b"bye")
    alice.close()
    listener.signal(signal.SIGCONT)
    assert json.loads(listener.wait_for_lines(1)[0])["from"] == "alice"


def test_many_new_senders_are_named_without_a_round_trip_each(relay, listen, request):
    """Sequential name lookups would take 40 s."""
    names, clients = [f"meter-{number}" for number in range(40)], Clients(relay)
    request.addfinalizer(clients.close)
    with Link(relay.address, 0.05) as link:
        listener = listen(relay.enroll("bob"), "--json", options=["--relay", link.address])
        link.up.delay = 1.0
        for name in names:
            sender = clients.connect(name)
            sender.send(sender.address_of("bob"), b"reading")
            sender.sync()
        assert [json.loads(line)["from"] for line in listener.wait_for_lines(len(names))] == names
        link.up.delay = 0
        listener.stop()


@pytest.mark.slow
@pytest.mark.release_only
@pytest.mark.parametrize(
    ("names", "messages_per_name", "size", "round_trip"),
    [(5000, 1, 30_000, 0), (3000, 3, 40, 0.02)],
    ids=["large", "distant"],
)
def test_thousands_of_names_are_all_printed_and_acknowledged(
    relay, spawn, listen, names, messages_per_name, size, round_trip
):
    """A round trip for each name would take twice the senders' timeout."""
    with Link(relay.address, round_trip) as link:
        options = ["--relay", link.address if round_trip else relay.address]
        listener = listen(relay.enroll("bob"), "--json", options=options)
        spawn(BUILD / "tests/many_senders", enroll_fleet(relay, names), names, "bob", messages_per_name, size).wait(
            timeout=120
        )
        listener.stop()
    with listener.stdout_path.open() as lines:
        printed = [
            (message["from"], message["text"].rstrip(), len(message["text"])) for message in map(json.loads, lines)
        ]
    listener.stdout_path.unlink()
    assert sorted(printed) == sorted(
        [(f"c{number}", f"c{number}", size) for number in range(names)] * messages_per_name
    )


@pytest.mark.slow
def test_previous_release_interoperates_for_messages_and_declines(released, relay, spawn, listen):
    alice, bob, old = relay.enroll("alice"), relay.enroll("bob"), released / "bin/throng"
    old_listener = spawn(old, "-p", bob, "listen", "--count", 1)
    old_listener.wait_for_stderr("listening as ")
    run("throng", "-p", alice, "send", "bob", "to the old")
    assert old_listener.wait().lines == ["to the old"]
    listen(bob, "--exec", 'test "$THRONG_FROM $(cat)" = "alice yes"')
    run(old, "-p", alice, "send", "bob", "yes")
    assert "declined" in run(old, "-p", alice, "send", "bob", "no", code=1).stderr


def test_store_response_never_reaches_later_session_at_same_address(cluster):
    def send_put(session, key):
        session.queues.setdefault(Kind.STORE, session.queues[Kind.MESSAGE])
        session.write(session.key.seal(Kind.STORE, struct.pack(">IBBB", 1, 1, len(key), 0) + key))

    def receive_status(session):
        return session.receive(Kind.STORE).address[4]

    cluster.add_nats()
    settings = {"backplane.timeout": "1m", "relay.workers": 1}
    store_node, local = cluster.add_node({**settings, "backplane.store": "true"}), cluster.add_node(settings)
    cluster.wait_until_joined()
    reader, other = local.enroll("alice", "--store", "read"), local.connect("other")
    first = local.connect("alice")
    store_node.relay.process.freeze()
    send_put(first, b"old")
    first.close()
    successor = local.connect(reader)
    send_put(successor, b"new")
    assert receive_status(successor) == 10  # not_allowed
    store_node.relay.process.signal(signal.SIGCONT)
    send_put(other, b"later")
    assert receive_status(other) == 0
    successor.sync()
    assert not successor.queues[Kind.STORE]


def test_sends_over_session_limit_wait_and_succeed(relay, spawn, listen):
    alice, listener = relay.enroll("alice"), listen(relay.enroll("bob"))
    listener.freeze()
    senders = [spawn("throng", "-p", alice, "send", "bob", number) for number in range(20)]
    relay.wait_for(lambda: sum("sessions" in sender.stderr for sender in senders) >= 12, "twelve to be refused")
    listener.signal(signal.SIGCONT)
    for sender in senders:
        sender.wait()
    assert sorted(map(int, listener.stop().lines)) == list(range(20))


@pytest.mark.slow
def test_repeatedly_killed_udp_sender_can_always_reconnect(relay, spawn, listen):
    alice, listener = relay.enroll("alice"), listen(relay.enroll("bob"))
    for number in range(10):
        sender = spawn("throng", "-p", alice, "--udp", "send", "bob", stdin=subprocess.PIPE, bufsize=0)
        with sender.popen.stdin as reports:
            reports.write(b"%d\n" % number)
            sender.wait_for(lambda number=number: len(listener.lines) > number, "its report")
            sender.kill()
    assert listener.lines == [str(number) for number in range(10)]


def test_large_message_is_retransmitted_once_to_replacement_receiver(relay, spawn, listen):
    bob, text = relay.enroll("bob"), "x" * 32000
    dead = listen(bob)
    dead.freeze()
    sender = spawn("throng", "-p", relay.enroll("alice"), "send", "bob", text, "--timeout", "10m")
    relay.wait_for(lambda: relay.metric("throng_sent_bytes_total") > len(text), "the first copy")
    successor = listen(bob)
    dead.signal(signal.SIGKILL)
    sender.wait()  # the retransmit timeout alone would exceed this wait's timeout
    assert successor.stop().lines == [text]
    assert relay.metric("throng_sent_bytes_total") < 2.2 * len(text)
