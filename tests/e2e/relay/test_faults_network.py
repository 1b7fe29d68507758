"""Packet loss, address changes and replays. inprocess/simulation_test.c has the cases that need a clock."""

import json
import os
import random
import shutil
import subprocess

import pytest
from peer import Handshake, assert_message_delivered
from peer_records import FROM_RELAY, Kind, build_unsealed_frame


class Namespace:
    """A network namespace with only a loopback interface. Programs enter it through `prefix`."""

    def __init__(self, spawn):
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        self.spawn, self.nft, ip = spawn, shutil.which("nft", path=path), shutil.which("ip", path=path)
        unshare = [shutil.which("unshare"), "--user", "--map-root-user", "--net"]
        if not (self.nft and ip) or subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
            pytest.skip("needs nft, ip, and a machine that allows network namespaces")
        namespace_process = spawn(*unshare, "sh", "-c", f"{ip} link set lo up && echo up >&2 && exec sleep 600")
        namespace_process.wait_for_stderr("up")
        self.prefix = ["nsenter", f"--target={namespace_process.pid}", "--user", "--net", "--preserve-credentials"]

    def filter(self, rule=""):
        rules = (
            f"flush ruleset\ntable inet test {{\nchain input {{\ntype filter hook input priority 0\n{rule}\n}}\n}}\n"
        )
        result = subprocess.run([*self.prefix, self.nft, "-f", "-"], input=rules, text=True, capture_output=True)
        if any(cause in result.stderr for cause in ("not supported", "not permitted", "No such file")):
            pytest.skip(f"this kernel gives a namespace no nftables: {result.stderr}")
        assert result.returncode == 0, result.stderr

    def send(self, profile, *arguments, options=(), code=0):
        return self.spawn("throng", "-p", profile, *options, "send", *arguments, prefix=self.prefix).wait(code)


@pytest.fixture
def namespace(spawn):
    return Namespace(spawn)


def list_online_ports(relay):
    return sorted(row["port"] for row in json.loads(relay.throngd("sessions", "--json").stdout))


def test_both_ends_detect_network_outage_and_client_reconnects(make_relay, listen, namespace):
    relay = make_relay({"relay.keepalive": "500ms"}, start=False).start(prefix=namespace.prefix)
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    listeners = [
        listen(bob, "--port", port, options=options, prefix=namespace.prefix)
        for port, options in enumerate([[], ["--udp"]])
    ]
    namespace.filter("drop")
    for listener in listeners:
        listener.wait_for_stderr("the relay does not answer")
    relay.wait_for(lambda: list_online_ports(relay) == [], "the addresses to be freed")
    namespace.filter()
    for port, listener in enumerate(listeners):
        namespace.send(alice, f"bob:{port}", "back", "--retry", "--timeout", "30s")
        assert listener.lines == ["back"]


@pytest.mark.threads
def test_half_open_connection_does_not_close_its_replacement(clients):
    alice, old = clients.connect("alice"), clients.connect("bob")
    old.write(old.seal_message(alice, b"never finished")[:20])
    alice.send(old, b"never read")
    alice.sync()
    new = clients.connect("bob")
    assert_message_delivered(alice, new)
    clients.relay.wait_for_metric("throng_connections", 2)
    assert_message_delivered(alice, new)
    assert_message_delivered(new, alice)


@pytest.mark.threads
def test_udp_session_migrates_only_on_newest_record(clients):
    alice, bob = clients.connect("alice", "udp"), clients.connect("bob")
    first, second, third = alice.peer.link, clients.link(True, "127.0.0.2"), clients.link(True, "127.0.0.3")
    replayed, delayed = alice.seal_message(bob, b"once"), alice.seal_message(bob, b"delayed")
    alice.write(replayed)
    assert bob.receive().payload == b"once"

    second.suite, alice.peer.link, alice.peer.responds_to_pings = first.suite, second, False
    assert_message_delivered(alice, bob)
    token = alice.expect("ping")
    bob.send(alice, bytes(1000))
    clients.relay.wait_for_metric("throng_messages_relayed_total", 3)
    assert second.drain() == [] and second.bytes_received <= second.bytes_sent
    alice.control(pong=token)
    assert alice.receive().payload == bytes(1000)

    third.write(replayed)
    third.write(delayed)
    assert bob.receive().payload == b"delayed"
    assert_message_delivered(bob, alice)
    assert first.drain() == third.drain() == []
    assert clients.relay.metric("throng_address_changes_total") == 1


def test_largest_handshake_fits_1100_byte_datagrams(make_relay, listen, namespace):
    relay = make_relay({"relay.max_datagram": 1100}, start=False).start(prefix=namespace.prefix)
    namespace.filter("udp length > 1108 drop")  # with UDP's own 8 bytes
    name, group = "n" * 63, "g" * 63
    allowed = [word for peer in [name, *range(63)] for word in ("--send-to", peer)]
    profile = relay.enroll(name, "--group", group, "--sessions", "1000000", *allowed)
    listener = listen(profile, "--port", 2**32 - 1, options=["--udp", "--suite", "scheme-s"], prefix=namespace.prefix)
    namespace.send(profile, f"{name}:{2**32 - 1}", "x" * 1000, options=["--udp"])
    for options in ([], ["--udp"]):
        assert "use TCP" in namespace.send(profile, f"{name}:{2**32 - 1}", "y" * 1100, options=options, code=1).stderr
    assert listener.lines == ["x" * 1000]


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
def test_udp_responses_use_request_destination_as_source(make_relay, listen, namespace, wildcard):
    if ":" in wildcard and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    relay = make_relay(start=False)
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    relay.start("--set", f"relay.listen={wildcard}:{relay.port}", prefix=namespace.prefix)
    # throng connects its UDP socket, so the kernel drops what comes from any other address.
    listener = listen(bob, options=["--udp", "--relay", f"127.0.0.2:{relay.port}"], prefix=namespace.prefix)
    namespace.send(alice, "bob", "hello", options=["--udp", "--relay", f"127.0.0.3:{relay.port}"])
    assert listener.lines == ["hello"]


@pytest.mark.parametrize("cookie_backlog", [0, 32])
def test_unauthenticated_packets_cause_no_amplification_or_memory_growth(make_clients, cookie_backlog):
    clients = make_clients({"limits.cookie_backlog": cookie_backlog, "limits.handshake_timeout": "1m"})
    relay, rng = clients.relay, random.Random(8)
    alice, bob, mallory = clients.connect("alice", "udp"), clients.connect("bob"), clients.profile("mallory")
    hello = Handshake(mallory, pad=True).frame
    packets = [
        hello,
        Handshake(mallory).frame,
        Handshake(mallory, pad=True, version=2).frame,
        Handshake(mallory.copy_with(credential=b""), pad=True).frame,
        Handshake(mallory.copy_with(credential=b"")).frame,
        *[hello[:size] for size in (1, 15, 16, 17, 128)],
        *[build_unsealed_frame(kind, bytes(size)) for kind in range(6) for size in (0, 1, 16, 400)],
        *[
            build_unsealed_frame(kind, bytes(size), session=alice.key.id)
            for kind in (16, 19, 128)
            for size in (0, 16, 64)
        ],
        build_unsealed_frame(Kind.REJECT, b"\x14", sequence=FROM_RELAY),
    ]
    received, memory, response_count = relay.metric("throng_received_bytes_total"), [], 0
    for _ in range(12):
        links = [clients.link(udp=True, source=f"127.0.1.{1 + number}") for number in range(len(packets) + 10)]
        random_packets = [rng.randbytes(rng.randrange(1, 1200)) for _ in range(10)]
        for link, packet in zip(links, packets + random_packets, strict=True):
            link.write(packet)
            received += len(packet)
        relay.wait_for_metric("throng_received_bytes_total", received)
        relay.wait_for_metric("throng_handshakes_waiting", 0)
        memory.append(relay.metric("throng_memory_used_bytes"))
        for link in links:
            response_count += len(link.drain())
            assert link.bytes_received <= link.bytes_sent
            link.socket.close()
    assert response_count > 100 and max(memory[1:]) <= memory[0]
    assert relay.metric("throng_pending_sessions") <= 1
    assert_message_delivered(alice, bob)
    assert_message_delivered(clients.connect("carol", "udp"), alice)


@pytest.mark.threads
@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_replayed_hello_does_not_affect_live_session(clients, transport):
    alice, bob = clients.connect(clients.enroll("alice", "--sessions", 1), transport), clients.connect("bob")
    assert_message_delivered(alice, bob)
    for link in [clients.link(), *[clients.link(udp=True), alice.peer.link] * (transport == "udp")]:
        link.write(alice.peer.last_handshake.frame)
        assert link.read()[0] == Kind.WELCOME
        assert_message_delivered(bob, alice)
        assert_message_delivered(alice, bob)
    clients.relay.reload({"limits.handshake_timeout": "100ms"})
    clients.relay.wait_for_metric("throng_pending_sessions", 0)
    assert_message_delivered(bob, alice)
    assert clients.relay.metric("throng_sessions_ended_total") == 0
