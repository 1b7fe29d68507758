"""nats-server's JetStream with file storage and explicit acknowledgements: the baseline for durable messages."""

import json
import re
import socket
import tempfile
import time
from pathlib import Path

from measurements import MeasurementError
from processes import find_program, get_cpu_seconds, run_logged_process, wait_until
from testbed.ports import reserve_port
from testbed.process import DEFAULT_TIMEOUT

IN_FLIGHT = 32768  # as throng-load keeps
WINDOW = 4096
CONSUMER_CONFIG = {"durable_name": "R", "deliver_subject": "out", "ack_policy": "explicit", "max_ack_pending": WINDOW}
DELIVERY = re.compile(rb"^MSG \S+ 2 (\S+) ", re.MULTILINE)


def request_api(link: socket.socket, subject: str, body: object) -> dict[str, int]:
    request = json.dumps(body).encode() if body else b""
    link.sendall(b"PUB $JS.API.%s answers %d\r\n%s\r\n" % (subject.encode(), len(request), request))
    received = b""
    while not (response := re.search(rb"MSG answers .*\r\n(.*)\r\n", received)):
        received += link.recv(1 << 16)
    result: dict[str, int] = json.loads(response[1])
    if "error" in result:
        raise MeasurementError(f"JetStream refused {subject}: {result['error']}")
    return result


def exchange_messages(link: socket.socket, count: int, size: int) -> None:
    """Each message is confirmed, delivered and acknowledged. All have one subject, which is its fastest case."""
    sent = confirmed = acked = 0
    read_buffer = b""
    while acked < count or confirmed < count:
        more = min(count - sent, IN_FLIGHT - (sent - acked), WINDOW)
        link.sendall(b"PUB in kept %d\r\n%s\r\n" % (size, b"x" * size) * more)
        sent += more
        complete, _, read_buffer = (read_buffer + link.recv(1 << 22)).rpartition(b"\n")
        if b'"error"' in complete:
            raise MeasurementError("JetStream refused a message")
        confirmed += complete.count(b"MSG kept ")
        reply_subjects = DELIVERY.findall(complete)
        link.sendall(
            b"".join(b"PUB %s 0\r\n\r\n" % reply for reply in reply_subjects) + b"PONG\r\n" * complete.count(b"PING")
        )
        acked += len(reply_subjects)


def measure_messages_per_cpu_second(count: int, size: int) -> float:
    """Without TLS and without a sync, both of which spare it work that throng does. It also keeps what has been
    acknowledged, because as a work queue it is less than half as fast."""
    program, port = find_program("nats-server"), reserve_port()
    with tempfile.TemporaryDirectory(prefix="throng-bench-") as directory:
        log = Path(directory, "log")
        argv = ["env", "GOMAXPROCS=1", program, "-a", "127.0.0.1", "-p", str(port), "-js", "-sd", directory]
        with run_logged_process(argv, log) as pid:
            wait_until(lambda: "Server is ready" in log.read_text(), "nats-server")
            with socket.create_connection(("127.0.0.1", port), DEFAULT_TIMEOUT) as link:
                link.sendall(b'CONNECT {"verbose":false}\r\nSUB kept 1\r\nSUB out 2\r\nSUB answers 3\r\n')
                stream = {"name": "S", "subjects": ["in"], "storage": "file", "retention": "limits"}
                request_api(link, "STREAM.CREATE.S", stream)
                request_api(link, "CONSUMER.DURABLE.CREATE.S.R", {"stream_name": "S", "config": CONSUMER_CONFIG})
                before = get_cpu_seconds(pid)
                exchange_messages(link, count, size)
                while request_api(link, "CONSUMER.INFO.S.R", None)["num_ack_pending"] > 0:
                    time.sleep(0.02)
                return count / (get_cpu_seconds(pid) - before)
