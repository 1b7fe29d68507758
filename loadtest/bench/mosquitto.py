"""mosquitto on loopback, and certificates for it."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from processes import find_program, run_logged_process, wait_until


def make_certificate(directory: Path, name: str, *flags: str) -> None:
    """Writes NAME.crt and NAME.key. Self-signed and P-256, so that there is no chain to send."""
    request = f"req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}".split()
    argv = [find_program("openssl"), *request, *flags, "-keyout", f"{name}.key", "-out", f"{name}.crt"]
    subprocess.run(argv, cwd=directory, check=True, capture_output=True)


@contextlib.contextmanager
def run_mosquitto(directory: Path, settings: str) -> Iterator[None]:
    file, log = directory / "mosquitto.conf", directory / "mosquitto.log"
    file.write_text(("user root\n" if os.getuid() == 0 else "") + settings)
    with run_logged_process([find_program("mosquitto"), "-c", str(file)], log):
        wait_until(lambda: " running" in log.read_text(), "mosquitto")
        yield
