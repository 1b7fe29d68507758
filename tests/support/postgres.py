"""PgBouncer on loopback. Also re-exports the PostgreSQL fixture, which the tests share with the benchmarks."""

import contextlib
import os
import re
import shutil
import subprocess

import pytest
from harness import Process, reserve_port
from programs import ROOT
from testbed.postgres import Postgres, find_program, get_unprivileged_options

__all__ = ["Postgres", "find_program", "get_unprivileged_options", "run_pgbouncer"]


@contextlib.contextmanager
def run_pgbouncer(server, directory, pool_mode, round_robin=False):
    """Runs PgBouncer in front of `server`, with prepared statements if it has them (1.21). Yields its port."""
    path = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:{ROOT}/build/pgbouncer/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("PgBouncer is missing; ./run test unpacks it")
    banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=True).stdout
    version = tuple(map(int, re.search(r"(\d+)\.(\d+)", banner).groups()))
    port = reserve_port()
    (directory / "pgbouncer.users").write_text('"admin" ""\n')
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = {directory / 'pgbouncer.users'}\n"
        f"pool_mode = {pool_mode}\nserver_round_robin = {int(round_robin)}\n"
        + ("max_prepared_statements = 100\n" if version >= (1, 21) else "")
        + ("user = nobody\n" if os.geteuid() == 0 else "")
    )
    process = Process(directory, [path, directory / "pgbouncer.ini"])
    try:
        process.wait_for_stderr("process up")
        yield port
    finally:
        process.kill()
