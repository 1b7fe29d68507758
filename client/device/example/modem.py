#!/usr/bin/env python3
"""Boots the example meter on an emulated Cortex-M4, and forwards its datagrams between its UART and a relay.

Standard input and output are the meter's console: after "asleep", type a reading. FOLDER/flash.bin is its flash, and
persists across runs, as flash does across a power loss.
"""

import argparse
import contextlib
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

END, ESCAPE = b"\xc0", b"\xdb"
ESCAPED_END, ESCAPED_ESCAPE = b"\xdb\xdc", b"\xdb\xdd"
FLASH_BYTES = 6 * 1024


def forward_datagrams(uart: socket.socket, radio: socket.socket) -> None:
    """Forwards SLIP frames on `uart` to and from datagrams on `radio`, until the emulator exits."""
    partial_frame = b""
    while True:
        ready = select.select([uart, radio], [], [])[0]
        if uart in ready:
            if not (chunk := uart.recv(4096)):
                return
            *frames, partial_frame = (partial_frame + chunk).split(END)
            for frame in filter(None, frames):
                with contextlib.suppress(ConnectionRefusedError):
                    radio.send(frame.replace(ESCAPED_END, END).replace(ESCAPED_ESCAPE, ESCAPE))
        if radio in ready:
            with contextlib.suppress(ConnectionRefusedError):
                uart.sendall(radio.recv(65536).replace(ESCAPE, ESCAPED_ESCAPE).replace(END, ESCAPED_END) + END)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("firmware", type=Path, help="meter.bin")
    parser.add_argument("profile", type=Path, help="from throngd enroll --binary; it is written to blank flash")
    parser.add_argument("relay", help="HOST:PORT")
    parser.add_argument("--folder", type=Path, default=Path(), help="where flash.bin is kept")
    arguments = parser.parse_args()
    flash = arguments.folder / "flash.bin"
    if not flash.exists():
        profile = arguments.profile.read_bytes()
        flash.touch(mode=0o600)
        flash.write_bytes(profile.ljust(FLASH_BYTES, b"\xff"))

    host, _, port = arguments.relay.rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    radio = socket.socket(family, kind)
    radio.connect(address)
    uart, emulator_socket = socket.socketpair()
    command = ["qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-monitor", "none"]
    command += ["-semihosting-config", "enable=on,target=native", "-kernel", str(arguments.firmware.resolve())]
    command += [
        "-serial",
        "stdio",
        "-chardev",
        f"socket,id=radio,fd={emulator_socket.fileno()}",
        "-serial",
        "chardev:radio",
    ]
    with subprocess.Popen(command, cwd=arguments.folder, pass_fds=[emulator_socket.fileno()]) as emulator:
        emulator_socket.close()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: emulator.terminate())
        try:
            forward_datagrams(uart, radio)
        finally:
            emulator.terminate()
    return emulator.returncode


if __name__ == "__main__":
    sys.exit(main())
