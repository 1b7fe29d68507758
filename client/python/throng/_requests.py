"""Calls that get an outcome later: sending, publishing, subscribing, and the store."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ._driver import Driver
from ._native import MAX_PAYLOAD, Event, EventType, Status, make_error
from .errors import CopiesRefusedError, Error

NativeCall = Callable[[int, int], Any]  # takes the library's client and a tag, and returns a status
ResponseFuture = asyncio.Future[Event]


class Request(NamedTuple):
    call: NativeCall
    tag: int
    future: ResponseFuture


class RequestTracker:
    """When the library has no room, calls wait in lines: one for each destination, so that each keeps its order and
    none holds up another."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._tags = itertools.count(1)
        self._in_flight: dict[int, ResponseFuture] = {}
        self._queues: dict[Hashable, deque[Request]] = {}

    def __bool__(self) -> bool:
        return bool(self._in_flight or self._queues)

    def submit(self, queue_key: Hashable, call: NativeCall, tag: int | None = None) -> ResponseFuture:
        """Cancelling the outcome withdraws a call that still waits in its line. Any other goes ahead.
        A negative tag is for a call whose event has none."""
        handle = self._driver.get_handle()
        future: ResponseFuture = self._driver.loop.create_future()
        request = Request(call, next(self._tags) if tag is None else tag, future)
        if queue_key in self._queues or not self._try_submit(handle, request):
            self._queues.setdefault(queue_key, deque()).append(request)
            future.add_done_callback(lambda _: self._drop_cancelled(queue_key))
        return future

    def _drop_cancelled(self, queue_key: Hashable) -> None:
        """So that a program which gives up and tries again, while the line is stuck, does not make it grow."""
        queue = self._queues.get(queue_key)
        while queue and queue[-1].future.done():
            queue.pop()
        while queue and queue[0].future.done():
            queue.popleft()
        if not queue:
            self._queues.pop(queue_key, None)

    def _try_submit(self, handle: int, request: Request) -> bool:
        call, tag, future = request
        try:
            status: int = call(handle, tag)
        except Error as error:
            future.set_exception(error)
            return True
        if status == Status.OK:
            self._in_flight[tag] = future
        elif status == Status.TOO_LARGE:
            fix = f"send at most {MAX_PAYLOAD} bytes, and over UDP only what fits in a datagram"
            future.set_exception(make_error(status, f"it is too large; {fix}"))
        elif status != Status.AGAIN:
            future.set_exception(make_error(status))
        return status != Status.AGAIN

    def resume(self) -> None:
        """The library has room again."""
        for queue_key, queue in list(self._queues.items()):
            while queue and (queue[0].future.done() or self._try_submit(self._driver.get_handle(), queue[0])):
                queue.popleft()
            if not queue:
                del self._queues[queue_key]

    def complete(self, event: Event) -> bool:
        """False if no call has that tag."""
        future = self._in_flight.pop(event.tag, None)
        if future is None or future.done():
            return future is not None
        if event.status == Status.OK:
            future.set_result(event)
        elif event.refused > 0:
            error = CopiesRefusedError(event.text, event.reason, unconfirmed=True)
            error.stored, error.refused = event.quantity, event.refused
            future.set_exception(error)
        else:
            change_is_unknown = event.type == EventType.STORE and event.status != Status.MISSING
            unconfirmed = event.type == EventType.UNCONFIRMED or change_is_unknown
            future.set_exception(make_error(event.status, event.text, event.reason, unconfirmed))
        return True

    def fail_all(self, error: Error) -> None:
        in_flight = [(future, True) for future in self._in_flight.values()]
        queued = [(future, False) for queue in self._queues.values() for _, _, future in queue]
        self._in_flight, self._queues = {}, {}
        for future, unconfirmed in in_flight + queued:
            if not future.done():
                future.set_exception(type(error)(error.text, error.reason, unconfirmed))
