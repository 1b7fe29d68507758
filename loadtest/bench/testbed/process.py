"""Background processes, and polling with a timeout."""

import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

DEFAULT_TIMEOUT = 30  # seconds; only a failing test waits this long
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|runtime error:")


class FixtureError(AssertionError):
    """A fixture is missing, exited unexpectedly or timed out."""


def wait_for[T](
    condition: Callable[[], T],
    description: str | Callable[[], str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    min_interval: float = 0.002,
    max_interval: float = 0.05,
) -> T:
    """Polls until condition() is true, and returns its value. The polling interval grows up to `max_interval`."""
    deadline, interval = time.monotonic() + timeout, min_interval
    while not (value := condition()):
        if time.monotonic() > deadline:
            text = description() if callable(description) else description or condition
            raise FixtureError(f"waited {timeout} s for {text}")
        time.sleep(interval)
        interval = min(interval * 1.5, max_interval)
    return value


class Process:
    """A background process. Its output goes to files, so it never blocks, unless `options` redirects it."""

    def __init__(self, work_directory: str | Path, argv: Iterable[object], **options: Any) -> None:
        self.argv = [str(argument) for argument in argv]
        stem = Path(work_directory) / f"{Path(self.argv[0]).name}-{time.monotonic_ns()}"
        self.stdout_path, self.stderr_path = Path(f"{stem}.out"), Path(f"{stem}.err")
        with self.stdout_path.open("wb") as out, self.stderr_path.open("wb") as err:
            self.popen = subprocess.Popen(
                self.argv, **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            )
        self.pid = self.popen.pid
        self.is_frozen = False

    @property
    def stdout(self) -> str:
        return self.stdout_path.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_path.read_text(errors="replace")

    @property
    def lines(self) -> list[str]:
        """The whole lines on standard output so far."""
        return self.stdout.split("\n")[:-1]

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def describe(self) -> str:
        return f"{' '.join(self.argv)} (exit code {self.popen.poll()}):\n{self.stderr[-4000:]}"

    def wait_for[T](
        self, condition: Callable[[], T], description: str = "a condition", timeout: float = DEFAULT_TIMEOUT
    ) -> T:
        """Polls until condition() is true, and returns its value. Fails immediately if the process exits first."""

        def check() -> T:
            alive = self.alive
            value = condition()
            if not (value or alive):
                raise FixtureError(f"ended before {description}: {self.describe()}")
            return value

        return wait_for(check, lambda: f"{description} from {self.describe()}", timeout)

    def wait_for_stderr(self, text: str, count: int = 1) -> None:
        self.wait_for(lambda: self.stderr.count(text) >= count, repr(text))

    def wait_for_lines(self, count: int) -> list[str]:
        self.wait_for(lambda: len(self.lines) >= count, f"{count} lines")
        return self.lines

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self.is_frozen = number == signal.SIGSTOP

    def freeze(self) -> None:
        """Sends SIGSTOP, and waits until every thread has stopped."""
        self.signal(signal.SIGSTOP)
        wait_for(lambda: all(") T " in path.read_text() for path in Path(f"/proc/{self.pid}/task").glob("*/stat")))

    def wait(self, code: int | None = 0, timeout: float = DEFAULT_TIMEOUT) -> Self:
        """Waits for the process to exit without a sanitizer report, and with exit code `code` unless that is None."""
        wait_for(lambda: not self.alive, lambda: f"the end of {self.describe()}", timeout)
        assert not SANITIZER_REPORT.search(self.stderr), self.describe()
        assert code is None or self.popen.returncode == code, self.describe()
        return self

    def stop(self, code: int | None = None) -> Self:
        """Sends SIGTERM and waits. Kills a program that ignores it, and fails."""
        if self.is_frozen:  # Only then, and first, because during an exit it would hang LeakSanitizer.
            self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        try:
            return self.wait(code)
        finally:
            self.popen.kill()

    def kill(self) -> Self:
        self.popen.kill()
        return self.wait(None)
