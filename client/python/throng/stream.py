"""End-to-end encrypted byte streams to other clients."""

import contextlib
from types import TracebackType
from typing import Any, Self

from ._driver import Driver, Notifier
from ._native import (
    Bytes,
    Event,
    EventType,
    Status,
    encode_string,
    lib,
    make_error,
    make_invalid_error,
    to_bytes,
    validate_integer,
)
from .errors import Error

MAX_WRITE_CHUNK_BYTES = 128 * 1024


class Stream:
    """A bidirectional byte stream, from `Client.open_stream` or `Client.accept_stream`.

    Leaving `async with` calls `close`, or `reset` after an exception.

    Attributes:
        peer: The authenticated name of the other endpoint.
    """

    def __init__(self, driver: Driver, handle: int, peer: str = "") -> None:
        self.peer = peer
        self._driver = driver
        self._handle: int | None = handle
        self._state_changed = Notifier()
        self._received = bytearray()
        self._is_open = self._is_read_ended = self._is_write_ended = self._is_writing = False
        self._error: Error | None = None

    async def read(self, most: int = 65536) -> bytes:
        """Returns 1 to `most` bytes, or b"" at the end of the stream.

        If the stream has failed, buffered data is returned first, and then its Error is raised.
        """
        validate_integer(most, "most", minimum=1, maximum=2**63)
        while not self._received and not self._is_read_ended:
            await self._wait()
        data = bytes(self._received[:most])
        if data and self._has_native_stream():
            self._driver.get_handle()
            lib.binding_stream_consumed(self._handle, len(data))
        del self._received[:most]
        return data

    async def read_all(self) -> bytes:
        """Returns all data up to the end of the stream. Raises Error if the stream fails."""
        chunks = []
        while chunk := await self.read():
            chunks.append(chunk)
        return b"".join(chunks)

    async def write(self, data: Bytes) -> None:
        """Returns once all of `data` is buffered for sending. Cancelling a partial write resets the stream.

        Raises InvalidError after `end` or during another write.
        """
        data = to_bytes(data)
        if self._is_writing or self._is_write_ended:
            raise make_invalid_error(
                "another write is in progress" if self._is_writing else "write() was called after end()"
            )
        self._is_writing, offset = True, 0
        try:
            while offset < len(data):
                chunk = data[offset : offset + MAX_WRITE_CHUNK_BYTES]
                written_bytes = self._call_native(lib.throng_stream_write, chunk, len(chunk)) or 0
                offset += written_bytes
                if written_bytes < len(chunk):
                    await self._wait()
        finally:
            self._is_writing = False
            if 0 < offset < len(data):
                self.reset("a write was cancelled")

    def end(self) -> None:
        """Shuts down the write direction after the buffered data; reading continues. Raises InvalidError during a
        write."""
        if self._is_writing:
            raise make_invalid_error("a write is in progress; await it before end()")
        self._is_write_ended = True
        self._call_native(lib.throng_stream_shutdown)

    async def close(self) -> None:
        """Shuts down the write direction, and returns once the peer has consumed all data and shut down its own.

        If there is unread data, the stream is reset instead, and this raises ResetError.
        """
        try:
            self.end()
            while self._handle is not None and not self._received:
                await self._state_changed.wait()
        finally:
            self.reset("close() was cancelled, or called with unread data")
        if self._error is not None:
            raise self._error

    def reset(self, text: str = "") -> None:
        """Aborts both directions. The peer receives the data already written, and then `text` as the reason."""
        self._call_native(lib.throng_stream_reset, encode_string(text, "the text"))
        if self._handle is not None and self._error is None:
            self._error = make_error(Status.RESET, f"the stream was reset locally{': ' if text else ''}{text}")
            self._state_changed.notify()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error_type is None:
            await self.close()
        else:
            with contextlib.suppress(RuntimeError):
                self.reset("the application raised an exception")

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be copied")

    def _has_native_stream(self) -> bool:
        return self._handle is not None and self._driver.close_error is None

    def _call_native(self, function: Any, *arguments: object) -> Any:
        """Returns `function(native_stream, *arguments)`, or None if the stream has closed."""
        if not self._has_native_stream():
            return None
        self._driver.get_handle()
        native_stream = lib.binding_stream_inner(self._handle)
        return function(native_stream, *arguments) if native_stream else None

    async def _wait(self) -> None:
        """Waits for the stream's next event. Raises the stream's error if it has failed."""
        if self._error is not None:
            raise self._error
        await self._state_changed.wait()

    def _handle_event(self, event: Event) -> None:
        if event.type == EventType.STREAM_DATA:
            self._received += event.payload
        elif event.type == EventType.STREAM_OPENED:
            self._is_open, self.peer = True, event.sender
        elif event.type == EventType.STREAM_ENDED:
            self._is_read_ended = True
        elif event.type == EventType.STREAM_CLOSED:
            handle = self._handle
            self._close(None if event.status == Status.OK else make_error(event.status, event.text, event.reason))
            lib.binding_stream_free(handle)
        self._state_changed.notify()

    def _close(self, error: Error | None) -> None:
        """Marks the stream as closed, with `error`, or None for a clean close."""
        self._handle = None
        self._error = self._error or error
        self._state_changed.notify()
