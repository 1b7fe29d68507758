"""The bridge's default MQTT client id, and the migration from release 0.2's, which was not unique.

The id is derived from the relay's key, the group, the name and the port. It is saved in the relay's store, so that it
survives a rotation of that key. A saved id also means that no session of release 0.2 remains.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import AsyncIterator

from .._native import lib
from ..client import Client
from ..errors import MissingError, NetworkError, RefusedError
from .broker import BrokerError, BrokerSettings, Connection
from .from_broker import FromBroker

log = logging.getLogger("throng")

RETRY_DELAY_S = 0.1
TEMPORARY_REASONS = {"busy", "rate_limited", "no_store_node", "store_node_lost"}
CLOSE_TIMEOUT_S = 2
QUIET_S = 1.0  # without a message, a session is empty; without a takeover, no other client uses it


def derive_client_id(client: Client) -> str:
    """Returns an id that is unique to the relay, group, name and port of `client`."""
    handle = client._driver.get_handle()
    digest = hashlib.sha256(lib.binding_relay_key(handle).contents.raw + lib.binding_group(handle)).hexdigest()
    return f"throng-{client.name}-{client.port}-{digest[:12]}"


def _get_store_key(client: Client) -> str:
    return f"throng-mqtt/{client.port}/client-id"


async def load_client_id(client: Client) -> str | None:
    """Returns the saved id, or None if there is none or `client` has no right to the store."""
    while True:
        try:
            return (await client.get(_get_store_key(client))).decode(errors="replace")
        except NetworkError:
            await asyncio.sleep(RETRY_DELAY_S)
        except MissingError:
            return None
        except RefusedError as error:
            if error.reason not in TEMPORARY_REASONS:
                return None
            await asyncio.sleep(RETRY_DELAY_S)


async def save_client_id(client: Client, client_id: str) -> None:
    """Saves `client_id`. A failure is ignored, because the next run derives the same id."""
    with contextlib.suppress(NetworkError, RefusedError):
        await client.put(_get_store_key(client), client_id)


@contextlib.asynccontextmanager
async def _open_connection(connection: Connection) -> AsyncIterator[Connection]:
    """Opens `connection`, and closes it so that the broker has read all its packets."""
    try:
        await connection.open()
        yield connection
        with contextlib.suppress(OSError):  # which includes TimeoutError
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                await connection.close_and_wait()
    finally:
        connection.close()


async def _drain_session(connection: Connection, filters: list[str], from_broker: FromBroker) -> None:
    """Unsubscribes from `filters`, and returns once the broker has no more to send. Raises BrokerError on a failure.

    A stalled broker is silent too, so a quiet period counts only after a round trip that follows the last PUBACK.
    """
    await connection.unsubscribe(filters)
    while True:
        counts = from_broker.received_count, from_broker.unacknowledged_count
        if is_idle := not from_broker.has_in_flight():
            await connection.unsubscribe(filters)
        if (await asyncio.wait([connection.end_error], timeout=QUIET_S if is_idle else RETRY_DELAY_S))[0]:
            raise connection.end_error.result()
        if is_idle and counts == (from_broker.received_count, from_broker.unacknowledged_count):
            return


async def migrate_legacy_session(
    client: Client, broker: BrokerSettings, filters: list[str], from_broker: FromBroker
) -> bool:
    """Moves the subscriptions to `filters` from release 0.2's session to that of `broker`, and forwards its messages.

    Returns False if that session may remain, for the next run to migrate. Raises BrokerError if a connection fails.
    """
    legacy = dataclasses.replace(broker, client_id=f"throng-{client.name}-{client.port}")
    try:
        async with _open_connection(Connection(legacy)) as probe:
            if probe.session_present and (await asyncio.wait([probe.end_error], timeout=QUIET_S))[0]:
                log.warning("another client uses the session %r, so this bridge leaves it alone", legacy.client_id)
                return True
    except BrokerError as error:
        if not error.is_permanent:
            raise
        return False  # The broker may refuse only the old id. A wrong setting fails the next connection too.
    if probe.session_present:
        log.info("migrating the broker's session %r to %r", legacy.client_id, broker.client_id)
        async with _open_connection(Connection(broker)) as connection:
            await connection.subscribe(filters, sends_retained=False)
        async with _open_connection(Connection(legacy, from_broker.handle_message)) as connection:
            await _drain_session(connection, filters, from_broker)
        if from_broker.unacknowledged_count:
            log.warning("deferred messages stay in the session %r until the next start", legacy.client_id)
            return False
    async with _open_connection(Connection(legacy, deletes_session=True)):
        return True
