"""Messages over slow links with a 600 ms round trip, compared with raw TCP."""

import contextlib
import math
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from measurements import BUILD, MeasurementError
from processes import create_relay_directory, run_logged_process, run_relay, wait_until
from results import TargetResult, Targets, check_at_most
from testbed.link_emulator import Link

ROUND_TRIP_S, SEND_TIMEOUT_S = 0.6, 180
RECORD_OVERHEAD = 48  # a header, an address, an id and a tag


@dataclass(frozen=True)
class Case:
    count: int
    size: int
    rate: int
    slow_end: str  # "sender" or "receiver"
    store: bool = False

    def __str__(self) -> str:
        description = "put" if self.store else f"message{'s' * (self.count > 1)}"
        return f"{self.count} {description} of {self.size:,} B, the {self.slow_end} at {self.rate // 1000:,} kbit/s"


CASES = [
    Case(50, 1000, 10_000, "receiver"),
    Case(10, 32768, 64_000, "receiver"),
    Case(150, 32768, 1_000_000, "sender"),
    Case(1, 32768, 10_000, "sender"),
    Case(1, 32768, 10_000, "sender", store=True),
]


def measure_raw_tcp_seconds(case: Case) -> float:
    """The payloads in one stream, and a byte back. A sender connects first, where a receiver is connected already."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        with Link(f"127.0.0.1:{server.getsockname()[1]}", ROUND_TRIP_S, case.rate, case.rate) as link:
            start_time = time.monotonic()
            with socket.create_connection(link.client_socket.getsockname()) as near, server.accept()[0] as far:
                source, sink = (near, far) if case.slow_end == "sender" else (far, near)
                start_time = start_time if case.slow_end == "sender" else time.monotonic()
                threads.submit(source.sendall, bytes(case.count * case.size))
                sink.recv(case.count * case.size, socket.MSG_WAITALL)
                sink.sendall(b"!")
                source.recv(1)
                return time.monotonic() - start_time


def measure_seconds_and_bytes(relay: Path, number: int, case: Case) -> tuple[float, int]:
    """Returns the sender's run time, with its default timeout, and the link's bytes in the data direction."""
    address = (relay / "running").read_text().partition("listen")[2].split()[1]
    with Link(address, ROUND_TRIP_S, case.rate, case.rate) as link, contextlib.ExitStack() as stack:

        def throng(end: str, name: int) -> list[str]:
            relay_address = link.address if end == case.slow_end else address
            return [str(BUILD / "bin/throng"), "-p", str(relay / f"fleet/c{name}.profile"), "--relay", relay_address]

        log = relay / f"listen-{number}.log"
        stack.enter_context(run_logged_process([*throng("receiver", 2 * number), "listen"], log))
        wait_until(lambda: "listening" in log.read_text(), "the listener")
        command = ["put", "key"] if case.store else ["send", f"c{2 * number}"]
        text = "\n".join(["x" * case.size] * case.count)
        start_time = time.monotonic()
        try:
            argv = [*throng("sender", 2 * number + 1), *command]
            subprocess.run(argv, input=text, text=True, capture_output=True, check=True, timeout=SEND_TIMEOUT_S)
        except subprocess.SubprocessError:
            return math.inf, link.up.bytes + link.down.bytes
        seconds = time.monotonic() - start_time
        if not case.store and log.read_text().count("x" * case.size) != case.count:
            raise MeasurementError(f"{case}: the listener did not print each message once")
        time.sleep(ROUND_TRIP_S + link.down.backlog())  # retransmissions may still be in flight
    return seconds, (link.up if case.slow_end == "sender" else link.down).bytes


def measure_slow_links() -> Iterator[TargetResult]:
    """The cases wait on their links, not on the CPU, so they all run at once."""
    with (
        create_relay_directory(2 * len(CASES)) as relay,
        run_relay(relay),
        ThreadPoolExecutor(2 * len(CASES)) as threads,
    ):
        baseline = [threads.submit(measure_raw_tcp_seconds, case) for case in CASES]
        ours = [threads.submit(measure_seconds_and_bytes, relay, *each) for each in enumerate(CASES)]
        for case, theirs, result in zip(CASES, baseline, ours, strict=True):
            (seconds, link_bytes), records = result.result(), case.count * (case.size + RECORD_OVERHEAD)
            details = f"{seconds:.1f} s; plain TCP {theirs.result():.1f} s"
            yield check_at_most(f"time over plain TCP's, {case}", seconds / theirs.result(), 1.5, "x", details)
            details = f"{link_bytes:,} B for {records:,} B of records"
            yield check_at_most(f"bytes on the link over the records', {case}", link_bytes / records, 1.3, "x", details)


TARGETS: Targets = {
    "slow-links": measure_slow_links,
}
