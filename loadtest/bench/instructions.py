"""Counts the instructions that a relay spends on a message, with callgrind."""

import re
import shutil
import signal
import subprocess
import urllib.request
from collections import Counter
from pathlib import Path

from measurements import BUILD, MeasurementError
from processes import create_relay_directory, run_logged_process, wait_until

LANES = re.compile(r"_run_group$")


def parse_self_costs(profile: Path) -> Counter[str]:
    """Returns each function's instruction count, excluding its callees."""
    costs: Counter[str] = Counter()
    function, in_call = "", False
    for line in profile.read_text().splitlines():
        if line.startswith("fn="):
            function = line[3:]
        elif line[:1].isdigit() and not in_call:
            costs[function] += int(line.split()[1])
        in_call = line.startswith("calls=")
    return costs


def get_received_count(relay: Path) -> float:
    admin = (relay / "running").read_text().partition("admin = ")[2].split()[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{admin}/metrics") as response:
        return float(response.read().decode().partition("\nthrong_messages_received_total ")[2].split()[0])


def send_callgrind_command(pid: int, *words: str) -> None:
    if subprocess.run(["vgdb", f"--pid={pid}", *words], capture_output=True, check=False).returncode != 0:
        raise MeasurementError(f"callgrind rejected the command {words[0]}")


def count_instructions_per_message(flags: str, build: Path = BUILD) -> dict[str, float]:
    """Returns the counts by function.

    Counting starts after the clients connect, with the generator stopped so that no message is missed.
    """
    if not shutil.which("valgrind"):
        raise MeasurementError("valgrind is missing; run: apt-get install valgrind")
    with create_relay_directory(1) as relay:
        profile = relay / "callgrind"
        callgrind = "valgrind --tool=callgrind --instr-atstart=no --compress-strings=no --compress-pos=no".split()
        serve = [str(build / "bin/throngd"), "serve", "--dir", str(relay), "--set", "relay.workers=1"]
        serve += ["--set", "store.enabled=off", "--set", "relay.max_memory=2G"]
        with run_logged_process([*callgrind, f"--callgrind-out-file={profile}", *serve], relay / "log") as pid:
            wait_until((relay / "running").exists, "the relay to start under callgrind")
            run = [str(BUILD / "bin/throng-load"), "run", "--dir", str(relay), "--warmup=0", "--duration=6s"]
            with subprocess.Popen([*run, *flags.split()], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as load:
                assert load.stderr is not None
                if not any(b"measuring" in line for line in load.stderr):
                    raise MeasurementError("the generator could not connect its clients")
                load.send_signal(signal.SIGSTOP)
                try:
                    send_callgrind_command(pid, "instrumentation", "on")
                    before = get_received_count(relay)
                    send_callgrind_command(pid, "zero")
                finally:
                    load.send_signal(signal.SIGCONT)
                wait_until(lambda: load.poll() is not None, "the generator to finish")
                send_callgrind_command(pid, "dump")
                messages = get_received_count(relay) - before
        return {name: count / messages for name, count in parse_self_costs(profile.with_suffix(".1")).items()}


def sum_outside_lanes(costs: dict[str, float]) -> float:
    return sum(count for name, count in costs.items() if not LANES.search(name))
