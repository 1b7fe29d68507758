"""The bytes of TCP payload that a 20-byte reading costs with mosquitto and TLS 1.3, with a certificate at each end."""

import contextlib
import socket
import ssl
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from measurements import MeasurementError
from mosquitto import make_certificate, run_mosquitto
from testbed.ports import reserve_port
from testbed.process import DEFAULT_TIMEOUT

T = TypeVar("T")

CONNECT = b"\x10\x13\0\4MQTT\4\0\0\0\0\7meter-7"
PUBLISH = b"\x32\x1e\0\6ingest\0\1twenty bytes of data"  # QoS 1
DISCONNECT = b"\xe0\0"


class Costs(NamedTuple):
    full: int
    resumed: int
    connected: int  # only PUBLISH and PUBACK


class CountingConnection:
    """One MQTT connection over TLS that counts its TCP payload bytes."""

    def __init__(self, context: ssl.SSLContext, port: int, session: ssl.SSLSession | None) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=DEFAULT_TIMEOUT)
        self.incoming, self.outgoing, self.bytes = ssl.MemoryBIO(), ssl.MemoryBIO(), 0
        self.tls = context.wrap_bio(self.incoming, self.outgoing, session=session)

    def flush(self) -> None:
        self.bytes += self.outgoing.pending
        self.socket.sendall(self.outgoing.read())

    def run_until_done(self, step: Callable[[], T]) -> T:
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return step()
            self.flush()
            if not (received := self.socket.recv(65536)):
                raise MeasurementError("mosquitto closed the connection")
            self.bytes += self.incoming.write(received)

    def request(self, packet: bytes, response_type: int) -> None:
        self.tls.write(packet)
        if self.run_until_done(lambda: self.tls.read(4))[0] != response_type:
            raise MeasurementError("mosquitto sent an unexpected response")

    def report(self) -> int:
        """Returns the bytes of the reading alone."""
        with self.socket:
            self.run_until_done(self.tls.do_handshake)
            self.request(CONNECT, 0x20)
            before = self.bytes
            self.request(PUBLISH, 0x40)
            reading = self.bytes - before
            self.tls.write(DISCONNECT)
            self.flush()
        return reading


def measure_costs() -> Costs:
    with tempfile.TemporaryDirectory(prefix="throng-bench-") as name:
        directory, port = Path(name), reserve_port()
        for end in ("broker", "meter-7"):
            make_certificate(directory, end)
        settings = (
            f"listener {port} 127.0.0.1\ncafile {directory}/meter-7.crt\ncertfile {directory}/broker.crt\n"
            f"keyfile {directory}/broker.key\nrequire_certificate true\nuse_identity_as_username true\n"
        )
        context = ssl.create_default_context(cafile=directory / "broker.crt")
        context.check_hostname = False
        context.load_cert_chain(directory / "meter-7.crt", directory / "meter-7.key")
        with run_mosquitto(directory, settings):
            full = CountingConnection(context, port, None)
            connected = full.report()
            resumed = CountingConnection(context, port, full.tls.session)
            resumed.report()
    if not resumed.tls.session_reused:
        raise MeasurementError("mosquitto did not resume the TLS session")
    return Costs(full.bytes, resumed.bytes, connected)
