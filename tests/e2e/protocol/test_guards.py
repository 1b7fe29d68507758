"""Guards against well-formed but abusive protocol use by a client or a relay."""

import configparser
import contextlib
import signal
import socket

import pytest
from harness import DEFAULT_TIMEOUT, wait_for
from peer import COOKIE_BYTES, Handshake, Peer, Session, assert_message_delivered, noise, wire
from peer_records import FROM_RELAY, HEADER, Header, Key, Kind, Notice, Suite, build_unsealed_frame, hash_name


@contextlib.contextmanager
def pause_relay(relay):
    """Suspends the relay, so that it reads everything sent inside the block in one loop iteration."""
    relay.process.freeze()
    yield
    relay.process.signal(signal.SIGCONT)


@pytest.mark.parametrize("udp", [True, False])
def test_welcome_received_at_other_address_does_not_validate_source(clients, udp):
    bob, alice = clients.connect("bob"), clients.peer("alice", udp=True, source="127.0.0.2")
    hello, other_link = Handshake(alice.profile, pad=True, suite=Suite.SCHEME2), clients.link(udp)
    alice.link.write(hello.frame)
    alice.link.read()
    other_link.write(hello.frame)
    alice.link.suite = Suite.SCHEME2
    session = Session(alice, hello.finish(other_link.read()), Suite.SCHEME2)
    session.control(confirm={})
    clients.relay.wait_for_metric("throng_sessions", 1, transport="udp")
    for number in range(20):
        bob.send(session, bytes(1000), id=number)
    bob.sync().sync()
    frames = alice.link.drain()
    assert alice.link.bytes_received <= alice.link.bytes_sent

    # A client that owns the source address responds to the challenge and loses no message.
    alice.link.read_buffer += b"".join(frames)
    session.expect("ready")
    assert [session.receive().id for _ in range(20)] == list(range(20))


@pytest.mark.parametrize("owns_the_session", [False, True])
def test_replayed_hello_gets_one_welcome_per_tcp_link(clients, owns_the_session):
    hello, first = Handshake(clients.profile("alice")), clients.link()
    first.write(hello.frame)
    grant = hello.finish(first.read())
    link = first if owns_the_session else clients.link()
    hello.renews = grant.session if owns_the_session else 0
    link.write(hello.frame * 20)
    kinds = []
    with pytest.raises(EOFError):
        while True:
            kinds.append(link.read()[0])
    assert kinds.count(Kind.WELCOME) == 1


def test_unread_responses_do_not_exhaust_memory(make_clients):
    clients = make_clients({"relay.max_memory": "32M", "limits.queue": "64M"})
    alice, bob, non_reader = (clients.connect(name, suite=Suite.CHACHA) for name in ("alice", "bob", "deaf"))
    filler = clients.connect("filler", suite=Suite.CHACHA)
    while not filler.queues[Kind.NOTICE]:
        for _ in range(32):
            filler.send(non_reader, bytes(32768))
        filler.sync()

    # 2 MB of responses would exhaust the memory budget. The relay may stop reading at any point.
    request_socket = non_reader.peer.link.socket
    request_socket.setblocking(False)
    unsent = memoryview(
        b"".join(non_reader.seal_control(whois={"hash": int.from_bytes(bob.address[:8])}) for _ in range(60000))
    )
    received = None
    while received != (received := clients.relay.metric("throng_received_bytes_total")):
        with contextlib.suppress(BlockingIOError):
            unsent = unsent[request_socket.send(unsent) :]
    assert clients.relay.metric("throng_sessions", transport="tcp") == 4
    assert clients.relay.metric("throng_memory_used_bytes") < 31 << 20
    assert_message_delivered(alice, bob, bytes(32768))
    non_reader.peer.link.socket.close()


def fill_memory_budget(make_clients, workers, blocks=1 << 17):
    """Returns a session that has exhausted its key and never rekeys, and the gateway sessions that flooded it."""
    limits = {"relay.max_memory": "32M", "limits.queue": "64M", "keys.block_limit": blocks}
    clients = make_clients({"relay.workers": workers, **limits})
    blocked_receiver = clients.connect("stuck", suite=Suite.CHACHA)
    gateway_ports, _ = clients.gateway(clients.enroll("hub", "--sessions", 32), suite=Suite.CHACHA).open(0, 32)
    for number in range(blocks // 2048 - 1):  # up to the key's block limit
        assert_message_delivered(gateway_ports[number % 32], blocked_receiver, bytes(32768))
    for filler in gateway_ports:
        for _ in range(24):
            filler.send(blocked_receiver, bytes(32768))
        filler.sync()
    # Buffers freed during the flood add capacity, so the last filler is not always rejected.
    wait_for(
        lambda: gateway_ports[0].sync() and any(filler.queues[Kind.NOTICE] for filler in gateway_ports), "a notice"
    )
    assert next(filler for filler in gateway_ports if filler.queues[Kind.NOTICE]).receive_notice()[1] == Notice.BUSY
    return blocked_receiver, gateway_ports


@pytest.mark.threads
def test_cross_worker_messages_leave_memory_to_read_sender(make_clients):
    _, gateway_ports = fill_memory_budget(make_clients, workers=2)
    assert_message_delivered(gateway_ports[0], gateway_ports[1], bytes(32768))


@pytest.mark.slow
def test_responses_blocked_on_rekey_do_not_exhaust_memory(make_clients):
    blocked_receiver, gateway_ports = fill_memory_budget(make_clients, workers=1, blocks=1 << 19)
    with contextlib.suppress(ConnectionError):
        blocked_receiver.write(b"".join(blocked_receiver.seal_control(ping=1) for _ in range(150000)))
    blocked_receiver.expect_close("memory_full")
    assert_message_delivered(gateway_ports[0], gateway_ports[1], bytes(32768))


def test_gateway_cannot_exceed_quota_by_replacing_own_sessions(make_clients):
    clients = make_clients({"relay.workers": 1})
    gateway_ports = clients.enroll("hub", "--sessions", 128)
    gateways = [clients.gateway(gateway_ports, suite=Suite.CHACHA) for _ in range(8)]
    with pause_relay(clients.relay):
        for control in gateways:
            control.write(b"".join(control.seal_control(open={"first_port": 0, "count": 128}) for _ in range(32)))
    control, granted, live_count, max_live_count = gateways[0], 0, 0, 0
    while granted < 32 * 128:
        frame = control.peer.link.read()
        if frame[0] == Kind.GATEWAY:
            count = len(wire.Control.FromString(control.key.open(frame, in_order=True)).grants.grants)
            granted, live_count = granted + count, live_count + count
        else:
            live_count -= 1  # the close of a session that was replaced
        max_live_count = max(max_live_count, live_count)
    assert max_live_count < 1500


def test_due_rekeys_do_not_starve_new_clients(make_clients):
    clients = make_clients({"relay.workers": 1, "keys.block_limit": 4096})
    link, profile = clients.link(udp=True), clients.enroll("alice", "--sessions", 20)
    sessions = [Peer(link, profile, port=port).send_hello().confirm() for port in range(12)]
    for session in sessions:
        for _ in range(17):  # a quarter of the block limit, in records that get no response
            session.write(session.key.seal(Kind.GATEWAY - 1, bytes(1000)))
        session.sync()
    hellos = [Handshake(profile, pad=True, renews=session.key.id) for session in sessions]
    hellos.insert(0, Handshake(profile, pad=True, port=99))
    with pause_relay(clients.relay):
        for hello in hellos:
            link.write(hello.frame)
    order = [Header.parse(link.read()).session for _ in hellos]
    assert order.index(0) < 4


def test_whois_treats_name_in_other_group_as_unknown(cluster):
    cluster.add_nats()
    node, _ = cluster.add_nodes(2)
    alice = node.connect("alice")
    node.connect(node.enroll("bob", "--group", "other"))
    for count, name in enumerate(["nobody", "bob"], 1):
        assert alice.whois(hash_name(name, "other")) == ""
        # Skipping the search would respond sooner, and so reveal that the name is online.
        assert node.relay.metric("throng_backplane_searches_total") == count


def test_client_rejects_port_it_did_not_request(make_relay, spawn):
    """A tunnel's prologue contains the port, so a substituted port would route tunnels to the wrong service."""
    relay = make_relay(start=False)
    key = configparser.ConfigParser()
    key.read(relay.dir / "relay.key")
    responder = noise.NoiseConnection.from_name(b"Noise_IK_25519_ChaChaPoly_SHA256")
    responder.set_as_responder()
    responder.set_prologue(b"throng/1")
    responder.set_keypair_from_private_bytes(noise.Keypair.STATIC, bytes.fromhex(key["key"]["secret"]))
    responder.start_handshake()
    limits = {"keepalive_ms": 20000, "block_limit": 1 << 20, "max_datagram": 1200, "max_queue": 1 << 20}
    grant = wire.Grant(session=1, key=bytes(32), suite=Suite.CHACHA, limits=limits)
    with socket.create_server(("127.0.0.1", relay.port)) as server:
        server.settimeout(DEFAULT_TIMEOUT)
        client = spawn("throng", "-p", relay.enroll("alice"), "listen", "--port", 22)
        with server.accept()[0] as link, link.makefile("rb") as reader:
            header = Header.parse(reader.read(HEADER.size))
            responder.read_message(reader.read(header.length)[COOKIE_BYTES:])
            welcome = bytes(responder.write_message(wire.Welcome(grant=grant).SerializeToString()))
            link.sendall(build_unsealed_frame(Kind.WELCOME, welcome, sequence=header.sequence | FROM_RELAY))
            ready = wire.Control(ready={"port": 80}).SerializeToString()
            link.sendall(Key(grant, Suite.CHACHA).seal(Kind.CONTROL, ready, sequence=FROM_RELAY))
            client.wait_for(lambda: client.stderr, "the client's error message")
    assert "listening as" not in client.stderr and "violated the protocol" in client.stderr
