"""Listing and renewing a million credentials takes linear time and constant memory."""

import hashlib
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from measurements import BUILD
from processes import get_cpu_seconds, run_throngd
from results import TargetResult, Targets, check_at_most

SMALL, LARGE = 100_000, 1_000_000
FIRST_NAME = b"meter-0000000"


def fill_credential_db(relay: Path, count: int) -> None:
    """Copies one enrolment under many names, which spares the disk a million profiles. Neither command verifies it."""
    run_throngd("init", relay)
    run_throngd("enroll", FIRST_NAME.decode(), "--dir", relay, "-o", relay / "profile")
    with closing(sqlite3.connect(relay / "register.db")) as database, database:
        _, _, *shared, credential, since, authority, key, temporary = database.execute(
            "SELECT * FROM clients"
        ).fetchone()
        names = (b"meter-%07d" % number for number in range(1, count))
        hashed = sorted((hashlib.blake2b(b"default\0" + name, digest_size=16).digest()[:8], name) for name in names)
        rows = (
            (int.from_bytes(digest) - (1 << 63), name.decode(), *shared, credential.replace(FIRST_NAME, name), since)
            + (authority, key, temporary)
            for digest, name in hashed
        )
        database.execute("PRAGMA cache_size = -200000")
        database.executemany("INSERT INTO clients VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def measure_command(*arguments: object) -> tuple[float, int]:
    """CPU seconds, and the peak of resident bytes. That is sampled, since rusage would count this process's too."""
    peak = 0
    argv = [str(BUILD / "bin/throngd"), *map(str, arguments)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while "VmHWM" in (status := Path(f"/proc/{process.pid}/status").read_text()):
            peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
            time.sleep(0.02)
        seconds = get_cpu_seconds(process.pid)
    if process.returncode != 0:
        raise RuntimeError(f"{argv} exited {process.returncode}")
    return seconds, peak


def measure_credential_db() -> Iterator[TargetResult]:
    commands = {"clients": ["clients"], "renew --all": ["renew", "--all"]}
    values: dict[str, list[tuple[float, int]]] = {description: [] for description in commands}
    for count in (SMALL, LARGE):
        with tempfile.TemporaryDirectory(prefix="throng-bench-") as directory:
            fill_credential_db(Path(directory), count)
            for description, words in commands.items():
                values[description].append(measure_command(*words, "--dir", directory))
    for description, ((small_s, small_peak), (large_s, large_peak)) in values.items():
        growth = large_s / LARGE / (small_s / SMALL)
        yield check_at_most(
            f"{description}: CPU a name, 1M over 100K", growth, 1.5, "x", f"{large_s:.1f} s and {small_s:.1f} s"
        )
        details = f"{large_peak / 1e6:.1f} MB and {small_peak / 1e6:.1f} MB"
        yield check_at_most(f"{description}: peak memory, 1M over 100K", large_peak / small_peak, 1.2, "x", details)


TARGETS: Targets = {
    "register": measure_credential_db,
}
