"""throng expose, forward and pipe, against a real relay and real programs."""

import contextlib
import fcntl
import hashlib
import json
import os
import random
import re
import resource
import shlex
import shutil
import socket
import struct
import subprocess
import tempfile
import termios
import time
from pathlib import Path

import pytest
from harness import DEFAULT_TIMEOUT, reserve_port, wait_for
from link_emulator import Link
from middleboxes import TcpProxy, TcpServer, abort, connect, echo, is_listening, read_all, read_exactly, start_thread
from programs import ROOT, build_command, run
from shims import RESOLVER, make_preload_environment

MEGABYTE = 1 << 20
SSHD = ROOT / "build" / "sshd" / "usr" / "sbin" / "sshd"  # ./run unpacks it there, so that no service is installed


def make_random_bytes(length):
    return random.Random(length).randbytes(length)


def require_tool(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"{name} is not installed")


class Tunnel:
    """web exposes a target at its port 80, and alice forwards to it."""

    def __init__(self, relay, spawn):
        self.relay, self.spawn = relay, spawn
        self.web, self.alice = relay.enroll("web"), relay.enroll("alice")

    def expose(self, target, *options):
        self.exposer = self.spawn("throng", "-p", self.web, *options, "expose", 80, target, "--allow", "Alice")
        self.exposer.wait_for_stderr("exposing ")
        return self

    def forward(self, *options):
        self.forwarder = self.spawn("throng", "-p", self.alice, *options, "forward", "127.0.0.1:0", "web:80")
        self.address = self.forwarder.wait_for(lambda: re.search(r"forwarding (\S+)", self.forwarder.stderr))[1]
        return self

    def pipe(self, profile=None, to="web:80", **options):
        return run("throng", "-p", profile or self.alice, "pipe", to, **options)


@pytest.fixture
def tunnel(relay, spawn):
    return Tunnel(relay, spawn)


def send_and_read_all(address, data):
    def write():
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)

    with connect(address) as connection:
        start_thread(write)
        return read_all(connection)


def fill_send_buffers(connection):
    """Writes to `connection`, whose peer is not reading, until send blocks. Returns the byte count written."""
    written = 0
    connection.settimeout(0.5)
    with contextlib.suppress(TimeoutError):
        while written < 200 * MEGABYTE:
            written += connection.send(bytes(MEGABYTE))
    connection.settimeout(DEFAULT_TIMEOUT)
    return written


def test_response_after_half_close_is_complete(tunnel):
    data = make_random_bytes(10 * MEGABYTE)
    with TcpServer(lambda connection: connection.sendall(read_all(connection)[::-1])) as service:
        tunnel.expose(service.address).forward()
        assert send_and_read_all(tunnel.address, data) == data[::-1]
        assert tunnel.pipe(input=data, text=False).stdout == data[::-1]


@pytest.mark.parametrize("victim", ["client", "target", "forwarder", "exposer", "relay"])
def test_abort_at_any_hop_resets_connection(tunnel, victim):
    with TcpServer() as service:
        tunnel.expose(service.address).forward()
        with connect(tunnel.address) as client, service.accept() as target:
            client.sendall(b"a")
            assert target.recv(1) == b"a"
            ends = {"client": client, "target": target}
            if victim in ends:
                abort(ends.pop(victim))
            else:
                getattr(tunnel, victim).kill()
            for end in ends.values():
                with pytest.raises(ConnectionResetError):
                    end.recv(1)


def read_until_reset(connection, pause=0.0):
    received = bytearray()
    with pytest.raises(ConnectionResetError):
        while chunk := connection.recv(16384):
            received += chunk
            time.sleep(pause)
    return bytes(received)


def test_response_arrives_when_service_closes_with_unread_input(tunnel):
    def send_response(connection):
        connection.recv(64)
        connection.sendall(b"the answer")

    with TcpServer(send_response) as service:
        tunnel.expose(service.address).forward()
        for _ in range(50):
            with connect(tunnel.address) as client:
                client.sendall(bytes(2000))
                assert read_until_reset(client) == b"the answer"
        for _ in range(5):
            assert tunnel.pipe(input="x" * 2000, code=1).stdout == "the answer"


def test_data_sent_just_before_reset_is_delivered(tunnel):
    with TcpServer() as service:
        tunnel.expose(service.address).forward()
        for _ in range(20):
            with connect(tunnel.address) as client:
                target = service.accept()
                target.sendall(b"go away")
                abort(target)
                assert read_until_reset(client) == b"go away"


def get_unsent_bytes(connection):
    return struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0]


@pytest.mark.parametrize("writer", ["target", "client"])
def test_data_buffered_before_reset_reaches_slow_reader(tunnel, writer):
    with TcpServer() as service:
        tunnel.expose(service.address).forward()
        with connect(tunnel.address) as client, service.accept() as target:
            source, sink = (target, client) if writer == "target" else (client, target)
            accepted_bytes = fill_send_buffers(source) - get_unsent_bytes(source)  # Every buffer on the way is full.
            abort(source)
            assert len(read_until_reset(sink, pause=0.0002)) >= accepted_bytes


def test_client_exhausting_exposer_descriptors_does_not_block_others(tunnel, spawn):
    with TcpServer(echo) as service, contextlib.ExitStack() as sockets:
        arguments = ["expose", 80, service.address, "--allow", "alice", "--allow", "bob"]
        exposer = spawn("throng", "-p", tunnel.web, *arguments, prefix=["prlimit", "--nofile=64"])
        exposer.wait_for_stderr("exposing ")
        tunnel.forward()
        for _ in range(100):
            with contextlib.suppress(ConnectionError):
                client = sockets.enter_context(connect(tunnel.address))
                client.sendall(b"a")
                client.recv(1)
        assert tunnel.pipe(tunnel.relay.enroll("bob"), input="room for me").stdout == "room for me"
        exposer.wait_for_stderr("alice lost a stream to bob")


def test_invalid_tunnel_packets_do_not_consume_receivers_rate_limit(make_clients, spawn, listen):
    clients = make_clients({"limits.message_rate": 20})
    relay = clients.relay
    victim = relay.enroll("victim")
    listen(victim)
    bob = listen(relay.enroll("bob"))
    junk_senders = [clients.connect(f"stranger{number}") for number in range(5)]
    sender = spawn("throng", "-p", victim, "send", "bob", stdin=subprocess.PIPE, bufsize=0)
    with sender.popen.stdin as lines:
        lines.write(b"before\n")
        bob.wait_for_lines(1)
        for number, junk_sender in enumerate(junk_senders):
            for packet in range(15):
                junk = struct.pack(">BBHIQ", 1 if packet % 2 else 16, 1, 0, 1 + 100 * number + packet, 0)
                junk_sender.send(junk_sender.address_of("victim"), junk, flags=0x02)
        for junk_sender in junk_senders:
            assert all(junk_sender.receive().payload[0] == 3 for _ in range(15))  # an Abort for each
        lines.write(b"after\n" * 10)
    sender.wait()
    assert relay.metric("throng_messages_refused_total", reason="rate_limited") == 0


@pytest.mark.slow
def test_pipe_works_over_a_round_trip_of_three_seconds(tunnel):
    with TcpServer(echo) as service, Link(tunnel.relay.address, round_trip=3) as delayed_link:
        tunnel.expose(service.address)
        assert (
            run("throng", "-p", tunnel.alice, "--relay", delayed_link.address, "pipe", "web:80", input="hi").stdout
            == "hi"
        )


def test_stalled_stream_blocks_no_other_on_high_latency_link(tunnel, listen):
    with TcpServer() as service, TcpProxy(tunnel.relay.address, delay=0.05) as delayed_link:
        tunnel.expose(service.address).forward("--relay", delayed_link.address)
        with connect(tunnel.address) as stalled, service.accept() as stalled_target:
            written = fill_send_buffers(stalled)
            assert written < 40 * MEGABYTE
            data = make_random_bytes(5 * MEGABYTE)
            start_thread(lambda: echo_and_close(service.accept()))
            assert send_and_read_all(tunnel.address, data) == data
            listen(tunnel.web)
            run("throng", "-p", tunnel.alice, "send", "web", "a small message")
            stalled.shutdown(socket.SHUT_WR)
            assert read_all(stalled_target) == bytes(written)


def echo_and_close(connection):
    with connection:
        echo(connection)


def test_slow_client_applies_backpressure_to_target(tunnel):
    with TcpServer() as service:
        tunnel.expose(service.address).forward()
        with connect(tunnel.address) as client:
            with service.accept() as target:
                written = fill_send_buffers(target)
            assert written < 40 * MEGABYTE
            assert read_all(client) == bytes(written)


def test_thousand_concurrent_streams_do_not_mix_data(tunnel):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with TcpServer() as service, contextlib.ExitStack() as sockets:
        tunnel.expose(service.address).forward()
        clients = [sockets.enter_context(connect(tunnel.address)) for _ in range(1000)]
        for number, client in enumerate(clients):
            client.sendall(make_random_bytes(5000 + number)[:5000])
        for target in [sockets.enter_context(service.accept()) for _ in clients]:
            target.sendall(read_exactly(target, 5000))
            target.shutdown(socket.SHUT_WR)
        for number, client in enumerate(clients):
            assert read_all(client) == make_random_bytes(5000 + number)[:5000]


@pytest.mark.parametrize("suite", ["scheme2", "chacha20poly1305"])
def test_rekey_during_transfer_preserves_data(make_relay, spawn, suite):
    tunnel, data = Tunnel(make_relay({"keys.block_limit": 8192}), spawn), make_random_bytes(2 * MEGABYTE)
    with TcpServer(echo) as service:
        tunnel.expose(service.address).forward("--suite", suite)
        assert send_and_read_all(tunnel.address, data) == data
    assert tunnel.relay.metric("throng_renewals_total") >= 30


def test_relay_cannot_read_a_tunnel(make_relay, spawn):
    tunnel, captured_chunks, secret = Tunnel(make_relay({"relay.suites": "none"}), spawn), [], b"a secret " * 1000
    with (
        TcpServer(echo) as service,
        TcpProxy(tunnel.relay.address, transform=lambda x: captured_chunks.append(x) or x) as tap,
    ):
        tunnel.expose(service.address, "--suite", "none", "--relay", tap.address).forward("--suite", "none")
        assert send_and_read_all(tunnel.address, secret) == secret
    assert len(b"".join(captured_chunks)) > len(secret) and b"a secret" not in b"".join(captured_chunks)


def test_each_tunnel_failure_reports_cause(tunnel, listen):
    assert "web:80 is offline" in tunnel.pipe(code=1).stderr
    tunnel.expose(f"127.0.0.1:{reserve_port()}")
    assert "unreachable: connection refused" in tunnel.pipe(code=1).stderr
    assert "--allow" in tunnel.pipe(tunnel.relay.enroll("mallory"), code=1).stderr
    tunnel.exposer.wait_for_stderr("rejected a client")
    listen(tunnel.web, "--port", 81)
    assert "exposes nothing" in tunnel.pipe(to="web:81", code=1).stderr
    tunnel.alice.write_text(re.sub(r"authority = \w+", "authority = " + "11" * 32, tunnel.alice.read_text()))
    assert "is not trusted" in tunnel.pipe(code=1).stderr
    for arguments in (["pipe", "web"], ["forward", "127.0.0.1:0", "web"], ["expose", 1, "127.0.0.1:1", "--allow", "a"]):
        assert "TCP" in run("throng", "-p", tunnel.alice, "--udp", *arguments, code=2).stderr


def test_closed_stream_cancels_pending_dns_lookup(tunnel, spawn, tmp_path):
    env = make_preload_environment(tmp_path, RESOLVER)
    exposer = spawn("throng", "-p", tunnel.web, "expose", 80, "slow.invalid:80", "--allow", "alice", env=env)
    exposer.wait_for_stderr("exposing ")
    tunnel.forward()
    with contextlib.ExitStack() as connections:
        for _ in range(200):
            connections.enter_context(connect(tunnel.address))
        exposer.wait_for_stderr("cannot reach slow.invalid")
        exposer.stop(code=0)  # Uncancelled lookups would delay the exit by 100 s.


def test_tunnel_recovers_after_relay_exposer_or_forwarder_restart(make_relay, spawn):
    tunnel = Tunnel(make_relay({"relay.drain_spread": "100ms"}), spawn)
    with TcpServer(echo) as service:
        tunnel.expose(service.address).forward()
        assert send_and_read_all(tunnel.address, b"first") == b"first"
        tunnel.relay.restart()
        tunnel.exposer.wait_for_stderr("exposing ", 2)
        assert send_and_read_all(tunnel.address, b"new relay") == b"new relay"
        tunnel.exposer.kill()
        assert send_and_read_all(tunnel.expose(service.address).address, b"new exposer") == b"new exposer"
        tunnel.forwarder.stop(code=0)
        assert send_and_read_all(tunnel.forward().address, b"new forwarder") == b"new forwarder"


def test_curl_fetches_from_nginx(tunnel, spawn, tmp_path):
    address, data = f"127.0.0.1:{reserve_port()}", make_random_bytes(3 * MEGABYTE)
    (tmp_path / "file").write_bytes(data)
    temporary = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; {temporary} server {{ listen {address}; root .; }} }}"
    )
    spawn(require_tool("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr").wait_for(
        lambda: is_listening(address)
    )
    url = f"http://{tunnel.expose(address).forward().address}/file"
    assert spawn(require_tool("curl"), "-sSf", "--noproxy", "*", url, url).wait().stdout_path.read_bytes() == 2 * data


def test_redis_benchmark_counts_every_request(tunnel, spawn, tmp_path):
    port, server = reserve_port(), tmp_path / "redis-server"
    server.symlink_to(
        require_tool("redis-check-rdb")
    )  # Debian's one binary, which acts by the name that it is run under
    redis = spawn(server, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path)
    redis.wait_for(lambda: is_listening(f"127.0.0.1:{port}"))
    local = ["-h", "127.0.0.1", "-p", tunnel.expose(f"127.0.0.1:{port}").forward().address.rpartition(":")[2]]
    spawn(require_tool("redis-benchmark"), *local, "-n", 5000, "-c", 20, "-q", "incr", "count").wait()
    assert spawn(require_tool("redis-cli"), *local, "get", "count").wait().lines == ["5000"]


@pytest.mark.release_only
@pytest.mark.skipif(not SSHD.exists(), reason="./run test unpacks sshd")
def test_ssh_copies_100_megabytes_through_proxy_command(tunnel, spawn):
    uid, address = os.getuid() or 65534, f"127.0.0.1:{reserve_port()}"
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for key in ("host", "user"):
            spawn(require_tool("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", home / key).wait()
        (home / "passwd").write_text(f"guest:x:{uid}:{uid}::{home}:/bin/sh\n")
        (home / "group").write_text(f"guest:x:{uid}:\n")
        (home / "known").write_text("web " + (home / "host.pub").read_text())
        (home / "config").write_text(
            f"ListenAddress {address}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\n"
            "StrictModes no\nPasswordAuthentication no\nPidFile none\n"
        )
        for path in (home, home / "host"):
            os.chown(path, uid, -1)
        users = {"NSS_WRAPPER_PASSWD": f"{home}/passwd", "NSS_WRAPPER_GROUP": f"{home}/group"}
        env = {"LD_PRELOAD": "libnss_wrapper.so", **users}
        sshd = spawn(shutil.copy(SSHD, home), "-De", "-f", home / "config", env=env, user=uid)
        wait_for(lambda: is_listening(address), sshd.describe)
        tunnel.expose(address)
        proxy = shlex.join(build_command("throng", "-p", tunnel.alice, "pipe", "%h:80"))
        options = [f"-oProxyCommand={proxy}", f"-oUserKnownHostsFile={home}/known", "-oIdentitiesOnly=yes"]
        data = make_random_bytes(MEGABYTE) * 100
        argv = [
            require_tool("ssh"),
            "-F",
            "none",
            "-oBatchMode=yes",
            "-i",
            home / "user",
            *options,
            "guest@web",
            "md5sum",
        ]
        completed = subprocess.run(argv, input=data, capture_output=True, timeout=120)
        assert completed.stdout.decode().startswith(hashlib.md5(data).hexdigest()), (completed.stderr, sshd.stderr)


@pytest.mark.release_only
def test_compare_tunnel_measures_every_path():
    require_tool("wrk"), require_tool("nginx")
    result = json.loads(
        run("throng-load", "compare", "tunnel", "--size", 40, "--repeat", 1, "--duration", "1s", "--json").stdout
    )
    assert {row["name"] for row in result["rows"]} >= {"direct", "throng"}, result["skipped"]
    assert {row["name"] for row in result["rows"]} | set(result["skipped"]) == {"direct", "throng", "stunnel", "spiped"}
    assert all(row["requests_per_second"] > 0 for row in result["rows"])


@pytest.mark.parametrize("name", ["alice", "web"])
def test_revoking_either_end_resets_its_streams(tunnel, name):
    with TcpServer() as service:
        tunnel.expose(service.address).forward()
        with connect(tunnel.address) as client, service.accept() as target:
            client.sendall(b"a")
            assert target.recv(1) == b"a"
            tunnel.relay.throngd("revoke", name)
            for end in (client, target):
                with pytest.raises(ConnectionResetError):
                    end.recv(1)
    assert "revoked" in (tunnel.forwarder if name == "alice" else tunnel.exposer).wait(code=1).stderr
