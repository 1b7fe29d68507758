"""The link emulator applies its configured delay, rate and loss."""

import socket
import time

from harness import DEFAULT_TIMEOUT, wait_for
from link_emulator import Link
from middleboxes import TcpServer, connect, echo, read_all


def test_tcp_data_is_delayed_rate_limited_counted_and_unchanged():
    data = bytes(range(250)) * 40
    with TcpServer(echo) as service, Link(service.address, round_trip=0.1, up=400_000, loss=0.1) as link:
        start_time = time.monotonic()
        with connect(link.address) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert read_all(connection) == data
        assert time.monotonic() - start_time >= 0.1 + 0.1 + 0.2
        assert link.up.bytes == link.down.bytes == len(data)
        with connect(link.address) as connection:
            connection.sendall(b"a")
            assert connection.recv(1) == b"a"
            link.drop_connections()
            assert connection.recv(1) == b""


def test_datagrams_are_lost_at_the_given_rate():
    with socket.socket(type=socket.SOCK_DGRAM) as receiver, socket.socket(type=socket.SOCK_DGRAM) as sender:
        receiver.bind(("127.0.0.1", 0))
        receiver.settimeout(DEFAULT_TIMEOUT)
        with Link(f"127.0.0.1:{receiver.getsockname()[1]}", loss=0.3) as link:
            for number in range(100):
                sender.sendto(bytes([number]), link.client_socket.getsockname())
            wait_for(lambda: link.up.bytes == 100)
        assert 15 < link.up.dropped < 45
        assert receiver.recv(1) < receiver.recv(1)
