#!/usr/bin/env -S python3.15 -B
"""Sleeping meters report to the Python example through a relay. Both are killed on the way, and no reading is lost.

Usage: fleet_demo.py BIN_DIRECTORY
"""

import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from measurements import ROOT, MeasurementError
from processes import wait_until
from testbed.link_emulator import Link
from testbed.ports import reserve_port
from testbed.process import DEFAULT_TIMEOUT, FixtureError

METERS, UDP_HEADER_BYTES = 50, 28
TARIFF = "tariff 0.31"


class Demo:
    def __init__(self, programs: Path, work_directory: Path, cleanup: contextlib.ExitStack) -> None:
        self.programs, self.work_directory, self.cleanup = programs, work_directory, cleanup
        self.names = [f"meter-{number}" for number in range(1, METERS + 1)]
        self.sent: list[tuple[str, bytes]] = []
        address = f"127.0.0.1:{reserve_port()}"
        (work_directory / "names").write_text("\n".join(self.names))
        self.run("throngd", "init", "relay", "--listen", address, "--admin", "127.0.0.1:0")
        enroll = ("throngd", "enroll", "--dir", "relay")
        self.run(*enroll, "--batch", "names", "-o", "profiles", "--send-to", "ingest", "--subscribe", "site/#")
        self.run(*enroll, "ingest", "-o", "profiles/ingest.profile")
        self.run(*enroll, "office", "-o", "profiles/office.profile", "--publish", "site/#")
        self.start_relay()
        self.start_back_end()
        self.link = cleanup.enter_context(Link(address))  # It only counts.
        flags = ["ingest", "--relay", self.link.address, "--subscribe", "site/#"]
        self.meters = [
            self.start(name, programs / "throng-device", f"profiles/{name}.profile", *flags) for name in self.names
        ]

    def run(self, program: str, *arguments: str) -> None:
        completed = subprocess.run(
            [self.programs / program, *arguments], cwd=self.work_directory, capture_output=True, text=True
        )
        if completed.returncode != 0:
            sys.exit(f"demo: {completed.stderr.strip()}")

    def start(self, name: str, *argv: str | Path) -> subprocess.Popen[bytes]:
        environment = {**os.environ, "PYTHONPATH": str(self.programs.parent / "python"), "PYTHONDONTWRITEBYTECODE": "1"}
        with (self.work_directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                argv, 0, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=self.work_directory, env=environment
            )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def log(self, name: str) -> str:
        return (self.work_directory / f"{name}.log").read_text()

    def start_relay(self) -> None:
        running = self.work_directory / "relay/running"
        running.unlink(missing_ok=True)
        self.relay = self.start("relay", self.programs / "throngd", "serve", "--dir", "relay")
        wait_until(running.exists, "the relay")

    def start_back_end(self) -> None:
        example = ROOT / "client/python/examples/store_readings.py"
        self.back_end = self.start("ingest", sys.executable, example, "profiles/ingest.profile", "readings.db")
        wait_until(lambda: "storing" in self.log("ingest"), "the Python example")

    def read_stored_rows(self) -> list[tuple[str, bytes]]:
        with contextlib.closing(
            sqlite3.connect(self.work_directory / "readings.db", timeout=DEFAULT_TIMEOUT)
        ) as database:
            return database.execute("SELECT sender, payload FROM readings").fetchall()

    def wake_all(self, description: str) -> None:
        """Wakes each meter, which sends one durable 20-byte reading, receives its mail, and sleeps."""
        wakes, before = len(self.sent) // METERS + 1, self.link.up.bytes + self.link.down.bytes
        for number, (name, meter) in enumerate(zip(self.names, self.meters, strict=True)):
            reading = f"hour {wakes:02} kWh {1000 + 7 * number + wakes / 4:8.2f}".encode()
            assert meter.stdin is not None
            meter.stdin.write(reading + b"\n")
            self.sent.append((name, reading))
        wait_until(lambda: all(self.log(name).count("asleep") >= wakes for name in self.names), "the meters to sleep")
        each = (self.link.up.bytes + self.link.down.bytes - before) / METERS
        if self.back_end.poll() is None:
            wait_until(lambda: len(self.read_stored_rows()) >= len(self.sent), "the readings to be stored")
        print(f"{description:<56}{len(self.sent):>6}{len(self.read_stored_rows()):>8}{each:>14.0f}", flush=True)

    def run_scenario(self) -> bool:
        print(f"{METERS} meters each report 20 bytes at a wake, and send nothing between wakes.\n")
        print(f"{'Wake':<56}{'Sent':>6}{'Stored':>8}{'Bytes on air':>14}")
        self.wake_all("the first: a handshake and a subscription")
        self.wake_all("an ordinary one")
        self.back_end.kill()
        self.back_end.wait()
        self.wake_all("while the back end is dead")
        self.relay.kill()
        self.relay.wait()
        self.start_relay()
        self.start_back_end()
        self.wake_all("after a crash of the relay: each resumes with its ticket")
        self.run("throng", "-p", "profiles/office.profile", "publish", "site/tariff", TARIFF)
        self.wake_all("after one publication, which each fetches")
        self.wake_all("an ordinary one")

        exact = sorted(self.read_stored_rows()) == sorted(self.sent)
        reached = sum(self.log(name).count(TARIFF) == 1 for name in self.names)
        summary = "each once" if exact else "NOT each once"
        print(f"\nSent {len(self.sent)} readings. SQLite has {len(self.read_stored_rows())}: {summary}.")
        print(f"The publication reached {reached} of {METERS} meters.")
        print(f"Bytes on air are for one reading, both ways. UDP and IPv4 add {UDP_HEADER_BYTES} to each datagram.")
        return exact and reached == METERS


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="throng-fleet-") as work_directory, contextlib.ExitStack() as cleanup:
        try:
            succeeded = Demo(Path(sys.argv[1]).resolve(), Path(work_directory), cleanup).run_scenario()
        except (MeasurementError, FixtureError) as failure:
            sys.exit(f"demo: {failure}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
