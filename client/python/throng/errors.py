"""The exceptions: one class for each status of libthrong."""


class Error(Exception):
    """A failure of the client, of the relay, or of a peer.

    Attributes:
        reason: A stable identifier for programs, such as "offline", "declined" or "revoked".
        text: A human-readable message with the cause and the fix.
        unconfirmed: The message was sent and no response came, so it may have arrived. If False, a retry is safe.
    """

    def __init__(self, text: str, reason: str = "", unconfirmed: bool = False) -> None:
        super().__init__(text)
        self.text = text
        self.reason = reason
        self.unconfirmed = unconfirmed


class InvalidError(Error, ValueError):
    """An argument or a file is invalid, or the call is not allowed in the current state."""


class TooLargeError(Error, ValueError):
    """The payload exceeds this client's limit, or the peer's datagram size."""


class ClosedError(Error):
    """The client is closed, or that port of a gateway is not open."""


class NetworkError(Error):
    """The relay is unreachable, or the connection to it was lost."""


class RefusedError(Error):
    """The relay rejected the request, or the peer declined the message."""


class CopiesRefusedError(RefusedError):
    """Some kept copies of a publication were refused. To publish it again duplicates it for the other subscribers.

    Attributes:
        stored: How many mailboxes got a copy.
        refused: How many did not.
    """

    stored = 0
    refused = 0


class OfflineError(Error):
    """No client in this group is connected at the destination address."""


class TimedOutError(Error):
    """No response came within the client's `timeout`."""


class MissingError(Error, LookupError):
    """The key or the subscription does not exist."""


class ResetError(Error):
    """A stream was aborted by one of its endpoints."""
