"""Measures one tunnel stream whose client has a long round trip to its relay. Everything runs on loopback."""

import asyncio
import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Coroutine

from measurements import BUILD, MeasurementError

ROUND_TRIP_S = 0.1
WARMUP_S, MEASURED_S, TIMEOUT_S = 2, 4, 60
CHUNK_BYTES = 1 << 18

Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter


async def forward_delayed(source: Reader, sink: Writer) -> None:
    loop = asyncio.get_running_loop()
    while chunk := await source.read(CHUNK_BYTES):
        loop.call_later(ROUND_TRIP_S / 2, lambda data: None if sink.is_closing() else sink.write(data), chunk)


async def write_forever(_: Reader, sink: Writer) -> None:
    while True:
        sink.write(bytes(CHUNK_BYTES))
        await sink.drain()


async def measure_bit_rate(source: Reader, seconds: float) -> float:
    """Reads from `source` for `seconds`, and returns the bits per second."""
    start, received = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        received += len(await source.readexactly(CHUNK_BYTES))
    return 8 * received / elapsed


async def start_server(
    stack: contextlib.AsyncExitStack, handle_connection: Callable[[Reader, Writer], Coroutine[None, None, None]]
) -> str:
    async def until_closed(reader: Reader, writer: Writer) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            await handle_connection(reader, writer)

    server = await asyncio.start_server(until_closed, "127.0.0.1", 0, limit=CHUNK_BYTES)
    stack.callback(server.close)
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def start_program(stack: contextlib.AsyncExitStack, directory: str, line: str, ready: str) -> str:
    """Runs one of our programs until it logs `ready`, and returns that pattern's group."""
    program, *arguments = line.split()
    path = BUILD / "bin" / program
    process = await asyncio.create_subprocess_exec(path, *arguments, cwd=directory, stderr=subprocess.PIPE)
    stack.push_async_callback(process.wait)
    stack.callback(lambda: process.kill() if process.returncode is None else None)
    log_line = ""
    while process.stderr and (more := await process.stderr.readline()):
        log_line = more.decode().strip()
        if match := re.search(ready, log_line):
            return match[1]
    raise MeasurementError(log_line)


async def measure_tunnel(directory: str) -> float:
    async def join(reader: Reader, writer: Writer) -> None:
        relay_reader, relay_writer = await asyncio.open_connection("127.0.0.1", int(port), limit=CHUNK_BYTES)
        with contextlib.closing(relay_writer):
            await asyncio.gather(forward_delayed(reader, relay_writer), forward_delayed(relay_reader, writer))

    async with contextlib.AsyncExitStack() as stack:
        ephemeral_port_flags = "--set relay.listen=127.0.0.1:0 --set admin.listen=127.0.0.1:0"
        port = await start_program(
            stack, directory, f"throngd serve --dir relay {ephemeral_port_flags}", r"127\.0\.0\.1:(\d+)"
        )
        target, far = await start_server(stack, write_forever), await start_server(stack, join)
        await start_program(
            stack, directory, f"throng -p web --relay 127.0.0.1:{port} expose 1 {target} --allow guest", "(exposing)"
        )
        forward = f"throng -p guest --relay {far} forward 127.0.0.1:0 web:1"
        local_port = await start_program(stack, directory, forward, r"forwarding \S+:(\d+) ")
        reader, writer = await asyncio.open_connection("127.0.0.1", int(local_port), limit=CHUNK_BYTES)
        stack.callback(writer.close)
        await measure_bit_rate(reader, WARMUP_S)
        rate = await measure_bit_rate(reader, MEASURED_S)
    return rate


def measure_bits_per_second() -> float:
    try:
        with tempfile.TemporaryDirectory() as directory:
            for line in ("init relay", "enroll web --dir relay -o web", "enroll guest --dir relay -o guest"):
                argv = [str(BUILD / "bin/throngd"), *line.split()]
                subprocess.run(argv, cwd=directory, capture_output=True, check=True)
            return asyncio.run(asyncio.wait_for(measure_tunnel(directory), TIMEOUT_S))
    except (OSError, EOFError, subprocess.CalledProcessError) as error:
        raise MeasurementError(f"the transfer failed: {error!r}") from error
