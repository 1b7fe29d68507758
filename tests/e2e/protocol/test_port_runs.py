"""Gateways whose consecutive ports the relay stores in arrays (runs), and the routing loop for them."""

import random

import pytest
from peer import assert_message_delivered
from peer_records import Kind, Notice, Suite

pytestmark = pytest.mark.threads
RUN_LENGTH = 256


def assert_burst_delivered(senders, receivers, count, rng):
    """Sends in one write, and checks that each message arrives in order."""
    sent = [(rng.choice(senders), rng.choice(receivers), rng.randbytes(i % 70)) for i in range(count)]
    senders[0].write(
        b"".join(sender.seal_message(receiver, text, id=i) for i, (sender, receiver, text) in enumerate(sent))
    )
    for i, (sender, receiver, text) in enumerate(sent):
        assert receiver.receive() == (sender.address, i, text, 0)


@pytest.mark.parametrize("first_port", [0, 250, 2**32 - 300])
def test_port_runs_route_messages_for_any_first_port(make_clients, first_port):
    clients = make_clients({"relay.workers": 1})
    gateway_ports, _ = clients.gateway(clients.enroll("hub", "--sessions", 300)).open(first_port, 300)
    other_ports, _ = clients.gateway(clients.enroll("far", "--sessions", 300), suite=Suite.CHACHA).open(first_port, 300)
    assert_burst_delivered(gateway_ports, gateway_ports + other_ports, 600, random.Random(first_port))
    assert clients.relay.metric("throng_messages_received_total") == 600
    assert clients.relay.metric("throng_messages_relayed_total") == 600
    for id, port in enumerate([(first_port - 1) % 2**32, (first_port + 300) % 2**32]):
        gateway_ports[0].send(gateway_ports[0].address_of("far", port), id=id)
        assert gateway_ports[0].receive_notice() == (id, Notice.OFFLINE)


def test_newest_session_owns_address_after_random_opens_and_closes(clients):
    rng, profile = random.Random(1), clients.enroll("hub", "--sessions", 10 * RUN_LENGTH)
    alice, gateways, sessions_by_port = clients.connect("alice"), [clients.gateway(profile) for _ in range(2)], {}
    for _ in range(30):
        action, port = rng.random(), rng.randrange(2 * RUN_LENGTH)
        new_sessions = []
        if action < 0.5:
            new_sessions, _ = rng.choice(gateways).open(port, rng.choice([1, 2, 3, 130, RUN_LENGTH]))
        elif action < 0.7:
            new_sessions = [clients.connect(profile, port=port)]
        for closing in rng.sample(sorted(sessions_by_port), min(len(sessions_by_port), 5)) if not new_sessions else []:
            sessions_by_port.pop(closing).close()
        for session in new_sessions:
            if session.port in sessions_by_port:
                sessions_by_port[session.port].expect_close("replaced")
            sessions_by_port[session.port] = session
        for probed in [port, *rng.sample(range(3 * RUN_LENGTH), 10)]:
            if probed in sessions_by_port:
                assert_message_delivered(alice, sessions_by_port[probed])
            else:
                alice.send(alice.address_of("hub", probed), id=probed)
                assert alice.receive_notice() == (probed, Notice.OFFLINE)
    clients.relay.wait_for_metric("throng_sessions", len(sessions_by_port) + 1)


def test_port_run_is_unreachable_from_other_group(clients):
    gateway_ports, _ = clients.gateway(clients.enroll("hub", "--sessions", RUN_LENGTH)).open(0, RUN_LENGTH)
    other_group_ports, _ = clients.gateway(clients.enroll("hub", "--group", "other", "--sessions", RUN_LENGTH)).open(
        0, RUN_LENGTH
    )
    other_group_ports[0].write(
        other_group_ports[0].seal_message(other_group_ports[1])
        + other_group_ports[0].seal_message(gateway_ports[1], id=5)
    )
    assert other_group_ports[0].receive_notice() == (5, Notice.OFFLINE)
    assert_message_delivered(gateway_ports[0], gateway_ports[1])


def test_rights_and_size_are_checked_mid_burst(make_clients):
    clients = make_clients({"relay.workers": 1})
    gateway_ports, _ = clients.gateway(clients.enroll("hub", "--sessions", RUN_LENGTH)).open(0, RUN_LENGTH)
    sensors, _ = clients.gateway(clients.enroll("sensors", "--sessions", RUN_LENGTH, "--send-to", "hub")).open(
        0, RUN_LENGTH
    )
    sender = sensors[0]
    sender.write(
        sender.seal_message(sender.address, id=1)
        + sender.seal_message(gateway_ports[1], id=2)
        + sender.seal_message(sender, id=3)
    )
    assert [sender.receive_notice(), sender.receive_notice()] == [(1, Notice.NOT_ALLOWED), (3, Notice.NOT_ALLOWED)]
    assert gateway_ports[1].receive().id == 2

    sizes = [1, 3000, 1, 32769, 1]
    gateway_ports[0].write(
        b"".join(gateway_ports[0].seal_message(gateway_ports[2], bytes(size), id=size) for size in sizes)
    )
    assert gateway_ports[0].receive_notice() == (32769, Notice.TOO_LARGE)
    assert [gateway_ports[2].receive().id for _ in range(4)] == [1, 3000, 1, 1]
    gateway_ports[0].write(
        gateway_ports[0].seal_message(gateway_ports[2])
        + gateway_ports[0].seal_message(gateway_ports[2], id=9, kind=Kind.ACK)
    )
    assert gateway_ports[2].receive(Kind.ACK).id == 9


@pytest.mark.parametrize("foreign_kind", ["another gateway's port", "the control session"])
def test_burst_with_foreign_session_closes_gateway(make_clients, foreign_kind):
    clients = make_clients({"relay.workers": 1})
    control = clients.gateway(clients.enroll("hub", "--sessions", RUN_LENGTH), suite=Suite.CHACHA)
    gateway_ports, _ = control.open(0, RUN_LENGTH)
    other_ports, _ = clients.gateway(clients.enroll("far", "--sessions", RUN_LENGTH), suite=Suite.CHACHA).open(
        0, RUN_LENGTH
    )
    foreign_session = control if foreign_kind == "the control session" else other_ports[5]
    gateway_ports[0].write(
        gateway_ports[0].seal_message(other_ports[0], id=1) + foreign_session.seal_message(other_ports[0], id=2)
    )
    control.expect_close("unknown_session")
    assert other_ports[0].receive().id == 1
    assert_message_delivered(other_ports[1], other_ports[0])


def test_sparse_ports_use_little_more_memory_than_single_sessions(make_clients):
    clients = make_clients({"relay.workers": 1})
    control = clients.gateway(clients.enroll("hub", "--sessions", 2000))
    before = clients.relay.metric("throng_memory_used_bytes")
    for run in range(400):  # the second of two neighbours would start a run
        control.open(run * RUN_LENGTH, 1)
        control.open(run * RUN_LENGTH + 1, 1)
    assert clients.relay.metric("throng_memory_used_bytes") - before < 2 << 20  # 400 runs would take 5 MiB


def test_idle_worker_never_waits_to_batch(make_clients):
    clients = make_clients({"relay.workers": 1, "relay.batch_wait_us": 5000})
    gateway_ports, _ = clients.gateway(clients.enroll("hub", "--sessions", RUN_LENGTH)).open(0, RUN_LENGTH)
    for _ in range(20):
        assert_burst_delivered(gateway_ports, gateway_ports, 50, random.Random(2))
    assert clients.relay.metric("throng_batch_waits_total") == 0
