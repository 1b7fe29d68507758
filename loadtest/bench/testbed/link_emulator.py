"""A slow, distant or lossy link on loopback, for TCP and UDP, in user space.

with Link(relay.address, round_trip=0.6, up=10_000) as link:
    run("throng", "-p", alice, "--relay", link.address, "send", "bob", "hello")
    print(link.up.bytes, link.down.bytes)
"""

import asyncio
import contextlib
import math
import random
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

SEGMENT_SECONDS = 0.02  # TCP data is forwarded in chunks of about this duration

ChunkQueue = asyncio.Queue[tuple[float, bytes]]  # (arrival time, chunk); an empty chunk is EOF


class Direction:
    """One direction of a link, shared by all of its connections. Its fields may be changed while it runs."""

    def __init__(self, rate: float, delay: float, loss: float) -> None:
        self.rate, self.delay, self.loss = rate, delay, loss
        self.bytes = 0  # offered to the link, without TCP's, UDP's or IP's headers
        self.dropped = 0  # datagrams
        self.idle_at = 0.0

    def backlog(self) -> float:
        """Returns the seconds until all queued bytes have been transmitted."""
        return max(0.0, self.idle_at - time.monotonic())

    def schedule_arrival(self, size: int) -> float:
        """Queues `size` bytes for transmission, and returns their monotonic arrival time."""
        self.idle_at = time.monotonic() + self.backlog() + 8 * size / self.rate
        return self.idle_at + self.delay


class Link(contextlib.AbstractContextManager["Link"]):
    """Forwards TCP and UDP from `address` to `target`, for any number of clients.

    `up` (towards the target) and `down` are in bits per second. `loss` is the fraction of datagrams dropped each way; a
    lost TCP chunk arrives one round trip late. Beyond `buffer` queued bytes, datagrams are dropped and TCP gets
    backpressure. A connection's first bytes wait one round trip, to model the TCP handshake.
    """

    def __init__(
        self,
        target: str,
        round_trip: float = 0.0,
        up: float = math.inf,
        down: float = math.inf,
        loss: float = 0.0,
        buffer: int = 65536,
        seed: int = 0,
    ) -> None:
        host, _, port = target.rpartition(":")
        self.target, self.buffer, self.random = (host, int(port)), buffer, random.Random(seed)
        self.up, self.down = Direction(up, round_trip / 2, loss), Direction(down, round_trip / 2, loss)
        self.listener, self.client_socket = self._bind()
        self.address = f"127.0.0.1:{self.client_socket.getsockname()[1]}"
        self.upstream_sockets: dict[object, socket.socket] = {}
        self.connections: set[asyncio.Task[None]] = set()
        self.loop, self.stopping = asyncio.new_event_loop(), asyncio.Event()
        self.thread = threading.Thread(target=self.loop.run_until_complete, args=[self._run()], daemon=True)
        self.thread.start()

    def drop_connections(self) -> None:
        """Closes every TCP connection and discards its data in flight. New connections still work."""
        asyncio.run_coroutine_threadsafe(self._drop_connections(), self.loop).result()

    def __exit__(self, *_: object) -> None:
        self.loop.call_soon_threadsafe(self.stopping.set)
        self.thread.join()
        self.loop.close()
        for item in (self.listener, self.client_socket, *self.upstream_sockets.values()):
            item.close()

    @staticmethod
    def _bind() -> tuple[socket.socket, socket.socket]:
        while True:
            listener, client_socket = (
                socket.create_server(("127.0.0.1", 0), backlog=1024),
                socket.socket(type=socket.SOCK_DGRAM),
            )
            with contextlib.suppress(OSError):
                client_socket.bind(listener.getsockname())
                return listener, client_socket
            listener.close()
            client_socket.close()

    async def _run(self) -> None:
        self.listener.setblocking(False)
        self.loop.add_reader(self.listener, self._accept)
        self._add_reader(self.client_socket, self._send_up)
        await self.stopping.wait()
        self.loop.remove_reader(self.listener)
        await self._drop_connections()

    async def _drop_connections(self) -> None:
        for connection in self.connections:
            connection.cancel()
        await asyncio.gather(*self.connections, return_exceptions=True)

    # UDP

    def _add_reader(self, source: socket.socket, handle_datagram: Callable[[bytes, Any], None]) -> None:
        def read() -> None:
            with contextlib.suppress(OSError):
                handle_datagram(*source.recvfrom(65536))

        source.setblocking(False)
        source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
        self.loop.add_reader(source, read)

    def _send_up(self, datagram: bytes, client: Any) -> None:
        if client not in self.upstream_sockets:
            upstream = self.upstream_sockets[client] = socket.socket(type=socket.SOCK_DGRAM)
            upstream.bind(("127.0.0.1", 0))
            self._add_reader(
                upstream, lambda response, _: self._forward_datagram(self.down, response, self.client_socket, client)
            )
        self._forward_datagram(self.up, datagram, self.upstream_sockets[client], self.target)

    def _forward_datagram(self, direction: Direction, datagram: bytes, sink: socket.socket, to: Any) -> None:
        direction.bytes += len(datagram)
        if direction.backlog() > 8 * self.buffer / direction.rate or self.random.random() < direction.loss:
            direction.dropped += 1
        else:
            self.loop.call_at(direction.schedule_arrival(len(datagram)), sink.sendto, datagram, to)

    # TCP

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection = self.loop.create_task(self._proxy_connection(self.listener.accept()[0]))
            self.connections.add(connection)
            connection.add_done_callback(self.connections.discard)

    async def _proxy_connection(self, client: socket.socket) -> None:
        with client, socket.socket() as server, contextlib.suppress(OSError):
            for end in (client, server):
                end.setblocking(False)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self.buffer)
            await asyncio.sleep(self.up.delay + self.down.delay)
            upward: ChunkQueue = asyncio.Queue(1024)
            downward: ChunkQueue = asyncio.Queue(1024)
            tasks = [self.loop.create_task(self._read(self.up, client, upward))]
            try:
                await asyncio.sleep(self.up.delay)
                await self.loop.sock_connect(server, self.target)
                rest = (
                    self._write(upward, server),
                    self._read(self.down, server, downward),
                    self._write(downward, client),
                )
                tasks += map(self.loop.create_task, rest)
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, direction: Direction, source: socket.socket, queue: ChunkQueue) -> None:
        with contextlib.suppress(OSError):
            while chunk := await self.loop.sock_recv(source, int(min(65536, 1 + direction.rate / 8 * SEGMENT_SECONDS))):
                direction.bytes += len(chunk)
                retransmit_delay = self.up.delay + self.down.delay if self.random.random() < direction.loss else 0.0
                await queue.put((direction.schedule_arrival(len(chunk)) + retransmit_delay, chunk))
                await asyncio.sleep(direction.backlog() - 8 * self.buffer / direction.rate)
        await queue.put((direction.schedule_arrival(0), b""))

    async def _write(self, queue: ChunkQueue, sink: socket.socket) -> None:
        while True:
            due_time, chunk = await queue.get()
            await asyncio.sleep(due_time - time.monotonic())
            if not chunk:
                break
            with contextlib.suppress(OSError):
                await self.loop.sock_sendall(sink, chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
