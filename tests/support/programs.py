"""Runs the three programs."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
BUILD = Path(os.environ.get("THRONG_BUILD", ROOT / "build" / "check")).resolve()


def build_command(program, *arguments):
    return [str(BUILD / "bin" / program), *map(str, arguments)]


def run(program, *arguments, code=0, timeout=120, text=True, **options):
    """Runs `program` to completion and asserts that its exit code is `code`, unless that is None."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(
        build_command(program, *arguments), capture_output=True, text=text, timeout=timeout, **options
    )
    assert code in (None, result.returncode), (
        f"{program} {arguments} exited {result.returncode}:\n{result.stdout}\n{result.stderr}"
    )
    return result
