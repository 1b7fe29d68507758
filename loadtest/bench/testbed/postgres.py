"""Real PostgreSQL servers on loopback, which never run as root. No system service is used."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

from testbed.ports import reserve_port
from testbed.process import FixtureError, Process, wait_for

SETTINGS = "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nshared_buffers = 32MB\n"


def find_program(name: str) -> str | Path:
    """Returns the path of PostgreSQL's program `name`, which Debian installs outside PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))
    path = found[-1] if found else shutil.which(name)
    if not path:
        raise FixtureError(f"PostgreSQL's {name} is missing; ./run test and ./run bench install it")
    return path


def get_unprivileged_options() -> dict[str, Any]:
    """Returns subprocess options that run a program as nobody if this process is root."""
    nobody = pwd.getpwnam("nobody")
    return {
        "cwd": "/",
        **({"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}),
    }


class Postgres:
    """A server whose superuser, admin, needs no password. With `primary`, it is a standby of that one."""

    def __init__(self, settings: str = "", primary: Postgres | None = None) -> None:
        self.work_directory = Path(
            tempfile.mkdtemp(prefix="throng-postgres-")
        )  # pytest's directories are private to its user
        self.data, self.port = self.work_directory / "data", reserve_port()
        self.process: Process | None = None
        self.numbers = itertools.count(1)
        if os.geteuid() == 0:
            os.chown(self.work_directory, get_unprivileged_options()["user"], -1)
        if primary is None:
            self.run("initdb", "-D", self.data, "-U", "admin", "--auth=trust", "--no-sync", "--no-locale")
            (self.data / "pg_hba.conf").write_text(
                "host all,replication admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
            )
        else:
            self.run("pg_basebackup", "-D", self.data, "-d", primary.url(), "-R", "--no-sync", "--checkpoint=fast")
        with (self.data / "postgresql.conf").open("a") as file:
            file.write(f"{SETTINGS}port = {self.port}\n{settings}\n")

    def run(self, name: str, *arguments: object, **options: Any) -> str:
        argv = [find_program(name), *map(str, arguments)]
        result = subprocess.run(
            argv, capture_output=True, text=True, timeout=120, **get_unprivileged_options(), **options
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return str(result.stdout)

    def url(self, database: str = "postgres", user: str = "admin") -> str:
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement: str, url: str | None = None) -> str:
        return self.run("psql", "-XAt", "-v", "ON_ERROR_STOP=1", "-c", statement, url or self.url()).strip()

    def new_database(self) -> str:
        """Creates an empty database and returns its URL."""
        name = f"store{next(self.numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self) -> Self:
        self.process = Process(
            self.work_directory, [find_program("postgres"), "-D", self.data], **get_unprivileged_options()
        )
        self.process.wait_for_stderr("ready to accept")
        return self

    def get_child_pids(self) -> list[int]:
        assert self.process is not None
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def get_cpu_seconds(self) -> float:
        """Returns the CPU time of all server processes, including those that have exited, such as autovacuum's."""
        assert self.process is not None
        ticks = 0
        for pid in (self.process.pid, *self.get_child_pids()):
            with contextlib.suppress(OSError):
                ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")

    def crash(self) -> None:
        """Ends the server without a checkpoint, so that its next start replays the log."""
        assert self.process is not None
        process, self.process = self.process, None
        process.signal(signal.SIGQUIT)
        process.wait(None)

    def promote(self) -> None:
        self.sql("SELECT pg_promote()")

    def wait_for_standby(self, state: str) -> None:
        wait_for(lambda: self.sql("SELECT sync_state FROM pg_stat_replication") == state, f"a standby that is {state}")

    def close(self) -> None:
        if self.process is not None:
            self.crash()
        shutil.rmtree(self.work_directory)
