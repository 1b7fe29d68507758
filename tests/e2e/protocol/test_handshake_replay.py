"""Recorded handshakes that are sent again do not use up the capacity that their client needs."""

import pytest
from peer import Handshake, assert_message_delivered
from peer_records import Kind
from peer_tickets import Resumption, get_ticket, make_resuming_peer

NAME_CAP = 64  # the default of limits.pending_per_name
NO_TIMEOUT = {"limits.handshake_timeout": "1m"}
pytestmark = pytest.mark.threads


def record_hello(peer):
    """Runs one session of `peer`, and returns its HELLO."""
    peer.send_hello().confirm().close()
    return peer.last_handshake.frame


def replay_hellos(clients, frames, udp=True):
    link = clients.link(udp=True)
    for frame in frames:
        link = link if udp else clients.link()
        link.write(frame)
        assert link.read()[0] in (Kind.WELCOME, Kind.COOKIE)


def assert_client_connects(clients, ticket):
    for udp in (True, False):
        for peer in (make_resuming_peer(clients, "meter", ticket, udp), clients.peer("meter", udp)):
            session = peer.send_hello().confirm()
            assert_message_delivered(session, session)
            session.close()


@pytest.mark.parametrize("udp", [True, False], ids=["udp", "tcp"])
@pytest.mark.parametrize("resumed", [True, False], ids=["resumption", "full"])
def test_client_connects_while_its_recorded_handshakes_are_replayed(make_clients, resumed, udp):
    clients = make_clients(NO_TIMEOUT)
    ticket = get_ticket(clients, "meter")
    peers = [
        make_resuming_peer(clients, "meter", ticket, True) if resumed else clients.peer("meter", True)
        for _ in range(70)
    ]
    replay_hellos(clients, [record_hello(peer) for peer in peers], udp)
    assert clients.relay.metric("throng_pending_sessions") == NAME_CAP
    assert_client_connects(clients, ticket)


def test_unknown_recorded_hellos_count_as_fresh_once_and_stay_capped(make_clients):
    clients = make_clients(NO_TIMEOUT)
    ticket = get_ticket(clients, "meter")
    frames = [Resumption(ticket).frame for _ in range(300)]
    frames += [Handshake(clients.profile("meter"), pad=True).frame for _ in range(20)]
    for _ in range(2):
        replay_hellos(clients, frames)
        assert clients.relay.metric("throng_pending_sessions") == NAME_CAP
    assert_client_connects(clients, ticket)


def test_hello_that_timed_out_counts_as_replay(make_clients):
    clients = make_clients({**NO_TIMEOUT, "limits.pending_per_name": 4})
    ticket = get_ticket(clients, "meter")
    frames = [Resumption(ticket).frame for _ in range(4)]
    clients.relay.reload({"limits.handshake_timeout": "100ms"})
    replay_hellos(clients, frames)
    clients.relay.wait_for_metric("throng_pending_sessions", 0)
    clients.relay.reload(NO_TIMEOUT)
    replay_hellos(clients, frames)
    assert_client_connects(clients, ticket)


@pytest.mark.parametrize("cap", ["pending", "pending_per_source"])
def test_replays_of_many_names_get_half_of_shared_caps(make_clients, cap):
    clients = make_clients({**NO_TIMEOUT, f"limits.{cap}": 16})
    ticket = get_ticket(clients, "meter")
    replay_hellos(clients, [record_hello(clients.peer(f"meter-{index % 4}", True)) for index in range(20)])
    assert clients.relay.metric("throng_pending_sessions") == 8
    assert_client_connects(clients, ticket)
