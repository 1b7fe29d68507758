"""Pending caps, quotas, clusters, the rate limit and the memory budget. Each must hold across four workers."""

import time

import pytest
from peer import Handshake, assert_message_delivered, expect_refusal, wire
from peer_records import Kind, Notice, Suite

FOUR_WORKERS = {"relay.workers": 4, "limits.handshake_timeout": "1m"}
pytestmark = pytest.mark.threads


@pytest.mark.parametrize("cap", ["pending", "pending_per_source", "pending_per_name"])
def test_pending_sessions_are_capped(make_clients, cap):
    clients = make_clients({**FOUR_WORKERS, f"limits.{cap}": 4})
    bob = clients.connect("bob")

    def start_handshake(number):
        name = "alice" if cap == "pending_per_name" else f"client{number}"
        source = "127.0.0.2" if cap == "pending_per_source" else f"127.0.0.{10 + number}"
        return clients.peer(name, udp=number % 2 == 1, source=source, port=number).send_hello()

    pending = [start_handshake(number) for number in range(4)]
    for number in (4, 5):
        with expect_refusal("busy") as caught:
            start_handshake(number)
        if cap == "pending_per_name":
            assert caught.value.refusal.retry_after_ms > 0 and not caught.value.refusal.final
        else:
            assert caught.value.refusal is None  # a REJECT, which costs no handshake
    bob.renew()
    if cap != "pending":
        assert_message_delivered(clients.connect("carol"), bob)
    assert_message_delivered(pending[0].confirm(), bob)
    assert_message_delivered(start_handshake(6).confirm(), bob)
    assert clients.relay.metric("throng_handshakes_refused_total", reason="busy") == 2


def test_replays_of_one_hello_use_one_pending_slot(make_clients):
    clients = make_clients({**FOUR_WORKERS, "limits.pending_per_name": 2})
    hello = Handshake(clients.profile("alice"), pad=True).frame
    for number in range(20):
        link = clients.link(udp=number % 2 == 1, source=f"127.0.0.{10 + number}")
        link.write(hello)
        assert link.read()[0] == Kind.WELCOME
    assert clients.relay.metric("throng_pending_sessions") == 1
    alice = clients.connect("alice")
    assert_message_delivered(alice, alice)


def test_session_quota_covers_all_workers_and_transports(make_clients):
    clients = make_clients(FOUR_WORKERS)
    profile = clients.enroll("alice", "--sessions", 6)
    direct_sessions = [
        clients.connect(profile, transport_name, port=port)
        for port, transport_name in enumerate(["tcp", "udp", "tcp", "udp"])
    ]
    sessions, opened = clients.gateway(profile).open(10, 5)
    assert len(sessions) == 2 and opened.refusal == wire.Refusal(
        reason="QUOTA", text=opened.refusal.text, retry_after_ms=opened.refusal.retry_after_ms
    )
    for transport in ("tcp", "udp"):
        with expect_refusal("quota"):
            clients.connect(profile, transport, port=99)
    assert_message_delivered(*[clients.connect(clients.enroll("alice", "--group", "other", "--sessions", 1))] * 2)
    direct_sessions[0].close()
    assert_message_delivered(clients.connect(profile, port=99), sessions[0])


def test_concurrent_confirms_cannot_exceed_quota(make_clients):
    clients = make_clients(FOUR_WORKERS)
    profile = clients.enroll("alice", "--sessions", 3)
    sessions = [clients.peer(profile, udp=port % 2 == 1, port=port).send_hello() for port in range(16)]
    for session in sessions:
        session.control(confirm={})
    for session in sessions:
        session.wait(lambda session=session: session.controls or session.closed)
    rejected_sessions = [session for session in sessions if session.closed]
    for rejected_session in rejected_sessions:
        rejected_session.expect_close("quota")
    assert len(rejected_sessions) == 13 and clients.relay.metric("throng_sessions") == 3


def open_ports_and_get_cluster_keys(clients, profile, first_port, count):
    """The peer cannot seal scheme-s, but a gateway's Grants reach it under chacha20poly1305."""
    control = clients.gateway(profile, suite=Suite.SCHEME_S)
    control.control(open={"first_port": first_port, "count": count})
    grants = control.expect("grants").grants
    assert control.expect("opened").granted == count == len({grant.key for grant in grants})
    return control, [grant.cluster_key for grant in grants]


def test_key_cluster_never_spans_groups(make_clients):
    clients = make_clients({**FOUR_WORKERS, "keys.cluster": "all"})
    keys = {"red": set(), "blue": set()}
    for name in ("alice", "bob", "carol"):
        for group, seen in keys.items():
            profile = clients.enroll(name, "--group", group)
            seen.update(open_ports_and_get_cluster_keys(clients, profile, 1, 2)[1])
            seen.add(clients.peer(profile, udp=True).handshake(suite=Suite.SCHEME_S).cluster_key)
    assert len(keys["red"]) == len(keys["blue"]) == 1 and keys["red"] != keys["blue"]
    assert clients.relay.metric("throng_clusters") == 2


def test_key_cluster_caps_total_admissions_and_ends_with_last_member(make_clients):
    clients = make_clients({**FOUR_WORKERS, "keys.cluster": 4})
    long_lived_gateway, (first,) = open_ports_and_get_cluster_keys(clients, "anchor", 0, 1)
    seen = []
    for _ in range(5):
        short_lived_gateway, keys = open_ports_and_get_cluster_keys(clients, "visitor", 0, 1)
        seen += keys
        short_lived_gateway.close()
        clients.relay.wait_for_metric("throng_sessions", 1)
    assert seen[:3] == [first] * 3 and len({first, *seen[3:]}) == 3
    long_lived_gateway.close()
    clients.relay.wait_for_metric("throng_clusters", 0)


def test_rate_limit_rejects_only_excess_of_one_sender(make_clients):
    clients = make_clients({**FOUR_WORKERS, "limits.message_rate": 20})
    alice, bob = clients.connect("alice"), clients.connect("bob")
    start_time = time.monotonic()
    alice.write(b"".join(alice.seal_message(bob, id=number) for number in range(300)))
    alice.send(bob, id=9, kind=Kind.ACK)
    assert bob.receive(Kind.ACK).id == 9
    notices = [alice.receive_notice() for _ in range(len(alice.sync().queues[Kind.NOTICE]))]
    delivered = [message.id for message in bob.queues[Kind.MESSAGE]]
    assert 20 <= len(delivered) <= 21 + 20 * (time.monotonic() - start_time)
    assert notices == [(number, Notice.RATE_LIMITED) for number in range(300) if number not in delivered]
    assert clients.relay.metric("throng_messages_refused_total", reason="rate_limited") == len(notices)
    assert_message_delivered(bob, alice)


def test_full_memory_budget_rejects_new_clients_and_serves_existing(make_clients):
    clients = make_clients({**FOUR_WORKERS, "relay.max_memory": "32M"})
    relay, alice, bob = clients.relay, clients.connect("alice"), clients.connect("bob", "udp")
    gateway_profile = clients.enroll("hub", "--sessions", 1000000)
    gateways = [clients.gateway(gateway_profile, suite=Suite.SCHEME1) for _ in range(2)]
    for number, control in enumerate(gateways):
        control.control(open={"first_port": number << 20, "count": 400000})
    responses = [control.expect("opened") for control in gateways]
    assert all(b"memory budget" in opened.refusal.text for opened in responses)
    assert relay.metric("throng_sessions", transport="gateway") == sum(opened.granted for opened in responses) > 10000
    with expect_refusal("memory_full"):
        for port in range(20):  # freed grant buffers may admit a few more sessions
            gateways[0].control(open={"first_port": 1 << 30 | port << 10, "count": 1000})
            gateways[0].expect("opened")
            clients.connect(gateway_profile, port=1 << 29 | port, suite=Suite.SCHEME1)
    assert relay.metric("throng_memory_used_bytes") <= 32 << 20
    alice.renew()
    assert_message_delivered(alice, bob)
    assert_message_delivered(bob, alice)
    for control in gateways:
        control.close()
    relay.wait_for_metric("throng_sessions", 0, transport="gateway")
    assert_message_delivered(clients.connect("carol"), alice)
