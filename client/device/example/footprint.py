#!/usr/bin/env python3
"""Prints, as JSON, the bytes of flash and RAM that a build of the example takes: the client alone, and the whole."""

import argparse
import json
import re
import subprocess
from pathlib import Path

CLIENT_VARIABLES = ("device", "session", "send_buffer", "receive_buffer", "renewal")  # of meter.c


def run_tool(name: str, *arguments: object) -> list[list[str]]:
    output = subprocess.check_output([f"arm-none-eabi-{name}", *map(str, arguments)], text=True)
    return [line.split() for line in output.splitlines()]


def measure_flash_and_ram(path: Path) -> tuple[int, int]:
    text, data, bss = map(int, run_tool("size", path)[1][:3])
    return text + data, data + bss


def measure_max_stack(directory: Path) -> int:
    """Returns the maximum stack bytes in the compiler's call graphs, which omit primitives and callbacks."""
    graphs = "".join(path.read_text() for path in directory.glob("*.ci"))
    frames = {name: int(size) for name, size in re.findall(r'title: "([^"]+)" label: "[^"]*\\n(\d+) bytes', graphs)}
    calls = re.findall(r'sourcename: "([^"]+)" targetname: "([^"]+)"', graphs)

    def measure_depth(function: str, callers: frozenset[str]) -> int:
        # The only recursion is nanopb's pb_read, which calls itself once to skip bytes.
        callees = {callee for caller, callee in calls if caller == function and callee not in callers}
        return frames.get(function, 0) + max(
            (measure_depth(callee, callers | {function}) for callee in callees), default=0
        )

    return max(measure_depth(name, frozenset()) for name in frames if name.startswith("throng_device_"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the Makefile's OUT")
    directory = parser.parse_args().directory
    sizes = {row[3]: int(row[1], 16) for row in run_tool("nm", "-S", directory / "meter.elf") if len(row) == 4}
    client_flash, client_statics = measure_flash_and_ram(directory / "client.o")
    example_flash, example_ram = measure_flash_and_ram(directory / "meter.elf")
    stack = measure_max_stack(directory)
    footprint = {
        "client_flash": client_flash,
        "client_ram": client_statics + sum(sizes[name] for name in CLIENT_VARIABLES) + stack,
        "client_stack": stack,
        "retained": sizes["session"],
        "example_flash": example_flash,
        "example_ram": example_ram,
    }
    print(json.dumps(footprint))


if __name__ == "__main__":
    main()
