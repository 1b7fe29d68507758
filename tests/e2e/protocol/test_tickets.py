"""Tickets and resumption: the test peer against a relay, and `throng --state`."""

import contextlib
import copy
import os
import stat
from pathlib import Path

import pytest
from cryptography.exceptions import InvalidTag
from harness import FakeClock, wait_for
from peer import Refused, assert_message_delivered, expect_refusal
from peer_records import Kind
from peer_tickets import TICKETS, Resumption, get_ticket, make_resuming_peer
from programs import run

either_transport = pytest.mark.parametrize("udp", [False, True], ids=["tcp", "udp"])


def get_resumption_count(relay):
    return relay.metric("throng_resumptions_total")


@either_transport
def test_ticket_resumes_with_credential_rights_after_crash(clients, udp):
    alice = clients.enroll("alice", "--send-to", "bob")
    ticket = get_ticket(clients, alice)
    clients.relay.kill()
    clients.relay.start()
    bob, carol = clients.connect("bob"), clients.connect("carol")
    peer = make_resuming_peer(clients, alice, ticket, udp, features=TICKETS)
    session = peer.send_hello()
    assert peer.link.bytes_received <= peer.link.bytes_sent
    assert not peer.grant.ticket and peer.grant.key != ticket.key
    assert_message_delivered(session, bob)  # it also confirms the session
    session.send(carol, id=5)
    assert session.receive_notice() == (5, 3)
    assert get_resumption_count(clients.relay) == 1


def test_ticket_is_issued_only_on_request_and_replaced_on_rekey(clients):
    assert not clients.connect("bob").peer.grant.ticket
    ticket = get_ticket(clients, "alice")
    session = make_resuming_peer(clients, "alice", ticket, features=TICKETS).send_hello().confirm()
    offer = session.request_rekey(padding=bytes(64))
    assert offer.ticket and offer.ticket != ticket.ticket and offer.ticket_secret != ticket.ticket_secret


def test_gateway_resumes_with_ticket(clients):
    gateway = make_resuming_peer(clients, "alice", get_ticket(clients, "alice"), gateway=True).send_hello().confirm()
    (port,), _ = gateway.open(1, 1)
    assert_message_delivered(port, clients.connect("bob"))


@either_transport
def test_replayed_resumption_gets_new_key_and_leaves_session_intact(clients, udp):
    peer = make_resuming_peer(clients, "alice", get_ticket(clients, "alice"), udp)
    alice, bob = peer.send_hello().confirm(), clients.connect("bob")
    first_record = alice.seal_message(bob, b"once")
    alice.write(first_record)
    assert bob.receive().payload == b"once"
    replay_link = clients.link(udp)
    replay_link.write(peer.last_handshake.frame)
    response = replay_link.read()
    again = peer.last_handshake.finish(response)  # requires the ticket secret, which a replayer lacks
    assert again.key != peer.grant.key and response[16:32] != peer.last_response[16:32]
    replay_link.write(first_record)
    assert_message_delivered(alice, bob)
    assert_message_delivered(bob, alice)


def test_replayed_response_fails_authentication_for_other_request(clients):
    ticket = get_ticket(clients, "alice")
    peer = make_resuming_peer(clients, "alice", ticket)
    peer.send_hello()
    other = Resumption(ticket)
    other.sequence = peer.last_handshake.sequence
    with pytest.raises(InvalidTag):
        other.finish(peer.last_response)


def test_duplicate_resumption_requests_share_one_session(clients):
    peer = make_resuming_peer(clients, "alice", get_ticket(clients, "alice"), udp=True)
    peer.send_hello()
    peer.link.write(peer.last_handshake.frame)
    assert peer.link.read() == peer.last_response


def test_modified_ticket_or_secret_is_rejected(clients):
    ticket = get_ticket(clients, "alice")
    for field in ("ticket", "ticket_secret"):
        original = getattr(ticket, field)
        for changed in (
            original[:-1] + bytes([original[-1] ^ 1]),
            bytes([original[0] ^ 1]) + original[1:],
            original[:20],
            b"",
        ):
            forged = copy.copy(ticket)
            setattr(forged, field, changed)
            with expect_refusal("bad_ticket"):
                make_resuming_peer(clients, "alice", forged, udp=True).send_hello()


def test_resumption_cannot_rekey(clients):
    ticket = get_ticket(clients, "alice")
    alice, link = clients.connect("alice", "udp"), clients.link(udp=True)
    link.write(Resumption(ticket, renews=alice.key.id).frame)
    link.expect_reject("bad_ticket")


@pytest.mark.parametrize(
    ("commands", "reason"),
    [
        ([["revoke", "alice"]], "revoked"),
        ([["rotate", "authority"], ["retire", "authority"]], "unknown_authority"),
        ([["rotate", "relay-key"], ["retire", "relay-key"]], "bad_ticket"),
    ],
    ids=["revoked", "authority", "relay-key"],
)
def test_revocation_and_key_retirement_reject_resumption(clients, commands, reason):
    ticket = get_ticket(clients, "alice")
    for command in commands:
        make_resuming_peer(clients, "alice", ticket).send_hello().confirm().close()
        clients.relay.throngd(*command, *["--force"] * (command[0] == "retire"))
    with expect_refusal(reason):
        make_resuming_peer(clients, "alice", ticket).send_hello()


def restart_with_clock(relay, offset):
    faketime = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
    relay.kill()
    relay.start(prefix=["env", f"LD_PRELOAD={faketime}", f"FAKETIME={offset}"])


@pytest.mark.release_only
@pytest.mark.parametrize(("offset", "reason"), [("-1h", "not_yet_valid"), ("+2d", "expired")])
def test_ticket_enforces_credential_dates_and_long_refusal_needs_cookie(clients, offset, reason):
    profile = clients.enroll("a", "--group", "g", "--expires", "1d")
    ticket = get_ticket(clients, profile)
    restart_with_clock(clients.relay, offset)
    link, request = clients.link(udp=True), Resumption(ticket).frame
    link.write(request)
    response = link.read()
    assert len(response) <= len(request) and (response[0] == Kind.COOKIE or reason == "expired")
    with expect_refusal(reason):
        make_resuming_peer(clients, profile, ticket, udp=True).send_hello()


def test_ticket_key_rotation_invalidates_tickets_and_resumed_sessions(clients):
    relay, ticket = clients.relay, get_ticket(clients, "alice")
    keys = relay.dir / "ticket.keys"
    assert stat.S_IMODE(keys.stat().st_mode) == 0o600
    before = keys.read_text()
    by_ticket = make_resuming_peer(clients, "alice", ticket, port=1).send_hello().confirm()
    rekeyed = make_resuming_peer(clients, "alice", ticket, port=2).send_hello().confirm()
    rekeyed.renew()
    by_noise = clients.connect("bob")
    relay.throngd("rotate", "ticket-key")
    assert not by_ticket.expect_close("bad_ticket").final
    assert_message_delivered(rekeyed, by_noise)
    with expect_refusal("bad_ticket"):
        make_resuming_peer(clients, "alice", ticket).send_hello()
    assert before.split()[-1] not in keys.read_text()
    ticket = get_ticket(clients, "alice")
    make_resuming_peer(clients, "alice", ticket).send_hello().confirm()

    relay.stop()
    relay.throngd("rotate", "ticket-key")
    relay.start()
    with expect_refusal("bad_ticket"):
        make_resuming_peer(clients, "alice", ticket).send_hello()


def test_disabled_tickets_are_neither_issued_nor_accepted(clients):
    ticket = get_ticket(clients, "alice")
    clients.relay.reload({"keys.tickets": "off"})
    with expect_refusal("bad_ticket"):
        make_resuming_peer(clients, "alice", ticket).send_hello()
    grant = clients.connect("alice", features=TICKETS, padding=bytes(64)).peer.grant
    assert not grant.ticket and not grant.limits.features & TICKETS
    assert not (clients.relay.dir / "ticket.keys").exists()


def test_corrupt_ticket_key_file_is_replaced(clients):
    relay = clients.relay
    relay.stop()
    (relay.dir / "ticket.keys").write_bytes(os.urandom(100))
    relay.start().wait_for_log("ticket.keys")
    make_resuming_peer(clients, "alice", get_ticket(clients, "alice")).send_hello().confirm()


@pytest.mark.release_only
def test_expired_ticket_keys_are_erased_from_disk(clients):
    relay = clients.relay
    ticket = get_ticket(clients, "alice")
    for clock_offset, is_valid in (("+5d", True), ("+7d", False), ("+5d", False)):
        restart_with_clock(relay, clock_offset)
        if is_valid:
            make_resuming_peer(clients, "alice", ticket).send_hello().confirm()
            continue
        with expect_refusal("bad_ticket"):
            make_resuming_peer(clients, "alice", ticket).send_hello()


@either_transport
def test_state_file_enables_resumption_and_survives_rejected_ticket(relay, listen, tmp_path, udp):
    bob, state = listen(relay.enroll("bob")), tmp_path / "state"
    send = ["-p", relay.enroll("alice"), "--state", state, *["--udp"] * udp, "send", "bob"]
    for number, count in enumerate([0, 1, 2, 2, 3]):
        if number == 3:
            relay.throngd("rotate", "ticket-key")
        assert run("throng", *send, number).stderr == ""
        assert get_resumption_count(relay) == count
    assert bob.lines == list("01234")
    assert stat.S_IMODE(state.stat().st_mode) == 0o600


def test_state_file_is_profile_specific_and_never_overwrites_other_files(relay, listen, tmp_path):
    bob, state = listen(relay.enroll("bob"), "--json"), tmp_path / "state"
    alice, carol = relay.enroll("alice"), relay.enroll("carol")
    for profile in (alice, carol):
        run("throng", "-p", profile, "--state", state, "send", "bob", "hi")
    assert '"carol"' in bob.lines[1] and get_resumption_count(relay) == 0

    state.write_bytes(b"\xef\xbb\xbf" + state.read_bytes().replace(b"\n", b"\r\n"))
    run("throng", "-p", carol, "--state", state, "send", "bob", "hi")
    assert get_resumption_count(relay) == 1
    state.write_bytes(state.read_bytes().rstrip()[:-2] + b"zz")
    run("throng", "-p", carol, "--state", state, "send", "bob", "hi")

    original = alice.read_text()
    assert "not a state file" in run("throng", "-p", alice, "--state", alice, "send", "bob", "hi", code=1).stderr
    assert alice.read_text() == original
    unwritable_path = tmp_path / "missing/state"
    assert "cannot write" in run("throng", "-p", alice, "--state", unwritable_path, "send", "bob", "hi", code=1).stderr


def test_client_resumes_automatically_on_reconnect(relay, listen, tmp_path):
    bob = listen(relay.enroll("bob"), options=["--state", tmp_path / "state"])
    relay.kill()
    relay.start()
    bob.wait_for_stderr("listening as ", 2)
    assert get_resumption_count(relay) == 1


def can_resume_at(node, ticket):
    with contextlib.suppress(Refused):
        make_resuming_peer(node, "alice", ticket).send_hello().confirm().close()
        return True
    return False


@pytest.mark.threads
def test_nodes_share_tickets_and_follow_rotation(cluster):
    cluster.add_nats()
    nodes = cluster.add_nodes(3)
    tickets = [get_ticket(node, "alice") for node in nodes]
    wait_for(lambda: all(can_resume_at(node, ticket) for node in nodes for ticket in tickets))
    files = [node.relay.dir / "ticket.keys" for node in nodes]
    wait_for(lambda: len({file.read_text() for file in files}) == 1)
    old = files[0].read_text()

    nodes[2].relay.stop()
    nodes[1].relay.throngd("rotate", "ticket-key")
    fresh = get_ticket(nodes[1], "alice")
    nodes[2].relay.start()
    wait_for(lambda: all(can_resume_at(node, fresh) for node in nodes))
    assert not any(can_resume_at(node, ticket) for node in nodes for ticket in tickets)
    wait_for(lambda: len({file.read_text() for file in files} - {old}) == 1 and files[2].read_text() != old)


@pytest.mark.slow
@either_transport
def test_ticket_from_previous_release_resumes_after_upgrade(make_relay, released, tmp_path, udp):
    relay = make_relay(build=released)
    put = ["-p", relay.enroll("alice"), "--state", tmp_path / "state", *["--udp"] * udp, "put", "key", "value"]
    run("throng", *put)
    relay.program = make_relay(start=False).program
    relay.restart()
    run("throng", *put)
    assert get_resumption_count(relay) == 1


def read_chain_ids(relay):
    """Returns the ids of the chains in ticket.keys. The first one seals."""
    lines = (relay.dir / "ticket.keys").read_text().splitlines()
    return [bytes.fromhex(line.split()[-1][:8]) for line in lines if line.startswith("chain")]


@pytest.mark.release_only
def test_copy_of_ticket_keys_does_not_open_later_tickets(make_clients, tmp_path):
    clock = FakeClock(tmp_path / "clock")
    clients = make_clients(env=clock.environment)
    relay, outstanding = clients.relay, get_ticket(clients, "alice")
    copied_keys, copied_ids = (relay.dir / "ticket.keys").read_text(), set(read_chain_ids(relay))
    session = make_resuming_peer(clients, "alice", outstanding, port=1).send_hello().confirm()
    clock.set_offset(2 * 86400)
    wait_for(lambda: read_chain_ids(relay)[0] not in copied_ids)
    assert can_resume_at(clients, outstanding)
    clock.set_offset(8 * 86400)
    wait_for(lambda: not copied_ids & set(read_chain_ids(relay)))
    assert_message_delivered(session, session)
    clock.set_offset(2 * 86400)
    wait_for(lambda: len(read_chain_ids(relay)) == 1)
    later = get_ticket(clients, "alice")
    assert can_resume_at(clients, later)
    relay.kill()
    (relay.dir / "ticket.keys").write_text(copied_keys)
    relay.start(env=clock.environment)
    assert not can_resume_at(clients, later) and can_resume_at(clients, outstanding)


@pytest.mark.release_only
def test_nodes_agree_on_daily_ticket_key_and_stopped_node_catches_up(cluster, tmp_path):
    clock = FakeClock(tmp_path / "clock")
    cluster.add_nats()
    nodes = [cluster.add_node(start=False) for _ in range(3)]
    for node in nodes:
        node.relay.start(env=clock.environment)
    tickets = [get_ticket(node, "alice") for node in nodes]
    wait_for(lambda: all(can_resume_at(node, ticket) for node in nodes for ticket in tickets))
    nodes[2].relay.stop()
    clock.set_offset(2 * 86400)
    later = [get_ticket(node, "alice") for node in nodes[:2]]
    assert not {each.ticket[:4] for each in tickets} & {each.ticket[:4] for each in later}
    nodes[2].relay.start(env=clock.environment)
    wait_for(lambda: all(can_resume_at(node, ticket) for node in nodes for ticket in tickets + later))
    wait_for(lambda: len({tuple(read_chain_ids(node.relay)) for node in nodes}) == 1)
