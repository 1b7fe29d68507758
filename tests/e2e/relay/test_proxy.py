"""Clients behind an HTTP proxy."""

import os
import shutil
import socket
import threading

import pytest
from harness import DEFAULT_TIMEOUT, reserve_port
from middleboxes import TcpProxy, read_exactly
from programs import run


@pytest.fixture
def tinyproxy(relay, spawn, tmp_path):
    """Starts a proxy that requires authentication and allows only the relay's port. Returns its address."""
    port = reserve_port()
    settings = f"Port {port}\nListen 127.0.0.1\nTimeout 60\nBasicAuth meter s3-cret\nConnectPort {relay.port}\n"
    (tmp_path / "tinyproxy.conf").write_text(settings)
    process = spawn(shutil.which("tinyproxy"), "-d", "-c", tmp_path / "tinyproxy.conf")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    process.wait_for(is_listening)
    return f"127.0.0.1:{port}"


def test_clients_connect_and_reconnect_through_proxy(relay, listen, tinyproxy):
    url = f"http://meter:s3%2Dcret@{tinyproxy}/"
    bob = listen(relay.enroll("bob"), options=["--proxy", url, "--relay", f"localhost:{relay.port}"])
    alice = relay.enroll("alice")
    run("throng", "-p", alice, "send", "bob", "x" * 30_000, env={**os.environ, "THRONG_PROXY": url})
    relay.restart()
    run("throng", "-p", alice, "--proxy", url, "send", "bob", "again", "--retry")
    assert bob.wait_for_lines(2) == ["x" * 30_000, "again"]
    assert "cret" not in bob.stderr


def test_proxy_errors_report_cause_and_fix(relay, tinyproxy):
    def get_proxy_error(url, *options, code=1):
        result = run("throng", "-p", alice, "--proxy", url, *options, "put", "key", "value", code=code)
        assert "hunter2" not in result.stderr
        return result.stderr

    alice = relay.enroll("alice")
    assert "answered 407: it wants a login" in get_proxy_error(tinyproxy)
    assert "does not accept the login" in get_proxy_error(f"http://meter:hunter2@{tinyproxy}")
    assert "answered 403" in get_proxy_error(f"meter:s3-cret@{tinyproxy}", "--relay", relay.admin)
    assert "the proxy 127.0.0.1: connection refused" in get_proxy_error(f"http://a:hunter2@127.0.0.1:{reserve_port()}")
    assert "must start with http://" in get_proxy_error(f"socks5://a:hunter2@{tinyproxy}", code=2)
    assert "not usable" in get_proxy_error("http://a:hunter2@host:port", code=2)
    assert "does not accept the login" in get_proxy_error(f"{'a' * 380}@{tinyproxy}")
    for login in ("a" * 381, "a:" + "hunter2" * 100):
        assert "longer than 380 bytes" in get_proxy_error(f"{login}@{tinyproxy}", code=2)
    assert "--udp" in get_proxy_error(tinyproxy, "--udp", code=2)
    relay.stop()
    assert "it could not connect" in get_proxy_error(f"meter:s3-cret@{tinyproxy}")


def test_standard_proxy_variables_are_ignored(relay):
    unreachable_url = f"http://127.0.0.1:{reserve_port()}"
    env = {
        **os.environ,
        "https_proxy": unreachable_url,
        "HTTPS_PROXY": unreachable_url,
        "http_proxy": unreachable_url,
        "THRONG_PROXY": "",
    }
    run("throng", "-p", relay.enroll("alice"), "put", "key", "value", env=env)


@pytest.mark.parametrize("response", [b"SSH-2.0-OpenSSH\r\n", b"HTTP/1.1 200 OK\r\n" + b"X: y\r\n" * 4000], ids=len)
def test_non_proxy_server_receives_only_connect_request(relay, response):
    requests = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(DEFAULT_TIMEOUT)

        def serve():
            with server.accept()[0] as connection:
                requests.append(connection.recv(4096))
                connection.sendall(response)

        thread = threading.Thread(target=serve)
        thread.start()
        proxy = f"127.0.0.1:{server.getsockname()[1]}"
        result = run("throng", "-p", relay.enroll("alice"), "--proxy", proxy, "get", "key", code=1)
        thread.join()
    assert "does not speak HTTP" in result.stderr
    assert requests == [f"CONNECT {relay.address} HTTP/1.1\r\nHost: {relay.address}\r\n\r\n".encode()]


class InterimResponseProxy(TcpProxy):
    """A CONNECT proxy that sends two 1xx responses before its final one."""

    def _join(self, client):
        request = b""
        while not request.endswith(b"\r\n\r\n"):
            request += read_exactly(client, 1)
        client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        client.sendall(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\n\r\n")
        super()._join(client)


def test_connect_skips_interim_responses(relay, listen):
    listener = listen(relay.enroll("bob"))
    with InterimResponseProxy(relay.address) as proxy:
        run("throng", "-p", relay.enroll("alice"), "--proxy", proxy.address, "send", "bob", "hello")
    assert listener.lines == ["hello"]
