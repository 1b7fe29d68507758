"""Synchronises retained values after each reconnection to the broker or the relay.

A broker may lose values, with or without the bridge's session, and a session does not queue QoS 0. So each time:

1. Fetch the relay's values for the --from-broker filters.
2. If a topic can cross both ways, wait until the mailbox has reached the broker, so that it holds the newer values.
3. Subscribe, which makes the broker send its values. Pass on only those that differ from the relay's.
4. Fetch the relay's values for the --to-broker filters, and publish those that the broker did not send.

A declined message is redelivered after newer ones, so step 4 is repeated for the topic of each such retained message.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from ..client import Client
from ..errors import Error, RefusedError
from ..message import Message
from .broker import Connection
from .from_broker import FromBroker
from .route import Route
from .to_broker import Publication, ToBroker

log = logging.getLogger("throng")

POLL_INTERVAL_S = 0.01
RETRY_DELAY_S = 1.0
# MQTT does not mark the end of the retained values. They have ended after QUIET_S with no new retained topic and fewer
# than MAX_QUIET_MESSAGES messages, or at the latest after MAX_QUIET_PERIODS such periods.
QUIET_S, MAX_QUIET_MESSAGES, MAX_QUIET_PERIODS = 1.0, 100, 60


class RetainedSync:
    """The state of the synchronisation. Topics are those at the relay."""

    def __init__(
        self, client: Client, outbound: Route, inbound: Route, to_broker: ToBroker, from_broker: FromBroker
    ) -> None:
        self._client, self._outbound, self._inbound = client, outbound, inbound
        self._to_broker, self._from_broker = to_broker, from_broker
        self._is_bidirectional = outbound.overlaps(inbound)
        self._started_at = datetime.now(UTC)
        self._fetched: dict[str, Message] | None = None  # the results of the running fetch
        self._cleanup_task: asyncio.Task[None] | None = None  # ends the subscription of a cancelled fetch
        self._denied_filters: set[str] = set()
        self._refused_fetch_count = 0
        self._unverified: dict[str, bytes | None] = {}  # the broker's payloads that may be stale; None if unknown
        self._is_synchronising = False
        self._suback_count = 0  # of the connection, before step 3
        self._relay_values: dict[str, bytes] = {}  # payloads that need not be passed to the relay again
        self._broker_topics: set[str] = set()  # for which the broker has sent a value

    def begin(self, connection: Connection) -> None:
        """Starts to record the broker's values. Call it before `connection` can deliver a message."""
        self._is_synchronising, self._suback_count = True, connection.suback_count
        self._relay_values, self._broker_topics = {}, set()
        self._unverified = dict.fromkeys(self._unverified)  # The broker may have lost them.

    async def run(self, connection: Connection, on_subscribed: Callable[[], None]) -> None:
        """Synchronises after `begin` and after each reconnection to the relay, until it is cancelled.

        Calls `on_subscribed` after each step 3. Raises BrokerError if the broker refuses a subscription.
        """
        while True:
            connection_count = self._client._connection_count
            await self._synchronise(connection, on_subscribed)
            delay_s = RETRY_DELAY_S
            while connection_count == self._client._connection_count:
                await asyncio.sleep(delay_s)
                start_s = time.monotonic()
                if self._unverified:
                    await self._restore_values(connection, only_unverified=True)
                delay_s = max(RETRY_DELAY_S, min(10 * (time.monotonic() - start_s), 60))
            self.begin(connection)

    async def subscribe_at_relay(self) -> None:
        """Makes the durable subscriptions, which is idempotent. Raises RefusedError, naming the filter."""
        for topic_filter in self._outbound.subscriptions:
            try:
                await self._client.subscribe(topic_filter, keep=True, own=False)
            except RefusedError as error:
                text = f"the relay refused a subscription to {topic_filter!r}: {error}"
                raise RefusedError(text, error.reason) from None

    def handle_live_message(self, message: Message) -> None:
        """Handles a publication from the temporary live subscription of a fetch."""
        if self._fetched is not None and message.retained and message.topic is not None:
            self._fetched[message.topic] = message

    def handle_retained_passed(self, message: Message, is_out_of_order: bool) -> None:
        """Records that the broker has acknowledged the retained mailbox `message`."""
        assert message.topic is not None and message.kept_at is not None
        if self._is_synchronising and message.topic not in self._broker_topics:
            self._relay_values[message.topic] = message.payload
        # An earlier run may have declined a message that was stored before this one started.
        if self._is_synchronising or is_out_of_order or message.kept_at < self._started_at:
            self._unverified[message.topic] = message.payload
        else:
            self._unverified.pop(message.topic, None)

    def is_duplicate(self, connection: Connection, topic: str, message: Any) -> bool:
        """Returns whether paho's `message` is a value that step 3 brought, and the relay has it or a newer one."""
        if not (self._is_synchronising and message.retain):
            return False
        is_first = topic not in self._broker_topics
        self._broker_topics.add(topic)
        if connection.suback_count == self._suback_count:  # It was queued in the session, or is live.
            self._relay_values[topic] = message.payload
            return False
        relay_value = self._relay_values.pop(topic, None)
        if is_first and relay_value not in (None, message.payload) and connection.is_own_message(message):
            self._unverified[topic] = message.payload  # The broker has gone back to a value that the relay replaced.
            return True
        return bool(message.payload) and relay_value == message.payload

    async def _synchronise(self, connection: Connection, on_subscribed: Callable[[], None]) -> None:
        if self._inbound.subscriptions:
            fetched = await self._fetch_values(self._inbound.target_filters)
            self._relay_values = {topic: message.payload for topic, message in fetched.items()} | self._relay_values
            del fetched
            if self._is_bidirectional:
                await self._wait_for_mailbox()
            await connection.subscribe(self._inbound.subscriptions)
        on_subscribed()
        if self._is_bidirectional:
            await self._wait_for_broker_values()
        await self._restore_values(connection, only_unverified=False)
        if self._relay_values and not self._is_bidirectional:
            await self._wait_for_broker_values()
        self._is_synchronising, self._relay_values, self._broker_topics = False, {}, set()

    async def _wait_for_broker_values(self) -> None:
        for _ in range(MAX_QUIET_PERIODS):
            topic_count, message_count = len(self._broker_topics), self._from_broker.received_count
            await asyncio.sleep(QUIET_S)
            is_quiet = self._from_broker.received_count - message_count < MAX_QUIET_MESSAGES
            if is_quiet and topic_count == len(self._broker_topics) and not self._from_broker.has_in_flight():
                return

    async def _wait_for_mailbox(self) -> None:
        """Returns once the messages that are in the mailbox now have been passed to the broker or declined."""
        called_at = datetime.now(UTC)
        while (last := self._to_broker.last_finished) is None or last.kept_at is None or last.kept_at < called_at:
            if self._to_broker.is_idle():
                received_count = self._to_broker.received_count
                for _ in range(2):  # round trips to the store: for the acknowledgements, then for the mail they release
                    with contextlib.suppress(RefusedError):
                        await self.subscribe_at_relay()
                if received_count == self._to_broker.received_count:
                    return
            await asyncio.sleep(POLL_INTERVAL_S)

    async def _restore_values(self, connection: Connection, only_unverified: bool) -> None:
        """Step 4. Sending is paused meanwhile, so that no fetched value is older than a message that has been sent."""
        if not self._outbound.subscriptions or not connection.sends_retain_flag:
            self._unverified.clear()
            return
        await self._wait_for_mailbox()
        self._to_broker.set_paused(True)
        refused_fetch_count = self._refused_fetch_count
        values = {
            topic: Publication(topic, message.payload, True, message.sender, None)
            for topic, message in (await self._fetch_values(self._outbound.subscriptions)).items()
        }
        unverified, self._unverified = self._unverified, {}
        if refused_fetch_count != self._refused_fetch_count:  # An absent value may exist, so it is not a removal.
            unverified = {topic: payload for topic, payload in unverified.items() if topic in values}
        for topic, payload in unverified.items():
            if values.setdefault(topic, Publication(topic, b"", True, "", None)).payload == payload:
                del values[topic]
        self._to_broker.restore(
            value
            for topic, value in values.items()
            if topic in unverified or not (only_unverified or topic in self._broker_topics)
        )
        self._to_broker.set_paused(False)

    async def _fetch_values(self, filters: list[str]) -> dict[str, Message]:
        """Returns the relay's retained values that match `filters`, by topic.

        Retries an interrupted fetch. A filter that the relay refuses is omitted, and counted in `_refused_fetch_count`.
        """
        client = self._client
        if self._cleanup_task is not None:
            await asyncio.shield(self._cleanup_task)
        try:
            while True:
                self._fetched, event_counts = {}, (client._connection_count, client._failed_fetch_count)
                for topic_filter in filters:
                    await self._fetch_filter(topic_filter)
                if event_counts == (client._connection_count, client._failed_fetch_count):
                    return self._fetched
                await asyncio.sleep(RETRY_DELAY_S)
        finally:
            self._fetched = None

    async def _fetch_filter(self, topic_filter: str) -> None:
        try:
            await self._client.subscribe(topic_filter)
            while self._client._is_fetching_retained():
                await asyncio.sleep(POLL_INTERVAL_S)
        except RefusedError as error:
            self._refused_fetch_count += 1
            if topic_filter not in self._denied_filters:
                self._denied_filters.add(topic_filter)
                text = "cannot read the relay's retained values of %r, so each reconnection repeats the broker's: %s"
                log.warning(text, topic_filter, error)
            return
        except asyncio.CancelledError:  # The relay may be unreachable, so this must not wait for its response.
            self._cleanup_task = asyncio.create_task(self._unsubscribe(topic_filter))
            raise
        await self._unsubscribe(topic_filter)

    async def _unsubscribe(self, topic_filter: str) -> None:
        with contextlib.suppress(Error):
            await self._client.unsubscribe(topic_filter)
