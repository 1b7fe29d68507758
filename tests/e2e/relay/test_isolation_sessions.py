"""Handshakes, a name's quota, and names that collide."""

import signal
import time

import pytest
from peer import Handshake, Refused, assert_message_delivered, expect_refusal
from peer_records import hash_name
from shims import HASH_COLLISION, make_preload_environment

LONG_HANDSHAKE_TIMEOUT = {"limits.handshake_timeout": "1m"}


def prepare_hellos(clients, count, source):
    """Returns `count` pairs of a UDP link from `source` and an unsent handshake."""
    return [(clients.link(True, source), Handshake(clients.profile("alice"), pad=True, port=n)) for n in range(count)]


def test_duplicates_of_queued_hello_use_no_pending_slot(make_clients):
    clients = make_clients({**LONG_HANDSHAKE_TIMEOUT, "relay.workers": 1, "limits.pending_per_source": 4})
    new_clients = prepare_hellos(clients, 4, "127.0.0.2")
    clients.relay.process.freeze()
    for link, hello in new_clients:
        for _ in range(5):
            link.write(hello.frame)
    clients.relay.process.signal(signal.SIGCONT)
    for link, hello in new_clients:
        assert hello.finish(link.read()).session != 0
    assert clients.relay.metric("throng_handshakes_refused_total") == 0


def test_hello_over_pending_limit_and_its_duplicate_are_rejected_busy(make_clients):
    clients = make_clients({**LONG_HANDSHAKE_TIMEOUT, "limits.pending_per_source": 1})
    first = clients.peer("bob", udp=True, source="127.0.0.2").send_hello()
    ((link, hello),) = prepare_hellos(clients, 1, "127.0.0.2")
    link.write(hello.frame)
    link.expect_reject("busy")
    first.confirm()
    link.write(hello.frame)  # the client has abandoned this HELLO, so a session would waste a slot
    link.expect_reject("busy")
    assert_message_delivered(clients.connect("alice", "udp", source="127.0.0.2"), first)


def test_pending_session_flood_leaves_slots_for_other_sources(make_clients):
    clients = make_clients({**LONG_HANDSHAKE_TIMEOUT, "limits.pending": 32})
    for source in range(2, 6):
        with expect_refusal("busy"):
            for _ in range(33):
                clients.peer("flooder", udp=True, source=f"127.0.0.{source}").send_hello()
    assert_message_delivered(*[clients.connect("alice")] * 2)


def test_handshake_flood_leaves_slots_for_other_sources(make_clients):
    limits = {"limits.pending_per_source": 16384, "limits.cookie_backlog": 16384}
    clients = make_clients({**LONG_HANDSHAKE_TIMEOUT, **limits, "relay.workers": 1})
    relay, flooder = clients.relay, clients.link(True, "127.0.0.2")
    frame = Handshake(clients.profile("alice"), pad=True).frame
    new_clients = [clients.peer(f"client{n}", udp=True, source=f"127.0.0.{10 + n}") for n in range(5)]
    sent = 0

    def send_hello_burst():
        nonlocal sent
        for sent in range(sent + 1, sent + 101):  # noqa: B020
            flooder.write(frame[:32] + sent.to_bytes(8) + frame[40:])
        relay.metrics()

    while relay.metric("throng_handshakes_refused_total", reason="busy") == 0:
        assert sent < 50000
        for _ in range(5):
            send_hello_burst()
    assert relay.metric("throng_handshakes_waiting") < 1100
    for peer in new_clients:
        send_hello_burst()
        peer.send_hello()


def connect_with_quota_retry(clients, profile, on_retry, **hello):
    deadline = time.monotonic() + 30
    while True:
        try:
            return clients.connect(profile, "udp", **hello)
        except Refused as refusal:
            assert refusal.reason == "quota" and time.monotonic() < deadline
        on_retry()
        time.sleep(0.1)  # retry interval


def respond_to_pings(session):
    for frame in session.peer.link.drain():
        session.peer.link.read_buffer += frame
        session.peer.process_frame()


@pytest.mark.slow
@pytest.mark.threads
def test_quota_evicts_longest_idle_unresponsive_session(make_clients):
    clients = make_clients({"relay.workers": 2})
    profile = clients.enroll("alice", "--sessions", 4)
    idle, busy, dead = (clients.connect(profile, way, port=port) for port, way in enumerate(["udp", "tcp", "udp"]))
    bystander = clients.connect("bob", "udp")
    time.sleep(0.6)  # so that the next is younger
    younger = clients.connect(profile, "udp", port=3)
    dead.peer.responds_to_pings = False
    new_session = connect_with_quota_retry(clients, profile, lambda: respond_to_pings(idle), port=4)
    dead.expect_close("timeout")
    for session in (idle, busy, younger, bystander):
        assert_message_delivered(new_session, session)
    assert clients.relay.metric("throng_sessions_ended_total") == 1


def test_hash_collision_between_groups_keeps_names_isolated(make_clients, tmp_path):
    shared = hash_name("alice", "red")
    env = make_preload_environment(
        tmp_path, HASH_COLLISION, ORIGINAL_HASH=hash_name("bob", "blue").hex(), REPLACEMENT_HASH=shared.hex()
    )
    clients = make_clients(env=env)
    alice_profile = clients.enroll("alice", "--group", "red", "--sessions", 1)
    alice = clients.connect(alice_profile)
    bob_profile = clients.enroll("bob", "--group", "blue", "--sessions", 1)
    bob = clients.connect(bob_profile)
    for session, name in ((alice, "alice"), (bob, "bob")):
        session.send(shared + bytes(4), name.encode())
        assert session.receive().payload == name.encode()
        assert session.whois(shared) == name
    clients.relay.throngd("revoke", "alice", "--group", "red")
    alice.expect_close("revoked")
    bob.sync().close()
    bob = clients.connect(bob_profile)
    clients.relay.throngd("revoke", "bob", "--group", "blue")
    bob.expect_close("revoked")
    with expect_refusal("revoked"):
        clients.connect(alice_profile)
